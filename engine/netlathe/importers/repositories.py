"""Import a model as timm or transformers saves it: `config.json` and a weights file.

Neither library's loader is used: a config can make them download other files or run code, and
they initialize missing weights randomly.
"""

import inspect
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from netlathe.errors import InputError
from netlathe.importers import transformers_configs
from netlathe.importers.architecture import Architecture, ModuleBuilder, parse_preprocessing
from netlathe.importers.checkpoints import load_checkpoint
from netlathe.model_files import PACK_HINT

CONFIG_FILENAME = "config.json"
_WEIGHTS_FILENAMES = ("model.safetensors", "pytorch_model.bin")

FileFetcher = Callable[[str], Path | None]  # returns the local path of a filename, if it exists


def resolve_repository_model(name: str, fetch_file: FileFetcher) -> Architecture:
    """Return the architecture of a hub repository or a directory, called `name` in errors."""
    config = _read_json(CONFIG_FILENAME, fetch_file)
    try:
        if "architecture" in config:
            build_module = _make_timm_builder(config)
            settings = config.get("pretrained_cfg", config)
        elif "model_type" in config:
            processor_config = _read_json("preprocessor_config.json", fetch_file)
            build_module = transformers_configs.make_module_builder(config, processor_config)
            settings = transformers_configs.convert_processor_config(config, processor_config)
        else:
            raise InputError(
                f"{name} has no {CONFIG_FILENAME} of timm or transformers: {PACK_HINT}"
            )
        preprocessing = parse_preprocessing(settings)
        labels = _read_labels(config)
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(
            f"the configuration of {name} is invalid ({error!r}): save the model again"
        ) from error
    is_multilabel = config.get("problem_type") == "multi_label_classification"
    task = "multilabel" if is_multilabel else "classification"
    load_pretrained = partial(_load_pretrained_module, name, fetch_file, build_module)
    return Architecture(load_pretrained, build_module, preprocessing, labels, task)


def _read_json(filename: str, fetch_file: FileFetcher) -> dict[str, Any]:
    path = fetch_file(filename)
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig"))) if path else {}
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{filename} is not a JSON object ({error}): save the model again"
        ) from error


def _load_pretrained_module(
    name: str, fetch_file: FileFetcher, build_module: ModuleBuilder
) -> nn.Module:
    for filename in _WEIGHTS_FILENAMES:
        if path := fetch_file(filename):
            return load_checkpoint(path, build_module)
    raise InputError(
        f"{name} has no {' or '.join(_WEIGHTS_FILENAMES)}: save its weights in the directory of "
        f"{CONFIG_FILENAME}"
    )


def _make_timm_builder(config: dict[str, Any]) -> ModuleBuilder:
    import timm

    name = config["architecture"]
    model_args = dict(config.get("model_args") or {})
    if name not in timm.list_models():
        raise InputError(f"timm has no architecture {name!r}: upgrade timm, or {PACK_HINT}")
    loader_parameters = inspect.signature(timm.create_model).parameters
    for key, value in model_args.items():
        if key in loader_parameters or key.startswith("pretrained") or isinstance(value, dict):
            raise InputError(
                f"{CONFIG_FILENAME} sets model_args.{key}, which netlathe does not support: "
                f"{PACK_HINT}"
            )
    model_args.setdefault("in_chans", config.get("pretrained_cfg", {}).get("input_size", [3])[0])
    if config.get("global_pool"):
        model_args.setdefault("global_pool", config["global_pool"])
    create_model = partial(timm.create_model, name, **model_args)
    return lambda class_count: create_model(num_classes=class_count)


def _read_labels(config: dict[str, Any]) -> list[str] | None:
    """Return the labels in output order, or None if they are missing or only placeholders."""
    id2label = config.get("id2label") or {}
    labels = config.get("label_names") or [id2label[key] for key in sorted(id2label, key=int)]
    placeholders = [f"LABEL_{index}" for index in range(len(labels))]
    return None if labels == placeholders else [str(label) for label in labels]
