"""MobileNetV2's inverted residual block (Sandler, Howard, Zhu, Zhmoginov and Chen, CVPR 2018)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights


class _ConvNorm(nn.Module):
    """A convolution without bias, followed by BatchNorm."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int, stride: int, groups: int
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            kernel_size // 2,
            groups=groups,
            bias=False,
        )
        self.norm = nn.BatchNorm2d(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))

    def fold_norm(self) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of the equivalent convolution in eval mode."""
        state = self.norm.state_dict()
        statistics = state["running_mean"], state["running_var"], self.norm.eps
        return fuse_conv_bn_weights(
            self.conv.weight, None, *statistics, state["weight"], state["bias"]
        )


class InvertedResidual(nn.Module):
    """A 1 x 1 expansion, a depthwise convolution, and a 1 x 1 projection with no activation.

    It has a shortcut if the input and output shapes are equal. With `slices` above 1, inference
    (eval mode, no gradients) computes the expanded channels one slice at a time, so the expanded
    tensor is never materialized: the same output and multiply-adds, with less peak memory.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stride: int = 1,
        expansion: float = 6,
        kernel_size: int = 3,
        slices: int = 1,
    ) -> None:
        super().__init__()
        hidden_channels = round(in_channels * expansion)
        if not 1 <= slices <= hidden_channels:
            raise ValueError(f"slices must be from 1 to {hidden_channels}, not {slices}")
        if kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be odd, not {kernel_size}")
        self.expand = _ConvNorm(in_channels, hidden_channels, 1, 1, 1)
        self.depthwise = _ConvNorm(
            hidden_channels, hidden_channels, kernel_size, stride, hidden_channels
        )
        self.project = _ConvNorm(hidden_channels, out_channels, 1, 1, 1)
        self.has_shortcut = stride == 1 and in_channels == out_channels
        self.slices = slices

    def forward(self, x: Tensor) -> Tensor:
        if self.slices > 1 and not self.training and not torch.is_grad_enabled():
            y = self._run_in_slices(x)
        else:
            y = self.project(F.relu6(self.depthwise(F.relu6(self.expand(x)))))
        return y + x if self.has_shortcut else y

    def _run_in_slices(self, x: Tensor) -> Tensor:
        stride, padding = self.depthwise.conv.stride, self.depthwise.conv.padding
        project_weight, project_bias = self.project.fold_norm()
        # The first axis of each is the hidden channel.
        parameters = (
            *self.expand.fold_norm(),
            *self.depthwise.fold_norm(),
            project_weight.transpose(0, 1),
        )
        slices = zip(*(tensor.tensor_split(self.slices) for tensor in parameters), strict=True)
        output = None
        for expand_weight, expand_bias, depthwise_weight, depthwise_bias, projection in slices:
            y = F.relu6(F.conv2d(x, expand_weight, expand_bias), inplace=True)
            y = F.conv2d(
                y, depthwise_weight, depthwise_bias, stride, padding, groups=len(depthwise_weight)
            )
            y = F.conv2d(F.relu6(y, inplace=True), projection.transpose(0, 1))
            output = y if output is None else output.add_(y)
        assert output is not None
        return output.add_(project_bias[:, None, None])
