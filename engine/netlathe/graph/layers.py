"""The module types that a node can be: their serialization, and rebuilding with other tensors."""

from typing import Any

import torch
from torch import Tensor, nn

from netlathe.graph.weighted import ADAPTERS, get_adapter

WeightedLayer = nn.Conv2d | nn.ConvTranspose2d | nn.Linear
BatchNorm = nn.BatchNorm2d | nn.BatchNorm1d


class Constant(nn.Module):
    """A stored tensor, such as a layer scale or a position embedding."""

    def __init__(self, shape: list[int], dtype: str, trainable: bool) -> None:
        super().__init__()
        self.shape = shape
        self.dtype = dtype
        self.trainable = trainable
        self.value = nn.Parameter(torch.zeros(shape, dtype=getattr(torch, dtype)), trainable)

    def forward(self) -> Tensor:
        return self.value

    def select_indices(self, axis: int, indices: Tensor) -> "Constant":
        """Return a new constant with the entries at `indices` along `axis`."""
        value = self.value.detach().index_select(axis, indices.to(self.value.device))
        constant = Constant([*value.shape], self.dtype, self.trainable).to(value.device)
        constant.load_state_dict({"value": value})
        return constant.train(self.training)


# By the `kind` in model.json: the module type, and the constructor arguments that are stored.
_LAYER_KINDS: dict[str, tuple[type[nn.Module], tuple[str, ...]]] = {
    **{adapter.kind: (adapter.module_type, adapter.setting_names) for adapter in ADAPTERS.values()},
    "batch_norm": (nn.BatchNorm2d, ("num_features", "eps")),
    "batch_norm_1d": (nn.BatchNorm1d, ("num_features", "eps")),
    "dropout": (nn.Dropout, ("p",)),
    "constant": (Constant, ("shape", "dtype", "trainable")),
}
_KINDS_BY_TYPE = {module_type: kind for kind, (module_type, _) in _LAYER_KINDS.items()}


def describe_layer(layer: nn.Module) -> tuple[str, dict[str, Any]]:
    """Return the kind and settings from which `build_layer` creates a layer of the same shape."""
    kind = _KINDS_BY_TYPE[type(layer)]
    _, setting_names = _LAYER_KINDS[kind]
    settings = {name: getattr(layer, name) for name in setting_names}
    if "bias" in settings:
        settings["bias"] = settings["bias"] is not None
    return kind, settings


def build_layer(kind: str, settings: dict[str, Any]) -> nn.Module:
    """Return a newly initialized layer of `kind`."""
    module_type, _ = _LAYER_KINDS[kind]
    return module_type(**settings)


def rebuild_layer(layer: nn.Module, state_dict: dict[str, Tensor], **overrides: Any) -> Any:
    """Return a weighted layer or BatchNorm like `layer`, sized for and loaded with `state_dict`.

    `overrides` replaces settings that the tensors' shapes do not imply, such as the stride.
    """
    kind, settings = describe_layer(layer)
    settings |= overrides
    weight = state_dict["weight"]
    if isinstance(layer, WeightedLayer):
        settings |= get_adapter(layer).infer_settings(weight.shape, settings.get("groups", 1))
        settings["bias"] = "bias" in state_dict
    else:
        settings["num_features"] = len(weight)
    new_layer = build_layer(kind, settings).to(weight.device)
    new_layer.load_state_dict(state_dict)
    return new_layer.train(layer.training)


def rebuild_from_filters(
    layer: nn.Module, filters: dict[str, Tensor], groups: int | None = None
) -> Any:
    """Return a weighted layer like `layer` with `filters`, and with `groups` groups if not None."""
    adapter = get_adapter(layer)
    groups = groups or adapter.groups
    overrides = {"groups": groups} if adapter.is_convolution else {}
    return rebuild_layer(layer, adapter.convert_to_state_dict(filters, groups), **overrides)


def call_layer(layer: nn.Module, *inputs: Tensor) -> Tensor:
    """Return `layer(*inputs)`, avoiding a slow cuDNN path.

    For a channels-last depthwise convolution, cuDNN compiles a kernel for each new shape. That is
    amortized in mixed-precision training, but costs seconds in one pass of an analysis or refit.
    """
    if type(layer) is nn.Conv2d and inputs[0].is_cuda and is_depthwise(layer):
        [x] = inputs
        if not x.is_contiguous() and not torch.is_autocast_enabled("cuda"):
            weight = layer.weight.flatten().view(layer.weight.shape)  # with NCHW strides
            return layer._conv_forward(x.contiguous(), weight, layer.bias)
    return layer(*inputs)


def is_depthwise(layer: nn.Module) -> bool:
    """Return True if `layer`, which may be of any type, is a depthwise convolution."""
    return isinstance(layer, WeightedLayer) and get_adapter(layer).is_depthwise


def mixes_channels(layer: nn.Module | None) -> bool:
    """Return True for a weighted layer that is not depthwise: it starts a new channel group."""
    return isinstance(layer, WeightedLayer) and not is_depthwise(layer)


def get_channel_counts(layer: WeightedLayer) -> tuple[int, int]:
    """Return the numbers of input and output channels."""
    adapter = get_adapter(layer)
    return adapter.input_channels, adapter.output_channels
