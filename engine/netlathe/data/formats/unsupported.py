"""Detect annotations that have no reader, so that no other labels are used instead."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator

from netlathe.data.file_names import LABEL_FILE_WORDS, OUTPUT_WORDS, extract_words, parse_split_name
from netlathe.data.files import (
    ARRAY_SUFFIXES,
    BINARY_SUFFIXES,
    IMAGE_SUFFIXES,
    PARQUET_MAGIC,
    PARQUET_SUFFIX,
    YAML_SUFFIXES,
    DatasetFiles,
)
from netlathe.data.formats.annotation_matching import MASK_AFFIX, classify_directory, normalize_stem
from netlathe.data.formats.annotations import sample_evenly
from netlathe.data.formats.geometry import identify_geometry_format, make_unsupported_error
from netlathe.data.samples import exceeds_error_limit
from netlathe.errors import InputError

_CLASSIFY_HINT = "set task to classification"
_COORDINATE_ROW = re.compile(r"(?<![\d.])(-?[\d.]{1,24}[ \t,;]{1,4}){3}-?(\d\.)?\d\d")
_IMAGE_NAME = re.compile(f"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})(?![a-z])", re.IGNORECASE)
_LABEL_KEY = re.compile(r'"(labels?|class\w*|categor\w+|choices)"\s*:|<tag\s', re.IGNORECASE)


def check_no_unsupported_geometry(files: DatasetFiles, readable: Collection[str] = ()) -> None:
    """Raise InputError if a file other than those in `readable` holds boxes or masks."""
    per_image, dataset_level = _partition_files(files, set(readable))
    for names in per_image:
        formats = {name: _identify_per_image_format(files, name) for name in sample_evenly(names)}
        matches = [name for name, format_name in formats.items() if format_name]
        if _is_widespread(files, names, matches):
            raise _make_geometry_error(files, matches[0], formats[matches[0]])
    for name in _sample_each_directory(files.parquet):
        from netlathe.data.formats.parquet_schema import check_no_geometry

        is_parquet = files.read_head(name, len(PARQUET_MAGIC)) == PARQUET_MAGIC
        if is_parquet and not extract_words(normalize_stem(name)) & OUTPUT_WORDS:
            check_no_geometry(files.file_root / name, files.get_display_name(name))
    for name in dataset_level:
        head = _read_candidate_head(files, name)
        is_related = _has_label_name(name) or _IMAGE_NAME.search(head)
        if is_related and (format_name := identify_geometry_format(head)):
            raise _make_geometry_error(files, name, format_name)
        is_list = name.lower().endswith(".txt") and (
            _has_label_name(name) or files.infer_split(name)
        )
        if is_list and _IMAGE_NAME.search(head) and _COORDINATE_ROW.search(head):
            raise _make_geometry_error(files, name, "rows of text")


def check_no_unsupported_labels(files: DatasetFiles, directory_classes: Collection[str]) -> None:
    """Raise InputError if a file without a reader seems to give other classes than directories."""
    per_image, dataset_level = _partition_files(files, set(files.tables))
    candidates = [*dataset_level, *_sample_each_directory(files.parquet)]
    label_files = [
        name for name in candidates if _contains_image_labels(files, name, directory_classes)
    ]
    for names in per_image:
        heads = {name: _read_candidate_head(files, name) for name in sample_evenly(names)}
        matches = [
            name
            for name, head in heads.items()
            if _LABEL_KEY.search(head) and _has_other_labels(head, directory_classes)
        ]
        if _is_widespread(files, names, matches):
            label_files += matches
    if label_files:
        raise InputError(
            f"{files.get_display_name(label_files[0])} seems to hold labels, in a format that "
            "netlathe does not read yet: convert them to CSV or JSON Lines. To use the directories "
            f"as classes, {_CLASSIFY_HINT}"
        )


def _partition_files(files: DatasetFiles, excluded: set[str]) -> tuple[list[list[str]], list[str]]:
    """Return the files named after an image, grouped by suffix, and a sample of the others."""
    names = [name for name in files.sidecars + files.tables + files.binary if name not in excluded]
    image_stems = set(map(normalize_stem, files.images)) if names else set()
    per_image = defaultdict(list)
    dataset_level = []
    for name in names:
        if name.lower().endswith(YAML_SUFFIXES):
            continue
        if (
            normalize_stem(name) in image_stems
            or MASK_AFFIX.sub("", normalize_stem(name)) in image_stems
        ):
            per_image[posixpath.splitext(name)[1].lower()].append(name)
        # Label Studio exports to `result.json`.
        elif (
            not extract_words(normalize_stem(name)) & OUTPUT_WORDS
            or normalize_stem(name) == "result"
        ):
            dataset_level.append(name)
    return list(per_image.values()), list(_sample_each_directory(dataset_level))


def _is_widespread(files: DatasetFiles, names: list[str], sample_matches: list[str]) -> bool:
    """Extrapolate from the sample of `names`. A few files among many images are ignored."""
    count = round(len(names) * len(sample_matches) / len(sample_evenly(names)))
    return exceeds_error_limit(count, len(files.images)) or 2 * count > len(files.images)


def _contains_image_labels(
    files: DatasetFiles, name: str, directory_classes: Collection[str]
) -> bool:
    if name.lower().endswith(ARRAY_SUFFIXES):
        return False
    if name.lower().endswith(PARQUET_SUFFIX):
        return (
            _has_label_name(name)
            or "metadata" in extract_words(normalize_stem(name))
            or bool(parse_split_name(normalize_stem(name)))
        )
    if name.lower().endswith(BINARY_SUFFIXES):
        return _has_label_name(name)
    head = _read_candidate_head(files, name)
    has_labels = _has_label_name(name) or _LABEL_KEY.search(head)
    return bool(has_labels and _IMAGE_NAME.search(head)) and _has_other_labels(
        head, directory_classes
    )


def _has_other_labels(text: str, directory_classes: Collection[str]) -> bool:
    """Return False for boxes, which are checked separately, or if a value is a directory's name."""
    values = {value.strip() for value in re.split(r"[\"',;<>\t\n]", text)} | set(text.split())
    return values.isdisjoint(directory_classes) and not identify_geometry_format(text)


