"""COCO JSON: one file per dataset or per split, which lists the images and their boxes."""

import json
import posixpath
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Annotated, Any, NotRequired, Self

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from netlathe.data.file_names import extract_words
from netlathe.data.files import DatasetFiles, get_directory_prefix
from netlathe.data.formats.annotations import AnnotatedImage, normalize_class_name
from netlathe.data.formats.boxes import MAX_COORDINATE, Box, BoxReader, build_boxes
from netlathe.data.formats.path_resolver import ImagePathResolver
from netlathe.data.formats.table_labels import sort_labels
from netlathe.data.samples import (
    DatasetOptions,
    SampleList,
    check_image_count,
    check_skipped_files,
    format_count_note,
)
from netlathe.errors import InputError
from netlathe.report import LeftOut

MAX_JSON_BYTES = 2**29
HEAD_BYTES = 2**20  # enough to get past the categories, if they come first
MAX_FILES_PER_DIRECTORY = 50  # more indicates another format, with one JSON file per image
_COCO_KEY = re.compile(rb'"(images|annotations)"\s*:\s*\[')
_Coordinate = Annotated[float, Field(gt=-MAX_COORDINATE / 2, lt=MAX_COORDINATE / 2)]


class _Image(TypedDict):
    id: str
    file_name: str
    width: NotRequired[float | None]
    height: NotRequired[float | None]


class _Annotation(TypedDict):
    image_id: str
    category_id: str
    bbox: tuple[_Coordinate, _Coordinate, _Coordinate, _Coordinate]
    iscrowd: NotRequired[bool | None]


class _Category(TypedDict):
    id: str
    name: Annotated[str, Field(min_length=1)]
    supercategory: NotRequired[Any]


@with_config(ConfigDict(coerce_numbers_to_str=True))
class _Document(TypedDict):
    images: Annotated[list[_Image], Field(fail_fast=True)]
    annotations: Annotated[list[_Annotation], Field(fail_fast=True)]
    categories: Annotated[list[_Category], Field(fail_fast=True)]


@dataclass(frozen=True)
class _CocoFile:
    """One JSON file's annotations, matched with the dataset's images."""

    display_name: str
    labels: list[str]
    annotated_images: list[AnnotatedImage]
    missing_images: list[LeftOut]
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class CocoReader(BoxReader):
    """Reads COCO JSON. Detection parses the files, because only they list the images."""

    description = "COCO boxes"

    coco_files: list[_CocoFile]
    parse_errors: list[InputError]

    @classmethod
    def detect_format(cls, files: DatasetFiles, options: DatasetOptions) -> Self | None:
        resolver = ImagePathResolver(files.images)
        coco_files = {}
        parse_errors = []
        blocking_error = None
        for name in _list_candidate_files(files):
            try:
                if document := _parse_document(files, name):
                    check_image_count(len(document["images"]), options.limits)
                    coco_files[name] = _match_document(files, name, document, resolver)
            except InputError as error:
                parse_errors.append(error)
                head = files.read_head(name, HEAD_BYTES)
                if len(head) == HEAD_BYTES or b'"file_name"' in head or b'"bbox"' in head:
                    blocking_error = blocking_error or error
        if not coco_files and not parse_errors:
            return None
        images = {entry.image for file in coco_files.values() for entry in file.annotated_images}
        return cls(
            files,
            options,
            annotated_images=images,
            annotation_files=list(coco_files),
            error=blocking_error,
            coco_files=list(coco_files.values()),
            parse_errors=parse_errors,
        )

    def _read_annotations(self) -> SampleList:
        if self.parse_errors:
            raise self.parse_errors[0]
        used_files = [file for file in self.coco_files if file.annotated_images] or self.coco_files
        annotated_images = [entry for file in used_files for entry in file.annotated_images]
        missing_images = [entry for file in used_files for entry in file.missing_images]
        image_count = len(annotated_images) + len(missing_images)
        hint = "pass a directory that contains both the JSON file and all its images"
        check_skipped_files(missing_images, image_count, "listed images are missing", hint)
        _check_no_overlap(used_files)
        labels = list(dict.fromkeys(label for file in used_files for label in file.labels))
        sample_list = self._build_sample_list(annotated_images, labels, missing_images)
        for file in self.coco_files:
            if file.annotated_images:
                sample_list.notes.extend(file.notes)
            else:
                sample_list.notes.append(f"{file.display_name} names no image in the dataset.")
        return sample_list


def _list_candidate_files(files: DatasetFiles) -> list[str]:
    json_files = files.filter_by_suffix(".json")
    file_counts = Counter(map(posixpath.dirname, json_files))
    names = [
        name
        for name in json_files
        if file_counts[posixpath.dirname(name)] <= MAX_FILES_PER_DIRECTORY
        and _COCO_KEY.search(files.read_head(name, HEAD_BYTES))
    ]
    # Exclude keypoint and caption files, and a combined file next to those of the splits.
    names = [
        name for name in names if "instances" in extract_words(posixpath.basename(name))
    ] or names
    if any(files.infer_split(name) == "train" for name in names):
        names = list(filter(files.infer_split, names))
        names.sort(key=lambda name: files.infer_split(name) != "train")
    return names


