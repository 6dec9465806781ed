"""Checks that stop a job whose budget is too small, or whose baseline score would be invalid."""

import math

import numpy as np

from netlathe.errors import InputError
from netlathe.pipeline.runtime import JobData
from netlathe.plan import Recipe
from netlathe.search.budget import BASELINE_FRACTION
from netlathe.search.state import BaselineInfo
from netlathe.spec import JobSpec
from netlathe.training.chance import compare_with_chance

# A new detection head, the slowest to learn, is far above chance after half as many images.
SUFFICIENT_TRAINING_IMAGES = 2000
MIN_TRAINING_IMAGES = 1500  # for each model
MIN_TRAINING_FACTOR = 4  # times the images of a run that stayed at chance level


def check_budget(spec: JobSpec, data: JobData, info: BaselineInfo, elapsed_seconds: float) -> None:
    """Raise InputError if the job's minimum training, export and scoring exceed the budget."""
    counts, candidate_count = data.report.images, spec.candidate_count
    training_seconds = 3 * info.seconds_per_image * min(counts["train"], MIN_TRAINING_IMAGES)
    scoring_seconds = info.seconds_per_image * (counts["val"] + counts["test"])
    min_seconds = elapsed_seconds + (1 + candidate_count) * info.export_seconds
    # A candidate is assumed to cost a third of what the baseline does.
    min_seconds += (training_seconds + scoring_seconds) * (1 + candidate_count / 3)
    if min_seconds > spec.budget.minutes * 60:
        baseline_budget_seconds = (elapsed_seconds + training_seconds) / BASELINE_FRACTION
        minutes = math.ceil(max(2 * min_seconds, baseline_budget_seconds) / 60)
        raise InputError(
            f"a budget of {spec.budget.minutes:g} minutes is too small for this model, dataset "
            f"and machine: give {minutes} minutes, or fewer candidates or a smaller image size"
        )


def needs_holdout(spec: JobSpec, data: JobData, was_trained_on_dataset: bool) -> bool:
    """Return True if validation and test may hold images that the source was trained on."""
    may_overlap = data.dataset.index.evaluates_on_train_images and was_trained_on_dataset
    return may_overlap and not spec.assume_no_train_overlap


def check_holdout(spec: JobSpec, data: JobData, was_trained_on_dataset: bool) -> None:
    """Raise InputError if the job needs a holdout dataset and has none."""
    if needs_holdout(spec, data, was_trained_on_dataset):
        raise InputError(
            "the model was evidently trained on this dataset or on similar images, and validation "
            "and test would be split from the same images, which would inflate every score. Set "
            "holdout_dataset (--holdout-dataset) to images that the model was not trained on, or "
            "set assume_no_train_overlap (--assume-no-train-overlap) if it was trained on none of "
            "these"
        )


def check_learned(
    spec: JobSpec,
    data: JobData,
    val_predictions: np.ndarray,
    recipe: Recipe,
    seconds_per_image: float,
    training_seconds: float,
    elapsed_seconds: float,
) -> None:
    """Raise InputError, with a sufficient budget, if the baseline is no better than guessing.

    `seconds_per_image` is the time of a forward pass.
    """
    result = compare_with_chance(val_predictions, data.val)
    if result.exceeds_chance():
        return
    epochs, train_count = recipe.epochs or 0, len(data.train)
    image_count = max(SUFFICIENT_TRAINING_IMAGES, MIN_TRAINING_FACTOR * epochs * train_count)
    # In a short run, the measured time is mostly that of the trials before it.
    measured_seconds = training_seconds / max(epochs * train_count, 1)
    seconds = image_count * min(max(measured_seconds, 3 * seconds_per_image), 6 * seconds_per_image)
    minutes = math.ceil((elapsed_seconds + seconds) / BASELINE_FRACTION / 60)
    hint = f"Set a budget of at least {max(minutes, spec.budget.minutes):g} minutes"
    training = spec.training
    epoch_count = math.ceil(image_count / train_count)
    if training.baseline.epochs is not None or training.baseline.stages is not None:
        hint += f", and training.baseline.epochs to {epoch_count} with no stages"
    elif epochs >= training.max_epochs:
        hint += f", and training.max_epochs to {epoch_count}"
    raise InputError(
        f"the baseline learned nothing in {epochs:g} epochs with budget.minutes="
        f"{spec.budget.minutes:g}: its validation {data.task.balanced_metric} is "
        f"{result.score:.1%}, and chance is {result.chance:.1%}. {hint}. If more training does "
        "not help, check the labels with inspect, and that the classes are visible at "
        f"image_size={data.report.image_size}"
    )
