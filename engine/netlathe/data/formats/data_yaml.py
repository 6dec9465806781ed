"""Find and parse Ultralytics' `data.yaml`. Its `download` script is never run."""

import posixpath
import re
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from ruamel.yaml import YAMLError

from netlathe.data.files import YAML_SUFFIXES, DatasetFiles
from netlathe.errors import InputError
from netlathe.report import SplitName
from netlathe.yaml_io import load_yaml

MAX_YAML_BYTES = 2**20
_STANDARD_NAME = re.compile(r"data(set)?\.ya?ml", re.IGNORECASE)
_DATASET_KEY = re.compile(rb"\bnames\W?\s*:|^\W{0,4}train\W? *:", re.IGNORECASE | re.MULTILINE)
_SPLIT_KEYS: dict[SplitName, tuple[str, ...]] = {
    "train": ("train",),
    "val": ("val", "validation", "valid"),
    "test": ("test",),
}
_NULL_VALUES: tuple[object, ...] = ("", "~", "null", "Null", "NULL", "None", [], {})


@dataclass(frozen=True)
class DataYaml:
    """A parsed `data.yaml`. Paths are as written, with forward slashes."""

    display_name: str
    directory: str  # of the file, relative to the dataset's root
    split_paths: dict[SplitName, list[str]]
    base_path: str  # the key `path`
    names: dict[int, str]  # by class index; empty if the file has no `names`
    class_count: int | None  # the key `nc`
    has_keypoints: bool


def _has_standard_name(name: str) -> bool:
    return bool(_STANDARD_NAME.fullmatch(posixpath.basename(name)))


def find_data_yamls(files: DatasetFiles, is_yolo: bool = False) -> list[DataYaml]:
    """Return the dataset's top-most definitions. Beside YOLO labels, any file name counts."""
    if files.selected_yaml:
        name, content = files.selected_yaml
        return [parse_data_yaml(content, name)]
    candidates = [
        name
        for name in files.filter_by_suffix(*YAML_SUFFIXES)
        if is_yolo or _has_standard_name(name)
    ]
    for _, names in groupby(sorted(candidates, key=_get_depth), _get_depth):
        configs = {
            name: config for name in names if (config := _read_candidate(files, name, is_yolo))
        }
        if configs:
            first, *others = configs.values()
            for other in others:
                if other.names and first.names and other.names != first.names:
                    raise InputError(
                        f"{first.display_name} and {other.display_name} list different "
                        "classes: pass one of the two files as the dataset"
                    )
            standard = [config for name, config in configs.items() if _has_standard_name(name)]
            return standard or list(configs.values())
    return []


def _get_depth(name: str) -> int:
    return name.count("/")


def _read_candidate(files: DatasetFiles, name: str, is_yolo: bool) -> DataYaml | None:
    """Return None for a YAML file with another purpose, such as a training run's `args.yaml`."""
    with files.open_file(name) as file:
        has_key = _DATASET_KEY.search(file.read(MAX_YAML_BYTES).replace(b"\0", b""))
    is_required = is_yolo and _has_standard_name(name)
    if not has_key and not is_required:
        return None
    content = files.read_bytes(name, MAX_YAML_BYTES)
    display_name = files.get_display_name(name)
    if not is_required:
        fields = _load_fields(content, display_name)
        if "names" not in fields and not isinstance(fields.get("train"), str | list):
            return None
    return parse_data_yaml(content, display_name, posixpath.dirname(name))


def _load_fields(content: bytes, display_name: str) -> dict[str, Any]:
    """Return the top-level keys, in lower case, that have a value."""
    try:
        document = load_yaml(content, scalars_as_text=True)
    except YAMLError as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{display_name} is not YAML in UTF-8 ({cause}): correct it") from None
    if not isinstance(document, dict):
        raise InputError(
            f"{display_name} is not a YAML mapping, but {document!r:.60}: write `train: PATH`, "
            "`val: PATH` and `names: [...]`, each with a space after the colon"
        )
    return {
        key.strip().lower(): value for key, value in document.items() if value not in _NULL_VALUES
    }


def parse_data_yaml(content: bytes, display_name: str, directory: str = "") -> DataYaml:
    """Return the parsed file. Raise InputError if it is malformed or defines no dataset."""
    fields = _load_fields(content, display_name)
    split_paths = {
        split: _parse_paths(fields[key], key, display_name)
        for split, keys in _SPLIT_KEYS.items()
        for key in reversed(keys)
        if key in fields
    }
    names = _parse_names(fields["names"], display_name) if "names" in fields else {}
    class_count = _parse_class_count(fields["nc"], display_name) if "nc" in fields else None
    if not (split_paths or names or class_count):
        raise InputError(
            f"{display_name} has none of the keys `train`, `val` and `names`: add them"
        )
    if names and class_count not in (None, len(names)):
        raise InputError(
            f"{display_name} has nc={class_count}, but {len(names)} entries in `names`: "
            "make them agree"
        )
    base_path = fields.get("path", "")
    if not isinstance(base_path, str):
        raise InputError(f"`path` in {display_name} is {base_path!r:.60}: use one directory")
    base_path = base_path.strip().replace("\\", "/")
    has_keypoints = "kpt_shape" in fields
    return DataYaml(
        display_name, directory, split_paths, base_path, names, class_count, has_keypoints
    )


def _parse_paths(value: Any, key: str, display_name: str) -> list[str]:
    paths = value if isinstance(value, list) else [value]
    if not all(isinstance(path, str) and path.strip() for path in paths):
        raise InputError(
            f"`{key}` in {display_name} is {value!r:.60}: use a directory, a .txt list of "
            "images, or a list of those"
        )
    return list(dict.fromkeys(path.strip().replace("\\", "/") for path in paths))


def _parse_names(value: Any, display_name: str) -> dict[int, str]:
    if isinstance(value, list):
        value = {str(index): name for index, name in enumerate(value)}
    if not isinstance(value, dict) or not all(
        re.fullmatch("[0-9]{1,9}", index) and isinstance(name, str) and name.strip()
        for index, name in value.items()
    ):
        raise InputError(
            f"`names` in {display_name} is {value!r:.60}: use a list such as [cat, dog], or "
            "lines such as `0: cat`, with a space after the colon"
        )
    return dict(sorted((int(index), name.strip()) for index, name in value.items()))


def _parse_class_count(value: Any, display_name: str) -> int:
    if not isinstance(value, str) or not re.fullmatch("[0-9]{1,9}", value):
        raise InputError(f"`nc` in {display_name} is {value!r:.60}: use the class count")
    return int(value)
