"""SSDLite (Sandler et al., CVPR 2018) on any backbone, and the standard form of detector outputs.

That form has one row per anchor, which includes the anchor's coordinates, so a bundle needs only
its graph. The head departs from the paper in sizing the smallest anchors by the dataset's boxes.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from netlathe.graph.builder import GraphBuilder
from netlathe.graph.network import Network, Ref
from netlathe.tasks.backbone import find_last_stride_input
from netlathe.tasks.head import BOX_COLUMN_COUNT, DETECTOR_OUTPUT

# The columns of a row:
ANCHOR = slice(0, 4)  # x1, y1, x2, y2
OFFSETS = slice(4, BOX_COLUMN_COUNT)  # torchvision's encoding of a box relative to the anchor
LOGITS = slice(BOX_COLUMN_COUNT, None)  # the background, then the classes

EXTRA_CHANNELS = (512, 256, 256, 128)
ANCHOR_SCALES = (0.2, 0.95)  # fractions of the image size, on the first and the last feature map
MAX_SMALL_SCALE = 0.1
SMALL_SCALE_QUANTILE = 0.05  # of the dataset's box scales
INITIAL_BACKGROUND_LOGIT = 4.0


def build_ssdlite(backbone: Network, num_classes: int, box_scales: Tensor) -> Network:
    """Return `backbone` with an untrained head.

    `box_scales` are the square roots of the area fractions of a sample of the true boxes.
    """
    builder = GraphBuilder(backbone)
    feature_maps = _add_extra_layers(builder, backbone)
    shapes = [builder.build_network(feature_maps).sample_shapes[name] for name in feature_maps]
    small_scale = MAX_SMALL_SCALE
    if len(box_scales):
        small_scale = min(float(box_scales.quantile(SMALL_SCALE_QUANTILE)), MAX_SMALL_SCALE)
    anchors = _generate_level_anchors(shapes, backbone.input_shape, small_scale)

    def add_predictors(kind: str, bias: Tensor) -> list[str]:
        outputs = []
        for level, source in enumerate(feature_maps):
            name = f"ssd.{kind}.{level}"
            channels, anchor_count = shapes[level][0], anchors[level].shape[1]
            depthwise = nn.Conv2d(channels, channels, 3, 1, 1, groups=channels)
            x = builder.add_conv_bn_relu6(f"{name}.depthwise", depthwise, source)
            conv = nn.Conv2d(channels, anchor_count * len(bias), 1)
            conv.load_state_dict({"weight": conv.weight * 0, "bias": bias.repeat(anchor_count)})
            outputs.append(builder.add_layer(f"{name}.pointwise", conv, x))
        return outputs

    class_bias = torch.tensor([INITIAL_BACKGROUND_LOGIT] + [0.0] * num_classes)
    offsets = add_predictors("boxes", torch.zeros(4))
    logits = add_predictors("classes", class_bias)
    all_anchors = torch.cat([level_anchors.flatten(0, 1) for level_anchors in anchors])
    return convert_to_anchor_rows(builder.build_network([*offsets, *logits]), all_anchors)


def _add_extra_layers(builder: GraphBuilder, backbone: Network) -> list[str]:
    """Add the strided blocks after the backbone, and return the feature map of each level."""
    first_map = find_last_stride_input(backbone)
    feature_maps = [first_map, *backbone.outputs] if first_map else [*backbone.outputs]
    shape = backbone.sample_shapes[feature_maps[-1]]
    in_channels, map_size = shape[0], max(shape[1:])
    for index, out_channels in enumerate(EXTRA_CHANNELS):
        if map_size <= 1:
            break
        name, hidden = f"ssd.extra.{index}", out_channels // 2
        x = builder.add_conv_bn_relu6(
            f"{name}.reduce", nn.Conv2d(in_channels, hidden, 1), feature_maps[-1]
        )
        x = builder.add_conv_bn_relu6(
            f"{name}.depthwise", nn.Conv2d(hidden, hidden, 3, 2, 1, groups=hidden), x
        )
        feature_maps.append(
            builder.add_conv_bn_relu6(f"{name}.expand", nn.Conv2d(hidden, out_channels, 1), x)
        )
        in_channels, map_size = out_channels, math.ceil(map_size / 2)
    return feature_maps


def convert_to_anchor_rows(network: Network, anchors: Tensor) -> Network:
    """Return a detector in the standard form, with one row per anchor.

    `network` outputs the offset maps of all levels, then their logit maps, in torchvision's layout.
    """
    builder = GraphBuilder(network)
    level_count = len(network.outputs) // 2

    def concatenate_levels(kind: str, names: Sequence[str]) -> Ref:
        flattened = []
        for name in names:
            x = builder.add_operator(
                f"{name}:permute", "aten.permute.default", self=Ref(name), dims=[0, 2, 3, 1]
            )
            x = builder.add_operator(
                f"{name}:flat", "aten.flatten.using_ints", self=Ref(x), start_dim=1, end_dim=-1
            )
            flattened.append(Ref(x))
        x = builder.add_operator(f"ssd:{kind}:cat", "aten.cat.default", tensors=flattened, dim=1)
        sizes = [len(anchors), -1]
        return Ref(
            builder.add_operator(
                f"ssd:{kind}", "aten.unflatten.int", self=Ref(x), dim=1, sizes=sizes
            )
        )

    offsets = concatenate_levels("offsets", network.outputs[:level_count])
    logits = concatenate_levels("logits", network.outputs[level_count:])
    stored = builder.add_constant("ssd:anchors", anchors[None])
    expanded = builder.add_operator(
        "ssd:anchors:expand", "aten.expand_as.default", self=Ref(stored), other=offsets
    )
    columns = [Ref(expanded), offsets, logits]
    output = builder.add_operator(DETECTOR_OUTPUT, "aten.cat.default", tensors=columns, dim=2)
    return builder.build_network([output])


def find_class_layers(detector: Network) -> list[str]:
    """Return the layers that output a detector's class logits, one per level."""
    return detector.extract_subgraph(detector.nodes[DETECTOR_OUTPUT].inputs[-1:]).heads


def generate_anchors(
    generator: Any, shapes: Sequence[torch.Size], input_shape: Sequence[int]
) -> Tensor:
    """Return (anchors, 4) from a torchvision anchor `generator`, for feature maps of `shapes`."""
    from torchvision.models.detection.image_list import ImageList

    images = ImageList(torch.empty(1, *input_shape), [tuple(input_shape[1:])])
    return generator(images, [torch.empty(0, 0, *shape[-2:]) for shape in shapes])[0]


def _generate_level_anchors(
    shapes: Sequence[torch.Size], input_shape: Sequence[int], small_scale: float
) -> list[Tensor]:
    """Return (positions, anchors, 4) for each level. The first has two extra, small squares."""
    from torchvision.models.detection.anchor_utils import DefaultBoxGenerator

    scales = [small_scale, *torch.linspace(*ANCHOR_SCALES, len(shapes)).tolist(), 1.0]
    aspect_ratios = [[], [2], *[[2, 3]] * 3, [2], [2]][: len(shapes) + 1]
    generator = DefaultBoxGenerator(aspect_ratios, scales=scales)
    level_shapes = [shapes[0], *shapes]
    counts = generator.num_anchors_per_location()
    sizes = [count * shape[-2:].numel() for count, shape in zip(counts, level_shapes, strict=True)]
    levels = generate_anchors(generator, level_shapes, input_shape).split(sizes)
    squares, first, *rest = (x.view(-1, n, 4) for x, n in zip(levels, counts, strict=True))
    return [torch.cat([squares, first], 1), *rest]
