"""The subsets of a Hugging Face dataset, as the `configs` in its card (`README.md`) define them."""

import posixpath
import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError
from ruamel.yaml import YAMLError

from netlathe.data.files import SubsetFiles
from netlathe.data.name_lists import format_name_list
from netlathe.errors import InputError, format_validation_error
from netlathe.yaml_io import load_yaml

CARD_FILENAME = "README.md"
MAX_CARD_BYTES = 2**24
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\n---", re.DOTALL)


def _wrap_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _normalize_data_files(value: Any) -> Any:
    if isinstance(value, dict):
        return [{"split": split, "path": path} for split, path in value.items()]
    if not isinstance(entries := _wrap_in_list(value), list):
        return value
    return [{"path": entry} if isinstance(entry, str) else entry for entry in entries]


class _DataFiles(BaseModel):
    split: str | None = None
    path: Annotated[list[str], BeforeValidator(_wrap_in_list)]


class _Config(BaseModel):
    config_name: str = "default"
    default: bool = False
    data_dir: str = ""
    data_files: Annotated[list[_DataFiles], BeforeValidator(_normalize_data_files)] = Field(
        default_factory=lambda: [_DataFiles(path=["**"])]
    )


class _Card(BaseModel):
    configs: list[_Config]


def select_subset(
    card: bytes, filenames: Collection[str], subset: str | None, hint: str
) -> SubsetFiles | None:
    """Return those of `filenames` in `subset` or the default one; None if `card` has no configs."""
    configs = _parse_configs(card.decode("utf-8-sig", errors="replace"))
    if not configs:
        return None
    if subset:
        selected = [config for config in configs if config.config_name == subset]
    else:
        selected = [config for config in configs if config.default]
        selected = selected or [config for config in configs if config.config_name == "default"]
        if not any(_match_files(config, filenames) for config in selected):
            # A local copy may hold one subset only.
            selected = [config for config in configs if _match_files(config, filenames)] or selected
    if len(selected) != 1:
        names = format_name_list([config.config_name for config in configs])
        problem = f"has no subset {subset!r}, only" if subset else "has the subsets"
        raise InputError(f"the dataset's {CARD_FILENAME} {problem} {names}: {hint}")
    return _match_files(selected[0], filenames)


def _parse_configs(card: str) -> list[_Config]:
    front_matter = _FRONT_MATTER.match(card)
    if not front_matter or not re.search(r"^configs *:", front_matter[1], re.MULTILINE):
        return []
    try:
        document = load_yaml(front_matter[1], scalars_as_text=True)
        configs = document.get("configs") if isinstance(document, dict) else None
        # Older cards list only the subsets' names.
        if not configs or all(isinstance(config, str) for config in configs):
            return []
        return _Card(configs=configs).configs
    except (YAMLError, ValidationError) as error:
        cause = format_validation_error(error) if isinstance(error, ValidationError) else str(error)
        raise InputError(
            f"cannot read `configs` in the dataset's {CARD_FILENAME} "
            f"({' '.join(cause.split())[:200]}): correct it"
        ) from None


def _match_files(config: _Config, filenames: Collection[str]) -> SubsetFiles:
    matches: SubsetFiles = {}
    for entry in config.data_files:
        for path in entry.path:
            pattern = posixpath.normpath(posixpath.join(config.data_dir, path))
            matches |= {name: entry.split for name in filenames if _match_glob(name, pattern)}
    return dict(sorted(matches.items()))


def _match_glob(name: str, pattern: str) -> bool:
    """`*` stays within one directory, and `**` spans any number of them."""
    if "**" in pattern:
        return fnmatchcase(name, pattern) or fnmatchcase(name, pattern.replace("**/", ""))
    return name.count("/") == pattern.count("/") and fnmatchcase(name, pattern)
