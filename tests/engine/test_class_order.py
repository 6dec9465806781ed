"""A source's outputs are matched to the dataset's classes by name, by convention or by score."""

import numpy as np
import pytest
import torch
from torch import nn

from netlathe.graph.capture import capture_network
from netlathe.training.baseline import initialize_baseline
from netlathe.training.class_order import match_head
from support.tiny_models import IMAGE_SIZE, generate_smooth_images
from tests.color_models import (
    PRETRAINED_CFG,
    create_classifier,
    inspect_model,
    save_pixels,
    select_colors,
    write_colors,
)

RGB = ["red", "green", "blue"]


@pytest.mark.parametrize("is_natural_order", [False, True])
def test_weak_model_keeps_a_known_class_order(tmp_path, is_natural_order):
    """With two training images of each class, an assignment fits the model's errors."""
    rng = np.random.default_rng(0)
    class_count = 40
    is_correct = []
    templates = rng.normal(size=(class_count, IMAGE_SIZE, IMAGE_SIZE, 1)) / IMAGE_SIZE
    templates -= templates.mean((1, 2), keepdims=True)
    for split, image_count in (("train", 2), ("val", 4), ("test", 1)):
        for label, index in np.ndindex(class_count, image_count):
            noise = rng.normal(size=(IMAGE_SIZE, IMAGE_SIZE, 1))
            pixels = np.uint8(np.clip(128 + 30 * (2 * templates[label] + noise), 0, 255))
            name = str(label) if is_natural_order else f"{label:02}"
            save_pixels(pixels.repeat(3, 2), tmp_path / f"data/{split}/{name}/{index}.png")
            if split == "val":
                is_correct.append((templates * pixels).sum((1, 2, 3)).argmax() == label)
    conv = nn.Conv2d(3, class_count, IMAGE_SIZE, bias=False)
    head = nn.Linear(class_count, class_count)
    conv.weight.data = torch.tensor(templates).float().permute(0, 3, 1, 2).repeat(1, 3, 1, 1)
    head.load_state_dict({"weight": torch.eye(class_count), "bias": torch.zeros(class_count)})
    module = nn.Sequential(conv, nn.ReLU(), nn.Flatten(), head)
    module.pretrained_cfg = PRETRAINED_CFG
    assert 0.3 < np.mean(is_correct) < 0.6
    score = inspect_model(module, tmp_path / "data", tmp_path).source_score
    assert score == pytest.approx(np.mean(is_correct))


def test_known_orders_match_common_dataset_loaders():
    source = capture_network(create_classifier(torch.eye(4, 3)), (3, IMAGE_SIZE, IMAGE_SIZE))
    labels = ["B", "a10", "a2", "c"]
    orders = match_head(source, None, labels, "classification").known_orders
    assert orders == [(0, 1, 2, 3), (2, 1, 0, 3), (2, 0, 1, 3)]
    names = ["C", "A2, a synonym", "b", "A10"]
    assert match_head(source, names, labels, "classification").known_orders == [(2, 3, 1, 0)]


@pytest.fixture
def adapt_rgb_source(tmp_path, load_dataset, reporter, device):
    """Return a function from colors to the initial baseline, the source and the val split."""

    def adapt_source(*labels):
        data = load_dataset(write_colors(tmp_path / "data", select_colors(*labels)), device)
        source = capture_network(create_classifier(), (3, IMAGE_SIZE, IMAGE_SIZE)).to(device)
        return initialize_baseline(source, RGB, data, 64, reporter), source, data.get_split("val")

    return adapt_source


def test_named_source_keeps_its_weights_for_a_class_subset(adapt_rgb_source, device):
    initial, source, _ = adapt_rgb_source("blue", "red")
    images = generate_smooth_images(4).to(device)
    assert initial.is_trained and initial.was_trained_on_dataset
    torch.testing.assert_close(initial.network(images), source(images)[:, [2, 0]])


def test_named_source_keeps_its_weights_with_a_new_class(adapt_rgb_source, device):
    initial, source, val = adapt_rgb_source(*RGB, "yellow")
    images = generate_smooth_images(4).to(device)
    assert not initial.is_trained and initial.was_trained_on_dataset
    torch.testing.assert_close(
        initial.network(images)[:, :3], source(images).flip(1), atol=2e-3, rtol=0
    )
    assert initial.network(next(val.iterate_batches())).argmax(1).cpu().equal(val.labels)
