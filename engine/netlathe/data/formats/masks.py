"""Segmentation masks: in a directory such as `masks/` or VOC's, or named like `1_mask.png`."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from netlathe.data.annotation_kind import AnnotationKind
from netlathe.data.files import DatasetFiles
from netlathe.data.formats.annotation_matching import (
    MASK_AFFIX,
    AnnotationMatches,
    classify_directory,
    match_annotation_files,
    normalize_stem,
    tokenize_directory,
)
from netlathe.data.formats.annotations import (
    AnnotatedImage,
    AnnotationReader,
    get_unique_match,
    sample_evenly,
)
from netlathe.data.formats.class_lists import read_mask_class_names
from netlathe.data.formats.mask_class_map import infer_mask_classes
from netlathe.data.formats.mask_files import (
    Mask,
    MaskHistogram,
    count_values,
    load_mask,
    select_interior_pixels,
)
from netlathe.data.samples import DatasetOptions, SampleList, check_skipped_files, format_count_note
from netlathe.errors import InputError
from netlathe.image_io import IMAGE_READ_ERRORS, describe_read_error
from netlathe.report import LeftOut

# A file is taken for a mask, not a photo, if it meets one of these.
MAX_MASK_VALUE_COUNT = 32
MIN_UNIFORM_FRACTION = 0.85  # of pixels that are nearly black or white, or equal their neighbors
MIN_INTERIOR_FRACTION_GAIN = 0.15  # over its image
_INSTANCE_MASK_WORDS = {"object", "objects", "instance", "instances"}


@dataclass(frozen=True, kw_only=True)
class MaskReader(AnnotationReader):
    """Reads images with one semantic mask each."""

    annotation_kind = AnnotationKind.MASK
    description = "masks"
    annotation_noun = "mask"

    matches: AnnotationMatches
    semantic_mask_files: list[str]  # `mask_files` without instance masks

    @classmethod
    def detect_format(cls, files: DatasetFiles, options: DatasetOptions) -> Self | None:
        is_requested = options.annotation_kind is AnnotationKind.MASK
        for is_mask in (_is_in_mask_directory, _has_mask_affix):
            mask_files = dict.fromkeys(name for name in files.images if is_mask(files, name))
            if not mask_files:
                continue
            images = [name for name in files.images if name not in mask_files]
            fallback_images = [
                name
                for name in images
                if is_requested or classify_directory(files.get_directory(name)) == "images"
            ]
            semantic_masks = [name for name in mask_files if not _is_instance_mask(files, name)]
            matches = match_annotation_files(images, semantic_masks, fallback_images)
            # Classes may be named `masks` or `labels` too, and use the same file names.
            if matches and (is_requested or _are_mostly_masks(files, matches, options)):
                return cls(
                    files,
                    options,
                    annotated_images=matches,
                    mask_files=mask_files,
                    matches=matches,
                    semantic_mask_files=semantic_masks,
                )
        return None

    def _read_annotations(self) -> SampleList:
        files = self.files
        class_names = read_mask_class_names(files)
        histogram = MaskHistogram()
        annotated_images = []
        skipped_files = []
        for image, candidates in sorted(self.matches.items()):
            name = get_unique_match(files, image, candidates)
            path = files.file_root / name
            display_name = files.get_display_name(name)
            try:
                histogram.add_mask(load_mask(path, self.options.limits.image_pixels), display_name)
                annotated_images.append(AnnotatedImage(image, name))
            except IMAGE_READ_ERRORS as error:
                reason = f"its mask is {describe_read_error(error, path, display_name)}"
                skipped_files.append(LeftOut(file=files.get_display_name(image), reason=reason))
        hint = "save them again as PNG"
        check_skipped_files(skipped_files, len(self.matches), "masks cannot be read", hint)

        used_masks = {candidates[0] for candidates in self.matches.values()}
        is_voc_layout = all("segmentationclass" in name.lower() for name in used_masks)
        class_map, labels, notes = infer_mask_classes(
            histogram, class_names, self.options.ignore_index, is_voc_layout
        )
        sample_list = self._build_sample_list(annotated_images, labels, skipped_files)
        unused_masks = [
            files.get_display_name(name)
            for name in self.semantic_mask_files
            if name not in used_masks
        ]
        notes += format_count_note(unused_masks, "masks", "belong to no image")
        return replace(sample_list, notes=notes + sample_list.notes, mask_class_map=class_map)


def _is_in_mask_directory(files: DatasetFiles, name: str) -> bool:
    return classify_directory(files.get_directory(name)) == "masks"


def _has_mask_affix(files: DatasetFiles, name: str) -> bool:
    return bool(MASK_AFFIX.search(normalize_stem(name)))


def _is_instance_mask(files: DatasetFiles, name: str) -> bool:
    return not _INSTANCE_MASK_WORDS.isdisjoint(tokenize_directory(files.get_directory(name)))


def _are_mostly_masks(
    files: DatasetFiles, matches: AnnotationMatches, options: DatasetOptions
) -> bool:
    images = sample_evenly(list(matches))
    max_pixels = options.limits.image_pixels
    count = sum(_has_mask_content(files, image, matches[image][0], max_pixels) for image in images)
    return 2 * count > len(images)


def _has_mask_content(files: DatasetFiles, image: str, mask_file: str, max_pixels: int) -> bool:
    """Return True if the file has few values, is mostly black and white, or has uniform regions."""
    with suppress(*IMAGE_READ_ERRORS, InputError):
        mask = load_mask(files.file_root / mask_file, max_pixels)
        counts = count_values(mask.values)
        if len(counts) <= MAX_MASK_VALUE_COUNT:
            return True
        extreme_count = sum(
            count for value, count in counts.items() if value < 32 or 224 <= value < 256
        )
        interior_fraction = _compute_interior_fraction(mask)
        if max(extreme_count / mask.values.size, interior_fraction) > MIN_UNIFORM_FRACTION:
            return True
        image_fraction = _compute_interior_fraction(load_mask(files.file_root / image, max_pixels))
        return interior_fraction > image_fraction + MIN_INTERIOR_FRACTION_GAIN
    return False


def _compute_interior_fraction(mask: Mask) -> float:
    return len(select_interior_pixels(replace(mask, is_jpeg=False))) / mask.values.size
