"""The one model of validation scores: it predicts new candidates and denoises measured ones.

A model whose cost is 1/r of the baseline's loses

    drop = capacity loss(r) + recoverable loss + offset + deviation

The capacity loss is a power law in r. Each edit adds a recoverable loss, which a child inherits and
training decays exponentially. The offset is what retraining alone changes, and the deviation is a
model's own distance from the curve. The curve's parameters are integrated by importance sampling
from their prior, and the Gaussian terms in closed form. Imports no torch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from netlathe.report import ModelReport, get_standard_error
from netlathe.search.state import RefitProbe
from netlathe.spec import Cost

PARTICLE_COUNT = 2048
# Prior standard deviations, in score.
OFFSET_STDS = (0.005, 0.03)
DEVIATION_STDS = (0.003, 0.01, 0.03)
RELATIVE_DEVIATION = 0.25  # of a drop, so that a collapsed model does not bend the curve
PERMANENT_DAMAGE = 0.1  # the fraction of a refit's extra loss that no training recovers
NOISE_CORRELATION = 0.5  # every drop contains the baseline's own sampling error


class CurvePoint(NamedTuple):
    """A model's position on the curve, for each particle (the last axis)."""

    reduction: np.ndarray  # the baseline's cost over the model's
    recoverable_loss: np.ndarray
    drop: np.ndarray


class Curves(NamedTuple):
    """Samples of the curve's parameters, with one entry for each particle."""

    knee: np.ndarray  # the reduction at which the capacity loss is 3 points
    exponent: np.ndarray
    damage_factor: np.ndarray  # an edit's recoverable loss over its capacity loss
    damage_exponent: np.ndarray  # one deep cut does more damage than several mild ones
    recovery_images: np.ndarray  # the time constant of training

    @classmethod
    def sample_prior(cls, count: int, seed: int = 0) -> "Curves":
        """The ranges span CNNs from MobileNetV2 on photos to ResNet-50 on satellite images."""
        random = np.random.default_rng(seed)
        return cls(
            knee=1 + random.lognormal(np.log(6), 1.4, count),
            exponent=random.uniform(0.6, 2.4, count),
            damage_factor=random.lognormal(np.log(2), 0.7, count),
            damage_exponent=random.uniform(0, 1, count),
            recovery_images=random.lognormal(np.log(3000), 1, count),
        )

    def predict_child(
        self, parent: CurvePoint, step: np.ndarray | float, images: np.ndarray | float
    ) -> CurvePoint:
        """Return a child that costs 1/`step` of its parent, after training on `images`."""
        reduction = parent.reduction * step
        capacity_loss = reduction**self.exponent - parent.reduction**self.exponent
        capacity_loss = 0.03 * capacity_loss / (self.knee**self.exponent - 1)
        damage = self.damage_factor * capacity_loss * step**self.damage_exponent
        recoverable = parent.recoverable_loss + (1 - PERMANENT_DAMAGE) * damage
        recovered = recoverable * -np.expm1(-images / self.recovery_images)
        drop = parent.drop + capacity_loss + damage - recovered
        return CurvePoint(reduction, recoverable - recovered, drop)


@dataclass(frozen=True)
class DropEstimate:
    """The posterior of the baseline's true score minus a model's."""

    mean: float
    std: float


@dataclass(frozen=True)
class PosteriorSample:
    """Joint draws of the curve and of each measured model's true drop."""

    curves: Curves
    points: dict[str, CurvePoint]  # by model name
    offset: np.ndarray  # what any training changes of the baseline's score


