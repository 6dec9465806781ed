"""Pascal VOC: one XML file of boxes per image, in `Annotations/` or next to the image."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from posixpath import dirname
from typing import Self
from xml.etree import ElementTree

from netlathe.data.files import DatasetFiles, get_directory_prefix
from netlathe.data.formats.annotation_matching import AnnotationMatches, match_annotation_files
from netlathe.data.formats.annotations import normalize_class_name, sample_evenly
from netlathe.data.formats.boxes import (
    Box,
    BoxReader,
    are_beside_images,
    build_boxes,
    collect_boxes,
    read_box_files,
)
from netlathe.data.formats.path_resolver import ImagePathResolver
from netlathe.data.formats.table_labels import check_label_spelling, sort_labels
from netlathe.data.samples import Boxes, DatasetOptions, SampleList, format_count_note
from netlathe.errors import InputError

COORDINATE_TAGS = ("xmin", "ymin", "xmax", "ymax")


@dataclass(frozen=True, kw_only=True)
class VocReader(BoxReader):
    """Reads Pascal VOC XML."""

    description = "Pascal VOC boxes"

    matches: AnnotationMatches

    @classmethod
    def detect_format(cls, files: DatasetFiles, options: DatasetOptions) -> Self | None:
        xml_files = files.filter_by_suffix(".xml")
        heads = map(files.read_head, sample_evenly(xml_files))
        if not any(b"<annotation>" in head or b"<annotation " in head for head in heads):
            return None
        matches = match_annotation_files(files.images, xml_files, files.images)
        matches = matches or _match_by_filename_element(files, xml_files)
        directories = {dirname(candidates[0]) for candidates in matches.values()}
        return cls(
            files,
            options,
            annotated_images=matches,
            annotation_files=[name for name in xml_files if dirname(name) in directories],
            is_beside_images=are_beside_images(matches),
            matches=matches,
        )

    def _read_annotations(self) -> SampleList:
        files = self.files
        xml_files = files.filter_by_suffix(".xml")
        if not self.matches:
            raise InputError(
                f"no XML file, such as {files.get_display_name(xml_files[0])!r}, has an image's "
                "name: name each one after its image"
            )
        parse_file = partial(_parse_boxes, files)
        annotated_images, skipped_files = read_box_files(files, self.matches, parse_file)
        all_boxes = collect_boxes(annotated_images)
        _convert_to_zero_based(all_boxes)
        labels = {label for boxes in all_boxes for label in boxes.names}
        check_label_spelling("the XML", labels)
        sample_list = self._build_sample_list(annotated_images, sort_labels(labels), skipped_files)
        used_files = {candidates[0] for candidates in self.matches.values()}
        unused_names = [
            files.get_display_name(name) for name in xml_files if name not in used_files
        ]
        sample_list.notes.extend(format_count_note(unused_names, "XML files", "belong to no image"))
        return sample_list


def _convert_to_zero_based(all_boxes: list[Boxes]) -> None:
    """Convert VOC's one-based, inclusive coordinates in place.

    A zero or a fraction anywhere shows that the annotation tool did not use that convention.
    """
    coordinate_arrays = [boxes.rows[:, :4] for boxes in all_boxes]
    if any((array == 0).any() or (array % 1).any() for array in coordinate_arrays):
        return
    for array in coordinate_arrays:
        array[:, :2] -= array[:, :2] < array[:, 2:]  # a degenerate box keeps its zero area


def _match_by_filename_element(files: DatasetFiles, xml_files: list[str]) -> AnnotationMatches:
    """Match by `<filename>`. This is the fallback, as it is often stale after files are renamed."""
    resolver = ImagePathResolver(files.images)
    matches: AnnotationMatches = {}
    for name in xml_files:
        with suppress(ValueError, InputError):
            filename = _parse_xml(files, name).findtext("filename", "").strip()
            directory = get_directory_prefix([name])
            images = resolver.resolve_path(filename, directory, files.infer_split(name))
            if len(images) == 1:
                matches.setdefault(images[0], []).append(name)
    return matches


def _parse_xml(files: DatasetFiles, name: str) -> ElementTree.Element:
    content = files.read_bytes(name)
    if b"<!ENTITY" in content.replace(b"\0", b""):  # without zero bytes, UTF-16 matches too
        raise InputError(
            f"{files.get_display_name(name)} declares XML entities: remove its DOCTYPE"
        )
    try:
        root = ElementTree.fromstring(content)
    except (ElementTree.ParseError, LookupError) as error:  # LookupError: an unknown encoding
        raise ValueError(f"not well-formed XML in UTF-8: {error}") from None
    if root.tag != "annotation":
        raise ValueError("the root element is not <annotation>")
    return root


def _parse_number(element: ElementTree.Element, path: str) -> float:
    text = element.findtext(path, "").strip()
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise ValueError(f"<{path}> is {text[:40]!r}, not a number") from None


def _parse_boxes(files: DatasetFiles, name: str) -> Boxes:
    root = _parse_xml(files, name)
    image_size = None
    with suppress(ValueError):
        image_size = _parse_number(root, "size/width"), _parse_number(root, "size/height")
    boxes: list[Box] = []
    for element in root.findall("object"):  # not nested parts, such as a person's hands
        if not (label := normalize_class_name(element.findtext("name", ""))):
            raise ValueError("an <object> has no <name>")
        x1, y1, x2, y2 = (_parse_number(element, f"bndbox/{tag}") for tag in COORDINATE_TAGS)
        is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
        boxes.append((label, x1, y1, x2, y2, is_difficult))
    return build_boxes(boxes, files.get_display_name(name), image_size)
