"""Hyperparameter tuning: choose precision, batch size and learning rate by short trial runs."""

import copy
import math
import time

import torch

from netlathe.devices import has_bfloat16
from netlathe.graph.layers import is_depthwise
from netlathe.plan import Recipe
from netlathe.training.forward_pass import run_inference
from netlathe.training.objective import Objective
from netlathe.training.train_step import TrainStep

MAX_TRIAL_PIXELS = 32 * 128**2  # per batch
TRIAL_RATE = 1e-4
DRIFT_STEPS = 4

# Learning rates for a batch of 64. The first two suit a network with REFERENCE_DRIFT.
FINE_TUNING_RATE = 1e-3
DISTILLATION_RATE = 1.6e-3
FROM_SCRATCH_RATE = 1e-2
REFERENCE_DRIFT = 0.02
RATE_RANGE = (1e-4, 2e-3)
SGD_FINE_TUNING_RATE = 0.005
SGD_FROM_SCRATCH_RATE = 0.05
RECOVERY_STEPS = 400  # a shorter run cannot recover from a high learning rate

# A student with a lower feature error trains with frozen BatchNorm, at a separate learning rate.
MAX_FROZEN_NORM_ERROR = 0.35
FROZEN_NORM_RATE = 4.2e-4
FROZEN_NORM_RATE_RANGE = (2e-4, 1e-3)

TARGET_STEP_COUNT = 800  # with time for more steps, a larger batch is faster and as accurate

# Fine-tuning with time for fewer images than this freezes the first layers, to process twice as
# many. It also uses AdamW instead of Muon, except in a mobile network, whose matrices are small.
SHORT_BUDGET_IMAGES = 20_000
SHORT_BUDGET_FROZEN_FRACTION = 0.4
SHORT_BUDGET_ADAMW_RATE_FACTOR = 2.0

MIN_BFLOAT16_SPEEDUP = 1.05
# In mixed precision, cuDNN first spends several seconds compiling a network's depthwise kernels.
MIN_DEPTHWISE_BFLOAT16_SECONDS = 25


