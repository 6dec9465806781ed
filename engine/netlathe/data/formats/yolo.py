"""YOLO: one text file per image, with one row per box in normalized coordinates."""

import posixpath
import re
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Self

from netlathe.data.files import DatasetFiles
from netlathe.data.formats.annotation_matching import (
    AnnotationMatches,
    get_yolo_label_directory,
    match_annotation_files,
)
from netlathe.data.formats.annotations import DETECTION_SAMPLE_SIZE, AnnotatedImage
from netlathe.data.formats.boxes import (
    MAX_BOX_CLASSES,
    Box,
    BoxReader,
    are_beside_images,
    build_boxes,
    collect_boxes,
    read_box_files,
)
from netlathe.data.formats.class_lists import read_class_list
from netlathe.data.formats.data_yaml import DataYaml, find_data_yamls
from netlathe.data.formats.data_yaml_splits import resolve_splits
from netlathe.data.samples import Boxes, DatasetOptions, SampleList, format_count_note
from netlathe.errors import InputError

_ROW_PATTERN = re.compile(rb"(\xef\xbb\xbf)?\s*\d\S*([ \t]+[-.\d]\S*){4}")


@dataclass(frozen=True, kw_only=True)
class YoloReader(BoxReader):
    """Reads YOLO label files, with the classes and splits of `data.yaml` if there is one."""

    description = "YOLO boxes"

    matches: AnnotationMatches

    @classmethod
    def detect_format(cls, files: DatasetFiles, options: DatasetOptions) -> Self | None:
        matches = _match_label_files(files)
        all_heads = (files.read_head(candidates[0]) for candidates in matches.values())
        heads = list(islice(filter(bytes.strip, all_heads), DETECTION_SAMPLE_SIZE))
        if 2 * sum(bool(_ROW_PATTERN.match(head)) for head in heads) <= len(heads):
            return None
        return cls(
            files,
            options,
            annotated_images=matches,
            annotation_files=[name for candidates in matches.values() for name in candidates],
            is_beside_images=are_beside_images(matches),
            matches=matches,
        )

    def _read_annotations(self) -> SampleList:
        files = self.files
        configs = find_data_yamls(files, is_yolo=True)
        class_names = _get_class_names(files, configs)
        splits = resolve_splits(files, configs)
        # The label files of images in no split are not parsed.
        matches = {
            image: candidates
            for image, candidates in self.matches.items()
            if image in splits.by_image or not splits.is_complete
        }
        has_keypoints = any(config.has_keypoints for config in configs)
        parse_file = partial(_parse_boxes, files, class_names, has_keypoints)
        annotated_images, skipped_files = read_box_files(files, matches, parse_file)

        # An image without a label file is background, unless it is in an unrelated directory, as
        # a README's figures are. Images in no split are included, so that a note counts them.
        labeled_directories = set(map(posixpath.dirname, matches))
        background_images = set()
        for image in files.images:
            is_listed = image in splits.by_image or image in self.matches
            is_in_dataset = is_listed or posixpath.dirname(image) in labeled_directories
            if is_in_dataset and image not in matches:
                background_images.add(image)
                annotated_images.append(AnnotatedImage(image, build_boxes([], image, None)))

        labels = list(dict.fromkeys(class_names.values())) or _list_class_indices(annotated_images)
        sample_list = self._build_sample_list(annotated_images, labels, skipped_files, splits)
        names = [sample.name for sample in sample_list.samples if sample.file in background_images]
        sample_list.notes.extend(
            format_count_note(names, "images", "have no label file, and so show no object")
        )
        return sample_list


def _match_label_files(files: DatasetFiles) -> AnnotationMatches:
    """Match by Ultralytics' rule first, and the remaining files by similar paths."""
    text_files = dict.fromkeys(files.filter_by_suffix(".txt"))
    if not text_files:
        return {}
    matches: AnnotationMatches = {}
    for image in files.images:
        directory, filename = posixpath.split(image)
        label_filename = f"{filename.rpartition('.')[0]}.txt"
        name = posixpath.join(get_yolo_label_directory(directory), label_filename)
        if name in text_files:
            matches[image] = [name]
    matched_files = {candidates[0] for candidates in matches.values()}
    unmatched_files = [name for name in text_files if name not in matched_files]
    unmatched_images = [image for image in files.images if image not in matches]
    fallback_images = [] if matches else unmatched_images
    return matches | match_annotation_files(unmatched_images, unmatched_files, fallback_images)


def _get_class_names(files: DatasetFiles, configs: list[DataYaml]) -> dict[int, str]:
    """Return the names by class index; none if they are to be the indices that occur."""
    names = next((config.names for config in configs if config.names), None)
    if not names:
        _, lines = read_class_list(files)
        names = dict(enumerate(lines))
    if names or not configs:
        return names
    config = configs[0]
    if not config.class_count:
        raise InputError(f"{config.display_name} has neither `names` nor `nc`: add `names: [...]`")
    # Up to one more than the limit, so that the check of the class count fails.
    return {index: str(index) for index in range(min(config.class_count, MAX_BOX_CLASSES + 1))}


def _list_class_indices(annotated_images: list[AnnotatedImage]) -> list[str]:
    """Return the labels of unnamed classes: from "0" to the highest index that occurs."""
    indices = (int(name) for boxes in collect_boxes(annotated_images) for name in boxes.names)
    return [str(index) for index in range(max(indices, default=0) + 1)]


def _parse_row(row: str, class_names: dict[int, str], has_keypoints: bool) -> Box:
    class_index, *values = map(float, row.replace(",", ".").split())
    if not class_index.is_integer() or not 0 <= class_index < MAX_BOX_CLASSES:
        raise ValueError(f"the class is not an integer below {MAX_BOX_CLASSES:,}")
    if class_names and class_index not in class_names:
        raise ValueError(
            f"the class {class_index:.0f} is not among the {len(class_names)} named, from 0"
        )
    label = class_names.get(int(class_index), f"{class_index:.0f}")
    if len(values) in (4, 5) or (has_keypoints and len(values) > 5):  # the fifth is a confidence
        x, y, width, height = values[:4]
        return label, x - width / 2, y - height / 2, x + width / 2, y + height / 2, False
    if len(values) < 6 or len(values) % 2:
        raise ValueError("expected class, x, y, width and height, or the class and a polygon")
    xs, ys = values[::2], values[1::2]
    return label, min(xs), min(ys), max(xs), max(ys), False


def _parse_boxes(
    files: DatasetFiles, class_names: dict[int, str], has_keypoints: bool, name: str
) -> Boxes:
    boxes = []
    lines = files.read_bytes(name).decode("utf-8-sig").splitlines()
    for row in dict.fromkeys(filter(None, map(str.strip, lines))):
        try:
            boxes.append(_parse_row(row, class_names, has_keypoints))
        except ValueError as error:
            raise ValueError(f"in the row {row[:60]!r}, {str(error)[:100]}") from None
    return build_boxes(boxes, files.get_display_name(name), None, is_normalized=True)
