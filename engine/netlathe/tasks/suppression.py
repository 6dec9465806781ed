"""Box decoding and non-maximum suppression, as they are exported in a detector's ONNX file."""

import math
from collections.abc import Sequence

import onnx
import torch
from onnx import compose, parser
from torch import Tensor, nn

from netlathe.graph.network import Network
from netlathe.tasks.ssdlite import ANCHOR, LOGITS, OFFSETS

MIN_SCORE = 0.01
MAX_IOU = 0.5
MAX_BOXES = 100
MAX_LOG_SCALE = math.log(1000 / 16)  # of a box's size over its anchor's, as in torchvision
INPUT_NAMES = ("every_box", "every_score")  # the importer finds these tensors in exported files
OUTPUT_NAMES = ("boxes", "scores", "labels")

# PyTorch exports suppression for one image, with a data-dependent output size. This graph takes a
# batch and has a fixed output size: unused rows have a score of 0.
_GRAPH_TEMPLATE = """
suppression (float[batch, {anchors}, 4] every_box, float[batch, {classes}, {anchors}] every_score)
    => (float[batch, {max_boxes}, 4] boxes, float[batch, {max_boxes}] scores,
        int64[batch, {max_boxes}] labels)
<int64[1] nms_max_boxes = {{{max_boxes}}}, int64[1] nms_anchor_count = {{{anchors}}},
 int64[1] nms_last_axis = {{-1}},
 float[1] nms_max_iou = {{{max_iou}}}, float[1] nms_min_score = {{{min_score}}}>
{{
    nms_selected = NonMaxSuppression(
        every_box, every_score, nms_max_boxes, nms_max_iou, nms_min_score
    )
    nms_selected_scores = GatherND(every_score, nms_selected)
    nms_shape = Shape(every_score)
    nms_zeros = ConstantOfShape(nms_shape)
    nms_masked_scores = ScatterND(nms_zeros, nms_selected, nms_selected_scores)
    nms_flat_scores = Flatten(nms_masked_scores)
    scores, nms_flat_indices = TopK(nms_flat_scores, nms_max_boxes)
    labels = Div(nms_flat_indices, nms_anchor_count)
    nms_anchor_indices = Mod(nms_flat_indices, nms_anchor_count)
    nms_gather_indices = Unsqueeze(nms_anchor_indices, nms_last_axis)
    boxes = GatherND<batch_dims = 1>(every_box, nms_gather_indices)
}}
"""


class BoxDecoder(nn.Module):
    """Wraps a detector to return boxes (images, anchors, 4) and scores (images, classes, anchors).

    It computes with anchors on the last axis, because runtimes are slow on rows of 2 or 4 values.
    """

    def __init__(self, network: Network, box_coder_weights: Sequence[float]) -> None:
        super().__init__()
        self.network = network
        self.shift_weight, _, self.scale_weight, _ = box_coder_weights

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        columns = self.network(images).mT
        top_left, bottom_right = columns[:, ANCHOR].chunk(2, 1)
        shift, log_scale = columns[:, OFFSETS].chunk(2, 1)
        anchor_size = bottom_right - top_left
        center = top_left + anchor_size * (0.5 + shift / self.shift_weight)
        half_size = anchor_size / 2 * (log_scale / self.scale_weight).clamp(max=MAX_LOG_SCALE).exp()
        corners = torch.cat([center - half_size, center + half_size], 1).clamp(min=0)
        _, height, width = self.network.input_shape
        boxes = corners.minimum(corners.new_tensor([[width], [height]] * 2))
        return boxes.mT, columns[:, LOGITS].softmax(1)[:, 1:]


def append_suppression(model: onnx.ModelProto) -> onnx.ModelProto:
    """Append non-maximum suppression to an exported `BoxDecoder`, and return the model."""
    scores_shape = model.graph.output[1].type.tensor_type.shape
    _, num_classes, anchor_count = (dim.dim_value for dim in scores_shape.dim)
    text = _GRAPH_TEMPLATE.format(
        classes=num_classes,
        anchors=anchor_count,
        max_boxes=min(MAX_BOXES, num_classes * anchor_count),
        max_iou=MAX_IOU,
        min_score=MIN_SCORE,
    )
    graph = parser.parse_graph(text)
    for node in graph.node:
        node.name = f"node_{node.output[0]}"
    io_map = [(name, name) for name in INPUT_NAMES]
    model.graph.CopyFrom(
        compose.merge_graphs(model.graph, graph, io_map, name="main", doc_string="")
    )
    return model
