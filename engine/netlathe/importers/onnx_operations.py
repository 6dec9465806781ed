"""ONNX operators as PyTorch calls.

Parameters have ONNX's own names. What was an attribute in an early opset is an input in a later
one, under the same name, so one function takes both. An attribute that is not listed is an error.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from netlathe.importers.onnx_resize import resize_tensor

Ints = list[int]

# Operators whose constant inputs are settings, not weights.
OPERATORS_WITH_SETTINGS = {"Clip", "Pad", "Resize", "Upsample"}
# Operators whose definition depends on the opset, which they take as the argument `opset`.
OPSET_DEPENDENT_OPERATORS = {"LogSoftmax", "Resize", "Softmax", "Upsample"}


def _split_padding(totals: Ints, auto_pad: str) -> Ints:
    smaller = [total // 2 for total in totals]
    larger = [total - total // 2 for total in totals]
    return smaller + larger if auto_pad == "SAME_UPPER" else larger + smaller


def _pad_asymmetric_input(
    x: Tensor,
    kernel_extent: Ints,
    strides: Ints,
    pads: Ints | None,
    auto_pad: str,
    value: float = 0,
) -> tuple[Tensor, Ints]:
    """Return the tensor and the remaining padding: PyTorch's layers only pad symmetrically."""
    pads = pads or [0] * 2 * len(kernel_extent)
    if auto_pad.startswith("SAME"):
        totals = [
            max(extent - (size % stride or stride), 0)
            for size, extent, stride in zip(x.shape[2:], kernel_extent, strides, strict=True)
        ]
        pads = _split_padding(totals, auto_pad)
    before, after = pads[: len(kernel_extent)], pads[len(kernel_extent) :]
    if before == after:
        return x, before
    return _apply_pad(x, [0, 0, *before, 0, 0, *after], value), [0] * len(kernel_extent)


def _apply_pad(
    x: Tensor,
    pads: Ints,
    constant_value: float | list[float] | None = None,
    axes: Ints | None = None,
    *,
    mode: str = "constant",
    value: float = 0,
) -> Tensor:
    axes = [axis % x.dim() for axis in axes or range(x.dim())]
    pairs = {axis: (pads[i], pads[i + len(axes)]) for i, axis in enumerate(axes)}
    first_axis = min([2, *(axis for axis, pair in pairs.items() if any(pair))])
    pad_widths: Ints = []
    for axis in reversed(range(first_axis, x.dim())):
        pad_widths += pairs.get(axis, (0, 0))
    if mode == "constant":
        return F.pad(x, pad_widths, value=_get_scalar(constant_value) or value)
    return F.pad(x, pad_widths, {"edge": "replicate", "wrap": "circular"}.get(mode, mode))


def _get_scalar(value: float | list[float] | None) -> float | None:
    return next(iter(value), None) if isinstance(value, list) else value


def _apply_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    ones = [1] * (x.dim() - 2)
    strides = strides or ones
    dilations = dilations or ones
    kernel_extent = [
        (size - 1) * dilation + 1
        for size, dilation in zip(weight.shape[2:], dilations, strict=True)
    ]
    x, padding = _pad_asymmetric_input(x, kernel_extent, strides, pads, auto_pad)
    convolve = F.conv1d if x.dim() == 3 else F.conv2d
    return convolve(x, weight, bias, strides, padding, dilations, group)


def _apply_conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    strides = strides or [1, 1]
    dilations = dilations or [1, 1]
    pads = pads or [0] * 4
    output_padding = output_padding or [0, 0]
    if auto_pad.startswith("SAME"):
        axes = zip(weight.shape[2:], dilations, output_padding, strides, strict=True)
        totals = [
            max((kernel_size - 1) * dilation + 1 + padding - stride, 0)
            for kernel_size, dilation, padding, stride in axes
        ]
        pads = _split_padding(totals, auto_pad)
    if pads[:2] == pads[2:]:
        return F.conv_transpose2d(
            x, weight, bias, strides, pads[:2], output_padding, group, dilations
        )
    y = F.conv_transpose2d(x, weight, bias, strides, 0, output_padding, group, dilations)
    return y[..., pads[0] : -pads[2] or None, pads[1] : -pads[3] or None]


