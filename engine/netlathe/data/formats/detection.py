"""Select a dataset's format among those that the registered readers detect."""

from contextlib import suppress
from dataclasses import replace
from posixpath import dirname

from netlathe.data.annotation_kind import AnnotationKind
from netlathe.data.files import DatasetFiles
from netlathe.data.formats.annotation_matching import (
    classify_directory,
    normalize_directory_tokens,
)
from netlathe.data.formats.annotations import AnnotationReader
from netlathe.data.formats.base import FormatReader
from netlathe.data.formats.classification import ClassificationReader
from netlathe.data.formats.data_yaml import find_data_yamls
from netlathe.data.formats.image_folder import read_class_directories
from netlathe.data.formats.manifest_selection import select_manifests
from netlathe.data.formats.manifests import ManifestSet
from netlathe.data.formats.registry import ANNOTATION_READERS, CONTAINER_READERS
from netlathe.data.formats.tables import TableLimitError
from netlathe.data.formats.unsupported import check_no_unsupported_geometry
from netlathe.data.formats.yolo import YoloReader
from netlathe.data.samples import TOLERATED_ERROR_COUNT, DatasetOptions
from netlathe.errors import InputError

# The reader of masks or boxes to use, if any, and notes on annotations that are not used.
_Selection = tuple[AnnotationReader | None, list[str]]


def select_reader(files: DatasetFiles, options: DatasetOptions) -> FormatReader:
    """Return the reader for `files`. Raise InputError if they are ambiguous or lack the task."""
    notes: list[str] = []
    if not files.selected_manifest:
        for reader_class in CONTAINER_READERS:
            if container_reader := reader_class.detect_format(files, options):
                return container_reader
        annotation_reader, notes = _select_annotation_reader(files, options)
        if annotation_reader:
            return annotation_reader
    return replace(ClassificationReader.detect_format(files, options), notes=notes)


def _select_annotation_reader(files: DatasetFiles, options: DatasetOptions) -> _Selection:
    readers, images = _detect_annotation_formats(files, options)
    requests_labels = bool(options.label_column or (options.task and not options.spatial_kind))
    yolo_reader = next((reader for reader in readers if isinstance(reader, YoloReader)), None)
    if yolo_reader and not requests_labels and find_data_yamls(files, is_yolo=True):
        # A data.yaml declares the format, however few of the images have a label file.
        readers = [
            reader
            for reader in readers
            if reader is yolo_reader or reader.annotation_kind is not AnnotationKind.BOXES
        ]
        if len(readers) == 1 and options.annotation_kind is not AnnotationKind.MASK:
            return yolo_reader, []
    selected_reader, notes = _resolve_competing_formats(readers, images, files, options)
    if not selected_reader and not requests_labels:
        _check_no_unreadable_annotations(readers, files)
    return selected_reader, notes


def _detect_annotation_formats(
    files: DatasetFiles, options: DatasetOptions
) -> tuple[list[AnnotationReader], list[str]]:
    """Return the readers, by descending image count, and the images that are not masks."""
    readers = []
    for reader_class in ANNOTATION_READERS:
        if files.images and (reader := reader_class.detect_format(files, options)):
            readers.append(reader)
            if reader.mask_files:  # which would otherwise match their images' box files too
                images = [name for name in files.images if name not in reader.mask_files]
                files = replace(files, images=images)
    return sorted(readers, key=lambda reader: -len(reader.annotated_images)), files.images


def _resolve_competing_formats(
    readers: list[AnnotationReader], images: list[str], files: DatasetFiles, options: DatasetOptions
) -> _Selection:
    """Decide among masks, boxes, and the labels of class directories or manifests."""
    if kind := options.spatial_kind:
        return next((reader for reader in readers if reader.annotation_kind is kind), None), []
    if not readers:
        return None, []
    # Competition datasets omit the annotations of the test split.
    image_count = sum(files.infer_split(dirname(image)) != "test" for image in images)
    directories = _list_class_directories(files)
    manifests = ManifestSet(files, options)
    has_classes = bool(directories) and not any(map(_is_generic_image_directory, directories))
    # Ignore a few annotation files among class directories, or next to a manifest.
    if has_classes or manifests.parsed or options.label_column:
        readers = _filter_by_coverage(readers, image_count / 2)
    elif directories or len(readers[0].annotated_images) > TOLERATED_ERROR_COUNT:
        readers = _filter_by_coverage(readers, min(TOLERATED_ERROR_COUNT, image_count / 2))
    if not readers:
        return None, []

    best_reader = readers[0]
    description = best_reader.description
    task = best_reader.annotation_kind.task
    uses_directories = has_classes and (best_reader.is_beside_images or options.task)
    if uses_directories or _has_manifest_labels(manifests, bool(directories), best_reader):
        return None, [f"The images also have {description}: to use those, set task to {task}."]
    if options.task and not manifests.parsed:
        raise InputError(
            f"the task is {options.task}, but the images have {description} and no class labels: "
            f"set task to {task}, or unset it"
        )
    if options.task or options.label_column:
        return None, []
    if len({reader.annotation_kind for reader in readers}) > 1:
        raise InputError(
            "the dataset has both masks and boxes: set task to segmentation or detection"
        )
    return best_reader, []


def _filter_by_coverage(
    readers: list[AnnotationReader], threshold: float
) -> list[AnnotationReader]:
    return [reader for reader in readers if len(reader.annotated_images) > threshold]


def _check_no_unreadable_annotations(readers: list[AnnotationReader], files: DatasetFiles) -> None:
    for reader in readers:
        if reader.error:
            raise reader.error
    readable_files = {name for reader in readers for name in reader.annotation_files}
    check_no_unsupported_geometry(files, readable_files)


def _list_class_directories(files: DatasetFiles) -> list[str]:
    """Return the names of the class directories, or none if there are fewer than two."""
    with suppress(InputError):
        if len(labels := read_class_directories(files).labels) > 1:
            return labels
    return []


def _is_generic_image_directory(name: str) -> bool:
    return classify_directory(name) == "images" and not normalize_directory_tokens(name)


def _has_manifest_labels(
    manifests: ManifestSet, has_class_directories: bool, reader: AnnotationReader
) -> bool:
    """Return True if manifests unambiguously label over half as many images as `reader` covers."""
    try:
        selection = select_manifests(manifests, has_class_directories)
    except TableLimitError:
        raise
    except InputError:
        return False
    labeled_images: set[str] = set()
    for name, label_columns in selection.items():
        if label_columns.is_certain:
            labeled_images.update(manifests.parsed[name].images)
    return 2 * len(labeled_images) > len(reader.annotated_images)
