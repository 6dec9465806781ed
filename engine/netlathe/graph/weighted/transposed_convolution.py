"""The weighted-layer adapter for 2-D transposed convolutions, as in a U-Net's decoder."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from netlathe.graph.shapes import TensorSpec
from netlathe.graph.weighted.convolution import BaseConvolutionAdapter


class TransposedConvolutionAdapter(BaseConvolutionAdapter[nn.ConvTranspose2d]):
    """`nn.ConvTranspose2d`, whose weight is (in, out / groups, kernel height, kernel width)."""

    module_type = nn.ConvTranspose2d
    kind = "conv_transpose"
    setting_names = (*BaseConvolutionAdapter.setting_names, "output_padding")
    aten_operator = "conv_transpose2d"

    @classmethod
    def infer_settings(cls, weight_shape: torch.Size, groups: int) -> dict[str, Any]:
        return {
            "in_channels": weight_shape[0],
            "out_channels": weight_shape[1] * groups,
            "kernel_size": tuple(weight_shape[2:]),
        }

    def count_macs(self, input_spec: TensorSpec, output_spec: TensorSpec) -> int:
        # Each weight is applied once per input position.
        return self.layer.weight.numel() * (input_spec.element_count // self.input_channels)

    def get_filters(self) -> dict[str, Tensor]:
        return _swap_channel_axes(self.layer.state_dict(), self.groups)

    def convert_to_state_dict(
        self, filters: Mapping[str, Tensor], groups: int
    ) -> dict[str, Tensor]:
        return _swap_channel_axes(filters, groups)

    def build_design_matrix(self, inputs: Tensor, positions: Tensor) -> Tensor:
        y, is_valid_y = self._map_taps_to_inputs(0, inputs.shape[2], positions.device)
        x, is_valid_x = self._map_taps_to_inputs(1, inputs.shape[3], positions.device)
        output_y, output_x = torch.unravel_index(positions, (len(y), len(x)))
        image_indices = torch.arange(len(positions), device=positions.device)[:, None, None, None]
        # (images, positions, kernel height, kernel width, channels)
        patches = inputs.permute(0, 2, 3, 1)[image_indices, y[output_y, :, None], x[output_x, None]]
        is_valid = is_valid_y[output_y, :, None] & is_valid_x[output_x, None]
        return (patches * is_valid[..., None]).flatten(2, 3).flatten(0, 1)

    def _map_taps_to_inputs(
        self, axis: int, input_size: int, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """Return each tap's input coordinate along a spatial axis, and whether it has one.

        Both results are (output size, kernel size). They solve
        output = input * stride - padding + tap * dilation for the input.
        """
        layer = self.layer
        stride, padding = layer.stride[axis], int(layer.padding[axis])
        offsets = torch.arange(layer.kernel_size[axis], device=device) * layer.dilation[axis]
        uncropped_size = (input_size - 1) * stride + int(offsets[-1]) + 1
        output_size = uncropped_size - 2 * padding + layer.output_padding[axis]
        strided = torch.arange(output_size, device=device)[:, None] + padding - offsets
        coordinates = (strided // stride).clamp(0, input_size - 1)
        return coordinates, coordinates * stride == strided


def _swap_channel_axes(tensors: Mapping[str, Tensor], groups: int) -> dict[str, Tensor]:
    """Convert between the module's layout and the filter layout, in either direction."""
    weight = tensors["weight"].unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    return {**tensors, "weight": weight}