def _make_geometry_error(files: DatasetFiles, name: str, format_name: str | None) -> InputError:
    description = f"{files.get_display_name(name)} has boxes or masks as {format_name}"
    hint = "set label_column, or task to classification" if name in files.tables else _CLASSIFY_HINT
    return make_unsupported_error(description, hint)


def _has_label_name(name: str) -> bool:
    return bool(extract_words(posixpath.basename(name)) & LABEL_FILE_WORDS)


def _sample_each_directory(names: list[str]) -> Iterator[str]:
    """Bound the number of files that are opened where a directory has very many."""
    by_directory = defaultdict(list)
    for name in names:
        by_directory[posixpath.dirname(name)].append(name)
    for directory_names in by_directory.values():
        yield from sample_evenly(directory_names)


def _identify_per_image_format(files: DatasetFiles, name: str) -> str | None:
    if name.lower().endswith(BINARY_SUFFIXES):
        is_mask = classify_directory(files.get_directory(name)) == "masks" or MASK_AFFIX.search(
            normalize_stem(name)
        )
        return "arrays" if is_mask else None
    head = files.read_text_head(name)
    if name.lower().endswith((".txt", ".csv", ".tsv")) and _COORDINATE_ROW.search(head[:4096]):
        return "rows of text"
    return identify_geometry_format(head)


def _read_candidate_head(files: DatasetFiles, name: str) -> str:
    """An unreadable file is an error only if its name marks it as labels."""
    if name.lower().endswith(BINARY_SUFFIXES) or not (
        _has_label_name(name) or files.read_head(name, 1)
    ):
        return ""
    return files.read_text_head(name)
