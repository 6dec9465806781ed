"""The weighted-layer adapters for 2-D convolutions."""

from typing import Any, ClassVar, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netlathe.graph.weighted.base import LayerAdapter
from netlathe.layers import VolterraConv2d

ConvolutionT = TypeVar("ConvolutionT", bound=nn.Conv2d | nn.ConvTranspose2d)


class BaseConvolutionAdapter(LayerAdapter[ConvolutionT]):
    """What ordinary and transposed convolutions have in common."""

    setting_names: ClassVar[tuple[str, ...]] = (
        *("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation"),
        *("groups", "bias"),
    )
    is_convolution = True

    @property
    def input_channels(self) -> int:
        return self.layer.in_channels

    @property
    def output_channels(self) -> int:
        return self.layer.out_channels

    @property
    def groups(self) -> int:
        return self.layer.groups

    def get_channel_axis(self, rank: int) -> int:
        return 1


class ConvolutionAdapter(BaseConvolutionAdapter[nn.Conv2d]):
    """`nn.Conv2d`: ungrouped, grouped or depthwise."""

    module_type: ClassVar[type[nn.Module]] = nn.Conv2d
    kind = "conv"
    aten_operator: ClassVar[str | None] = "conv2d"

    @classmethod
    def infer_settings(cls, weight_shape: torch.Size, groups: int) -> dict[str, Any]:
        return {
            "out_channels": weight_shape[0],
            "in_channels": weight_shape[1] * groups,
            "kernel_size": tuple(weight_shape[2:]),
        }

    def build_design_matrix(self, inputs: Tensor, positions: Tensor) -> Tensor:
        kernel_height, kernel_width = self.layer.kernel_size
        stride_y, stride_x = self.layer.stride
        dilation_y, dilation_x = self.layer.dilation
        padding = self.layer._reversed_padding_repeated_twice
        padded = (F.pad(inputs, padding) if any(padding) else inputs).permute(0, 2, 3, 1)
        output_width = (padded.shape[2] - dilation_x * (kernel_width - 1) - 1) // stride_x + 1
        taps = torch.arange(kernel_height * kernel_width, device=positions.device)
        y = (positions // output_width * stride_y)[..., None] + taps // kernel_width * dilation_y
        x = (positions % output_width * stride_x)[..., None] + taps % kernel_width * dilation_x
        image_indices = torch.arange(len(positions), device=positions.device)[:, None, None]
        return padded[image_indices, y, x].flatten(0, 1)


class VolterraAdapter(ConvolutionAdapter):
    """`VolterraConv2d`. Its filters include `quadratic`; its design matrix is the linear term's."""

    module_type = VolterraConv2d
    kind = "volterra"
    aten_operator = None
