"""Batches, augmentation, optimizers, distillation and the training loop."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import chisquare
from torch import nn

from netlathe.errors import CandidateError, Interrupted
from netlathe.graph.capture import capture_network
from netlathe.layers.disturb_label import disturb_labels
from netlathe.plan import Recipe
from netlathe.progress import ProgressReporter
from netlathe.tasks.head import attach_linear_head
from netlathe.training.augmentation import sample_transforms
from netlathe.training.baseline import initialize_baseline
from netlathe.training.batches import TrainingBatches
from netlathe.training.distillation import cache_teacher_outputs, get_distillation_targets
from netlathe.training.forward_pass import predict_split, run_forward
from netlathe.training.invariance import select_augmentations
from netlathe.training.loop import TrainingRun, train_network
from netlathe.training.muon import Muon
from netlathe.training.objective import Objective
from netlathe.training.train_step import TrainStep
from netlathe.warp import warp_images
from support.tiny_models import IMAGE_SIZE, build_conv_block, generate_smooth_images

RUN = TrainingRun("tiny", seconds=600, max_epochs=3, seed=0)


def compute_accuracy(network, split):
    return float(torch.eq(*predict_split(network, split).T).float().mean())


def collect_labels(batches: TrainingBatches, batch_size, batch_count, disturb_rate=0.0):
    sample = islice(batches.iterate_batches(batch_size, 0, disturb_rate), batch_count)
    return torch.cat([batch["labels"] for batch in sample])


def test_disturb_label_samples_the_documented_distribution():
    rate, num_classes, sample_count = 0.2, 5, 200_000
    labels = torch.full((sample_count,), 3)
    counts = disturb_labels(labels, num_classes, rate, torch.Generator().manual_seed(0)).bincount()
    expected = np.full(num_classes, rate / num_classes)
    expected[3] = 1 - rate * (num_classes - 1) / num_classes
    assert chisquare(counts, expected * sample_count).pvalue > 0.01
    assert disturb_labels(labels, num_classes, 0.0).equal(labels)


def test_disturb_label_resamples_each_epoch_and_preserves_the_split(load_digits_dataset):
    split = load_digits_dataset().get_split("train")
    original_labels = split.labels.clone()
    batches = TrainingBatches(split, [], False)
    clean, noisy = (collect_labels(batches, 100, 130, rate) for rate in (0, 0.2))
    is_changed = (clean != noisy).view(10, -1).float()
    assert is_changed.mean() == pytest.approx(0.18, abs=0.015)
    assert not is_changed[0].equal(is_changed[1])
    assert split.labels.equal(original_labels)


def test_balanced_batches_sample_classes_equally(write_images, load_dataset):
    split = load_dataset(write_images({"common": 200, "rare": 6})).get_split("train")
    labels = collect_labels(TrainingBatches(split, [], True), 50, 40)
    assert labels.float().mean() == pytest.approx(0.5, abs=0.04)


def test_disturb_label_keeps_most_labels_of_a_rare_class_correct(write_images, load_dataset):
    split = load_dataset(write_images({"common": 300, "rare": 6})).get_split("train")
    batches = TrainingBatches(split, [], True)
    clean, noisy = (collect_labels(batches, 50, 40, rate) for rate in (0, 0.2))
    assert clean[noisy == 1].float().mean() == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("image_count", [1, 32])  # less than a batch; one more than a batch
def test_training_accepts_any_dataset_size(
    image_count, write_images, load_dataset, get_tiny_network, reporter
):
    held_out = {f"{split}/{name}": 1 for split in ("val", "test") for name in "ab"}
    data = load_dataset(write_images({"train/a": image_count, "train/b": 1} | held_out))
    split = data.get_split("train")
    network = attach_linear_head(get_tiny_network("residual"), 2)
    recipe = train_network(
        network, TrainingBatches(split, [], False), Recipe(epochs=15, batch_size=32), RUN, reporter
    )
    assert len(split) in (2, 33) and recipe.batch_size == min(len(split), 32)
    assert network.layers_by_name["head"].weight.abs().sum() > 0


@pytest.mark.parametrize(
    ("augmentation", "apply_expected"),
    [("mirror", lambda x: x.flip(3)), ("flip", lambda x: x.flip(2)), ("transpose", lambda x: x.mT)],
)
def test_flips_do_not_blur_pixels(augmentation, apply_expected):
    images = torch.randn(3, 3, IMAGE_SIZE, IMAGE_SIZE)
    transforms = sample_transforms(
        3, [augmentation], (IMAGE_SIZE, IMAGE_SIZE), torch.Generator(), 1.0
    )
    torch.testing.assert_close(warp_images(images, transforms), apply_expected(images))


@pytest.fixture
def select_for_regions(tmp_path, load_dataset, get_tiny_network, reporter):
    """Return a function that selects augmentations for dark images with a bright class region."""

    def select_for_dataset(class_regions, image_count):
        rng = np.random.default_rng(0)
        for name, region in class_regions.items():
            (tmp_path / "dataset" / name).mkdir(parents=True)
            for index in range(image_count):
                pixels = rng.integers(0, 60, (IMAGE_SIZE, IMAGE_SIZE), dtype=np.uint8)
                pixels[region] += 190
                Image.fromarray(pixels).save(tmp_path / "dataset" / name / f"{index}.png")
        data = load_dataset(tmp_path / "dataset")
        network = initialize_baseline(get_tiny_network("plain"), None, data, 300, reporter).network
        return select_augmentations(network, data, 300)

    return select_for_dataset


def test_mirror_is_rejected_where_it_swaps_classes(select_for_regions):
    augmentations = select_for_regions({"left": np.s_[:, :5], "right": np.s_[:, -5:]}, 150)
    assert "flip" in augmentations and "mirror" not in augmentations


def test_zoom_and_shift_are_rejected_where_they_crop_a_defect(select_for_regions):
    augmentations = select_for_regions({"good": np.s_[:, :0], "chipped": np.s_[:, :1]}, 300)
    assert "flip" in augmentations
    assert "zoom" not in augmentations and "shift" not in augmentations


def test_non_square_image_is_shifted_by_whole_pixels():
    images = torch.randn(1, 1, 16, 40).expand(8, -1, -1, -1)
    shifted = warp_images(images, sample_transforms(8, ["shift"], (16, 40), torch.Generator()))
    assert torch.cdist(shifted.reshape(-1, 1), images[0].reshape(-1, 1), 1).amin(1).max() < 1e-4
    assert not torch.allclose(shifted, images)


def test_fast_kernels_match_pytorch_outputs_and_gradients():
    torch.manual_seed(0)
    small_map_layers = [
        build_conv_block(8, 8, groups=8, stride=2),
        build_conv_block(8, 12, stride=2),
        build_conv_block(12, 12),
        build_conv_block(12, 6, 1),
    ]
    module = nn.Sequential(
        build_conv_block(3, 8, stride=2), *small_map_layers, nn.Flatten(), nn.Linear(24, 7)
    )
    network = capture_network(module, (3, IMAGE_SIZE, IMAGE_SIZE)).train()
    images = generate_smooth_images(8)
    actual, expected = run_forward(network, images)[0], network(images)
    torch.testing.assert_close(actual, expected)
    gradients = (
        torch.autograd.grad(outputs.square().sum(), list(network.parameters()))
        for outputs in (actual, expected)
    )
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(16, 72), (48, 16)])
def test_muon_update_is_the_orthogonalized_gradient(shape, dtype):
    torch.manual_seed(0)
    weight = torch.zeros(shape)
    weight.grad = torch.randn(shape)
    Muon([weight], torch.tensor(1.0), 0, dtype).step()
    u, _, v = torch.linalg.svd(weight.grad, full_matrices=False)
    assert torch.cosine_similarity(-weight.flatten(), (u @ v).flatten(), 0) > 0.97
    assert weight.square().mean().sqrt().item() == pytest.approx(0.2, rel=0.25)


@pytest.mark.parametrize("row_count", [2, 8, 32, 256])
def test_muon_update_is_bounded_for_a_low_rank_gradient(row_count):
    torch.manual_seed(0)
    weights = list(torch.zeros(20, row_count, 300))
    for weight in weights:
        weight.grad = torch.randn(row_count, 1) @ torch.randn(1, 300)
    Muon(weights, torch.tensor(1.0), 0, torch.bfloat16).step()
    assert torch.stack(weights).square().mean((1, 2)).sqrt().max() < 0.3


def test_muon_update_is_bounded_for_any_gradient_magnitude():
    torch.manual_seed(0)
    weights = list(torch.zeros(31, 16, 64))
    for exponent, weight in enumerate(weights):
        weight.grad = torch.randn(16, 64) * 10.0**-exponent
    Muon(weights, torch.tensor(1.0), 0, torch.float32).step()
    assert torch.stack(weights).square().mean((1, 2)).sqrt().max() < 0.3


@pytest.fixture
def prepare_training(get_tiny_network, load_digits_dataset, reporter):
    """Return a function that gives a network with a fitted head, and batches of the digits."""

    def prepare_network(topology="residual", device="cpu"):
        data = load_digits_dataset(device)
        network = initialize_baseline(
            get_tiny_network(topology).to(device), None, data, 500, reporter
        ).network
        return network, TrainingBatches(data.get_split("train"), ["shift"], False)

    return prepare_network


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_student_learns_digits_by_distillation(
    prepare_training, load_digits_dataset, reporter, device, precision
):
    teacher, batches = prepare_training("residual", device)
    student, _ = prepare_training("depthwise", device)
    val = load_digits_dataset(device).get_split("val")
    recipe = Recipe(precision=precision, epochs=4)
    assert train_network(teacher, batches, recipe, RUN, reporter).epochs == pytest.approx(
        4, abs=0.03
    )
    assert compute_accuracy(teacher, val) > 0.93

    view_count = 3 * len(batches.split)
    full_cache = cache_teacher_outputs(teacher, batches, 0, reporter, view_count)
    partial_cache = cache_teacher_outputs(teacher, batches, 0, reporter, view_count, seconds=0)
    assert len(partial_cache["logits"]) < len(full_cache["logits"]) == view_count
    resumed_cache = cache_teacher_outputs(
        teacher, batches, 0, reporter, view_count, existing_cache=partial_cache
    )
    torch.testing.assert_close(resumed_cache, full_cache, atol=0.05, rtol=0.05)

    batches.split.labels.zero_()  # so that the student can learn only from the teacher
    student_batches = TrainingBatches(
        batches.split, ["shift"], False, get_distillation_targets(resumed_cache)
    )
    train_network(student, student_batches, recipe, RUN, reporter)
    assert compute_accuracy(student, val) > 0.88


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_cuda_graph_matches_eager_mode(prepare_training):
    network, batches = prepare_training("residual", "cuda")

    def compute_losses(batches: TrainingBatches, use_cuda_graph):
        train_step = TrainStep(Objective(network.copy(), batches), Recipe(), use_cuda_graph)
        sample = islice(batches.iterate_batches(64, 0), 12)
        return [float(train_step(batch, 1e-4 * step)) for step, batch in enumerate(sample)]

    assert compute_losses(batches, True) == pytest.approx(compute_losses(batches, False), rel=0.02)


def test_recorded_recipe_reproduces_the_run(prepare_training, reporter):
    network, batches = prepare_training("plain")
    replica = network.copy()
    recipe = train_network(
        network, batches, Recipe(disturb_label=0.1), replace(RUN, seconds=0.5), reporter
    )
    assert train_network(replica, batches, recipe, replace(RUN, seconds=0), reporter) == recipe
    torch.testing.assert_close(replica.state_dict(), network.state_dict(), rtol=0, atol=0)


def test_interrupted_training_resumes_to_the_same_weights(
    prepare_training, reporter, tmp_path, device
):
    network, batches = prepare_training("plain", device)
    uninterrupted = network.copy()
    recipe = Recipe(epochs=2, precision="float32", batch_size=32)
    train_network(uninterrupted, batches, recipe, RUN, reporter)

    events = []
    poll_counter = iter(range(10**6))
    context = replace(reporter.context, checkpoint_path=tmp_path / "checkpoint", emit=events.append)
    stopping_context = replace(context, should_stop=lambda: next(poll_counter) == 50)
    with pytest.raises(Interrupted):
        train_network(network.copy(), batches, recipe, RUN, ProgressReporter(stopping_context))
    train_network(network, batches, recipe, RUN, ProgressReporter(context))
    messages = [event.text for event in events if event.type == "message"]
    assert messages == ["Resumed training tiny from step 50."]
    if device.type == "cpu":
        torch.testing.assert_close(network.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)
    expected_accuracy = compute_accuracy(uninterrupted, batches.split)
    assert compute_accuracy(network, batches.split) == pytest.approx(expected_accuracy, abs=0.05)


@pytest.mark.parametrize(
    ("optimizer", "schedule", "final_rate_fraction"),
    [("sgd", "step", 0.01), ("adamw", "constant", 1), ("muon", "cosine", 0)],
)
def test_each_optimizer_and_schedule_converges(
    prepare_training,
    load_digits_dataset,
    reporter,
    device,
    optimizer,
    schedule,
    final_rate_fraction,
):
    network, batches = prepare_training("residual", device)
    recipe = Recipe(epochs=3, optimiser=optimizer, schedule=schedule, precision="float32")
    events = []
    recording_reporter = ProgressReporter(replace(reporter.context, emit=events.append))
    peak_rate = train_network(network, batches, recipe, RUN, recording_reporter).learning_rate
    fractions = [event.learning_rate / peak_rate for event in events if event.type == "curve"]
    assert fractions[-1] == pytest.approx(final_rate_fraction, abs=0.005)
    assert compute_accuracy(network, load_digits_dataset(device).get_split("val")) > 0.85


def test_short_budget_fine_tuning_freezes_the_first_layers(prepare_training, reporter):
    network, batches = prepare_training()
    initial = {name: layer.weight.clone() for name, layer in network.weighted_layers.items()}
    short_run = TrainingRun("tiny", seconds=0.01, max_epochs=40, seed=0)
    recipe = train_network(network, batches, Recipe(), short_run, reporter)
    frozen = [
        name for name, layer in network.weighted_layers.items() if layer.weight.equal(initial[name])
    ]
    assert (recipe.optimiser, recipe.frozen_share, frozen) == ("adamw", 0.4, ["stem.0"])
    assert all(parameter.requires_grad for parameter in network.parameters())
    fixed_epoch_recipe = train_network(network, batches, Recipe(epochs=0.1), short_run, reporter)
    assert (fixed_epoch_recipe.optimiser, fixed_epoch_recipe.frozen_share) == ("muon", 0)


def test_divergence_raises_candidate_error(prepare_training, reporter):
    network, batches = prepare_training()
    network.layers_by_name["head"].bias.data[0] = torch.inf
    with pytest.raises(CandidateError, match="diverged"):
        train_network(network, batches, Recipe(), RUN, reporter)


def test_trained_source_is_kept_and_its_class_order_recovered(
    prepare_training, load_digits_dataset, reporter
):
    network, batches = prepare_training()
    train_network(network, batches, Recipe(epochs=4), RUN, reporter)
    val = load_digits_dataset().get_split("val")
    expected = predict_split(network, val)
    head = network.layers_by_name["head"]
    head.load_state_dict({name: tensor.roll(3, 0) for name, tensor in head.state_dict().items()})
    initial = initialize_baseline(network, None, load_digits_dataset(), 500, reporter)
    assert initial.is_trained and predict_split(initial.network, val).equal(expected)
    assert "another order" in reporter.notes[0]


def test_source_at_chance_level_is_retrained_with_a_note(
    get_tiny_network, load_digits_dataset, reporter
):
    source = attach_linear_head(get_tiny_network("plain"), 10)
    assert not initialize_baseline(source, None, load_digits_dataset(), 500, reporter).is_trained
    assert "chance is 10.0%" in reporter.notes[0] and "other preprocessing" in reporter.notes[0]