def tune_recipe(recipe: Recipe, objective: Objective, seconds: float, max_images: float) -> Recipe:
    """Return `recipe` with every unset hyperparameter chosen for `seconds` and `max_images`."""
    batches, feature_error = objective.batches, objective.feature_error
    task, device = batches.task, batches.split.device
    pixel_count = math.prod(batches.split.input_shape[1:])
    trial_batch_size = max(min(32, MAX_TRIAL_PIXELS // pixel_count, batches.view_count), 2)
    precision, batch_size = recipe.precision, recipe.batch_size
    freeze_norms = recipe.freeze_norms
    if freeze_norms is None:  # batch statistics would undo much of an accurate refit
        freeze_norms = feature_error is not None and feature_error < MAX_FROZEN_NORM_ERROR
    supports_bfloat16 = has_bfloat16(device)
    has_depthwise = any(map(is_depthwise, objective.network.weighted_layers.values()))
    is_cuda = device.type == "cuda"
    is_short_budget = use_adamw = False

    if is_cuda:
        is_worth_compiling = seconds > MIN_DEPTHWISE_BFLOAT16_SECONDS or not has_depthwise
        if precision is None:
            precision = "bfloat16" if supports_bfloat16 and is_worth_compiling else "float32"
        if batch_size is None:
            batch_size = _choose_batch_size(
                max_images, task.min_batch_size, 8 * task.min_batch_size
            )
    elif precision is None or batch_size is None:
        default_seconds = _measure_seconds_per_image(
            objective, trial_batch_size, precision == "bfloat16", freeze_norms
        )
        bfloat16_seconds = math.inf
        if precision is None and supports_bfloat16:
            bfloat16_seconds = _measure_seconds_per_image(
                objective, trial_batch_size, True, freeze_norms
            )
        if precision is None:
            is_bfloat16_faster = bfloat16_seconds * MIN_BFLOAT16_SPEEDUP < default_seconds
            precision = "bfloat16" if is_bfloat16_faster else "float32"
        budget_images = seconds / min(default_seconds, bfloat16_seconds)
        is_short_budget = (
            task.supports_short_budget_recipe
            and feature_error is None
            and not recipe.from_scratch
            and recipe.optimiser is None
            and recipe.stages is None
            and budget_images < min(max_images, SHORT_BUDGET_IMAGES)
        )
        use_adamw = is_short_budget and not has_depthwise
        max_images = min(max_images, budget_images)
        if batch_size is None:
            min_batch_size = task.min_batch_size * (2 if use_adamw else 1)
            batch_size = _choose_batch_size(max_images, min_batch_size, 4 * task.min_batch_size)
    batch_size = min(batch_size, batches.view_count)

    rate = recipe.learning_rate
    if rate is None and recipe.optimiser == "sgd":
        base_rate = SGD_FROM_SCRATCH_RATE if recipe.from_scratch else SGD_FINE_TUNING_RATE
        rate = base_rate * batch_size / 64
    elif rate is None and recipe.from_scratch:
        rate = FROM_SCRATCH_RATE
    elif rate is None:
        # On a GPU, mixed precision would compile kernels for these few steps.
        bfloat16 = precision == "bfloat16" and not is_cuda
        drift = _measure_feature_drift(objective, trial_batch_size, bfloat16, freeze_norms)
        step_count = max(max_images, 0) / batch_size
        rate = _choose_learning_rate(drift, feature_error, freeze_norms, batch_size, step_count)
        if feature_error is None:
            rate *= task.fine_tuning_rate_factor
        if use_adamw:
            rate *= SHORT_BUDGET_ADAMW_RATE_FACTOR
        rate = float(f"{rate:.2g}")

    frozen_fraction = recipe.frozen_share
    if frozen_fraction is None:
        frozen_fraction = SHORT_BUDGET_FROZEN_FRACTION if is_short_budget else 0.0
    hyperparameters = {
        "precision": precision,
        "batch_size": batch_size,
        "learning_rate": rate,
        "optimiser": recipe.optimiser or ("adamw" if use_adamw else "muon"),
        "freeze_norms": freeze_norms,
        "frozen_share": frozen_fraction,
    }
    return recipe.model_copy(update=hyperparameters)


def _choose_learning_rate(
    drift: float,
    feature_error: float | None,
    freeze_norms: bool,
    batch_size: int,
    step_count: float,
) -> float:
    """Return the peak learning rate. `feature_error` is None where there is no teacher."""
    relative_length = step_count / RECOVERY_STEPS
    if feature_error is None:  # the features must change a lot, so drift matters less
        rate = FINE_TUNING_RATE * (REFERENCE_DRIFT / drift) ** 0.25
        batch_size = max(batch_size, 64)
    elif freeze_norms:  # the noise of a step must stay below the remaining error
        rate = FROZEN_NORM_RATE * feature_error**2 / drift * min(relative_length, 10) ** 0.3
        rate = min(max(rate, FROZEN_NORM_RATE_RANGE[0]), FROZEN_NORM_RATE_RANGE[1])
    else:
        rate = DISTILLATION_RATE * math.sqrt(REFERENCE_DRIFT / drift * min(relative_length, 1))
    return min(max(rate, RATE_RANGE[0]), RATE_RANGE[1]) * math.sqrt(batch_size / 64)


def _choose_batch_size(image_count: float, min_size: int, max_size: int) -> int:
    """Return the power of two that takes about `TARGET_STEP_COUNT` steps, within the limits."""
    batch_size = 2 ** round(math.log2(max(image_count, 1) / TARGET_STEP_COUNT))
    return min(max(batch_size, min_size), max_size)


def _create_trial_step(objective: Objective, bfloat16: bool, freeze_norms: bool) -> TrainStep:
    """Return a training step on a copy of the network, which shares the batches."""
    batches = objective.batches
    recipe = Recipe(precision="bfloat16" if bfloat16 else "float32", freeze_norms=freeze_norms)
    return TrainStep(copy.deepcopy(objective, {id(batches): batches}), recipe, use_cuda_graph=False)


def _measure_seconds_per_image(
    objective: Objective, batch_size: int, bfloat16: bool, freeze_norms: bool
) -> float:
    train_step = _create_trial_step(objective, bfloat16, freeze_norms)
    batch = next(objective.batches.iterate_batches(batch_size, seed=0))
    durations = []
    for _ in range(3):
        start_time = time.perf_counter()
        train_step(batch, TRIAL_RATE)
        durations.append(time.perf_counter() - start_time)
    return min(durations) / batch_size


def _measure_feature_drift(
    objective: Objective, batch_size: int, bfloat16: bool, freeze_norms: bool
) -> float:
    """Return the change in the features per step at `TRIAL_RATE`, over their standard deviation.

    The best learning rate differs several-fold between networks, and is lower where the drift is
    higher. Unlike a comparison of rates, this takes few steps and does not favor the lowest rate.
    """
    train_step = _create_trial_step(objective, bfloat16, freeze_norms)
    batches = objective.batches.iterate_batches(batch_size, seed=0)
    images = objective.batches.prepare_inputs(next(batches))

    def compute_features() -> torch.Tensor:
        # Forked, so that dropout does not advance the global RNG.
        with torch.random.fork_rng([images.device] if images.is_cuda else []):
            return run_inference(train_step.objective.network, images)[1]

    initial = compute_features()
    for _ in range(DRIFT_STEPS):
        train_step(next(batches), TRIAL_RATE)
    drift = (compute_features() - initial).norm() / (initial - initial.mean(0)).norm() / DRIFT_STEPS
    return float(drift.nan_to_num(1.0, 1.0).clamp_min(1e-9))