def _apply_pool(
    x: Tensor,
    *,
    is_max: bool,
    kernel_shape: Ints,
    auto_pad: str = "",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
) -> Tensor:
    strides = strides or [1, 1]
    ceil = bool(ceil_mode)
    pad = partial(
        _pad_asymmetric_input,
        kernel_extent=kernel_shape,
        strides=strides,
        pads=pads,
        auto_pad=auto_pad,
    )
    padded, padding = pad(x, value=-math.inf if is_max else 0)
    if is_max:
        return F.max_pool2d(padded, kernel_shape, strides, padding, dilations or 1, ceil)
    mean = F.avg_pool2d(padded, kernel_shape, strides, padding, ceil, bool(count_include_pad))
    if padded is x or count_include_pad:
        return mean
    valid_mask = pad(torch.ones(1, 1, *x.shape[2:]))[0]
    return mean / F.avg_pool2d(valid_mask, kernel_shape, strides, 0, ceil)


def _apply_gemm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    weight = (weight if transB else weight.T) * alpha
    bias = None if bias is None else (bias * beta).flatten().expand(len(weight))
    return F.linear(x.T if transA else x, weight, bias)


def _apply_matmul(x: Tensor, other: Tensor) -> Tensor:
    is_linear = isinstance(other, torch.nn.Parameter) and other.dim() == 2
    return F.linear(x, other.T) if is_linear else x @ other


def _apply_clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    low, high = _get_scalar(min), _get_scalar(max)
    return x.clamp(low, high) if low is None or high is None else F.hardtanh(x, low, high)


def _apply_hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    is_torch_default = math.isclose(alpha, 1 / 6, rel_tol=1e-5) and beta == 0.5
    return F.hardsigmoid(x) if is_torch_default else F.hardtanh(x * alpha + beta, 0, 1)


