"""Apply the splits in `data.yaml` to a dataset of class directories or manifests."""

import posixpath
from dataclasses import replace

from netlathe.data.files import DatasetFiles, escape_filename
from netlathe.data.formats.annotations import normalize_class_name
from netlathe.data.formats.data_yaml import DataYaml
from netlathe.data.formats.data_yaml_splits import YamlSplits, resolve_splits
from netlathe.data.name_lists import format_name_list
from netlathe.data.samples import DatasetOptions, SampleList, SampleRecord, format_count_note
from netlathe.errors import InputError


def apply_yaml_splits(sample_list: SampleList, splits: YamlSplits) -> SampleList:
    """Return the samples in the splits that `data.yaml` defines, without those in none."""
    samples = []
    unused_names = []
    for sample in sample_list.samples:
        sample_splits = splits.get_splits(sample.file, [sample.split])
        samples += [replace(sample, split=split) for split in sample_splits]
        if not sample_splits:
            unused_names.append(sample.name)
    notes = splits.notes + format_count_note(
        unused_names, "images", "are in no split, and are not used"
    )
    return replace(
        sample_list,
        samples=samples,
        notes=sample_list.notes + notes,
        left_out=sample_list.left_out + splits.left_out,
    )


def read_yaml_directories(
    directory_samples: SampleList,
    files: DatasetFiles,
    configs: list[DataYaml],
    options: DatasetOptions,
) -> SampleList:
    """Return the images of the splits in `configs`, labeled by their directories.

    Raise InputError if `data.yaml` shows that the directories are not the classes.
    """
    splits = resolve_splits(files, configs)
    samples = {sample.file: sample for sample in directory_samples.samples}
    for image in splits.by_image.keys() - samples.keys():
        label = normalize_class_name(escape_filename(posixpath.basename(posixpath.dirname(image))))
        name = files.get_display_name(image)
        samples[image] = SampleRecord(files.file_root, image, name, (label,), "train")
    notes = [] if splits.is_complete else directory_samples.notes
    sorted_samples = [samples[image] for image in sorted(samples)]
    sample_list = apply_yaml_splits(SampleList(sorted_samples, notes), splits)
    class_names = configs[0].names.values()
    train_labels = {sample.labels[0] for sample in sample_list.samples if sample.split == "train"}
    contradicts_names = class_names and not options.task and train_labels.isdisjoint(class_names)
    if len(train_labels) < 2 or contradicts_names:
        raise InputError(
            f"{configs[0].display_name} defines a dataset, but its images have no YOLO label "
            f"files, and their directories ({format_name_list(sample_list.labels)}) are not its "
            "classes: add labels/NAME.txt for each images/NAME.jpg, with rows "
            "of `class x y width height`, or "
            "set task to classification if the directories are the classes"
        )
    return sample_list