class ScoreModel:
    """The posterior over all models' true drops, given `models` (the baseline first) and probes."""

    def __init__(
        self,
        models: Sequence[ModelReport],
        cost: Cost,
        probes: Sequence[RefitProbe] = (),
        fine_tuning_gain: float = 0.0,
    ) -> None:
        baseline, *candidates = models
        self._names = [model.name for model in candidates]
        self._baseline_name, self._curves = baseline.name, Curves.sample_prior(PARTICLE_COUNT)
        self._points = self._trace_lineages(models, cost, fine_tuning_gain)
        predictions = [self._points[name].drop for name in self._names]
        for probe in probes:
            parent = self._points[probe.parent]
            child = self._curves.predict_child(parent, 1 / probe.cost_fraction, 0)
            predictions.append(child.drop - parent.drop)
        drops = [baseline.val_score - model.val_score for model in candidates]
        self._drops = np.array([*drops, *(probe.drop for probe in probes)])
        curve_drops = np.reshape(predictions, (-1, PARTICLE_COUNT))
        # (observations, particles). No model loses more than the baseline's whole score.
        self._residuals = self._drops[:, None] - np.minimum(curve_drops, baseline.val_score)

        errors = [get_standard_error(model.val_interval) for model in candidates]
        self._errors = np.array([*errors, *(probe.standard_error for probe in probes)])
        self._is_model = np.arange(len(self._drops)) < len(candidates)
        model_errors = self._errors * self._is_model
        self._noise = NOISE_CORRELATION * np.outer(model_errors, model_errors)
        np.fill_diagonal(self._noise, self._errors**2)
        # A model that does not descend from the baseline's weights tells nothing of the curve.
        # A refit is less regular than a trained model.
        extra_variance = (RELATIVE_DEVIATION * self._drops * np.where(self._is_model, 1, 1.5)) ** 2
        extra_variance[: len(candidates)] += [not inherits_baseline(model) for model in candidates]

        self._offset_stds, self._precisions, log_likelihoods = [], [], []
        for offset_std, deviation_std in product(OFFSET_STDS, DEVIATION_STDS):
            covariance = offset_std**2 * np.outer(self._is_model, self._is_model) + self._noise
            covariance += np.diag(deviation_std**2 + extra_variance)
            precision = np.linalg.inv(covariance)
            distances = (precision @ self._residuals * self._residuals).sum(0)
            log_likelihoods.append(-(distances + np.linalg.slogdet(covariance)[1]) / 2)
            self._offset_stds.append(offset_std)
            self._precisions.append(precision)
        weights = np.exp(np.subtract(log_likelihoods, np.max(log_likelihoods)))
        self._weights = weights / weights.sum()  # (Gaussian priors, particles)

    def estimate_drops(self) -> dict[str, DropEstimate]:
        """Return each model's true drop, by name."""
        mean, second_moment = np.zeros((2, len(self._drops)))
        for precision, weights in zip(self._precisions, self._weights, strict=True):
            gain = self._noise @ precision
            means = self._drops[:, None] - gain @ self._residuals
            variances = self._errors**2 - (gain * self._noise).sum(1)
            mean += means @ weights
            second_moment += (means**2 + variances[:, None]) @ weights
        stds = np.sqrt(np.maximum(second_moment - mean**2, 0))
        estimates = map(DropEstimate, mean.tolist(), stds.tolist())
        by_name = dict(zip(self._names, estimates, strict=False))  # the rest are probes
        return {self._baseline_name: DropEstimate(0, 0), **by_name}

    def sample_posterior(self, count: int, random: np.random.Generator) -> PosteriorSample:
        """Return `count` draws.

        All models share one draw of their remaining uncertainty. Independent draws would reward a
        search for luck that validation could never detect.
        """
        picks = random.choice(self._weights.size, count, p=self._weights.ravel())
        priors, particles = np.unravel_index(picks, self._weights.shape)
        scaled_residuals = np.einsum(
            "dij,jd->id", np.array(self._precisions)[priors], self._residuals[:, particles]
        )
        stds = [estimate.std for estimate in self.estimate_drops().values()]
        shared_error = np.median(stds[1:] or OFFSET_STDS[:1]) * random.normal(size=count)
        offset = np.array(self._offset_stds)[priors] ** 2 * (self._is_model @ scaled_residuals)
        drops = self._drops[:, None] - self._noise @ scaled_residuals
        headroom = self._points[self._baseline_name].recoverable_loss[particles]
        points = {self._baseline_name: CurvePoint(np.ones(1), headroom, np.zeros(count))}
        for name, drop in zip(self._names, drops, strict=False):
            reduction, recoverable_loss, _ = self._points[name]
            # Training cannot recover more than the model has really lost.
            max_loss = np.maximum(drop - offset, 0) + headroom
            recoverable_loss = np.minimum(recoverable_loss[particles], max_loss)
            points[name] = CurvePoint(reduction, recoverable_loss, drop + shared_error)
        curves = Curves(*(parameter[particles] for parameter in self._curves))
        return PosteriorSample(curves, points, offset + shared_error)

    def _trace_lineages(
        self, models: Sequence[ModelReport], cost: Cost, fine_tuning_gain: float
    ) -> dict[str, CurvePoint]:
        baseline, *candidates = models
        # A baseline whose fine-tuning was cut short has a recoverable loss of its own.
        time_constants = count_training_images(baseline) / self._curves.recovery_images
        headroom = max(fine_tuning_gain, 0) / np.expm1(np.clip(time_constants, np.log(5), 50))
        points = {baseline.name: CurvePoint(np.ones(1), headroom, np.zeros(PARTICLE_COUNT))}
        for model in candidates:
            parent = points.get(model.plan.parent if model.plan else "", points[baseline.name])
            step = baseline.get_cost(cost) / model.get_cost(cost) / parent.reduction
            if model.plan and (model.plan.quantizes or not (model.plan.edits or model.stock)):
                step = 1.0
            if model.recipe and model.recipe.distil and parent is points[baseline.name]:
                parent = parent._replace(recoverable_loss=np.zeros(1))  # it imitates the baseline
            points[model.name] = self._curves.predict_child(
                parent, np.maximum(step, 1), count_training_images(model)
            )
        return points


def inherits_baseline(model: ModelReport) -> bool:
    """Return True unless the model is a pretrained stock model or was trained from scratch."""
    return not (model.stock or (model.recipe and model.recipe.from_scratch))


def count_training_images(model: ModelReport) -> int:
    """Return the number of images in the model's own training run, without its parents'."""
    recipe = model.recipe
    return sum(recipe.stages or ()) * (recipe.batch_size or 0) if recipe else 0
