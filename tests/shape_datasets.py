"""Datasets that a tiny network learns in seconds: red squares and blue discs on gray noise."""

import numpy as np
from PIL import Image

SHAPE_IMAGE_SIZE = 32
SHAPE_NAMES = ["disc", "square"]  # mask values 1 and 2
COLORS = [(30, 60, 230), (230, 40, 30)]


def generate_shape_images(count, seed=0):
    """Yield an image, its index mask, and its one or two zero-based (label, x1, y1, x2, y2)."""
    rng = np.random.default_rng(seed)
    ys, xs = np.mgrid[:SHAPE_IMAGE_SIZE, :SHAPE_IMAGE_SIZE] + 0.5
    for image_index in range(count):
        pixels = rng.integers(100, 156, (SHAPE_IMAGE_SIZE, SHAPE_IMAGE_SIZE, 3), dtype=np.uint8)
        mask = np.zeros((SHAPE_IMAGE_SIZE, SHAPE_IMAGE_SIZE), np.uint8)
        boxes = []
        # Each shape lies in a different half of the image, so that none occludes another.
        for shape_index, half in enumerate(rng.permutation(2)[: rng.integers(1, 3)]):
            class_index = (image_index + shape_index) % 2
            shape_size = int(rng.integers(11, 16))
            x = int(
                half * SHAPE_IMAGE_SIZE // 2 + rng.integers(SHAPE_IMAGE_SIZE // 2 - shape_size + 1)
            )
            y = int(rng.integers(SHAPE_IMAGE_SIZE - shape_size + 1))
            x_distance = abs(xs - x - shape_size / 2)
            y_distance = abs(ys - y - shape_size / 2)
            is_inside = (np.maximum if class_index else np.hypot)(
                x_distance, y_distance
            ) < shape_size / 2
            pixels[is_inside] = COLORS[class_index]
            mask[is_inside] = class_index + 1
            boxes.append((SHAPE_NAMES[class_index], x, y, x + shape_size, y + shape_size))
        yield Image.fromarray(pixels), mask, boxes


def write_mask_dataset(root, count):
    """Write `images/` and `masks/`, with the labels background, disc and square. Return `root`."""
    for directory in ("images", "masks"):
        (root / directory).mkdir(parents=True, exist_ok=True)
    (root / "classes.txt").write_text("\n".join(["background", *SHAPE_NAMES]))
    for image_index, (image, mask, _) in enumerate(generate_shape_images(count)):
        image.save(root / f"images/{image_index}.png")
        Image.fromarray(mask).save(root / f"masks/{image_index}.png")
    return root


def format_voc_xml(boxes, size=(SHAPE_IMAGE_SIZE, SHAPE_IMAGE_SIZE)):
    """Return a VOC annotation, whose boxes are one-based and inclusive. Item 6 is `difficult`."""
    objects = "".join(
        f"<object><name>{name}</name><difficult>{sum(difficult)}</difficult><bndbox>"
        f"<xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax>"
        "</bndbox></object>\n"
        for name, x1, y1, x2, y2, *difficult in boxes
    )
    size_element = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>\n{size_element}\n{objects}</annotation>\n"


def write_box_dataset(root, count):
    """Write a Pascal VOC dataset with the labels disc and square. Return `root`."""
    for directory in ("JPEGImages", "Annotations"):
        (root / directory).mkdir(parents=True, exist_ok=True)
    for image_index, (image, _, boxes) in enumerate(generate_shape_images(count)):
        image.save(root / f"JPEGImages/{image_index}.png")
        (root / f"Annotations/{image_index}.xml").write_text(format_voc_xml(boxes))
    return root
