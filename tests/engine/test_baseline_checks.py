"""A job stops if its baseline's score would be invalid, and fine-tuning never lowers it."""

import numpy as np
import pytest
import torch
from torch import nn

from netlathe.errors import InputError
from netlathe.graph.capture import capture_network
from netlathe.training.baseline import attach_fitted_head
from netlathe.training.chance import ScoreAgainstChance
from support.tiny_models import IMAGE_SIZE, LambdaModule, build_conv_block, build_tiny_module
from tests.color_models import (
    create_classifier,
    create_color_model,
    inspect_model,
    prepare_baseline,
    save_pixels,
    select_colors,
    write_color_masks,
    write_colors,
)
from tests.shape_datasets import write_box_dataset

BGR = select_colors("blue", "green", "red")
HOLDOUT_ERROR = r"holdout_dataset \(--holdout-dataset\).*assume_no_train_overlap"


def test_trained_source_needs_a_holdout_even_with_a_cached_baseline(tmp_path):
    job = create_classifier(), write_colors(tmp_path / "data", BGR, ["."], 30), tmp_path
    assert inspect_model(*job).needs_holdout
    assert not inspect_model(*job, assume_no_train_overlap=True).needs_holdout
    result, _ = prepare_baseline(*job, assume_no_train_overlap=True)
    assert (result.model.val_score, result.model.recipe) == (1, None)
    with pytest.raises(InputError, match=HOLDOUT_ERROR):
        prepare_baseline(*job)


def test_trained_source_that_is_fine_tuned_needs_a_holdout(tmp_path):
    colors = select_colors("blue", "green", "red", "yellow")
    dataset = write_colors(tmp_path / "data", colors, ["."], 30)
    with pytest.raises(InputError, match=HOLDOUT_ERROR):
        prepare_baseline(create_classifier(labels=["red", "green", "blue"]), dataset, tmp_path)


@pytest.mark.parametrize(
    ("rows", "splits"),
    [(None, ["train", "test"]), (torch.zeros(3, 3), ["."]), (torch.eye(5, 3), ["."])],
)
def test_other_jobs_need_no_holdout(tmp_path, rows, splits):
    dataset = write_colors(tmp_path / "data", BGR, splits, 30)
    assert not inspect_model(create_classifier(rows), dataset, tmp_path).needs_holdout


@pytest.mark.parametrize("task", ["classification", "segmentation", "detection"])
def test_baseline_at_chance_level_fails_with_a_budget_hint(tmp_path, task):
    module, dataset = build_tiny_module("grouped"), tmp_path / "data"
    if task == "classification":
        write_colors(dataset, {"a": 0, "b": 0, "c": 0}, count=20)
    elif task == "segmentation":  # the background has the largest logit everywhere
        module = create_color_model(lambda m, maps: maps, [[1, 1, 1], [0, 0, 0]])
        write_color_masks(dataset, 2)
    else:
        write_box_dataset(dataset, 30)
    training = {"baseline": {"learning_rate": 1e-9}}
    hint = r"learned nothing.*at least \d+ minutes, and training.max_epochs to \d+"
    with pytest.raises(InputError, match=hint):
        prepare_baseline(module, dataset, tmp_path, image_size=IMAGE_SIZE, training=training)


@pytest.mark.parametrize(
    ("score", "chance", "standard_error", "expected"),
    [
        (0.014, 0, 0, False),
        (0.58, 0.5, 0.05, False),
        (0.58, 0.5, 0.01, True),
        (1.0, 0.5, 0.3, True),  # four validation images
    ],
)
def test_gain_over_chance_must_exceed_the_noise(score, chance, standard_error, expected):
    assert ScoreAgainstChance(score, chance, standard_error).exceeds_chance() == expected


def test_fine_tuning_that_harms_the_linear_probe_is_discarded(tmp_path):
    recipe = {"learning_rate": 50, "optimiser": "adamw", "batch_size": 4, "freeze_norms": True}
    dataset = write_colors(tmp_path / "data", BGR)
    result, _ = prepare_baseline(
        create_classifier(torch.eye(5, 3)), dataset, tmp_path, training={"baseline": recipe}
    )
    assert result.model.val_score == 1
    assert "The baseline is the linear probe" in result.notes[-1]


def test_norm_statistics_use_many_images_when_batches_are_small(tmp_path, load_dataset, device):
    rng = np.random.default_rng(0)
    for index in range(128):
        pixels = rng.integers(200, size=3) + rng.integers(50, size=(IMAGE_SIZE, IMAGE_SIZE, 3))
        splits = ["train", "val", "test"] if index < 8 else ["train"]
        for split in splits:
            pixels = rng.permutation(pixels)
            save_pixels(pixels, tmp_path / f"data/{split}/{index % 2}/{index}.png")
    train = load_dataset(tmp_path / "data", device).get_split("train")
    train.inference_batch_size = 10  # as at 224 px
    module = LambdaModule(
        lambda m, x: m.head(m.stem(x).mean((2, 3))),
        stem=build_conv_block(3, 8, 1),
        head=nn.Linear(8, 5),
    )
    source = capture_network(module, (3, IMAGE_SIZE, IMAGE_SIZE)).to(device)
    network = attach_fitted_head(source, train, train.sample_balanced_indices(64, 0))
    outputs = network.layers_by_name["stem.0"](torch.cat(list(train.iterate_batches())))
    norm = network.layers_by_name["stem.1"]
    actual = norm.running_var, norm.running_mean
    torch.testing.assert_close(actual, torch.var_mean(outputs, (0, 2, 3)), rtol=0.05, atol=2e-3)
