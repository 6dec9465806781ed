"""Segmentation and detection networks: construction, import and export."""

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torchvision.models import get_model
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
from torchvision.models.detection.ssd import SSD
from torchvision.models.segmentation import FCN

from netlathe.data.preprocessing import Preprocessing
from netlathe.export.bundle import Bundle
from netlathe.export.onnx_export import export_onnx
from netlathe.export.runtime import open_session, run_session
from netlathe.graph.capture import capture_network
from netlathe.graph.network import Network
from netlathe.graph.summary import count_macs, count_params
from netlathe.importers.sources import create_source_from_module, load_source
from netlathe.importers.torchvision_ssd import build_wide_ssdlite
from netlathe.spec import Limits
from netlathe.tasks import TASKS
from netlathe.tasks.backbone import dilate_backbone, extract_backbone
from netlathe.tasks.head import count_classes, detect_dense_prediction_task, extract_logits_network
from support.tiny_models import IMAGE_SIZE, LambdaModule, build_conv_block, generate_smooth_images

TASK_NAMES = ["segmentation", "detection"]
NO_BOXES = torch.zeros(0, 1, 6)


def attach_task_head(classifier, task_name, num_classes=3):
    """Return the backbone of `classifier` with an untrained head for the task."""
    return TASKS[task_name].replace_head(classifier, num_classes, NO_BOXES)


def randomize_heads(network):
    """Fill the weights of the output layers with seeded noise, and return `network`."""
    torch.manual_seed(0)
    for name in network.heads:
        nn.init.normal_(network.layers_by_name[name].weight, std=0.1)
    return network


