"""Draw ground-truth and predicted masks or boxes on example images, for reports."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from netlathe.data.decoded_dataset import DatasetSplit
from netlathe.export.predict import Annotations, Box, Predictor, draw_annotations
from netlathe.export.runtime import open_session
from netlathe.report import Drawing, Example
from netlathe.tasks import TASKS

EXAMPLE_COUNT = 4
MAX_DRAWING_SIZE = 512  # pixels


def _save_drawing(
    image: Image.Image,
    annotations: Annotations,
    labels: Sequence[str],
    output_directory: Path,
    name: str,
) -> Drawing:
    annotated, legend = draw_annotations(image, annotations, labels)
    annotated.thumbnail((MAX_DRAWING_SIZE, MAX_DRAWING_SIZE))
    relative_path = f"_images/{name}.jpg"
    (output_directory / relative_path).parent.mkdir(exist_ok=True)
    annotated.save(output_directory / relative_path, quality=80, subsampling=0)
    return Drawing(image=relative_path, legend=legend)


def draw_ground_truth(
    split: DatasetSplit, index: int, labels: Sequence[str], output_directory: Path
) -> Drawing:
    """Save an image with its annotations. Ignored pixels and boxes are drawn as an extra class."""
    [target] = split.get_targets(torch.tensor([index])).numpy()
    decoded = TASKS[split.task].decode_annotations(target, ignored_class=len(labels))
    annotations = decoded if isinstance(decoded, np.ndarray) else [Box(*box) for box in decoded]
    image = split.get_pil_image(index)
    return _save_drawing(image, annotations, [*labels, "(ignored)"], output_directory, str(index))


def draw_examples(onnx_path: Path, test: DatasetSplit, output_directory: Path) -> list[Example]:
    """Save test images with their ground truth and with a model's predictions.

    All models of a job use the same images, and so the same ground-truth files.
    """
    predictor = Predictor(open_session(onnx_path))
    labels = predictor.labels
    examples = []
    for index in test.sample_balanced_indices(EXAMPLE_COUNT, 0).tolist():
        image = test.get_pil_image(index)
        name = f"{index}-{onnx_path.parent.name}"
        prediction = _save_drawing(
            image, predictor.predict_annotations(image), labels, output_directory, name
        )
        ground_truth = draw_ground_truth(test, index, labels, output_directory)
        examples.append(Example(truth=ground_truth, given=prediction))
    return examples