def _make_reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply_reduction(
        x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        return function(x, dim=axes or list(range(x.dim())), keepdim=bool(keepdims))

    return apply_reduction


def _apply_reshape(x: Tensor, shape: Ints, *, batch_size: int, allowzero: int = 0) -> Tensor:
    """`shape` is for the file's `batch_size`; its first axis is assumed to scale with it."""
    first_size, *other_sizes = shape
    other_sizes = [size or x.shape[axis] for axis, size in enumerate(other_sizes, 1)]
    if -1 not in other_sizes:
        return x.reshape(-1, *other_sizes)
    return x.reshape(x.shape[0] * max(first_size // batch_size, 1), *other_sizes)


def _apply_squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    return x.squeeze(axes or [axis for axis in range(1, x.dim()) if x.shape[axis] == 1])


def _apply_unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    return reduce(torch.unsqueeze, sorted(axis % (x.dim() + len(axes)) for axis in axes), x)


def _apply_expand(x: Tensor, shape: Ints) -> Tensor:
    pairs = zip(x.shape[1:], shape[1:], strict=True)
    return x.expand(
        -1, *(size if input_size == 1 and size > 1 else -1 for input_size, size in pairs)
    )


def _apply_slice(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    for i, axis in enumerate(axes or range(len(starts))):
        step = steps[i] if steps else 1
        if step == -1 and starts[i] == -1 and ends[i] < -x.shape[axis]:
            x = x.flip(axis)
        else:
            x = torch.ops.aten.slice(x, axis, starts[i], ends[i], step)
    return x


def _apply_split(x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int) -> Any:
    return x.split(split, axis) if split else x.chunk(num_outputs, axis)


def _apply_gather(x: Tensor, indices: Any, *, axis: int = 0) -> Tensor:
    if isinstance(indices, int):
        return x.select(axis, indices)
    index: list[Any] = [slice(None)] * (axis % x.dim())
    return x[(*index, torch.tensor(indices))]


def _apply_softmax(
    function: Callable[[Tensor, int], Tensor], x: Tensor, *, opset: int, axis: int | None = None
) -> Tensor:
    """Before opset 13, it normalizes over `axis` and all later axes together."""
    if opset >= 13:
        return function(x, -1 if axis is None else axis)
    axis = (1 if axis is None else axis) % x.dim()
    if math.prod(x.shape[axis + 1 :]) == 1:
        return function(x, axis)
    return function(x.flatten(axis), axis).unflatten(axis, x.shape[axis:])


def _apply_depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


def _apply_batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    epsilon: float = 1e-5,
    **_: Any,
) -> Tensor:
    return F.batch_norm(x, mean.detach(), var.detach(), scale, bias, eps=epsilon)


def _apply_layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-5, **_: Any
) -> Tensor:
    return F.layer_norm(x, scale.shape, scale, bias, epsilon)


_UNARY_OPERATORS = (
    "Abs",
    "Erf",
    "Exp",
    "Log",
    "Neg",
    "Reciprocal",
    "Relu",
    "Sigmoid",
    "Sqrt",
    "Tanh",
)
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _UNARY_OPERATORS},
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Pow": operator.pow,
    "Sum": lambda *terms: reduce(operator.add, terms),
    "Max": lambda x, other: x.clamp(min=other),
    "Min": lambda x, other: x.clamp(max=other),
    "Clip": _apply_clip,
    "Elu": lambda x, alpha=1.0: F.elu(x, alpha),
    "Gelu": F.gelu,
    "HardSigmoid": _apply_hard_sigmoid,
    "HardSwish": F.hardswish,
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "Mish": F.mish,
    "PRelu": lambda x, slope: F.prelu(x, torch.as_tensor(slope).flatten()),
    "Selu": lambda x, **_: F.selu(x),
    "Softplus": F.softplus,
    "Swish": lambda x, alpha=1.0: F.silu(x),
    "Softmax": partial(_apply_softmax, torch.softmax),
    "LogSoftmax": partial(_apply_softmax, torch.log_softmax),
    "Conv": _apply_conv,
    "ConvTranspose": _apply_conv_transpose,
    "Einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "Gemm": _apply_gemm,
    "MatMul": _apply_matmul,
    "BatchNormalization": _apply_batch_norm,
    "LayerNormalization": _apply_layer_norm,
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: F.instance_norm(
        x, weight=scale, bias=bias, eps=epsilon
    ),
    "MaxPool": partial(_apply_pool, is_max=True),
    "AveragePool": partial(_apply_pool, is_max=False),
    "GlobalAveragePool": lambda x: F.adaptive_avg_pool2d(x, 1),
    "GlobalMaxPool": lambda x: x.amax((2, 3), keepdim=True),
    "ReduceL2": _make_reduction(torch.linalg.vector_norm),
    "ReduceMax": _make_reduction(torch.amax),
    "ReduceMin": _make_reduction(torch.amin),
    "ReduceMean": _make_reduction(torch.mean),
    "ReduceSum": _make_reduction(torch.sum),
    "Concat": lambda *tensors, axis: torch.cat(tensors, axis),
    "DepthToSpace": _apply_depth_to_space,
    "Expand": _apply_expand,
    "Flatten": lambda x, axis=1: (x.flatten(0, axis - 1) if axis > 1 else x).flatten(1),
    "Gather": _apply_gather,
    "Pad": _apply_pad,
    "Reshape": _apply_reshape,
    "Resize": resize_tensor,
    "Upsample": resize_tensor,
    "Slice": _apply_slice,
    "Split": _apply_split,
    "Squeeze": _apply_squeeze,
    "Tile": lambda x, repeats: x.repeat(repeats),
    "Transpose": lambda x, perm: x.permute(perm),
    "Unsqueeze": _apply_unsqueeze,
    # The imported network is float32 throughout, so Cast has no effect.
    **dict.fromkeys(("Cast", "Dropout", "Identity"), lambda x, *_, **__: x),
}
