"""Run an exported model on image files, with the code of its `predict.py` and without torch."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image
from pydantic import FiniteFloat, TypeAdapter

from netlathe.errors import InputError
from netlathe.export.predict import MIN_SCORE, Predictor, save_annotations, serialize_annotations
from netlathe.export.runtime import open_session
from netlathe.image_io import IMAGE_READ_ERRORS, load_rgb_image
from netlathe.report import Prediction
from netlathe.spec import Limits

TOP_LABEL_COUNT = 5


def _load_model(onnx_path: Path) -> Predictor:
    try:
        # Loaded from bytes, the model cannot reference external data.
        model = Predictor(open_session(onnx_path.read_bytes()))
        TypeAdapter(list[str]).validate_python(model.labels)
        TypeAdapter(tuple[FiniteFloat, FiniteFloat] | None).validate_python(model.intensity_range)
        model.compute_outputs(Image.new("RGB", (8, 8)))
    except Exception as error:  # ONNX Runtime's errors have no common base class
        raise InputError(
            f"{onnx_path.name!r} is not a model that netlathe exported: give a result's model.onnx"
        ) from error
    return model


def predict_images(
    onnx_path: Path,
    image_paths: Sequence[Path],
    limits: Limits,
    output_directory: Path | None = None,
    min_score: float = MIN_SCORE,
) -> list[Prediction]:
    """Return a prediction for each image. Masks and boxes are drawn into `output_directory`."""
    model = _load_model(onnx_path)
    return [
        _predict_image(model, path, limits, output_directory, min_score) for path in image_paths
    ]


def _predict_image(
    model: Predictor, path: Path, limits: Limits, output_directory: Path | None, min_score: float
) -> Prediction:
    try:
        image = load_rgb_image(path, limits.image_pixels, model.intensity_range)
    except IMAGE_READ_ERRORS as error:
        raise InputError(f"cannot read {path.name!r}: give a JPEG, PNG or other image") from error
    if model.is_dense:
        annotations = model.predict_annotations(image, min_score)
        fields = serialize_annotations(annotations, model.labels)
        if output_directory:
            stem = output_directory / path.stem
            for key, value in save_annotations(image, annotations, model.labels, stem).items():
                fields[key] = value if key == "legend" else Path(value).name
        return Prediction(image=path.name, **fields)
    try:
        ranking, predicted_count = model.classify_image(image)
    except ValueError as error:
        raise InputError(f"cannot use {path.name!r}, as {error}: crop it into tiles") from error
    return Prediction(
        image=path.name,
        labels=ranking[: max(TOP_LABEL_COUNT, predicted_count)],
        predicted=[label for label, _ in ranking[:predicted_count]],
    )
