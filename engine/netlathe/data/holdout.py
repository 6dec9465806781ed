"""Match a holdout dataset to the job's dataset."""

from dataclasses import replace

from netlathe.data.annotation_kind import AnnotationKind
from netlathe.data.name_lists import format_name_list
from netlathe.data.samples import IGNORE_INDEX, Boxes, MaskClassMap, SampleList, format_count_note
from netlathe.errors import InputError
from netlathe.report import SplitName


def align_holdout(sample_list: SampleList, holdout: SampleList) -> SampleList:
    """Return `holdout` with the task and class order of `sample_list`, and no train samples."""
    # A multi-label holdout dataset may happen to have one label for each image.
    kinds = sample_list.annotation_kind, holdout.annotation_kind
    if kinds[0] != kinds[1] and kinds != (AnnotationKind.LABEL_SET, AnnotationKind.LABEL):
        raise InputError(
            f"dataset is for {sample_list.task}, and holdout_dataset for {holdout.task}: annotate "
            "them alike, or set task"
        )
    if unknown_labels := sorted(_find_used_labels(holdout) - set(sample_list.labels)):
        raise InputError(
            f"holdout_dataset has the classes {format_name_list(unknown_labels)}, which dataset "
            f"does not ({format_name_list(sample_list.labels)}): name them as in dataset, "
            "or remove their images"
        )
    class_map = holdout.mask_class_map
    if class_map:
        class_indices = {
            code: IGNORE_INDEX
            if index == IGNORE_INDEX
            else sample_list.class_indices[holdout.labels[index]]
            for code, index in class_map.classes.items()
        }
        class_map = MaskClassMap(class_map.by_color, class_indices)

    samples = holdout.samples
    notes = list(holdout.notes)
    predefined_splits = {sample.split for sample in samples}
    if predefined_splits >= {"val", "test"}:
        unused_names = [sample.name for sample in samples if sample.split == "train"]
        notes += format_count_note(
            unused_names, "images", "are in its train split, and are not used"
        )
        samples = [sample for sample in samples if sample.split != "train"]
    else:
        # Its train images fill the missing split. If it has neither, val is split from them.
        split: SplitName = "val" if "test" in predefined_splits else "test"
        samples = [
            replace(sample, split=split) if sample.split == "train" else sample
            for sample in samples
        ]
    notes = [f"Holdout dataset: {note}" for note in notes]
    if any(sample.split != "train" for sample in sample_list.samples):
        notes.append(
            "holdout_dataset is set, so the val and test images of dataset are trained on."
        )
    return replace(
        holdout,
        samples=samples,
        notes=notes,
        declared_labels=sample_list.labels,
        task=sample_list.task,
        mask_class_map=class_map,
    )


def concatenate_sample_lists(sample_lists: list[SampleList]) -> SampleList:
    """Return the dataset's samples, followed by those of its aligned holdout dataset if any."""
    return replace(
        sample_lists[0],
        samples=[sample for sample_list in sample_lists for sample in sample_list.samples],
        notes=[note for sample_list in sample_lists for note in sample_list.notes],
        left_out=[entry for sample_list in sample_lists for entry in sample_list.left_out],
        declared_labels=sample_lists[0].labels,
    )


def _find_used_labels(sample_list: SampleList) -> set[str]:
    if sample_list.mask_class_map:
        return {
            sample_list.labels[i]
            for i in sample_list.mask_class_map.classes.values()
            if i != IGNORE_INDEX
        }
    labels: set[str] = set()
    for sample in sample_list.samples:
        annotation = sample.annotation
        labels.update(annotation.names if isinstance(annotation, Boxes) else sample.labels)
    return labels
