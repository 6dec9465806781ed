"""Resolve the splits of annotated images: by `data.yaml`, annotation file, list or directory."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence

from netlathe.data.annotation_kind import AnnotationKind
from netlathe.data.file_names import SPLIT_ALIASES, SPLIT_WORDS, has_usable_splits, parse_split_name
from netlathe.data.files import DatasetFiles
from netlathe.data.formats.annotation_matching import normalize_stem
from netlathe.data.formats.data_yaml_splits import MAX_LIST_BYTES, YamlSplits, check_unambiguous
from netlathe.data.formats.path_resolver import ImagePathResolver
from netlathe.data.samples import format_count_note
from netlathe.report import SplitName

# Excludes VOC's `cat_train.txt`, which lists every image with an indicator for that class.
_LIST_FILENAME = re.compile(
    rf"(?:autosplit_)?(trainval|{'|'.join(SPLIT_WORDS | SPLIT_ALIASES)})\d*(?:_?list)?\.txt"
)
# VOC has separate lists for each challenge. These are in order of precedence.
_VOC_LIST_DIRECTORIES = {
    AnnotationKind.BOXES: ("imagesets/main/", "imagesets/segmentation/"),
    AnnotationKind.MASK: ("imagesets/segmentation/", "imagesets/main/"),
}


def resolve_image_splits(
    files: DatasetFiles,
    kind: AnnotationKind,
    explicit_splits: Sequence[tuple[str, SplitName | None]],
    yaml_splits: YamlSplits,
) -> tuple[list[list[SplitName]], list[str]]:
    """Return each image's splits, and notes. An image in two splits is deduplicated later.

    `explicit_splits` has each image, with the split that its annotation file defines, if any.
    """
    unassigned_images = [image for image, split in explicit_splits if not split]
    listed_splits = {}
    if unassigned_images and not yaml_splits.is_complete:
        listed_splits = _read_split_lists(files, kind, unassigned_images)
    has_train_list = any("train" in splits for splits in listed_splits.values())
    image_splits: list[list[SplitName]] = []
    for image, explicit_split in explicit_splits:
        if explicit_split:
            inferred_splits = [explicit_split]
        elif has_train_list or image in listed_splits:
            inferred_splits = sorted(listed_splits.get(image, ()))
        else:
            inferred_splits = [files.infer_split(posixpath.dirname(image)) or "train"]
        image_splits.append(yaml_splits.get_splits(image, inferred_splits))
    if not has_usable_splits({split for splits in image_splits for split in splits}):
        image_splits = [["train"]] * len(image_splits)
    unlisted_names = [
        files.get_display_name(image)
        for (image, _), splits in zip(explicit_splits, image_splits, strict=True)
        if not splits
    ]
    notes = format_count_note(unlisted_names, "images", "are in no split's list, and are not used")
    return image_splits, notes


def _find_split_lists(
    files: DatasetFiles, kind: AnnotationKind, images: list[str]
) -> dict[str, SplitName | None]:
    """Return each list file with its split, which is None for `trainval`."""
    image_stems = set(map(normalize_stem, images))  # `test1.txt` may annotate `test1.jpg`
    lists = {}
    for name in files.sidecars:
        match = _LIST_FILENAME.fullmatch(posixpath.basename(name).lower())
        if match and normalize_stem(name) not in image_stems:
            lists[name] = parse_split_name(match[1])
    for directory in _VOC_LIST_DIRECTORIES[kind]:
        if voc_lists := {name: split for name, split in lists.items() if directory in name.lower()}:
            return voc_lists
    return lists


def _read_split_lists(
    files: DatasetFiles, kind: AnnotationKind, images: list[str]
) -> dict[str, set[SplitName]]:
    resolver = ImagePathResolver(images)
    splits_by_image: dict[str, set[SplitName]] = defaultdict(set)
    trainval_images = []
    for name, split in _find_split_lists(files, kind, images).items():
        directory = re.sub(r"(?i)(imagesets/([^/]+/)?)?[^/]*$", "", name, count=1)
        lines = map(str.strip, files.read_text(name, MAX_LIST_BYTES).splitlines())
        for line in filter(None, lines):
            matches = resolver.resolve_path(line, directory, split)
            # A mask's path or a number may follow the image's path.
            matches = matches or resolver.resolve_path(line.split()[0], directory, split)
            check_unambiguous(files, name, line, matches)
            if matches and split:
                splits_by_image[matches[0]].add(split)
            else:
                trainval_images += matches
    for image in trainval_images:
        if not splits_by_image[image] & {"train", "val"}:
            splits_by_image[image].add("train")
    return splits_by_image
