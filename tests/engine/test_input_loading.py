"""`inspect` and `predict` with grayscale, non-square and multi-label inputs."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from scipy.special import expit
from timm.data import create_transform
from torch import nn

from netlathe.context import StepContext
from netlathe.data.preprocessing import Preprocessing
from netlathe.errors import InputError
from netlathe.export.prediction import predict_images
from netlathe.pipeline.inputs import dataset_loading
from netlathe.pipeline.inspection import inspect_job
from netlathe.spec import JobSpec, Limits
from support.tiny_models import IMAGE_SIZE, build_tiny_module


@pytest.fixture
def inspect_dataset(tmp_path):
    def run_inspection(dataset, channels=3, num_classes=2, **fields):
        """The model flattens its feature maps, so it needs images of SIZE**2 pixels."""
        torch.manual_seed(0)
        convs = nn.Conv2d(channels, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 1)
        module = nn.Sequential(*convs, nn.Flatten(), nn.Linear(8 * IMAGE_SIZE**2, num_classes))
        spec = JobSpec(model="module", dataset=str(dataset), **fields)
        return inspect_job(
            spec, tmp_path, StepContext(cache_directory=tmp_path / "cache", module=module)
        )

    return run_inspection


def test_grayscale_model_gets_grayscale_images_at_its_fixed_size(
    write_images, inspect_dataset, tmp_path
):
    inspection = inspect_dataset(
        write_images({"a": 5, "b": 5}), channels=1, preprocessing={"mean": [0.5]}
    )
    assert inspection.preprocessing["input_size"] == [1, IMAGE_SIZE, IMAGE_SIZE]
    assert (inspection.preprocessing["mean"], inspection.data.image_size) == ([0.5], IMAGE_SIZE)
    assert "std" in inspection.assumed and "mean" not in inspection.assumed
    assert Image.open(tmp_path / inspection.samples[0].image).mode == "L"


def test_multilabel_dataset_is_inspected_at_a_non_square_size(write_images, inspect_dataset):
    root = write_images({".": 20})
    rows = "".join(f"{index}.png,1,{index % 2}\n" for index in range(20))
    (root / "labels.csv").write_text(f"file,sea,sun\n{rows}")
    size = (IMAGE_SIZE // 2, IMAGE_SIZE * 2)
    inspection = inspect_dataset(root, image_size=size)
    assert (inspection.metric, inspection.data.image_size) == ("map", size)
    assert 0.5 < inspection.source_score <= 1
    assert {(sample.label, *sample.also) for sample in inspection.samples} == {(0,), (0, 1)}


@pytest.mark.parametrize(("changes", "is_visible"), [({}, True), ({"crop_pct": 0.5}, False)])
def test_new_head_gets_uncropped_images_by_default(write_images, tmp_path, changes, is_visible):
    root = write_images({"good": 3, "chipped": 3})
    for file in root.glob("*/*"):
        image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), "white")
        image.paste(Image.open(file).point(lambda level: level // 2), (1, 0))
        image.save(file)
    module = build_tiny_module("plain")
    module.pretrained_cfg = {"input_size": (3, IMAGE_SIZE, IMAGE_SIZE), "crop_pct": 0.75}
    spec = JobSpec(model="module", dataset=str(root), preprocessing=changes)
    inspection = inspect_job(
        spec, tmp_path, StepContext(cache_directory=tmp_path / "cache", module=module)
    )
    edge = np.asarray(Image.open(tmp_path / inspection.samples[0].image))[:, 0]
    assert (edge == 255).all() == is_visible


def test_second_job_does_not_unpack_the_archive_again(
    write_images, inspect_dataset, tmp_path, monkeypatch
):
    archive = shutil.make_archive(str(tmp_path / "set"), "zip", write_images({"a": 5, "b": 5}))
    first, original_find = inspect_dataset(archive), dataset_loading.find_dataset
    overrides = {"read": lambda scratch_directory: pytest.fail("it was read again")}
    monkeypatch.setattr(
        dataset_loading, "find_dataset", lambda *args: replace(original_find(*args), **overrides)
    )
    assert inspect_dataset(archive).data == first.data


@pytest.mark.parametrize("crop_mode", ["squash", "center", "border"])
def test_non_square_grayscale_images_match_the_metadata_transform(
    write_images, load_dataset, crop_mode
):
    preprocessing = Preprocessing(input_size=(1, 8, 20), crop_mode=crop_mode, crop_pct=0.9)
    root = write_images({"train/a": 3, "train/b": 3, "test/a": 1})
    test = load_dataset(root, preprocessing=preprocessing).get_split("test")
    transform = create_transform(**json.loads(preprocessing.model_dump_json()))
    expected = transform(Image.open(root / "test/a/0.png").convert("L"))
    assert test.input_shape == expected.shape == (1, 8, 20)
    torch.testing.assert_close(test.get_images(torch.tensor([0]))[0], expected)


@pytest.mark.parametrize(
    ("mean", "cause"), [([0.4, 0.5, 0.6], "for a grayscale model"), ([127.5], "divide it by 255")]
)
def test_invalid_mean_is_rejected(mean, cause):
    changes = JobSpec(model="m", dataset="d", preprocessing={"mean": mean}).preprocessing
    with pytest.raises(InputError, match=cause):
        Preprocessing().convert_to_grayscale().apply_overrides(changes)


def test_multilabel_prediction_has_independent_probabilities(tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> '
        "pixels (float[n, 1, 1, 8] input) => (float[n, 8] logits) { logits = Flatten(input) }"
    )
    preprocessing = Preprocessing(input_size=(1, 1, 8), mean=(0.1,), std=(1,)).model_dump_json()
    metadata = {"labels": json.dumps(list("abcdefgh")), "preprocessing": preprocessing}
    onnx.helper.set_model_props(model, metadata | {"task": "multilabel"})
    onnx.save(model, tmp_path / "model.onnx")
    levels = np.arange(0, 160, 20, dtype=np.uint8)
    Image.fromarray(levels[None]).convert("RGB").save(tmp_path / "image.png")
    [prediction] = predict_images(tmp_path / "model.onnx", [tmp_path / "image.png"], Limits())
    labels, probabilities = zip(*prediction.labels, strict=True)
    assert labels == tuple("hgfedc")
    assert probabilities == pytest.approx(expit(levels[:1:-1] / 255 - 0.1))
