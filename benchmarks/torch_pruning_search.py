"""A tuned Torch-Pruning search, on netlathe's data, training loop, distillation and export.

Only the teacher's passes and the training count against its budget; tuning, pruning and export do
not.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import torch.nn.functional as F
import torch_pruning as tp

from benchmarks.case import PreparedJob
from netlathe.graph.network import Network
from netlathe.graph.summary import count_macs
from netlathe.latency.timing import detect_vector_width
from netlathe.plan import Recipe
from netlathe.report import ModelReport
from netlathe.training.batches import TrainingBatches
from netlathe.training.loop import TrainingRun, train_network


class Criterion(NamedTuple):
    """A channel importance, and whether it ranks channels across layers or within each."""

    importance_class: type
    is_global: bool


CRITERIA = {
    "taylor": Criterion(tp.importance.GroupTaylorImportance, is_global=True),
    "uniform taylor": Criterion(tp.importance.GroupTaylorImportance, is_global=False),
    "uniform magnitude": Criterion(tp.importance.GroupMagnitudeImportance, is_global=False),
    "lamp": Criterion(tp.importance.LAMPImportance, is_global=True),
}
MODEL_COUNT = 5
# Criteria are compared at equal multiply-adds: at the fallback fraction, if the first one lowers
# the validation score by more than MAX_TUNING_DROP.
TUNING_MACS_FRACTION = 0.25
FALLBACK_MACS_FRACTION = 0.6
MAX_TUNING_DROP = 0.1
LEARNING_RATES = (5e-4, 3e-3)  # in addition to the one that the training loop selects
GRADIENT_IMAGE_COUNT = 512
INTERMEDIATE_TRAINING_FRACTION = 0.3  # of a model's time, between the steps of iterative pruning


@dataclass(frozen=True)
class PruningSettings:
    """The tuned hyperparameters. The field names are the keys of `peer-settings.json`."""

    importance: str  # a key of CRITERIA
    width: float  # the fraction of channels at which the settings were tuned
    cuts: int = 1  # the number of pruning steps
    learning_rate: float | None = None


class NearestMultiplePruner(tp.pruner.BasePruner):
    """Rounds channel counts to the nearest positive multiple of `round_to`.

    `BasePruner` rounds down, and does not prune a layer if the result is zero.
    """

    def _round_to(self, n_pruned, current_channels, round_to):
        remaining_channels = max(round((current_channels - n_pruned) / round_to), 1) * round_to
        return max(current_channels - remaining_channels, 0)


class TorchPruningSearch:
    """Prunes and retrains a job's baseline, at `MODEL_COUNT` widths in `seconds` of training."""

    def __init__(self, job: PreparedJob, batches: TrainingBatches, seconds: float):
        self.job = job
        self.batches = batches
        self.seconds_per_model = seconds / MODEL_COUNT

    def tune_settings(self, seconds: float) -> PruningSettings:
        """Select the criterion, learning rate and step count in sequence, on validation."""
        scores: dict[PruningSettings, float] = {}

        def score_settings(settings):
            if settings not in scores:
                network = self._prune_and_train(settings.width, settings, seconds)
                scores[settings] = self.job.score_validation(network)
                print(f"{settings}: {scores[settings]:.3f}, {count_macs(network):,}", flush=True)
            return scores[settings]

        def make_settings(importance, macs_fraction):
            return PruningSettings(importance, self._find_width(importance, macs_fraction))

        probe_score = score_settings(make_settings("uniform taylor", TUNING_MACS_FRACTION))
        is_drop_too_large = self.job.baseline.val_score - probe_score > MAX_TUNING_DROP
        macs_fraction = FALLBACK_MACS_FRACTION if is_drop_too_large else TUNING_MACS_FRACTION
        best = max((make_settings(name, macs_fraction) for name in CRITERIA), key=score_settings)
        rate_variants = [replace(best, learning_rate=rate) for rate in LEARNING_RATES]
        best = max(best, *rate_variants, key=score_settings)
        return max(best, replace(best, cuts=3), key=score_settings)

    def search_frontier(self, settings: PruningSettings, target_drops) -> list[ModelReport]:
        """Return a report of each model, at widths that bisect the range of `target_drops`."""
        drops_by_width = {1.0: 0.0}
        models = []
        width = settings.width
        for number in range(1, MODEL_COUNT + 1):
            network = self._prune_and_train(width, settings, self.seconds_per_model)
            models.append(self.job.export_model(f"p{number}", network))
            drops_by_width[width] = self.job.baseline.val_score - models[-1].val_score
            print(f"width {width:.3f} loses {drops_by_width[width]:.3f}", flush=True)
            width = choose_next_width(drops_by_width, min(target_drops), max(target_drops))
        return models

    def _prune_network(
        self, network: Network, importance, width, image_count=GRADIENT_IMAGE_COUNT
    ) -> Network:
        split = self.job.data.train
        criterion = CRITERIA[importance]
        indices = split.sample_balanced_indices(image_count, self.job.spec.seed)
        pruner = NearestMultiplePruner(
            network,
            split.get_images(indices[:2]),
            criterion.importance_class(),
            global_pruning=criterion.is_global,
            pruning_ratio=1 - width,
            ignored_layers=[network.layers_by_name[network.head]],
            round_to=detect_vector_width(),
        )
        if "taylor" in importance:
            for batch_indices in indices.split(64):
                labels = split.labels[batch_indices].to(split.device)
                F.cross_entropy(network(split.get_images(batch_indices)), labels).backward()
        pruner.step()
        network.zero_grad()
        return network.copy()

    def _prune_and_train(self, width, settings: PruningSettings, seconds) -> Network:
        """Return the baseline with about the fraction `width` of its channels, retrained."""
        spec = self.job.spec
        network = self.job.load_baseline()
        # Pruning invalidates BatchNorm's statistics, so they must not be frozen.
        recipe = Recipe(learning_rate=settings.learning_rate, freeze_norms=False)
        earlier_count = settings.cuts - 1
        fractions = [INTERMEDIATE_TRAINING_FRACTION / earlier_count for _ in range(earlier_count)]
        step_width = width ** (1 / settings.cuts)
        for time_fraction in (*fractions, 1 - sum(fractions)):
            network = self._prune_network(network, settings.importance, step_width)
            run = TrainingRun("peer", seconds * time_fraction, spec.training.max_epochs, spec.seed)
            train_network(network, self.batches, recipe, run, self.job.reporter)
        return network

    def _find_width(self, importance, macs_fraction):
        """Return the fraction of channels that retains `macs_fraction` of the multiply-adds."""
        width = math.sqrt(macs_fraction)
        if CRITERIA[importance].is_global:
            # Multiply-adds are approximately a power of the width: fit the exponent twice.
            for _ in range(2):
                network = self._prune_network(self.job.load_baseline(), importance, width, 128)
                measured_fraction = count_macs(network) / self.job.baseline.macs
                width **= math.log(macs_fraction) / math.log(measured_fraction)
        return round(width, 3)


def choose_next_width(drops_by_width, min_drop, max_drop):
    """Shrink the width until `max_drop` is bracketed, then bisect the largest geometric gap."""
    upper_width = min(width for width, drop in drops_by_width.items() if drop <= min_drop)
    lower_widths = [
        width for width, drop in drops_by_width.items() if width < upper_width and drop >= max_drop
    ]
    if not lower_widths:
        min_width = min(drops_by_width)
        return min_width * (0.5 if drops_by_width[min_width] <= min_drop else 0.7)
    bracket = sorted(width for width in drops_by_width if max(lower_widths) <= width <= upper_width)
    largest_gap = max(pairwise(bracket), key=lambda gap: gap[1] / gap[0])
    return math.sqrt(math.prod(largest_gap))