def _drop_segmentation(record: dict[str, Any]) -> dict[str, Any]:
    record.pop("segmentation", None)  # about 90% of a file, and so of the memory
    return record


def _parse_document(files: DatasetFiles, name: str) -> _Document | None:
    """Return None for a file without boxes: a list of test images, captions or image labels."""
    try:
        content = json.loads(files.read_bytes(name, MAX_JSON_BYTES), object_hook=_drop_segmentation)
        records = content.get("annotations") if isinstance(content, dict) else None
        if not isinstance(records, list):
            return None
        if not any(isinstance(record, dict) and "bbox" in record for record in records):
            return None
        return TypeAdapter(_Document).validate_python(content)
    except ValidationError as error:
        details = error.errors()[0]
        cause = f"{'.'.join(map(str, details['loc']))}: {details['msg']}"
    except (ValueError, RecursionError) as error:
        cause = str(error)
    raise InputError(
        f"{files.get_display_name(name)} is not COCO JSON in UTF-8 ({cause}): export it again"
    )


def _match_document(
    files: DatasetFiles, name: str, document: _Document, resolver: ImagePathResolver
) -> _CocoFile:
    display_name = files.get_display_name(name)
    split = files.infer_split(name)
    _check_unique_ids(document["categories"], "categories", display_name)
    _check_unique_ids(document["images"], "images", display_name)
    label_by_id = {
        category["id"]: normalize_class_name(category["name"])
        for category in document["categories"]
    }
    boxes_by_image_id = _group_boxes(document, label_by_id, display_name)
    annotated_images = []
    missing_images = []
    image_matches = _resolve_image_paths(files, name, document, resolver)
    for record, matches in zip(document["images"], image_matches, strict=True):
        boxes = boxes_by_image_id.pop(record["id"], [])
        filename = record["file_name"]
        if len(matches) == 1:
            image_size = (record.get("width") or 0, record.get("height") or 0)
            annotation = build_boxes(boxes, filename, image_size)
            annotated_images.append(AnnotatedImage(matches[0], annotation, split))
        else:
            cause = "several images have that name" if matches else "no such image in the dataset"
            missing_images.append(LeftOut(file=filename, reason=f"{display_name}: {cause}"))
    noun = f"image IDs with boxes in {display_name}"
    notes = format_count_note(list(boxes_by_image_id), noun, "are not among its images")
    labels = _select_labels(document, label_by_id)
    return _CocoFile(display_name, labels, annotated_images, missing_images, notes)


def _check_unique_ids(records: list[_Image] | list[_Category], key: str, display_name: str) -> None:
    if len({record["id"] for record in records}) < len(records):
        raise InputError(f"{display_name} has two {key} with the same id: make the ids unique")


def _group_boxes(
    document: _Document, label_by_id: dict[str, str], display_name: str
) -> dict[str, list[Box]]:
    boxes_by_image_id: dict[str, list[Box]] = defaultdict(list)
    for record in document["annotations"]:
        if (label := label_by_id.get(record["category_id"])) is None:
            raise InputError(
                f"{display_name} has a box of the category {record['category_id']!r}, which it "
                "does not list: add it to `categories`"
            )
        x, y, width, height = record["bbox"]
        is_crowd = bool(record.get("iscrowd"))
        boxes_by_image_id[record["image_id"]].append((label, x, y, x + width, y + height, is_crowd))
    return boxes_by_image_id


def _select_labels(document: _Document, label_by_id: dict[str, str]) -> list[str]:
    """Return the labels in ID order, without an unused parent, such as Roboflow's project name."""
    used_ids = {record["category_id"] for record in document["annotations"]}
    parent_by_id = {
        category["id"]: str(category.get("supercategory")) for category in document["categories"]
    }
    parents = set(parent_by_id.values())
    selected_ids = {
        category_id
        for category_id, label in label_by_id.items()
        if category_id in used_ids or label not in parents or label == parent_by_id[category_id]
    }
    return [label_by_id[category_id] for category_id in sort_labels(selected_ids)]


def _resolve_image_paths(
    files: DatasetFiles, name: str, document: _Document, resolver: ImagePathResolver
) -> list[list[str]]:
    """Return each image's matches. If most are in the split's directory, reject other splits'."""
    split = files.infer_split(name)
    directory = get_directory_prefix([name])
    image_matches = [
        resolver.resolve_path(record["file_name"], directory, split)
        for record in document["images"]
    ]
    directory_splits = [
        files.infer_split(posixpath.dirname(matches[0])) if matches else None
        for matches in image_matches
    ]
    if not split or 2 * directory_splits.count(split) <= len(directory_splits):
        return image_matches
    return [
        matches if directory_split in (split, None) else []
        for matches, directory_split in zip(image_matches, directory_splits, strict=True)
    ]


def _check_no_overlap(coco_files: list[_CocoFile]) -> None:
    file_by_image: dict[tuple[str, str | None], str] = {}
    for file in coco_files:
        for entry in file.annotated_images:
            other_name = file_by_image.setdefault((entry.image, entry.split), file.display_name)
            if other_name != file.display_name:
                raise InputError(
                    f"{other_name} and {file.display_name} annotate the same images: keep one"
                )
