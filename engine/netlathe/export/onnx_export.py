"""Write a model's files, and check that the ONNX file computes what the network does."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import cast

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram
from torch.utils._pytree import tree_leaves

from netlathe.errors import CandidateError
from netlathe.export.bundle import Bundle, save_bundle
from netlathe.export.runtime import open_session, run_session
from netlathe.graph.capture import are_outputs_close, disable_tracing_overhead, summarize_error
from netlathe.graph.network import Network, Node
from netlathe.model_files import (
    ONNX_FILENAME,
    PROGRAM_FILENAME,
    SCRIPT_FILENAME,
    generate_predict_script,
)
from netlathe.spec import TaskName
from netlathe.surgery.batch_norm import fold_norms
from netlathe.tasks import TASKS

# Far too small to matter, yet a product with one can be a denormal, which is slow on many CPUs.
MIN_WEIGHT_MAGNITUDE = 1e-20


def write_model(bundle: Bundle, images: Tensor, directory: Path) -> None:
    """Write the bundle, the ONNX file, the `torch.export` program and the script."""
    save_bundle(bundle, directory)
    program = export_onnx(bundle, images, directory / ONNX_FILENAME)
    program.example_inputs = None  # they are the user's images
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # local paths, which torch 2.10 and 2.11 always record
    with disable_tracing_overhead():
        torch.export.save(
            program, directory / PROGRAM_FILENAME, extra_files=_build_metadata(bundle)
        )
    (directory / SCRIPT_FILENAME).write_text(generate_predict_script(), encoding="utf-8")


def export_onnx(bundle: Bundle, images: Tensor, path: Path) -> ExportedProgram:
    """`images` are real inputs, two or more, on which the file is compared with the network.

    Returns the program that the file was made from.
    """
    network, images = bundle.network.copy().cpu().eval(), images.cpu().contiguous()
    task = TASKS[cast(TaskName, bundle.task)]
    _memoize_operator_table()
    try:
        with suppress_export_warnings():
            program = torch.export.export(
                task.build_export_module(_prepare_for_inference(network)),
                (images[:2],),
                dynamic_shapes=({0: Dim.DYNAMIC},),
            )
            exported = torch.onnx.export(
                program,
                input_names=["images"],
                output_names=task.output_names,
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    except (torch.onnx.OnnxExporterError, torch._dynamo.exc.UserError, ValueError) as error:
        cause = summarize_error(error.__cause__ or error)
        raise CandidateError(f"PyTorch cannot export the model to ONNX: {cause}") from error
    assert exported is not None
    model = exported.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # the exporter's notes on where each node came from
    for key, value in _build_metadata(bundle).items():
        model.metadata_props.add(key=key, value=value)
    with torch.no_grad():
        expected = tree_leaves(task.build_export_module(network)(images))
    results = run_session(open_session(model.SerializeToString()), images.numpy())
    if not all(map(are_outputs_close, map(torch.from_numpy, results), expected)):
        raise CandidateError("the ONNX file does not give the outputs that PyTorch gives")
    path.write_bytes(task.append_postprocessing(model).SerializeToString())
    return program


@contextmanager
def suppress_export_warnings() -> Iterator[None]:
    """Suppress the exporter's warnings and tracing overhead."""
    # It reports every optional package that it does not find.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), disable_tracing_overhead():
        yield


@cache
def _memoize_operator_table() -> None:
    """The exporter parses the source of 500 operators on every call, which takes most of a second.

    The function is private to PyTorch, so a version without it only exports more slowly.
    """
    with suppress(ImportError, AttributeError):
        from torch.onnx._internal.exporter._registration import onnxscript_apis

        onnxscript_apis.get_torchlib_ops = cache(onnxscript_apis.get_torchlib_ops)


def _prepare_for_inference(network: Network) -> Network:
    folded = fold_norms(network)[0].requires_grad_(False)
    for parameter in folded.parameters():
        parameter.data = parameter.data.contiguous()
        if parameter.is_floating_point():
            parameter.masked_fill_(parameter.abs() < MIN_WEIGHT_MAGNITUDE, 0)
    # On a channels-last tensor, this pooling is exported with a Gather and its index arithmetic.
    means = [
        Node(name, "aten.mean.dim", {"self": node.args["self"], "dim": [-2, -1], "keepdim": True})
        for name, node in folded.nodes.items()
        if node.op == "aten.adaptive_avg_pool2d.default" and set(node.args["output_size"]) == {1}
    ]
    return folded.copy_with_changes(add=means)


def _build_metadata(bundle: Bundle) -> dict[str, str]:
    metadata = {
        "labels": json.dumps(bundle.labels),
        "preprocessing": json.dumps(bundle.preprocessing.get_transform_arguments()),
        "task": bundle.task,
    }
    if bundle.preprocessing.intensity_range:
        metadata["intensity_range"] = json.dumps(bundle.preprocessing.intensity_range)
    return metadata
