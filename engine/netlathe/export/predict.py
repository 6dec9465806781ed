"""Run a model from netlathe on images. Needs: pip install onnxruntime "pillow>=11" numpy

python predict.py [--model model.onnx] [--out DIRECTORY] [--min-score 0.5] IMAGE...
"""

import argparse
import colorsys
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
from PIL import Image, ImageDraw, ImageFont, ImageOps

from netlathe.class_selection import compute_probabilities, select_classes
from netlathe.image_conversion import convert_to_rgb, preserve_bit_depth

MIN_SCORE = 0.5
MIN_OVERLAY_SIZE = 384  # a smaller image is enlarged before it is drawn on
MAX_CROP_RATIO = 200  # of the resized area to the cropped area; more could exhaust the memory
MASK_OPACITY = 140  # of 255


class Box(NamedTuple):
    """A bounding box in image pixels."""

    label: int
    corners: list[float]  # x1, y1, x2, y2
    score: float | None = None


Annotations = np.ndarray | list[Box]  # a mask of class indices, or boxes


def load_image(path: Path, intensity_range: Sequence[float] | None = None) -> Image.Image:
    """Return an image file in 8-bit RGB, with its EXIF orientation applied."""
    with Image.open(path) as file:
        preserve_bit_depth(file)
        return convert_to_rgb(ImageOps.exif_transpose(file), intensity_range)


