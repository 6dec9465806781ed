"""Static int8 quantization of an exported model, with ONNX Runtime."""

import logging
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from netlathe.errors import CandidateError
from netlathe.graph.capture import summarize_error


class _CalibrationReader(CalibrationDataReader):
    def __init__(self, batches: Iterable[np.ndarray]) -> None:
        self._feeds = ({"images": batch} for batch in batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def quantize_onnx(float_path: Path, batches: Iterable[np.ndarray], int8_path: Path) -> None:
    """Write an int8 copy of a model. `batches` of training images calibrate its activations."""
    # `quantize_static` recommends, on the root logger, a preprocessing that the export has done.
    logging.disable(logging.WARNING)
    model = onnx.load(float_path)  # with a path, it would write temporary files in that directory
    try:
        quantize_static(
            model,
            int8_path,
            _CalibrationReader(batches),
            per_channel=True,
            # With all 8 bits, sums saturate on an x86 without VNNI, and scores differ there.
            reduce_range=True,
            activation_type=QuantType.QUInt8,
            nodes_to_exclude=_list_postprocessing_nodes(model.graph),
        )
    except OSError:
        raise
    except Exception as error:  # ONNX Runtime's exceptions have no common base class
        raise CandidateError(
            f"ONNX Runtime cannot quantize the model: {summarize_error(error)}"
        ) from error
    finally:
        logging.disable(logging.NOTSET)


def _list_postprocessing_nodes(graph: onnx.GraphProto) -> list[str]:
    """Return the names of the nodes that no weighted layer depends on.

    They stay float: a detector concatenates coordinates, offsets and logits there, whose ranges
    differ.
    """
    upstream_tensors: set[str] = set()
    node_names = []
    for node in reversed(graph.node):
        if node.op_type in ("Conv", "Gemm", "MatMul") or upstream_tensors.intersection(node.output):
            upstream_tensors.update(node.input)
        else:
            node_names.append(node.name)
    return node_names
