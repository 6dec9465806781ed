"""The interface that each type of weighted layer implements."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn

from netlathe.graph.shapes import TensorSpec

LayerT = TypeVar("LayerT", bound=nn.Conv2d | nn.ConvTranspose2d | nn.Linear)


class LayerAdapter(ABC, Generic[LayerT]):
    """A view of one weighted layer: channel axes, multiply-adds, slicing and design matrix.

    "Filters" are the layer's state dict with each weight in the layout of `nn.Conv2d`:
    (output channels, input channels per group, *kernel). Code that works on filters is
    independent of the layer type.
    """

    module_type: ClassVar[type[nn.Module]]
    kind: ClassVar[str]  # identifies the type in model.json
    setting_names: ClassVar[tuple[str, ...]]  # the constructor arguments that model.json stores
    aten_operator: ClassVar[str | None]  # the operator that capture lowers to this type
    is_convolution: ClassVar[bool]

    def __init__(self, layer: LayerT) -> None:
        self.layer: LayerT = layer

    @classmethod
    @abstractmethod
    def infer_settings(cls, weight_shape: torch.Size, groups: int) -> dict[str, Any]:
        """Return the constructor arguments that the shape of the module's `weight` implies."""

    @property
    @abstractmethod
    def input_channels(self) -> int:
        """The number of input channels or features."""

    @property
    @abstractmethod
    def output_channels(self) -> int:
        """The number of output channels or features."""

    @property
    def groups(self) -> int:
        """The number of convolution groups; 1 for a linear layer."""
        return 1

    @property
    def kernel_size(self) -> tuple[int, ...]:
        """The kernel's height and width; empty for a linear layer."""
        return tuple(self.layer.weight.shape[2:])

    @property
    def is_depthwise(self) -> bool:
        """True if each output channel depends on one of several input channels."""
        return self.groups == self.input_channels > 1

    @abstractmethod
    def get_channel_axis(self, rank: int) -> int:
        """Return the channel axis of an input or output of `rank` axes, the batch included."""

    @abstractmethod
    def build_design_matrix(self, inputs: Tensor, positions: Tensor) -> Tensor:
        """Return the input values that the filters multiply to compute the outputs at `positions`.

        `positions` is (images, positions per image), and indexes the flattened output positions.
        The result is (images * positions per image, kernel taps, input channels).
        """

    def count_macs(self, input_spec: TensorSpec, output_spec: TensorSpec) -> int:
        """Return the multiply-adds per image."""
        weight_count = sum(p.numel() for p in self.layer.parameters() if p.dim() > 1)
        return weight_count * (output_spec.element_count // self.output_channels)

    def get_filters(self) -> dict[str, Tensor]:
        """Return the state dict in the filter layout. Its tensors may share the layer's memory."""
        return self.layer.state_dict()

    def convert_to_state_dict(
        self, filters: Mapping[str, Tensor], groups: int
    ) -> dict[str, Tensor]:
        """Return `filters` in the module's layout, for a layer with `groups` groups."""
        return dict(filters)

    def slice_filters(
        self, output_indices: Tensor | None, input_indices: Tensor | None
    ) -> tuple[dict[str, Tensor], int]:
        """Return the filters for the selected channels, and their number of groups.

        None selects all channels. Indices may repeat, and must select equally many channels of
        each group, except in a depthwise layer, whose groups follow its input channels.
        """
        filters = self.get_filters()
        if output_indices is not None:
            filters = {key: tensor[output_indices] for key, tensor in filters.items()}
        if input_indices is None:
            return filters, self.groups
        if self.is_depthwise:
            return filters, len(input_indices)
        indices_by_group = (input_indices % (self.input_channels // self.groups)).chunk(self.groups)
        for key in filters.keys() - {"bias"}:
            groups = zip(filters[key].chunk(self.groups), indices_by_group, strict=True)
            filters[key] = torch.cat([weight[:, indices] for weight, indices in groups])
        return filters, self.groups