def preprocess_image(image: Image.Image, config: dict[str, Any]) -> np.ndarray:
    """Return (channels, height, width), as `timm.data.create_transform(**config)` does."""
    channels, height, width = config["input_size"]
    image = image.convert("L" if channels == 1 else "RGB")
    crop_mode = config["crop_mode"]
    new_width, new_height = (int(length / config["crop_pct"]) for length in (width, height))
    if crop_mode == "center" and new_width == new_height:
        new_width, new_height = (int(new_width * length / min(image.size)) for length in image.size)
    elif crop_mode != "squash":
        ratios = image.width / new_width, image.height / new_height
        ratio = max(ratios) if crop_mode == "border" else min(ratios)
        new_width, new_height = (round(length / ratio) for length in image.size)
    if new_width * new_height > MAX_CROP_RATIO * width * height:
        raise ValueError("its aspect ratio is too extreme for this model's crop")
    resampling = Image.Resampling[config["interpolation"].upper()]
    image = image.resize((new_width, new_height), resampling)

    border_color = tuple(round(255 * value) for value in config["mean"])
    canvas = Image.new(image.mode, (width, height), border_color)
    margins = width - new_width, height - new_height  # negative where the image is cropped
    left, top = (margin // 2 if margin > 0 else round(margin / 2) for margin in margins)
    canvas.paste(image, (left, top))
    pixels = (np.atleast_3d(np.asarray(canvas)) / 255 - config["mean"]) / config["std"]
    return pixels.transpose(2, 0, 1).astype(np.float32)


class Predictor:
    """Runs a netlathe ONNX file with the preprocessing, labels and thresholds in its metadata."""

    def __init__(self, session: onnxruntime.InferenceSession) -> None:
        metadata = session.get_modelmeta().custom_metadata_map
        self.session = session
        self.task = metadata.get("task", "classification")
        self.labels = json.loads(metadata["labels"])
        self.preprocessing = json.loads(metadata["preprocessing"])
        self.is_dense = self.task in ("segmentation", "detection")
        self.class_thresholds = json.loads(metadata.get("class_thresholds", "{}"))
        self.thresholds = {self.labels.index(k): v for k, v in self.class_thresholds.items()}
        self.intensity_range = json.loads(metadata.get("intensity_range", "null"))

    def compute_outputs(self, image: Image.Image) -> list[np.ndarray]:
        """Return the model's outputs for one image, without the batch axis."""
        batch = preprocess_image(image, self.preprocessing)[None]
        outputs = self.session.run(None, {self.session.get_inputs()[0].name: batch})
        return [output[0] for output in outputs]

    def classify_image(self, image: Image.Image) -> tuple[list[tuple[str, float]], int]:
        """Return each label with its probability, and the number of predicted labels.

        The predicted labels come first; the rest follow by decreasing probability.
        """
        probabilities = compute_probabilities(self.compute_outputs(image)[0], self.task)
        indices = np.arange(len(self.labels))
        if self.task == "multilabel":
            is_predicted = probabilities >= [self.thresholds.get(index, 0.5) for index in indices]
        else:
            is_predicted = indices == select_classes(probabilities, self.thresholds)
        order = np.lexsort((-probabilities, ~is_predicted))
        ranking = [(self.labels[index], float(probabilities[index])) for index in order]
        return ranking, int(is_predicted.sum())

    def predict_annotations(self, image: Image.Image, min_score: float = MIN_SCORE) -> Annotations:
        """Return a segmenter's mask or a detector's boxes, at the size of `image`."""
        if self.task == "detection":
            return self._predict_boxes(image, min_score)
        return self._predict_mask(image)

    def _predict_boxes(self, image: Image.Image, min_score: float) -> list[Box]:
        _, height, width = self.preprocessing["input_size"]
        scale = np.tile(np.divide(image.size, (width, height)), 2)
        boxes = []
        for corners, score, label in zip(*self.compute_outputs(image), strict=True):
            threshold = self.thresholds.get(label)
            is_detected = score > min_score if threshold is None else score >= threshold
            if is_detected:
                boxes.append(Box(int(label), (corners * scale).round(1).tolist(), float(score)))
        return boxes

    def _predict_mask(self, image: Image.Image) -> np.ndarray:
        [logits] = self.compute_outputs(image)
        if self.thresholds:
            probabilities = compute_probabilities(logits.transpose(1, 2, 0), self.task)
            selected = select_classes(probabilities, self.thresholds)
            logits = (selected == np.arange(len(logits))[:, None, None]).astype(np.float32)
        mask = np.zeros(image.size[::-1], np.uint8)
        max_logits = np.float32(-np.inf)
        for label in np.unique(logits.argmax(0)):  # one class at a time, to bound the memory
            resized = Image.fromarray(logits[label]).resize(image.size, Image.Resampling.BILINEAR)
            class_logits = np.asarray(resized)
            mask[class_logits > max_logits] = label
            max_logits = np.maximum(max_logits, class_logits)
        return mask


def serialize_annotations(annotations: Annotations, labels: Sequence[str]) -> dict[str, Any]:
    """Return the boxes, or each label's fraction of the pixels, by decreasing score or size."""
    if isinstance(annotations, list):
        boxes = [
            {"label": labels[b.label], "score": b.score, "box": b.corners} for b in annotations
        ]
        return {"boxes": boxes}
    pixel_fractions = np.divide(Image.fromarray(annotations).histogram(), annotations.size)
    order = [index for index in np.argsort(-pixel_fractions) if pixel_fractions[index]]
    return {"shares": [(labels[index], float(pixel_fractions[index])) for index in order]}


def get_label_color(label: int) -> tuple[int, ...]:
    """Return RGB. Hues are a golden angle apart, and brightness separates similar ones."""
    brightness = (1, 0.65, 0.82)[label // 7 % 3]
    return tuple(round(255 * v) for v in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.85, brightness))


def create_mask_image(mask: np.ndarray) -> Image.Image:
    """Return a palette image whose values are class indices, with each class's color."""
    image = Image.fromarray(mask)
    image.putpalette([level for label in range(256) for level in get_label_color(label)])
    return image


def draw_annotations(
    image: Image.Image, annotations: Annotations, labels: Sequence[str]
) -> tuple[Image.Image, list[tuple[str, str]]]:
    """Return the image with the annotations drawn on it, and a legend of names and colors."""
    scale = max(MIN_OVERLAY_SIZE / max(image.size), 1)
    overlay = image.convert("RGB").resize([round(length * scale) for length in image.size])
    if isinstance(annotations, list):
        names = _draw_boxes(overlay, annotations, labels, scale)
    else:
        mask_image = create_mask_image(annotations).resize(overlay.size, Image.Resampling.NEAREST)
        present_labels = np.flatnonzero(mask_image.histogram()).tolist()
        names = {
            i: labels[i] for i in present_labels if labels[i].strip("_").lower() != "background"
        }
        opacity = mask_image.point([MASK_OPACITY * (label in names) for label in range(256)], "L")
        overlay.paste(mask_image.convert("RGB"), mask=opacity)
        # White edges keep a mask visible on an object of the same color.
        values = np.asarray(mask_image)
        rows, columns = (np.diff(values, 1, k, values.take([0], k)) != 0 for k in (0, 1))
        overlay.paste("white", mask=Image.fromarray(rows | columns))
    legend = [(names[label], f"#{bytes(get_label_color(label)).hex()}") for label in sorted(names)]
    return overlay, legend


def _draw_boxes(
    image: Image.Image, boxes: list[Box], labels: Sequence[str], scale: float
) -> dict[int, str]:
    """Draw on `image`, and return the legend's text by class index."""
    drawing = ImageDraw.Draw(image)
    names = {}
    line_width = round(max(image.size) / 200)
    font = ImageFont.load_default(max(image.size) // 38)
    for label, corners, score in reversed(boxes):  # the highest score on top
        # Pillow's font has only ASCII letters. The legend maps a number to its label.
        name = labels[label]
        tag = name if name.isascii() and name.isprintable() else f"#{label}"
        names[label] = name if tag == name else f"{tag} {name}"
        text = tag if score is None else f"{tag} {score:.0%}"
        left, top, right, bottom = (value * scale for value in corners)
        # An int8 model can swap the corners of a tiny box.
        rectangle = left, top, max(left, right), max(top, bottom)
        color = get_label_color(label)
        drawing.rectangle(rectangle, outline="white", width=line_width + 1)
        drawing.rectangle(rectangle, outline=color, width=line_width)
        _, _, width, height = drawing.textbbox((line_width, 0), text, font)
        # Above the box, where it does not hide a small object.
        x, y = max(min(left, image.width - width), 0), max(top - height - line_width, 0)
        drawing.rectangle((x, y, x + width + line_width, y + height + line_width), color)
        is_light = np.dot(color, (0.3, 0.59, 0.11)) > 140
        drawing.text((x + line_width, y), text, "black" if is_light else "white", font)
    return names


def save_annotations(
    image: Image.Image, annotations: Annotations, labels: Sequence[str], stem: Path
) -> dict[str, Any]:
    """Write STEM.drawn.jpg and any STEM.mask.png. If either exists, the stem gets a number."""
    overlay, legend = draw_annotations(image, annotations, labels)
    stem.parent.mkdir(parents=True, exist_ok=True)
    for suffix in itertools.chain([""], (f"-{count}" for count in itertools.count(2))):
        files = {"drawn": f"{stem}{suffix}.drawn.jpg", "mask": f"{stem}{suffix}.mask.png"}
        if not any(Path(file).exists() for file in files.values()):
            break
    with Path(files["drawn"]).open("xb") as file:
        overlay.save(file, "JPEG", quality=90, subsampling=0)
    if isinstance(annotations, list):
        return {"drawn": files["drawn"], "legend": legend}
    with Path(files["mask"]).open("xb") as file:
        create_mask_image(annotations).save(file, "PNG")
    return files | {"legend": legend}


def main() -> None:
    """Print a line of JSON for each image on the command line."""
    parser = argparse.ArgumentParser(description="Print a line of JSON for each image.")
    parser.add_argument("--model", default=Path(__file__).with_name("model.onnx"))
    parser.add_argument("--out", type=Path, help="a directory for overlays and masks")
    parser.add_argument(
        "--min-score", type=float, default=MIN_SCORE, help="the minimum score of a box"
    )
    parser.add_argument("images", nargs="+", type=Path)
    args = parser.parse_args()
    model = Predictor(onnxruntime.InferenceSession(args.model, providers=["CPUExecutionProvider"]))
    for path in args.images:
        image = load_image(path, model.intensity_range)
        if model.is_dense:
            annotations = model.predict_annotations(image, args.min_score)
            result = serialize_annotations(annotations, model.labels)
            if args.out:
                result |= save_annotations(image, annotations, model.labels, args.out / path.stem)
        else:
            ranking, predicted_count = model.classify_image(image)
            result = {"labels": dict(ranking[:predicted_count])}
        print(json.dumps({"image": str(path), **result}))


if __name__ == "__main__":
    main()
