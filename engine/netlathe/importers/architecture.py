"""The description of a model that is available before its weights are loaded."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from torch import nn

from netlathe.data.preprocessing import Preprocessing
from netlathe.errors import InputError, format_validation_error

ModuleBuilder = Callable[[int], nn.Module]  # takes the class count


@dataclass(frozen=True)
class Architecture:
    """The constructors of a named model, with its preprocessing, labels and task."""

    load_pretrained: Callable[[], nn.Module]
    build_untrained: ModuleBuilder
    preprocessing: Preprocessing
    labels: list[str] | None = None  # of the pretrained weights
    task: str = "classification"
    variants: tuple[ModuleBuilder, ...] = ()  # other layer widths that its checkpoints may have


def parse_preprocessing(config: Mapping[str, Any]) -> Preprocessing:
    """Return the preprocessing of a timm-style config. Missing fields stay marked as assumed."""
    settings = {
        key: config[key] for key in Preprocessing.model_fields if config.get(key) is not None
    }
    if "crop_pct" in settings:
        settings.setdefault("crop_mode", "center")
    try:
        return Preprocessing(**settings)
    except ValidationError as error:
        raise InputError(
            f"the model's preprocessing is not supported ({format_validation_error(error)}): "
            "choose a model for grayscale or RGB images"
        ) from None
