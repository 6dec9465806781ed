"""Test whether a model's score is significantly above chance level."""

from dataclasses import dataclass

import numpy as np

from netlathe.data.decoded_dataset import DatasetSplit
from netlathe.tasks import TASKS
from netlathe.tasks.metrics import Evaluator

MIN_STANDARD_ERRORS = 2
# Margins are fractions of the distance from chance to a perfect score.
MIN_MARGIN = 0.05
MAX_MARGIN = 0.5  # lets a good model pass on a split that is too small for a significance test
TRAINED_MARGIN = 0.25  # above it, a model counts as trained on the dataset
# With many classes or with boxes, a gain below TRAINED_MARGIN is evidence of training too.
CHANCE_MULTIPLE = 4
MIN_TRAINED_MARGIN = 0.1


@dataclass(frozen=True)
class ScoreAgainstChance:
    """A score in the metric that weights all classes equally, and the score of guessing."""

    score: float
    chance: float
    standard_error: float  # of a guessing model's score

    def exceeds_chance(self, margin: float = MIN_MARGIN) -> bool:
        """Return True if the gain is significant, and at least `margin` of the possible gain."""
        possible_gain = 1 - self.chance
        noise = min(MIN_STANDARD_ERRORS * self.standard_error, MAX_MARGIN * possible_gain)
        return self.score - self.chance >= max(noise, margin * possible_gain)

    def is_evidence_of_training(self, known_fraction: float) -> bool:
        """Return True if the score shows that the model was trained on the dataset.

        `known_fraction` is the fraction of the dataset's classes that the model has.
        """
        margin = min(TRAINED_MARGIN, max(CHANCE_MULTIPLE * self.chance, MIN_TRAINED_MARGIN))
        return known_fraction > 0 and self.exceeds_chance(margin * known_fraction)


def compare_with_chance(predictions: np.ndarray, split: DatasetSplit) -> ScoreAgainstChance:
    """Return the class-balanced score of `predictions`, with the chance level of `split`."""
    task = TASKS[split.task]
    score = Evaluator(task, task.balanced_metric).compute_score(predictions)
    return ScoreAgainstChance(score, *task.estimate_chance_score(predictions, split.labels))
