"""Each result's standalone predict.py gives the same predictions as netlathe."""

import ast
import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image, ImageColor
from scipy.special import expit, softmax

from netlathe.data.preprocessing import Preprocessing
from netlathe.errors import InputError
from netlathe.export import predict
from netlathe.export.bundle import Bundle
from netlathe.export.onnx_export import write_model
from netlathe.export.prediction import predict_images
from netlathe.export.runtime import open_session, run_session
from netlathe.image_io import load_rgb_image
from netlathe.model_files import generate_predict_script
from netlathe.spec import Limits
from support.tiny_models import IMAGE_SIZE, generate_smooth_images

ISOLATED_RUNNER = """
import runpy, sys
sys.modules.update(dict.fromkeys(["netlathe", "torch", "timm", "scipy", "onnx"]))
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
LABELS = ["background", "猫 [red]\x1b", "dog"]
# A pixel's class is its strongest channel.
SEGMENTER = "(float[1,3,10,20] logits) { logits = Identity(images) }"
DETECTOR = """(float[1,3,4] boxes, float[1,3] scores, int64[1,3] labels) {
    boxes = Constant<value = float[1,3,4] {2,1,10,9, 12,5,20,10, 0,0,0,0}>()
    scores = Constant<value = float[1,3] {0.75, 0.25, 0}>()
    labels = Constant<value = int64[1,3] {1, 2, 0}>()
}"""


def run_script(*arguments):
    lines = subprocess.check_output([sys.executable, "-c", ISOLATED_RUNNER, *arguments])
    return list(map(json.loads, lines.splitlines()))


def write_script(directory):
    (directory / "predict.py").write_text(generate_predict_script(), encoding="utf-8")
    return directory / "predict.py"


def test_generated_script_defines_each_name_once_and_keeps_its_usage():
    module = ast.parse(generate_predict_script())
    definitions = (ast.FunctionDef, ast.ClassDef)
    names = [node.name for node in module.body if isinstance(node, definitions)]
    assignments = [node for node in module.body if isinstance(node, ast.Assign)]
    names += [ast.unparse(target) for node in assignments for target in node.targets]
    assert len(names) == len(set(names))
    assert {"convert_to_rgb", "compute_probabilities", "select_classes"} <= set(names)
    assert ast.get_docstring(module) == predict.__doc__.strip()


def write_onnx_model(directory, task, graph, crop_mode="squash"):
    text = f'<ir_version: 8, opset_import: ["" : 18]> m (float[1,3,10,20] images) => {graph}'
    model = onnx.parser.parse_model(text)
    normalization = {"mean": [0.5], "std": [0.5], "crop_mode": crop_mode}
    preprocessing = Preprocessing(input_size=(3, 10, 20), **normalization).model_dump_json()
    metadata = {"labels": json.dumps(LABELS), "preprocessing": preprocessing, "task": task}
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, directory / "model.onnx")
    return directory / "model.onnx"


@pytest.fixture
def photo(tmp_path):
    """A red image with a green top right quarter, 400 x 600 after its EXIF rotation."""
    image, exif = Image.new("RGB", (400, 600), (160, 100, 100)), Image.Exif()
    image.paste((100, 160, 100), (200, 0, 400, 300))
    exif[0x0112] = 6
    image.rotate(90, expand=True).save(tmp_path / "a.b.png", exif=exif)
    return tmp_path / "a.b.png"


@pytest.fixture(scope="module")
def image_paths(tmp_path_factory):
    directory, generator = tmp_path_factory.mktemp("images"), np.random.default_rng(0)

    def generate_noise(*shape, dtype=np.uint8):
        return Image.fromarray(generator.integers(0, np.iinfo(dtype).max, shape, dtype=dtype))

    exif = Image.Exif()
    exif[0x0112] = 6
    generate_noise(37, 61, 3).save(directory / "rotated.jpg", exif=exif)
    generate_noise(9, 50, 4).save(directory / "alpha.png")
    generate_noise(33, 21, dtype=np.uint16).save(directory / "deep.png")
    generate_noise(40, 40).convert("P").save(directory / "palette.gif", transparency=3)
    generate_noise(25, 28, 3).convert("CMYK").save(directory / "print.tiff")
    Image.fromarray(generator.random((20, 30), np.float32)).save(directory / "float.tiff")
    return sorted(directory.iterdir())


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("input_size", [(3, 16, 16), (1, 17, 17), (3, 13, 30), (1, 32, 20)])
def test_script_preprocessing_matches_timm(image_paths, crop_mode, input_size):
    for crop_pct, interpolation in ((1, "bicubic"), (0.875, "bilinear"), (0.7, "lanczos")):
        preprocessing = Preprocessing(
            input_size=input_size,
            crop_mode=crop_mode,
            crop_pct=crop_pct,
            interpolation=interpolation,
        )
        for path in image_paths:
            expected = preprocessing.build_transform()(load_rgb_image(path, 10**6))
            actual = predict.preprocess_image(predict.load_image(path), preprocessing.model_dump())
            np.testing.assert_allclose(actual, expected, atol=1e-5, err_msg=path.name)


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_standalone_script_matches_netlathe_predictions(
    get_tiny_network, image_paths, tmp_path, task
):
    bundle = Bundle(
        get_tiny_network("grouped"),
        list("abcdéfg"),
        Preprocessing().replace_image_size(IMAGE_SIZE),
        task,
    )
    write_model(bundle, generate_smooth_images(2), tmp_path)
    lines = run_script(tmp_path / "predict.py", *image_paths)
    session = open_session(tmp_path / "model.onnx")
    predictions = predict_images(tmp_path / "model.onnx", image_paths, Limits())
    for path, line, prediction in zip(image_paths, lines, predictions, strict=True):
        image = bundle.preprocessing.build_transform()(load_rgb_image(path, 10**6))
        logits = run_session(session, image[None].numpy())[0][0]
        probabilities = expit(logits) if task == "multilabel" else softmax(logits)
        assert prediction.labels[0] == (
            bundle.labels[logits.argmax()],
            pytest.approx(probabilities.max(), 1e-3),
        )
        positive_labels = [pair for pair in prediction.labels if pair[1] >= 0.5]
        expected = dict(positive_labels if task == "multilabel" else prediction.labels[:1])
        assert expected and line["labels"] == pytest.approx(expected, abs=1e-5)


def test_mask_has_the_image_size_and_overwrites_no_file(photo, tmp_path):
    model = write_onnx_model(tmp_path, "segmentation", SEGMENTER)
    (tmp_path / "a.b.mask.png").write_text("the user's")
    [line] = run_script(write_script(tmp_path), "--model", model, "--out", tmp_path, photo)
    [prediction] = predict_images(model, [photo], Limits(), tmp_path)
    assert (line["mask"], prediction.mask) == (str(tmp_path / "a.b-2.mask.png"), "a.b-3.mask.png")
    assert (tmp_path / "a.b.mask.png").read_text() == "the user's"
    assert dict(line["shares"]) == dict(prediction.shares)
    assert dict(prediction.shares) == pytest.approx({LABELS[0]: 0.75, LABELS[1]: 0.25}, abs=0.01)

    mask, expected = np.asarray(Image.open(line["mask"])), np.zeros((600, 400))
    expected[:300, 200:] = 1
    assert (mask == expected).mean() > 0.99
    [(name, color)], overlay = prediction.legend, Image.open(line["drawn"])
    blended_color = np.average([ImageColor.getrgb(color), (100, 160, 100)], 0, [140, 115])
    assert name == LABELS[1] and overlay.getpixel((300, 100)) == pytest.approx(blended_color, abs=3)
    assert overlay.getpixel((100, 100)) == pytest.approx((160, 100, 100), abs=3)


def test_boxes_are_in_image_pixels_and_labels_stay_text(photo, tmp_path):
    model = write_onnx_model(tmp_path, "detection", DETECTOR)
    box = {"label": LABELS[1], "score": 0.75, "box": [40, 60, 200, 540]}
    assert run_script(write_script(tmp_path), "--model", model, photo)[0]["boxes"] == [box]


def load_with_thresholds(path, thresholds):
    model = onnx.load(path)
    model.metadata_props.add(key="class_thresholds", value=json.dumps(thresholds))
    return predict.Predictor(open_session(model.SerializeToString()))


def test_class_thresholds_select_boxes(tmp_path):
    path = write_onnx_model(tmp_path, "detection", DETECTOR)
    model = load_with_thresholds(path, {LABELS[1]: 0.8, "dog": 0.25})
    assert [box.label for box in model.predict_annotations(Image.new("RGB", (20, 10)))] == [2]


def test_class_thresholds_select_pixels(tmp_path):
    path, image = (
        write_onnx_model(tmp_path, "segmentation", SEGMENTER),
        Image.new("RGB", (40, 20), "red"),
    )
    image.paste((255, 0, 200), (20, 0, 40, 20))  # the probability of "dog" rises from 0.11 to 0.36
    mask = load_with_thresholds(path, {"dog": 0.3}).predict_annotations(image)
    assert (mask[:, :18] == 0).all() and (mask[:, 22:] == 2).all()


def test_invalid_model_or_image_is_named_in_the_error(photo, tmp_path):
    with pytest.raises(InputError, match=r"'a\.b\.png' is not a model"):
        predict_images(photo, [photo], Limits())
    model = write_onnx_model(tmp_path, "classification", SEGMENTER, "center")
    with pytest.raises(InputError, match=r"cannot read 'model\.onnx'"):
        predict_images(model, [model], Limits())
    Image.new("L", (5000, 1)).save(photo)
    with pytest.raises(InputError, match="aspect ratio is too extreme"):
        predict_images(model, [photo], Limits())
