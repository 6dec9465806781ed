"""Read a transformers classifier's architecture and preprocessing from its two JSON configs."""

from typing import Any

from torch import nn

from netlathe.errors import InputError
from netlathe.importers.architecture import ModuleBuilder
from netlathe.model_files import PACK_HINT

# These are built from their config alone. Other types can name further models to download.
SUPPORTED_MODEL_TYPES = (
    "bit",
    "convnext",
    "convnextv2",
    "efficientnet",
    "focalnet",
    "hgnet_v2",
    "mobilenet_v1",
    "mobilenet_v2",
    "mobilevit",
    "mobilevitv2",
    "poolformer",
    "regnet",
    "resnet",
)
_NON_ARCHITECTURE_KEYS = {"id2label", "label2id", "dtype", "problem_type", "return_dict"}
_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_CONVNEXT_MIN_SQUASH_SIZE = 384  # from this size, its processor resizes without a crop


def make_module_builder(config: dict[str, Any], processor: dict[str, Any]) -> ModuleBuilder:
    """Return a function that builds the architecture of `config` with random weights."""
    model_type = config["model_type"]
    if model_type not in SUPPORTED_MODEL_TYPES:
        raise InputError(
            f"netlathe does not build transformers models of type {model_type!r}: choose one of "
            f"{', '.join(SUPPORTED_MODEL_TYPES)}, or {PACK_HINT}"
        )
    try:
        from transformers import AutoConfig, AutoModelForImageClassification
    except ImportError as error:
        raise InputError(
            "this model requires the transformers package: pip install 'netlathe[transformers]'"
        ) from error
    # Other keys, such as `auto_map` and `attn_implementation`, can name code to download.
    public_keys = {key for key in vars(AutoConfig.for_model(model_type)) if not key.startswith("_")}
    settings = {key: config[key] for key in public_keys - _NON_ARCHITECTURE_KEYS if key in config}

    def build_module(class_count: int) -> nn.Module:
        model_config = AutoConfig.for_model(model_type, **settings, num_labels=class_count)
        module = AutoModelForImageClassification.from_config(model_config, trust_remote_code=False)
        if processor.get("do_flip_channel_order"):  # it was trained on BGR
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].flip(1))
        return module

    return build_module


def convert_processor_config(config: dict[str, Any], processor: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of an image processor's config under timm's names."""
    if not processor:
        return {}
    settings = _convert_resize_settings(processor, config.get("num_channels", 3))
    settings |= _convert_normalization_settings(processor)
    return settings | {"interpolation": _PILLOW_FILTERS.get(processor.get("resample", -1))}


def _convert_resize_settings(processor: dict[str, Any], channel_count: int) -> dict[str, Any]:
    if not (size := processor.get("size")):
        return {}
    resized_shape = output_shape = _parse_size(size)
    is_squashed = isinstance(size, dict) and "height" in size
    if processor.get("do_center_crop") and processor.get("crop_size"):
        output_shape = _parse_size(processor["crop_size"])
    crop_fraction = output_shape[0] / resized_shape[0]
    if processor.get("crop_pct"):  # `size` is then the size after the crop
        output_shape = resized_shape
        is_squashed = (
            not processor.get("do_center_crop") and output_shape[0] >= _CONVNEXT_MIN_SQUASH_SIZE
        )
        crop_fraction = 1 if is_squashed else processor["crop_pct"]
    return {
        "input_size": (channel_count, *output_shape),
        "crop_pct": crop_fraction,
        "crop_mode": "squash" if is_squashed else "center",
    }


def _parse_size(size: int | dict[str, int]) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    if "height" in size:
        return size["height"], size["width"]
    return _parse_size(size["shortest_edge"])


def _convert_normalization_settings(processor: dict[str, Any]) -> dict[str, Any]:
    """Return the rescaling and normalization as one `mean` and `std` for pixels in 0..1."""
    gain = 255 * (processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", 1) else 1)
    mean = _wrap_scalar(processor.get("image_mean", 0))
    std = _wrap_scalar(processor.get("image_std", 1))
    # EfficientNet's processor divides by `std` twice.
    second_divisors = std if processor.get("include_top") else [1] * len(std)
    if not processor.get("do_normalize", True):
        mean = [0]
        std = [1] * len(std)
    offset = bool(processor.get("rescale_offset"))
    return {
        "mean": [(value + offset) / gain for value in mean],
        "std": [
            value * divisor / gain for value, divisor in zip(std, second_divisors, strict=True)
        ],
    }


def _wrap_scalar(values: float | list[float]) -> list[float]:
    return values if isinstance(values, list) else [values]
