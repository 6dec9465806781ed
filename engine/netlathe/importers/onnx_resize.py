"""ONNX's Resize and Upsample in PyTorch, in every mode.

Resizing an axis is a linear map, and ONNX Runtime returns its matrix when it resizes an identity
matrix. `F.interpolate` is used where it has the same matrices, since it keeps the channels
prunable. Any other mode is a matrix product.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from netlathe.export.runtime import open_session, run_session

COORDINATE_MODE = "coordinate_transformation_mode"
# Pairs of equivalent `F.interpolate` arguments and Resize attributes.
INTERPOLATE_MODES: list[tuple[dict[str, Any], dict[str, Any]]] = [
    ({"mode": "nearest"}, {COORDINATE_MODE: "asymmetric", "nearest_mode": "floor"}),
    *(
        (
            {"mode": f"bi{mode}", "align_corners": coordinates == "align_corners"},
            {"mode": mode, COORDINATE_MODE: coordinates},
        )
        for mode in ("linear", "cubic")
        for coordinates in ("half_pixel", "align_corners")
    ),
]


class _Axis(NamedTuple):
    input_size: int
    output_size: int | None  # either this or `scale` is set
    scale: float | None
    roi: tuple[float, float]


def resize_tensor(x: Tensor, *inputs: Any, opset: int, **attributes: Any) -> Tensor:
    """Return `x` resized as by ONNX's Resize or Upsample with these inputs and attributes."""
    input_names = ("scales",) if opset < 11 else ("roi", "scales", "sizes")
    attributes |= dict(zip(input_names, inputs, strict=False))
    axes = _parse_axes(x, attributes)
    matrices = {}
    for dim, axis in axes.items():
        if opset < 11:
            attributes[COORDINATE_MODE] = "asymmetric"
            attributes["nearest_mode"] = "floor" if (axis.scale or 1) >= 1 else "ceil"
        matrices[dim] = _compute_matrix(axis, attributes)
    resizing_matrices = {
        dim: matrix
        for dim, matrix in matrices.items()
        if not np.array_equal(matrix, np.eye(len(matrix)))
    }
    if x.dim() == 4 and resizing_matrices.keys() <= {2, 3} <= axes.keys():
        arguments = _find_interpolate_arguments([axes[2], axes[3]], [matrices[2], matrices[3]])
        if arguments:
            return F.interpolate(x, **arguments)
    for dim, matrix in resizing_matrices.items():
        x = (x.transpose(dim, -1) @ torch.from_numpy(matrix)).transpose(dim, -1)
    return x


def _parse_axes(x: Tensor, attributes: dict[str, Any]) -> dict[int, _Axis]:
    """Remove the per-axis values from `attributes`, and return them by non-batch dimension."""
    dims = [dim % x.dim() for dim in attributes.pop("axes", range(x.dim()))]
    axis_count = len(dims)
    roi = attributes.pop("roi", None) or [0.0] * axis_count + [1.0] * axis_count
    scales = attributes.pop("scales", None) or [None] * axis_count
    sizes = attributes.pop("sizes", None) or [None] * axis_count
    policy = attributes.pop("keep_aspect_ratio_policy", "stretch")
    if policy != "stretch" and sizes[0]:
        ratios = [size / x.shape[dim] for size, dim in zip(sizes, dims, strict=True)]
        ratio = min(ratios) if policy == "not_larger" else max(ratios)
        sizes = [math.floor(ratio * x.shape[dim] + 0.5) for dim in dims]
        if sizes == [math.floor(ratio * x.shape[dim]) for dim in dims]:
            scales, sizes = [ratio] * axis_count, [None] * axis_count
    return {
        dim: _Axis(x.shape[dim], sizes[i], scales[i], (roi[i], roi[axis_count + i]))
        for i, dim in enumerate(dims)
        if dim > 0
    }


def _compute_matrix(axis: _Axis, attributes: dict[str, Any]) -> np.ndarray:
    """Return the (input size, output size) matrix with which ONNX Runtime resizes `axis`."""
    start, end = axis.roi
    constants = {"roi": np.array([0, 0, 0, start, 1, 1, 1, end], np.float32)}
    if axis.output_size:
        inputs = ["x", "roi", "", "sizes"]
        constants["sizes"] = np.array([1, axis.input_size, 1, axis.output_size], np.int64)
    else:
        inputs = ["x", "roi", "scales"]
        constants["scales"] = np.array([1, 1, 1, axis.scale], np.float32)
    graph = helper.make_graph(
        [helper.make_node("Resize", inputs, ["y"], **attributes)],
        "resize",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, None)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    identity = np.eye(axis.input_size, dtype=np.float32)[None, :, None]
    return run_session(open_session(model.SerializeToString()), identity)[0][0, :, 0]


def _find_interpolate_arguments(
    axes: list[_Axis], matrices: list[np.ndarray]
) -> dict[str, Any] | None:
    """Return the `F.interpolate` arguments that produce these matrices for height and width."""
    sizes = [matrix.shape[1] for matrix in matrices]
    size_argument: dict[str, Any] = {"size": sizes}
    if [math.floor(axis.input_size * (axis.scale or 0)) for axis in axes] == sizes:
        size_argument = {"scale_factor": [axis.scale for axis in axes]}
    for arguments, attributes in INTERPOLATE_MODES:
        pairs = zip(axes, matrices, strict=True)
        if all(np.allclose(_compute_matrix(axis, attributes), m, atol=1e-6) for axis, m in pairs):
            return size_argument | arguments
    return None
