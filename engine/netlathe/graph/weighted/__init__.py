"""One interface for layers with a weight matrix: convolution, transposed convolution and linear.

Attention projections are linear layers on token tensors. To support another layer type, add a
`LayerAdapter` subclass and list it in `ADAPTERS`.
"""

from typing import Any

from torch import nn

from netlathe.graph.weighted.base import LayerAdapter
from netlathe.graph.weighted.convolution import ConvolutionAdapter, VolterraAdapter
from netlathe.graph.weighted.linear import LinearAdapter
from netlathe.graph.weighted.transposed_convolution import TransposedConvolutionAdapter

ADAPTERS: dict[type[nn.Module], type[LayerAdapter[Any]]] = {
    adapter.module_type: adapter
    for adapter in (
        ConvolutionAdapter,
        VolterraAdapter,
        TransposedConvolutionAdapter,
        LinearAdapter,
    )
}


def get_adapter(layer: nn.Module) -> LayerAdapter[Any]:
    """Return the adapter for a weighted layer, or for an instance of a subclass of one."""
    for module_type in type(layer).__mro__:
        if module_type in ADAPTERS:
            return ADAPTERS[module_type](layer)
    raise TypeError(f"{type(layer).__name__} is not a weighted layer")
