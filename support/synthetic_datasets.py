"""Deterministic classification datasets of any size, written as one directory per class.

pyarrow and scikit-learn are imported late, because `benchmarks.job_overhead` measures import time.
"""

from io import BytesIO

import numpy as np
from PIL import Image

MANIFEST_GROUP_COLUMN = "part"
# The entry of `write_noise_dataset`'s directory that holds the dataset in each format.
NOISE_DATASET_PATHS = {
    "directories": "images",
    "manifest": "labels.csv",
    "parquet": "train.parquet",
}


def _write_image(path, image):
    """Encode `image` in the format of `path`'s suffix, write it, and return its bytes."""
    buffer = BytesIO()
    image.save(buffer, Image.registered_extensions()[path.suffix])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(buffer.getvalue())
    return buffer.getvalue()


def write_brightness_dataset(root, image_count, class_count, image_size):
    """Write JPEG files of noise whose brightness increases with the label. Return `root`."""
    rng = np.random.default_rng(0)
    shape = (image_count // class_count, image_size, image_size, 3)
    for label in range(class_count):
        class_pixels = rng.integers(15 * label, 15 * label + 100, shape, np.uint8)
        for index, pixels in enumerate(class_pixels):
            _write_image(root / f"class-{label}/{index}.jpg", Image.fromarray(pixels))
    return root


def write_pattern_dataset(root, image_count, class_count):
    """Write 32 px BMP files: a 4 x 4 pattern per class, plus Gaussian noise. Return `root`."""
    rng = np.random.default_rng(0)
    for label in range(class_count):
        pattern = rng.normal(128, 40, (4, 4, 3)).repeat(8, 0).repeat(8, 1)
        for index in range(image_count // class_count):
            pixels = (pattern + rng.normal(0, 40, pattern.shape)).clip(0, 255)
            _write_image(root / f"{label}/{index}.bmp", Image.fromarray(pixels.astype(np.uint8)))
    return root


def write_noise_dataset(root, image_count, class_count):
    """Write 8 px PNG files of noise in each format of `NOISE_DATASET_PATHS`. Return `root`.

    The manifest has up to two labels per image, and groups of five images.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)
    encoded_images = []
    manifest_rows = [f"file,labels,{MANIFEST_GROUP_COLUMN}"]
    for index in range(image_count):
        label = index % class_count
        image = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8))
        path = root / NOISE_DATASET_PATHS["directories"] / f"{label}/{index}.png"
        encoded_images.append(_write_image(path, image))
        manifest_rows.append(f"{index},{label};{rng.integers(class_count)},{index // 5}")
    (root / NOISE_DATASET_PATHS["manifest"]).write_text("\n".join(manifest_rows))
    table = pa.table({"image": encoded_images, "label": np.arange(image_count) % class_count})
    pq.write_table(table, root / NOISE_DATASET_PATHS["parquet"])
    return root


def write_digit_dataset(root):
    """Write scikit-learn's digits under `train/`, as 256 px JPEG files. Return `root`."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    for index, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        image = Image.fromarray(np.uint8(pixels * 15)).resize((256, 256)).convert("RGB")
        _write_image(root / f"train/{label}/{index}.jpg", image)
    return root
