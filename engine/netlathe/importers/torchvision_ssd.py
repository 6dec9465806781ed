"""Import torchvision's SSD and SSDLite, whose `forward` takes lists and ends in suppression."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from netlathe.data.preprocessing import Preprocessing
from netlathe.graph.capture import capture_network
from netlathe.graph.network import Network
from netlathe.tasks.ssdlite import convert_to_anchor_rows, generate_anchors

SSDLITE = "ssdlite320_mobilenet_v3_large"
MODEL_NAMES = ("ssd300_vgg16", SSDLITE)


class _HeadOutputs(nn.Module):
    """An SSD that returns its heads' raw outputs: all offset maps, then all logit maps."""

    def __init__(self, ssd: Any) -> None:
        super().__init__()
        self.backbone, self.head = ssd.backbone, ssd.head

    def forward(self, images: Tensor) -> list[Tensor]:
        features = self.backbone(images)
        feature_maps = [features] if isinstance(features, Tensor) else list(features.values())
        heads = self.head.regression_head, self.head.classification_head
        return [
            layer(x)
            for head in heads
            for layer, x in zip(head.module_list, feature_maps, strict=True)
        ]


def is_ssd(module: nn.Module) -> bool:
    """Return True if `module` is one of torchvision's SSD detectors."""
    from torchvision.models.detection.ssd import SSD

    return isinstance(module, SSD)


def capture_ssd(ssd: Any) -> tuple[Network, Preprocessing]:
    """Return the SSD as a network with one output row per anchor, and its preprocessing."""
    width, height = ssd.transform.fixed_size
    preprocessing = Preprocessing(
        input_size=(3, height, width),
        interpolation="bilinear",
        mean=ssd.transform.image_mean,
        std=ssd.transform.image_std,
    )
    network = capture_network(_HeadOutputs(ssd), preprocessing.input_size)
    offset_outputs = network.outputs[: len(network.outputs) // 2]
    shapes = [network.sample_shapes[name] for name in offset_outputs]
    anchors = generate_anchors(ssd.anchor_generator, shapes, preprocessing.input_size)
    return convert_to_anchor_rows(network, anchors), preprocessing


def build_wide_ssdlite(class_count: int) -> nn.Module:
    """Return the SSDLite that torchvision builds on an ImageNet backbone, without the download.

    With COCO weights, or with no weights, the backbone's last blocks are half as wide.
    """
    from torchvision.models import get_model, mobilenet_v3_large
    from torchvision.models.detection import _utils, ssdlite

    model = get_model(SSDLITE, weights_backbone=None)
    norm = partial(nn.BatchNorm2d, eps=0.001)
    model.backbone = ssdlite._mobilenet_extractor(mobilenet_v3_large(norm_layer=norm), 6, norm)
    channel_counts = _utils.retrieve_out_channels(model.backbone, model.transform.fixed_size)
    anchor_counts = model.anchor_generator.num_anchors_per_location()
    model.head = ssdlite.SSDLiteHead(channel_counts, anchor_counts, class_count, norm)
    return model
