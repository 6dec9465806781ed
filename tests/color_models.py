"""Datasets whose class is a color, and models that classify them without any training."""

from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import torch
from PIL import Image
from torch import nn

from netlathe.context import StepContext
from netlathe.pipeline.artifacts import ArtifactStore
from netlathe.pipeline.inspection import inspect_job
from netlathe.pipeline.runner import run_step
from netlathe.pipeline.step_types import Step
from netlathe.search.state import SearchState
from netlathe.spec import JobSpec
from support.tiny_models import IMAGE_SIZE, LambdaModule

SPLITS = ("train", "val", "test")
# A complete timm `pretrained_cfg`, which disables the preprocessing search.
PRETRAINED_CFG = {
    "input_size": (3, IMAGE_SIZE, IMAGE_SIZE),
    "mean": (0.5,) * 3,
    "std": (0.25,) * 3,
    "crop_pct": 1.0,
    "crop_mode": "squash",
}
COLORS = {"red": (170, 0, 0), "green": (0, 170, 0), "blue": (0, 0, 170), "yellow": (170, 170, 0)}


def save_pixels(pixels, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.uint8(pixels)).save(path)


def write_colors(root, colors, splits=SPLITS, count=12, noise=80):
    """`colors` maps each label to the RGB offset of its images."""
    rng = np.random.default_rng(0)
    for split in splits:
        for label, color in colors.items():
            for index in range(count):
                pixels = rng.integers(0, noise, (IMAGE_SIZE, IMAGE_SIZE, 3)) + color
                save_pixels(pixels, root / split / label / f"{index}.png")
    return root


def select_colors(*labels):
    return {label: COLORS[label] for label in labels}


def write_color_masks(root, class_count):
    """A pixel's class is the index of its largest channel."""
    rng = np.random.default_rng(0)
    for split in SPLITS:
        for index in range(12):
            mask = (
                rng.integers(0, class_count, (2, 2))
                .repeat(IMAGE_SIZE // 2, 0)
                .repeat(IMAGE_SIZE // 2, 1)
            )
            pixels = np.eye(3)[mask] * 170 + rng.integers(0, 80, (IMAGE_SIZE, IMAGE_SIZE, 3))
            save_pixels(pixels, root / "images" / split / f"{index}.png")
            save_pixels(mask, root / "masks" / split / f"{index}.png")
    return root


def create_conv(weight, stride=1):
    """Return a 1 x 1 convolution with these (outputs, inputs) weights."""
    weight = torch.as_tensor(weight, dtype=torch.float32)
    conv = nn.Conv2d(weight.shape[1], len(weight), 1, stride)
    conv.load_state_dict({"weight": weight[..., None, None], "bias": torch.zeros(len(weight))})
    return conv


def create_color_model(tail, rows=None, stride=1, config=PRETRAINED_CFG, **submodules):
    """The head's `rows` weight red, green and blue. `tail(module, maps)` gives the outputs."""
    rows = torch.eye(3) if rows is None else torch.as_tensor(rows, dtype=torch.float32)
    module = LambdaModule(
        lambda m, x: tail(m, m.head(m.stem(x).relu())),
        stem=create_conv(torch.eye(16, 3), stride),
        head=create_conv(rows @ torch.eye(3, 16)),
        **submodules,
    )
    module.pretrained_cfg = config
    return module.eval()


def create_classifier(rows=None, labels=None):
    config = PRETRAINED_CFG | {"label_names": labels}
    return create_color_model(lambda m, maps: maps.mean((2, 3)), rows, config=config)


def _create_job(model, dataset, directory, fields):
    module = model if isinstance(model, nn.Module) else None
    spec = JobSpec(model="module" if module else str(model), dataset=str(dataset), **fields)
    return (
        spec,
        Path(mkdtemp(dir=directory)),
        StepContext(cache_directory=directory / "cache", module=module),
    )


def inspect_model(model, dataset, directory, **fields):
    return inspect_job(*_create_job(model, dataset, directory, fields))


def prepare_baseline(model, dataset, directory, **fields):
    """Run a job's first step. Return its result, and the baseline's directory."""
    fields["training"] = {"max_epochs": 1, "augmentation": []} | fields.get("training", {})
    spec, output_directory, context = _create_job(model, dataset, directory, fields)
    step = Step(name="prepare", kind="prepare", seconds=60)
    result = run_step(spec, SearchState(), step, ArtifactStore({}, output_directory), context)
    return result, output_directory / "baseline"
