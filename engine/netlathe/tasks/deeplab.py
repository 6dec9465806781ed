"""Mobile DeepLabv3 (Sandler et al., CVPR 2018), on any backbone.

The head has a 1 x 1 branch and image pooling, without the atrous pyramid. It departs from the paper
in predicting 4 x 4 logits per class at each position of the feature map, where the paper predicts
one: upsampling from a stride of 16 would lose every object that is narrower than 16 pixels.
"""

import torch
from torch import Tensor, nn

from netlathe.graph.builder import GraphBuilder
from netlathe.graph.network import Network, Ref
from netlathe.graph.operators import BILINEAR_OPERATOR
from netlathe.tasks.backbone import dilate_backbone, remove_last_expansion

OUTPUT_STRIDE = 16
LOGIT_STRIDE = 4
HEAD_CHANNELS = 256
CLASSIFIER_STD = 0.1


def build_mobile_deeplab(backbone: Network, pixel_counts: Tensor) -> Network:
    """Return `backbone` with an untrained head. `pixel_counts` gives each class's frequency."""
    backbone = dilate_backbone(remove_last_expansion(backbone), OUTPUT_STRIDE)
    [features] = backbone.outputs
    _, height, width = backbone.input_shape
    channels, map_height, _ = backbone.sample_shapes[features]
    upscale_factor = max(round(height / map_height / LOGIT_STRIDE), 1)
    builder = GraphBuilder(backbone)

    local = builder.add_conv_bn_relu6(
        "deeplab.local", nn.Conv2d(channels, HEAD_CHANNELS, 1), features
    )
    local = builder.add_conv_bn(
        "deeplab.project", nn.Conv2d(HEAD_CHANNELS, HEAD_CHANNELS, 1), local
    )

    # The pooling branch has no BatchNorm, because a batch has too few images. Its half of the
    # projection is applied before the broadcast over the feature map, which gives the same sum.
    pooled = builder.add_operator(
        "deeplab:mean", "aten.mean.dim", self=Ref(features), dim=[2, 3], keepdim=True
    )
    pooled = builder.add_layer("deeplab.image", nn.Conv2d(channels, HEAD_CHANNELS, 1), pooled)
    pooled = builder.add_relu6(pooled)
    projection = nn.Conv2d(HEAD_CHANNELS, HEAD_CHANNELS, 1)
    nn.init.zeros_(projection.weight)
    pooled = builder.add_layer("deeplab.project_image", projection, pooled)
    merged = builder.add_operator(
        "deeplab:add", "aten.add.Tensor", self=Ref(local), other=Ref(pooled), alpha=1
    )

    classifier = _build_classifier(pixel_counts, upscale_factor**2)
    logits = builder.add_layer("deeplab.classifier", classifier, builder.add_relu6(merged))
    logits = builder.add_operator(
        "deeplab:spread",
        "aten.pixel_shuffle.default",
        self=Ref(logits),
        upscale_factor=upscale_factor,
    )
    resize_args = {"output_size": [height, width], "align_corners": False, "scale_factors": None}
    output = builder.add_operator(
        "deeplab:scale", BILINEAR_OPERATOR, input=Ref(logits), **resize_args
    )
    return builder.build_network([output])


def _build_classifier(pixel_counts: Tensor, logits_per_class: int) -> nn.Conv2d:
    # Zero weights would take hundreds of steps to grow, all spent on the most frequent class.
    weight = CLASSIFIER_STD * torch.randn(len(pixel_counts), HEAD_CHANNELS, 1, 1)
    state = {
        "weight": weight - weight.mean(1, keepdim=True),
        "bias": (pixel_counts + 1).log().log_softmax(0),
    }
    classifier = nn.Conv2d(HEAD_CHANNELS, len(pixel_counts) * logits_per_class, 1)
    classifier.load_state_dict(
        {key: value.repeat_interleave(logits_per_class, 0) for key, value in state.items()}
    )
    return classifier
