"""The shape of a layer: everything that determines its latency. Imports no torch."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from netlathe.latency.latency_model import WidthPair
from netlathe.target import Geometry

ONE_BY_ONE = (1, 1)


class LayerShape(NamedTuple):
    """A layer's geometry, and its channel counts over all groups."""

    geometry: Geometry
    in_channels: int  # 0 for a per-channel layer: depthwise convolution, pooling or activation
    out_channels: int
    groups: int = 1

    @property
    def group_widths(self) -> WidthPair:
        """The input and output channels of one group."""
        return self.in_channels // self.groups, self.out_channels // self.groups


def collect_width_pairs(layers: Iterable[LayerShape]) -> dict[Geometry, list[WidthPair]]:
    """Return the per-group widths of `layers`, by geometry."""
    width_pairs = defaultdict(list)
    for layer in layers:
        width_pairs[layer.geometry].append(layer.group_widths)
    return dict(width_pairs)


def make_activation_shape(spatial_shape: tuple[int, ...], channel_count: int) -> LayerShape:
    """Return the shape of an elementwise operator."""
    geometry = Geometry("activation", ONE_BY_ONE, ONE_BY_ONE, spatial_shape)
    return LayerShape(geometry, 0, channel_count)


def make_linear_shape(
    row_count: int, in_features: int, out_features: int, int8: bool = False
) -> LayerShape:
    """Return the shape of a linear layer that is applied to `row_count` rows of each image."""
    geometry = Geometry("linear", ONE_BY_ONE, ONE_BY_ONE, (row_count, 1), int8)
    return LayerShape(geometry, in_features, out_features)


def make_inverted_shapes(
    conv: LayerShape, input_size: tuple[int, ...], rank: int, has_depthwise: bool
) -> list[LayerShape]:
    """Return the layers that `invert` turns a convolution into: expansion, depthwise, projection.

    Without the depthwise layer, the expansion keeps the convolution's kernel.
    """
    geometry = conv.geometry
    pointwise = geometry._replace(kernel=ONE_BY_ONE, stride=ONE_BY_ONE)
    projection = LayerShape(pointwise, rank, conv.out_channels)
    if not has_depthwise:
        return [LayerShape(geometry, conv.in_channels, rank), projection]
    return [
        LayerShape(pointwise._replace(output=input_size), conv.in_channels, rank),
        LayerShape(geometry._replace(kind="depthwise"), 0, rank),
        projection,
    ]
