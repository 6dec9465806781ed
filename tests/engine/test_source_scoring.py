"""`inspect` scores the source's ONNX file, and reports which images it used."""

import json
import shutil

import onnx
import pytest

from netlathe.errors import InputError
from netlathe.export.quantization import quantize_onnx
from netlathe.pipeline.inputs import source_scoring
from support.tiny_models import generate_smooth_images
from tests.color_models import (
    create_classifier,
    inspect_model,
    prepare_baseline,
    select_colors,
    write_colors,
)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_colors(tmp_path_factory.mktemp("data"), select_colors("blue", "green", "red"))


@pytest.fixture(scope="module")
def baseline_directory(dataset, tmp_path_factory):
    return prepare_baseline(create_classifier(), dataset, tmp_path_factory.mktemp("job"))[1]


@pytest.fixture
def model_directory(baseline_directory, tmp_path):
    return shutil.copytree(baseline_directory, tmp_path / "model")


def test_int8_model_is_scored_instead_of_its_float_bundle(model_directory, dataset, tmp_path):
    assert inspect_model(model_directory, dataset, tmp_path).source_score == 1
    path = model_directory / "model.onnx"
    quantize_onnx(
        path, [generate_smooth_images(4).numpy() * 1e5], path
    )  # every input rounds to zero
    assert inspect_model(model_directory, dataset, tmp_path).source_score == pytest.approx(1 / 3)
    with pytest.raises(InputError, match="omit image_size"):
        inspect_model(model_directory, dataset, tmp_path, image_size=8)


@pytest.mark.parametrize("name", [".", "model.onnx"])
def test_class_thresholds_are_applied(model_directory, dataset, tmp_path, name):
    model = onnx.load(model_directory / "model.onnx")
    model.metadata_props.add(key="class_thresholds", value=json.dumps({"red": 1e-30}))
    onnx.save(model, model_directory / "model.onnx")
    subset = write_colors(tmp_path / "subset", select_colors("green", "red"))
    assert inspect_model(model_directory / name, subset, tmp_path).source_score == 0.5


def test_single_test_directory_is_scored_in_full(dataset, tmp_path, monkeypatch):
    def get_counts(path):
        inspection = inspect_model(create_classifier(), path, tmp_path)
        return (
            inspection.scored_split,
            inspection.scored_image_count,
            inspection.available_image_count,
        )

    shutil.copytree(dataset / "test", tmp_path / "single/test")
    assert get_counts(dataset / "test") == get_counts(tmp_path / "single") == ("all", 36, 36)
    assert get_counts(dataset) == ("val", 36, 36)
    monkeypatch.setattr(source_scoring, "MAX_SCORED_IMAGES", 20)
    assert get_counts(dataset / "test") == ("all", 20, 36)
