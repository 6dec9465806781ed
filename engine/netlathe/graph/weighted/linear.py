"""The weighted-layer adapter for linear layers, including attention projections."""

from typing import Any

import torch
from torch import Tensor, nn

from netlathe.graph.sampling import gather_activations
from netlathe.graph.weighted.base import LayerAdapter


class LinearAdapter(LayerAdapter[nn.Linear]):
    """`nn.Linear`, on feature vectors, tokens, attention windows or channels-last maps."""

    module_type = nn.Linear
    kind = "linear"
    setting_names = ("in_features", "out_features", "bias")
    aten_operator = "linear"
    is_convolution = False

    @classmethod
    def infer_settings(cls, weight_shape: torch.Size, groups: int) -> dict[str, Any]:
        return {"out_features": weight_shape[0], "in_features": weight_shape[1]}

    @property
    def input_channels(self) -> int:
        return self.layer.in_features

    @property
    def output_channels(self) -> int:
        return self.layer.out_features

    def get_channel_axis(self, rank: int) -> int:
        return rank - 1

    def build_design_matrix(self, inputs: Tensor, positions: Tensor) -> Tensor:
        return gather_activations(inputs, inputs.dim() - 1, positions)[:, None]
