"""The ImageFolder layout, with one directory per class: `[prefix/][split/]class/image`."""

import unicodedata
from collections import defaultdict

from netlathe.data.file_names import has_usable_splits, parse_split_name
from netlathe.data.files import DatasetFiles, escape_filename
from netlathe.data.samples import SampleList, SampleRecord, format_count_note
from netlathe.errors import InputError

_LAYOUT_HINT = "put the images in one directory per class, or add a manifest of their labels"

_PathParts = tuple[str, ...]


def read_class_directories(files: DatasetFiles) -> SampleList:
    """Return the images, each labeled with the name of its class directory."""
    paths, depth = _skip_enclosing_directories([tuple(name.split("/")) for name in files.images])
    # A directory of images named "train" is a class; a directory of directories is a split.
    top_names = {parts[depth] for parts in paths if len(parts) > depth + 2}
    has_splits = has_usable_splits(
        {parse_split_name(name, use_aliases=False) for name in top_names}
    )
    if not has_splits:
        _check_no_unknown_splits([parts[depth:] for parts in paths])
    samples = []
    unlabeled_names = []
    for parts in paths:
        name = escape_filename("/".join(parts[depth:]))
        name_parts = name.split("/")
        split = parse_split_name(name_parts[0]) if has_splits else "train"
        directories = name_parts[1:-1] if has_splits else name_parts[:-1]
        # `train.zip` may have been unpacked to `train/train/`.
        if has_splits and len(directories) > 1 and directories[0] == name_parts[0]:
            directories = directories[1:]
        if split and directories:
            # macOS stores names in NFD, which must not turn one class into two.
            label = unicodedata.normalize("NFC", directories[0])
            samples.append(SampleRecord(files.file_root, "/".join(parts), name, (label,), split))
        else:
            unlabeled_names.append(name)
    if not samples:
        raise InputError(f"no image is in a class directory: {_LAYOUT_HINT}")
    _check_labels_are_not_splits({sample.labels[0] for sample in samples})
    predicate = "are in no class directory of a split, and are not used"
    return SampleList(samples, format_count_note(unlabeled_names, "images", predicate))


def _check_labels_are_not_splits(labels: set[str]) -> None:
    use_aliases = any(parse_split_name(label) == "train" for label in labels)
    splits = {parse_split_name(label, use_aliases) for label in labels}
    if len(splits) > 1 and None not in splits:
        raise InputError(
            f"the directories {sorted(labels)} are splits, not classes: {_LAYOUT_HINT}"
        )


def _check_no_unknown_splits(paths: list[_PathParts]) -> None:
    """Directories with the same subdirectories may be classes, or splits with unknown names."""
    parents_by_child = defaultdict(set)
    for parts in paths:
        if len(parts) > 2:
            parents_by_child[parts[1]].add(parts[0])
    repeated = sorted(child for child, parents in parents_by_child.items() if len(parents) > 1)
    if len(repeated) > 1:
        first_parent, second_parent, *_ = sorted(parents_by_child[repeated[0]])
        raise InputError(
            f"{first_parent!r} and {second_parent!r} both contain directories such as "
            f"{repeated[0]!r}, so it is unclear which are the classes: name the splits train, val "
            "and test, or put each class's images directly in its directory"
        )


def _skip_enclosing_directories(paths: list[_PathParts]) -> tuple[list[_PathParts], int]:
    """Return the depth of the class or split directories, after the paths that reach it."""
    depth = 0
    while True:
        directories = {parts[depth] for parts in paths if len(parts) > depth + 1}
        if len(directories) != 1 or all(len(parts) <= depth + 2 for parts in paths):
            return paths, depth
        paths = [parts for parts in paths if len(parts) > depth + 1]
        depth += 1
