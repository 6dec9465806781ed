"""Capture a PyTorch module as a `Network` with `torch.export`, and verify the result."""

import copy
import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.fx import config as fx_config
from torch.utils._pytree import tree_leaves

from netlathe.errors import InputError
from netlathe.graph.lowering import lower_program
from netlathe.graph.network import Network, SourceImplementation
from netlathe.graph.verification import attach_reference

FLOAT32_ROUNDING = 1e-5
MAX_ERROR_LENGTH = 300
_MISMATCH_MESSAGE = (
    "the captured graph does not give the model's outputs: check that its weights are finite, "
    "and that in eval mode it is deterministic and does not assign to a slice in place"
)


@contextmanager
def disable_tracing_overhead() -> Iterator[None]:
    """Disable garbage collection and stack trace recording within the context.

    Tracing allocates many small objects, and each full collection scans all of PyTorch's.
    """
    was_gc_enabled = gc.isenabled()
    # torch 2.10 and 2.11 lack this setting, and ignore it.
    previous_setting = getattr(fx_config, "do_not_emit_stack_traces", False)
    gc.disable()
    fx_config.do_not_emit_stack_traces = True
    try:
        yield
    finally:
        fx_config.do_not_emit_stack_traces = previous_setting
        if was_gc_enabled:
            gc.enable()


def capture_network(
    module: nn.Module, input_shape: Sequence[int], names: Mapping[str, str] | None = None
) -> Network:
    """Return a network, in eval mode, that is verified to compute the outputs of `module`.

    A node is named after the path of its submodule, or after that path's value in `names`.
    """
    module = copy.deepcopy(module).to("cpu", torch.float32).eval()

    def run_module(images: Tensor) -> list[Tensor]:
        return [leaf for leaf in tree_leaves(module(images.clone())) if isinstance(leaf, Tensor)]

    # The batch sizes differ, to detect a graph that is specialized to the traced one.
    generator = torch.Generator().manual_seed(0)
    trace_inputs = torch.randn(2, *input_shape, generator=generator)
    test_inputs = torch.randn(3, *input_shape, generator=generator)
    try:
        with torch.no_grad():
            expected = run_module(test_inputs)
    except Exception as error:
        size = " x ".join(map(str, input_shape))
        raise InputError(
            f"the model does not run on {size} images ({summarize_error(error)}): "
            "set image_size to a size that it accepts"
        ) from error
    if isinstance(module, Network):
        network = Network(module.nodes.values(), module.layers_by_name, module.outputs, input_shape)
        network.reference = module.reference
        return network
    try:
        with disable_tracing_overhead():
            program = torch.export.export(module, (trace_inputs,), dynamic_shapes=({0: Dim.AUTO},))
    except Exception as error:
        raise InputError(
            f"torch.export cannot capture the model ({summarize_error(error)}): "
            "its forward must not branch on the values of tensors"
        ) from error
    network = lower_program(program, input_shape, names or {}).eval()
    if not network.weighted_layers:
        raise InputError("the model has no convolution or linear layer: set model to a CNN")
    with torch.no_grad():
        actual = tree_leaves(network(test_inputs))
    if not all(map(are_outputs_close, actual, expected)):
        raise InputError(_MISMATCH_MESSAGE)
    reference = SourceImplementation(
        run_module, network.input_shape, network.outputs, FLOAT32_ROUNDING, _MISMATCH_MESSAGE
    )
    attach_reference(network, reference)
    return network


def are_outputs_close(actual: Tensor, expected: Tensor, tolerance: float = 1e-3) -> bool:
    """Return True if the shapes match and the relative error is within `tolerance`; not for NaN."""
    return actual.shape == expected.shape and bool(
        (actual - expected).norm() <= tolerance * expected.norm() + 1e-6
    )


def summarize_error(error: BaseException) -> str:
    """Return the truncated first line of the message, or the error's type if it has no message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:MAX_ERROR_LENGTH]
