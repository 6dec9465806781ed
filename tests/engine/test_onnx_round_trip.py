"""Every model.onnx that netlathe exports is a valid source."""

import onnx
import pytest
import torch
from torch import nn

from netlathe.data.preprocessing import Preprocessing
from netlathe.export.bundle import Bundle
from netlathe.export.onnx_export import export_onnx
from netlathe.export.quantization import quantize_onnx
from netlathe.graph.capture import capture_network
from netlathe.graph.coupling import ChannelCoupling
from netlathe.importers.onnx_files import read_onnx
from netlathe.plan import Drop, Invert, Narrow, Resize, Split, Stretch, Volterra
from netlathe.surgery.apply import apply_edits
from netlathe.surgery.parent import ParentStatistics
from netlathe.tasks import TASKS
from netlathe.tasks.head import count_classes, detect_dense_prediction_task
from support.tiny_models import IMAGE_SIZE, build_conv_block, generate_smooth_images
from tests.engine.test_dense_prediction_networks import attach_task_head, randomize_heads

IMAGES = generate_smooth_images(32)


@torch.no_grad()
def export_and_import(network, task, directory):
    """Return the imports of the float file and the int8 file, checked against `network`."""
    labels = [str(index) for index in range(count_classes(network))]
    paths = directory / "float.onnx", directory / "int8.onnx"
    export_onnx(
        Bundle(network, labels, Preprocessing().replace_image_size(IMAGE_SIZE), task),
        IMAGES[:2],
        paths[0],
    )
    quantize_onnx(paths[0], [IMAGES.numpy()], paths[1])
    expected = network(IMAGES)
    networks = []
    for path, tolerance in zip(paths, (1e-3, 0.4), strict=True):
        bundle = read_onnx(path.read_bytes())
        assert (bundle.task, bundle.labels) == (task, labels)
        error = (bundle.network(IMAGES) - expected).norm()
        assert error < tolerance * (expected - expected.mean(0)).norm()
        assert network.weighted_layers.keys() <= bundle.network.weighted_layers.keys()
        networks.append(bundle.network)
    return networks


def test_export_of_every_operation_is_a_source(get_tiny_network, tmp_path):
    edits = [
        Volterra(layer="stem.0"),
        Stretch(layer="mix.0", factor=1.5),
        Narrow(layer="middle.branch.0.0", channels=16),
        Split(layer="middle.shortcut.0", groups=2),
        Drop(layer="block.branch.0.0"),
        Invert(layer="middle.branch.1.0", expansion=3, linear=True),
        Invert(layer="mix.0"),
        Resize(size=12),
    ]
    network = apply_edits(ParentStatistics(get_tiny_network("residual"), IMAGES), edits, {})
    for imported in export_and_import(network, "classification", tmp_path):
        assert not ChannelCoupling(imported).get_pin_reason("middle.branch.1.0:expand")


def test_linear_invert_is_a_source_after_channels_last_training(tmp_path):
    """A depthwise weight keeps its channels-last strides, and passes them on to the pooling."""
    torch.manual_seed(0)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3)
    module = nn.Sequential(build_conv_block(3, 8), build_conv_block(8, 16), *head)
    parent = ParentStatistics(capture_network(module, (3, IMAGE_SIZE, IMAGE_SIZE)), IMAGES)
    network = apply_edits(parent, [Invert(layer="1.0", expansion=3, linear=True)], {})
    export_and_import(network.to(memory_format=torch.channels_last), "classification", tmp_path)
    assert "Gather" not in {node.op_type for node in onnx.load(tmp_path / "float.onnx").graph.node}


@pytest.mark.parametrize("task", ["segmentation", "detection"])
def test_segmenter_and_detector_are_sources_whose_classes_can_change(
    task, get_tiny_network, tmp_path
):
    network = randomize_heads(attach_task_head(get_tiny_network("grouped"), task))
    for imported in export_and_import(network, task, tmp_path):
        assert detect_dense_prediction_task(imported) == task
        assert count_classes(TASKS[task].remap_classes(imported, [2, None])) == 2
