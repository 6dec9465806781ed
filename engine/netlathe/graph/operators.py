"""The allowlist of tensor operators. A graph, and therefore a bundle, can call no others."""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor

from netlathe.errors import InputError

# How an operator treats channels. An "opaque" operator runs unchanged, and pins its inputs.
OperatorRole = Literal[
    "elementwise",
    "spatial",
    "pad",
    "single_axis",  # channels are independent unless the axis is the channel axis
    "mean_reduction",  # the result's scale does not depend on the number of channels
    "sum_reduction",
    "norm",  # has constants with one value per channel
    "flatten",
    "spatial_reshape",  # changes only the axes after the channel axis
    "expand",
    "permute",
    "cat",
    "chunk",
    "opaque",
]

BILINEAR_OPERATOR = "aten.upsample_bilinear2d.vec"
POOL_OPERATORS = {"aten.max_pool2d.default", "aten.avg_pool2d.default"}

_ATEN_NAMES_BY_ROLE: dict[OperatorRole, str] = {
    # In addition to all that PyTorch tags as pointwise.
    "elementwise": """
        alias celu clone contiguous detach elu expand_as gelu hardsigmoid hardswish hardtanh
        leaky_relu log_sigmoid mish relu6 selu softplus square to type_as where
    """,
    "spatial": """
        adaptive_avg_pool2d adaptive_max_pool2d avg_pool2d max_pool2d upsample_bicubic2d
        upsample_bilinear2d upsample_nearest2d
    """,
    "pad": "pad",
    "single_axis": "log_softmax slice softmax",
    "mean_reduction": "amax amin mean std var",
    "sum_reduction": "linalg_vector_norm sum",
    "norm": "group_norm instance_norm layer_norm prelu rms_norm",
    "flatten": "flatten",
    "spatial_reshape": "squeeze unsqueeze",
    "expand": "expand",
    "permute": "permute transpose",
    "cat": "cat concat",
    "chunk": "chunk",
    "opaque": """
        adaptive_avg_pool1d addmm avg_pool1d baddbmm bmm channel_shuffle col2im conv1d conv2d
        conv_transpose2d cumsum einsum flip gather glu im2col index index_select linear matmul max
        min mm movedim narrow ones_like pixel_shuffle pixel_unshuffle repeat repeat_interleave
        reshape reshape_as roll scaled_dot_product_attention select split split_with_sizes stack
        sym_size t tensor_split unbind unflatten unfold var_mean view view_as zeros_like
    """,
}
_ATEN_ROLES = {name: role for role, names in _ATEN_NAMES_BY_ROLE.items() for name in names.split()}


def _reshape_maps(self: Tensor, shape: list[int]) -> Tensor:
    return self.reshape(self.shape[0], self.shape[1], *shape)


def _wrap_binary_operator(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda self, other: function(self, other)


_PYTHON_OPERATORS: dict[str, tuple[Callable[..., Any], OperatorRole]] = {
    "reshape_maps": (_reshape_maps, "spatial_reshape"),
    # Indexing a tuple of results, and arithmetic on the batch size.
    **{
        name: (_wrap_binary_operator(getattr(operator, name)), "opaque")
        for name in ("getitem", "add", "sub", "mul", "floordiv")
    },
}


@cache
def resolve_operator(op: str) -> tuple[Callable[..., Any], OperatorRole]:
    """Return an operator's function, which takes keyword arguments, and its role."""
    if op in _PYTHON_OPERATORS:
        return _PYTHON_OPERATORS[op]
    namespace, name, overload = [*op.split("."), "", ""][:3]
    function = getattr(getattr(torch.ops.aten, name, None), overload, None)
    if namespace == "aten" and isinstance(function, torch._ops.OpOverload):
        is_functional = not function._schema.is_mutable
        if is_functional and name in _ATEN_ROLES:
            return function, _ATEN_ROLES[name]
        if is_functional and torch.Tag.pointwise in function.tags:
            return function, "elementwise"
    raise InputError(
        f"the model uses the operator {op!r}, which netlathe cannot run: replace it with "
        "standard tensor operators, or choose another model"
    )