def test_mobile_deeplab_and_ssdlite_match_the_published_sizes():
    source = capture_network(timm.create_model("mobilenetv2_100"), (3, 64, 64))
    published = [("segmentation", 512, 21, 2.11e6, 2.75e9), ("detection", 320, 90, 4.3e6, 0.8e9)]
    for name, size, num_classes, params, macs in published:
        resized = Network(
            source.nodes.values(), source.layers_by_name, source.outputs, (3, size, size)
        )
        network = attach_task_head(resized, name, num_classes)
        assert count_params(network) == pytest.approx(params, rel=0.1)
        assert count_macs(network) == pytest.approx(macs, rel=0.1)
        feature_shape = network.sample_shapes[network.nodes[network.head].inputs[0]]
        channels = {"segmentation": 256, "detection": 576}[name]
        assert feature_shape == (channels, size // 16, size // 16)


@pytest.mark.parametrize("name", TASK_NAMES)
def test_head_attaches_to_any_classifier(name, topology, get_tiny_network):
    backbone, network = (
        extract_backbone(get_tiny_network(topology)),
        attach_task_head(get_tiny_network(topology), name),
    )
    assert backbone.sample_shapes[backbone.outputs[0]] == (32, 4, 4)
    assert (detect_dense_prediction_task(network), count_classes(network)) == (name, 3)
    assert network(generate_smooth_images(3)).isfinite().all()


def test_backbone_ends_before_pooling_that_a_norm_follows():
    module = LambdaModule(
        lambda m, x: m.head(m.norm(m.body(x).mean((2, 3), True).permute(0, 2, 3, 1)).flatten(1)),
        body=build_conv_block(3, 8, stride=2),
        norm=nn.LayerNorm(8),
        head=nn.Linear(8, 2),
    )
    assert extract_backbone(capture_network(module, (3, IMAGE_SIZE, IMAGE_SIZE)))(
        generate_smooth_images(2)
    ).shape == (2, 8, 8, 8)


def test_dilated_backbone_matches_strided_one_at_even_positions():
    torch.manual_seed(0)
    module = nn.Sequential(
        build_conv_block(3, 8, stride=2),
        build_conv_block(8, 8, stride=2),
        build_conv_block(8, 8),
        build_conv_block(8, 4, 5),
    )
    strided, images = (
        capture_network(module, (3, IMAGE_SIZE, IMAGE_SIZE)),
        generate_smooth_images(2),
    )
    torch.testing.assert_close(dilate_backbone(strided, 2)(images)[..., ::2, ::2], strided(images))


@pytest.mark.parametrize("name", TASK_NAMES)
def test_classes_can_be_reordered_dropped_and_added(name, get_tiny_network):
    network = randomize_heads(attach_task_head(get_tiny_network("grouped"), name))
    images = generate_smooth_images(2)
    before, after = network(images), TASKS[name].remap_classes(network, [2, None, 0, 0])(images)
    if name == "detection":
        torch.testing.assert_close(after[..., :9], before[..., :9])
        before, after = before[..., 9:].mT, after[..., 9:].mT
    torch.testing.assert_close(after[:, [0, 2]], before[:, [2, 0]])
    assert not after[:, 1].any()


@pytest.fixture(scope="module")
def ssd():
    torch.manual_seed(0)
    backbone = LambdaModule(
        lambda m, x: {"fine": (y := m.a(x)), "coarse": m.b(y)},
        a=build_conv_block(3, 8, stride=2),
        b=build_conv_block(8, 16, stride=2),
    )
    backbone.out_channels = [8, 16]
    nms_options = {"nms_thresh": 0.5, "detections_per_img": 100, "topk_candidates": 1000}
    anchors = DefaultBoxGenerator([[2], [2, 3]])
    return SSD(
        backbone, anchors, (IMAGE_SIZE, IMAGE_SIZE), 4, [0.5] * 3, [0.25] * 3, **nms_options
    ).eval()


def test_exported_ssd_matches_torchvision_detections(ssd, tmp_path):
    source, pixels = create_source_from_module(ssd), generate_smooth_images(3).sigmoid()
    assert source.preprocessing.std == (0.25,) * 3
    images = (pixels - 0.5) / 0.25
    path = tmp_path / "model"
    export_onnx(Bundle(source.module, [*"abc"], source.preprocessing, "detection"), images, path)
    session = open_session(path)
    assert [output.name for output in session.get_outputs()] == ["boxes", "scores", "labels"]
    with torch.no_grad():
        torch_results = TASKS["detection"].postprocess_outputs(
            source.module(images), (3, IMAGE_SIZE, IMAGE_SIZE)
        )
        expected = ssd(list(pixels))
    for results in (run_session(session, images.numpy()), torch_results):
        for boxes, scores, labels, image in zip(*results, expected, strict=True):
            np.testing.assert_allclose(scores, image["scores"], atol=1e-5)
            np.testing.assert_allclose(boxes[:30], image["boxes"][:30], atol=1e-3)
            assert list(labels[:30] + 1) == list(image["labels"][:30])
    imported = load_source(str(path), None, Limits()).module
    torch.testing.assert_close(imported(images), source.module(images), atol=1e-4, rtol=1e-3)


def test_image_without_detections_has_zero_scores(get_tiny_network, tmp_path):
    network, images = (
        attach_task_head(get_tiny_network("grouped"), "detection"),
        generate_smooth_images(2),
    )
    for name in network.heads:
        network.layers_by_name[name].bias.data *= 10
    export_onnx(Bundle(network, [*"abc"], Preprocessing(), "detection"), images, tmp_path / "m")
    boxes, scores, _ = run_session(open_session(tmp_path / "m"), images[:1].numpy())
    assert boxes.shape == (1, 100, 4) and not scores.any()


def test_torchvision_segmenter_is_imported_without_auxiliary_head():
    backbone = LambdaModule(
        lambda m, x: {"aux": (y := m.a(x)), "out": m.b(y)},
        a=build_conv_block(3, 8, 3, 2),
        b=build_conv_block(8, 8),
    )
    module = FCN(backbone, nn.Conv2d(8, 5, 1), nn.Conv2d(8, 5, 1)).eval()
    network, images = (
        extract_logits_network(capture_network(module, (3, IMAGE_SIZE, IMAGE_SIZE))),
        generate_smooth_images(2),
    )
    assert (detect_dense_prediction_task(network), count_classes(network)) == ("segmentation", 5)
    assert network.heads == ["classifier"]
    torch.testing.assert_close(network(images), module(images)["out"])
    resized = extract_logits_network(capture_network(network, (3, 24, 40)))
    assert resized.sample_shapes[network.outputs[0]][1:] == (24, 40)


def test_ssdlite_checkpoint_with_imagenet_backbone_loads(tmp_path):
    name = "ssdlite320_mobilenet_v3_large"
    reduced_tail = get_model(name, weights_backbone=None, num_classes=4)
    module = build_wide_ssdlite(4)
    assert count_params(module) > 1.3 * count_params(reduced_tail)
    torch.save(module.state_dict(), tmp_path / "ssd.pt")
    source = load_source(str(tmp_path / "ssd.pt"), f"torchvision:{name}", Limits())
    assert (source.task, count_classes(source.module)) == ("detection", 3)
    assert source.preprocessing.mean == (0.5,) * 3
