"""A source's head is kept for every supported output format; other formats fail the job."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from netlathe.data.preprocessing import Preprocessing
from netlathe.errors import InputError
from netlathe.export.bundle import Bundle
from netlathe.export.onnx_export import export_onnx
from netlathe.graph.capture import capture_network
from netlathe.importers.onnx_files import read_onnx
from netlathe.pipeline.inputs.preprocessing_variants import reverse_input_channels
from netlathe.tasks.head import extract_logits_network
from netlathe.tasks.output_remapping import remap_outputs
from support.tiny_models import IMAGE_SIZE, LambdaModule, generate_smooth_images
from tests.color_models import (
    create_color_model,
    create_conv,
    inspect_model,
    select_colors,
    write_color_masks,
    write_colors,
)
from tests.shape_datasets import write_box_dataset

INPUT_SHAPE = (3, IMAGE_SIZE, IMAGE_SIZE)


def pool_features(maps, keepdim=False):
    return maps.mean((2, 3), keepdim)


def compute_softmax(maps):
    return pool_features(maps).softmax(1)


# Each entry is the operations after the head, and the probabilities that they represent.
CLASSIFIER_POSTPROCESSING = {
    "softmax_then_flatten": (
        lambda x: pool_features(x, True).softmax(1).flatten(1),
        compute_softmax,
    ),
    "log_of_softmax": (lambda x: compute_softmax(x).log(), compute_softmax),
    "trailing_axes": (lambda x: pool_features(x, True), compute_softmax),
    "leading_axis": (lambda x: compute_softmax(x)[:, None], compute_softmax),
    "squeezed": (lambda x: pool_features(x, True).squeeze(), compute_softmax),
    "second_output": (lambda x: (x.flatten(1), pool_features(x)), compute_softmax),
    "step_by_step": (lambda x: (e := pool_features(x).exp()) / e.sum(1, True), compute_softmax),
    "mean_of_softmax": (
        lambda x: pool_features(x.softmax(1)),
        lambda x: pool_features(x.softmax(1)),
    ),
}


@pytest.mark.parametrize("name", CLASSIFIER_POSTPROCESSING)
def test_classifier_outputs_become_logits_at_any_batch_size(name, device):
    postprocess, compute_expected = CLASSIFIER_POSTPROCESSING[name]
    module = create_color_model(lambda m, maps: postprocess(maps))
    network = extract_logits_network(
        capture_network(module, INPUT_SHAPE).to(device), "classification", [3]
    )
    for images in (generate_smooth_images(1), generate_smooth_images(3)):
        expected = compute_expected(module.head(module.stem(images).relu()))
        torch.testing.assert_close(
            network(images.to(device)).softmax(1).cpu(), expected, atol=2e-3, rtol=0
        )


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "postprocess",
    [lambda x: pool_features(x).sigmoid()[:, 0], lambda x: pool_features(x.sigmoid())],
)
def test_single_sigmoid_output_represents_two_classes(tmp_path, sign, postprocess):
    dataset = write_colors(tmp_path / "data", select_colors("green", "red"))
    module = create_color_model(lambda m, maps: postprocess(maps), [[sign, -sign, 0]])
    inspection = inspect_model(module, dataset, tmp_path)
    assert inspection.source_score == 1
    assert ("'red'" if sign > 0 else "'green'") in inspection.notes[0]


@pytest.mark.parametrize(
    ("postprocess", "stride", "rows"),
    [
        (lambda x: x.permute(0, 2, 3, 1).softmax(-1), 1, None),
        (lambda x: x.permute(0, 2, 3, 1).flatten(1, 2).softmax(-1), 1, None),
        (lambda x: x, 2, None),
        (lambda x: F.interpolate(x.softmax(1), scale_factor=2.0), 2, None),
        (lambda x: x.sigmoid().squeeze(1), 2, [[-1, 1, 0]]),
    ],
    ids=["nhwc", "pixel_rows", "smaller_maps", "softmax_then_resize", "one_logit"],
)
def test_segmenter_keeps_its_head(tmp_path, postprocess, stride, rows):
    dataset = write_color_masks(tmp_path / "data", 2 if rows else 3)
    module = create_color_model(lambda m, maps: postprocess(maps), rows, stride)
    assert inspect_model(module, dataset, tmp_path).source_score > 0.95


@pytest.mark.parametrize(
    "postprocess",
    [lambda x: torch.cat([x.flatten(2), x[..., ::2, ::2].flatten(2)], 2), lambda x: x],
    ids=["decoded", "raw_maps"],
)
def test_unsupported_detection_head_fails_the_job(tmp_path, postprocess):
    module = create_color_model(lambda m, maps: postprocess(maps), torch.eye(6, 3), stride=4)
    with pytest.raises(InputError, match=r"YOLO.*cannot keep such a head yet"):
        inspect_model(module, write_box_dataset(tmp_path / "data", 20), tmp_path)


def test_logits_are_preferred_to_a_confidence():
    module = create_color_model(
        lambda m, x: (pool_features(x).amax(1), pool_features(x)), torch.eye(2, 3)
    )
    network = extract_logits_network(capture_network(module, INPUT_SHAPE), "classification", [2, 1])
    torch.testing.assert_close(
        network(generate_smooth_images(2)), module(generate_smooth_images(2))[1]
    )


def test_source_adapter_nodes_survive_export(tmp_path):
    """The input is reversed for BGR, and a mean of sigmoids becomes a logit."""
    model = create_color_model(lambda m, x: pool_features(x.sigmoid()), [[1, -1, 0]])
    module, images = (
        LambdaModule(lambda m, x: m.model(2 * x), model=model),
        generate_smooth_images(2),
    )
    network = reverse_input_channels(extract_logits_network(capture_network(module, INPUT_SHAPE)))
    export_onnx(
        Bundle(network, ["a"], Preprocessing().replace_image_size(IMAGE_SIZE)),
        images,
        tmp_path / "m",
    )
    imported = extract_logits_network(read_onnx((tmp_path / "m").read_bytes()).network)
    torch.testing.assert_close(imported(images).sigmoid(), module(images.flip(1)))


def test_backbone_keeps_its_feature_maps():
    module = LambdaModule(
        lambda m, x: (y := m.conv(x)) * y.sigmoid(), conv=create_conv(torch.eye(8, 3), 4)
    )
    network = extract_logits_network(capture_network(module, INPUT_SHAPE), "segmentation", [3])
    torch.testing.assert_close(
        network(generate_smooth_images(2)), module(generate_smooth_images(2))
    )


@pytest.mark.parametrize(
    ("postprocess", "layer_count"),
    [
        (lambda m, x: m.norm(pool_features(x)) + m.offset, 2),
        (lambda m, x: pool_features(x) - pool_features(x).mean(1, True), 3),
    ],
    ids=["per_class_parameters", "mixed_classes"],
)
def test_remapping_covers_the_operations_after_the_head(postprocess, layer_count, device):
    norm = nn.BatchNorm1d(3)
    norm.running_mean += torch.arange(3)
    module = create_color_model(
        postprocess, norm=norm, offset=nn.Parameter(torch.tensor([3.0, 5, 4]))
    )
    remapped = remap_outputs(capture_network(module, INPUT_SHAPE).to(device), [2, None, 0])
    expected = module(generate_smooth_images(2)).flip(1) * torch.tensor([1, 0, 1])
    torch.testing.assert_close(
        remapped(generate_smooth_images(2).to(device)).cpu(), expected, atol=2e-3, rtol=0
    )
    assert len(remapped.weighted_layers) == layer_count
