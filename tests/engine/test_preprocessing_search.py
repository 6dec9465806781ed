"""The preprocessing of a source that does not state it is detected from its scores."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from timm.data import create_transform
from torch import nn

from netlathe.data.preprocessing import Preprocessing
from netlathe.graph.capture import capture_network
from netlathe.importers.packing import pack_model
from netlathe.pipeline.inputs.dataset_loading import DatasetLoader
from netlathe.pipeline.inputs.preprocessing_variants import reverse_input_channels
from support.tiny_models import IMAGE_SIZE, LambdaModule, generate_smooth_images
from tests.color_models import (
    PRETRAINED_CFG,
    SPLITS,
    create_classifier,
    create_color_model,
    create_conv,
    inspect_model,
    prepare_baseline,
    save_pixels,
    select_colors,
    write_colors,
)

BRIGHTNESS = {"a": 20, "b": 60, "c": 100, "d": 140, "e": 180}
SIZE_ONLY = {"input_size": (3, IMAGE_SIZE, IMAGE_SIZE)}


def create_brightness_model(mean, std):
    """Return a nearest-centroid classifier of BRIGHTNESS, for inputs with this `mean` and `std`."""
    centroids = ((torch.tensor([*BRIGHTNESS.values()]) + 10) / 255 - mean) / std
    head = nn.Linear(8, len(centroids))
    weight = centroids[:, None] * torch.eye(1, 8)
    head.load_state_dict({"weight": weight, "bias": -(centroids**2) / 2})
    stem = create_conv(torch.ones(8, 3) / 3)
    return nn.Sequential(stem, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


@pytest.fixture
def brightness(tmp_path):
    return write_colors(tmp_path / "data", BRIGHTNESS, noise=20)


@pytest.mark.parametrize(("mean", "std"), [(0, 1), (0, 1 / 255), (0.5, 0.5)])
def test_normalization_is_detected_and_reported(tmp_path, brightness, mean, std, device):
    module = create_brightness_model(mean, std)
    inspection = inspect_model(
        module, brightness, tmp_path, image_size=IMAGE_SIZE, device=device.type
    )
    assert inspection.source_score == 1
    assert inspection.preprocessing["mean"] == pytest.approx([mean] * 3)
    assert inspection.preprocessing["std"] == pytest.approx([std] * 3)
    assert "does not state its preprocessing" in inspection.notes[0]
    assert "std" not in inspection.assumed


def test_stated_normalization_is_never_replaced(tmp_path, brightness):
    module = create_brightness_model(0, 1)
    fields = {"image_size": IMAGE_SIZE, "preprocessing": {"mean": [0.5], "std": [0.25]}}
    assert inspect_model(module, brightness, tmp_path, **fields).preprocessing["std"] == [0.25] * 3
    module.pretrained_cfg = PRETRAINED_CFG
    assert inspect_model(module, brightness, tmp_path).preprocessing["std"] == [0.25] * 3


def test_assumed_preprocessing_is_kept_without_a_significant_gain(tmp_path, monkeypatch):
    dataset = write_colors(tmp_path / "data", {"a": 0, "b": 0, "c": 0}, count=20)
    module = create_color_model(lambda m, maps: maps.mean((2, 3)), config=SIZE_ONLY)
    inspection = inspect_model(module, dataset, tmp_path)
    expected = Preprocessing().replace_image_size(IMAGE_SIZE).model_dump(mode="json")
    assert (inspection.preprocessing, inspection.notes) == (expected, [])
    monkeypatch.delattr(DatasetLoader, "decode_rows")  # the second search is a cache hit
    assert inspect_model(module, dataset, tmp_path).preprocessing == expected


def test_bgr_source_is_exported_for_rgb_images(tmp_path):
    dataset = write_colors(tmp_path / "data", select_colors("green", "red"))
    module = create_color_model(
        lambda m, x: x.mean((2, 3)), [[0, 0, 0], [0, 0, 1]], config=SIZE_ONLY
    )
    module.head.bias.data[0] = 0.5
    result, directory = prepare_baseline(module, dataset, tmp_path)
    assert result.model.recipe is None and "with BGR" in result.notes[0]
    session = onnxruntime.InferenceSession(directory / "model.onnx")
    settings = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    paths = [dataset / "test" / label / "0.png" for label in ("green", "red")]
    images = np.stack([create_transform(**settings)(Image.open(path)) for path in paths])
    assert session.run(None, {"images": images})[0].argmax(1).tolist() == [0, 1]


def test_channels_are_reversed_before_any_first_operation(device):
    scale = nn.Parameter(torch.arange(3.0).view(3, 1, 1))
    module = LambdaModule(lambda m, x: m.net(x * m.scale), net=create_classifier(), scale=scale)
    network, images = (
        capture_network(module, (3, IMAGE_SIZE, IMAGE_SIZE)).to(device),
        generate_smooth_images(2).to(device),
    )
    torch.testing.assert_close(reverse_input_channels(network)(images), network(images.flip(1)))


def test_center_crop_is_detected(tmp_path):
    """The class is the color of the central square, and the other color fills the sides."""
    rng = np.random.default_rng(0)
    for split, label, index in np.ndindex(3, 2, 12):
        pixels = rng.integers(0, 60, (IMAGE_SIZE, 2 * IMAGE_SIZE, 3))
        pixels[:, IMAGE_SIZE // 2 : -IMAGE_SIZE // 2, label] += 170
        pixels[:, : IMAGE_SIZE // 2, index % 2] += 195
        pixels[:, -IMAGE_SIZE // 2 :, index % 2] += 195
        save_pixels(pixels, tmp_path / f"data/{SPLITS[split]}/{label}/{index}.png")
    config = {name: PRETRAINED_CFG[name] for name in ("input_size", "mean", "std")}
    module = create_color_model(lambda m, x: x.mean((2, 3)), torch.eye(2, 3), config=config)
    inspection = inspect_model(module, tmp_path / "data", tmp_path)
    assert (inspection.source_score, inspection.preprocessing["crop_mode"]) == (1, "center")


def test_image_size_is_detected(tmp_path):
    """The model detects stripes of one pixel, which any other size blurs."""
    rng = np.random.default_rng(0)
    for split, label, index in np.ndindex(3, 2, 12):
        stripes = (np.arange(32) % 2 * 150 if label else np.full(32, 75))[:, None, None]
        pixels = rng.integers(0, 20, (32, 32, 3)) + stripes
        save_pixels(pixels, tmp_path / f"data/{SPLITS[split]}/{label}/{index}.png")
    stem, head = nn.Conv2d(3, 4, (2, 1), bias=False), nn.Linear(4, 2)
    stem.weight.data = torch.tensor([[1.0], [-1]]).repeat(4, 3, 1, 1) / 12
    head.load_state_dict(
        {"weight": torch.eye(2)[:, 1:].repeat(1, 4), "bias": torch.tensor([1.0, 0])}
    )
    module = nn.Sequential(stem, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
    module.pretrained_cfg = {name: PRETRAINED_CFG[name] for name in ("mean", "std", "crop_pct")}
    inspection = inspect_model(module, tmp_path / "data", tmp_path)
    assert (inspection.source_score, inspection.data.image_size) == (1, 32)


def test_backbone_input_scale_is_detected_by_a_linear_probe(tmp_path):
    """Its ReLU outputs zero unless pixels range from 0 to 255."""
    dataset = write_colors(tmp_path / "data", select_colors("blue", "green", "red"))
    module = create_color_model(lambda m, x: x.mean((2, 3)), torch.eye(5, 3), config=SIZE_ONLY)
    module.stem.bias.data -= 100
    inspection = inspect_model(module, dataset, tmp_path)
    assert inspection.preprocessing["std"] == pytest.approx([1 / 255] * 3)


def test_assumed_preprocessing_of_a_packed_model_is_searched(tmp_path, brightness):
    torch.save(create_brightness_model(0, 1), tmp_path / "model.pt")
    pack_model(str(tmp_path / "model.pt"), tmp_path / "packed", image_size=IMAGE_SIZE)
    inspection = inspect_model(tmp_path / "packed", brightness, tmp_path)
    assert (inspection.source_score, inspection.preprocessing["std"]) == (1, [1.0] * 3)
