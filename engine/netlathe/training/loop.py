"""The training loop.

The learning-rate schedule is divided into equal stages. At the start of each, the remaining time
determines its number of steps. The schedule therefore ends on time even if the machine slows down,
and the recorded step counts reproduce the run exactly.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from netlathe.context import Checkpointed, CurvePoint
from netlathe.errors import CandidateError, Interrupted
from netlathe.fsync import fsync_tree
from netlathe.graph.network import Network
from netlathe.graph.summary import find_leading_layers
from netlathe.plan import Recipe
from netlathe.progress import ProgressReporter
from netlathe.training.batches import TrainingBatches
from netlathe.training.hyperparameters import tune_recipe
from netlathe.training.objective import Objective
from netlathe.training.train_step import TrainStep

STAGE_COUNT = 25
FIRST_STAGE_STEPS = 4  # these measure the time per step
WARMUP_STEPS = 20
# The fraction of the peak learning rate, as a function of the run's progress from 0 to 1.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "step": lambda progress: 0.1 ** ((progress >= 0.5) + (progress >= 0.75)),
    "constant": lambda progress: 1,
}


@dataclass(frozen=True)
class TrainingRun:
    """The name, limits and seed of one training run."""

    name: str
    seconds: float
    max_epochs: float
    seed: int
    is_trial: bool = False  # emits no loss curve and writes no checkpoint


@dataclass
class _TrainerState:
    """The position in the schedule. The field names are keys of the checkpoint file."""

    stages: list[int] = field(default_factory=list)  # the step count of each stage that has begun
    step: int = 0
    seconds: float = 0.0
    seconds_a_step: float = 0.0


def train_network(
    network: Network,
    batches: TrainingBatches,
    recipe: Recipe,
    run: TrainingRun,
    reporter: ProgressReporter,
) -> Recipe:
    """Train `network` in place, and return the recipe that reproduces the run."""
    reporter.report_progress(f"training {run.name}")
    trainer = _Trainer(network, batches, recipe, run, reporter)
    try:
        trainer.run_stages()
    finally:
        for parameter in trainer.frozen_parameters:
            parameter.requires_grad_()
    network.eval()
    schedule = {"stages": tuple(trainer.state.stages), "epochs": round(trainer.epochs, 2)}
    return trainer.recipe.model_copy(update=schedule)


def _freeze_first_layers(network: Network, macs_fraction: float | None) -> list[Tensor]:
    """Freeze the layers with the first `macs_fraction` of the MACs; return their parameters."""
    if not macs_fraction:
        return []
    layers = find_leading_layers(network, macs_fraction)
    trainable = (p for layer in layers for p in layer.parameters() if p.requires_grad)
    return [parameter.requires_grad_(False) for parameter in trainable]


class _Trainer:
    def __init__(
        self,
        network: Network,
        batches: TrainingBatches,
        recipe: Recipe,
        run: TrainingRun,
        reporter: ProgressReporter,
    ) -> None:
        self.batches = batches
        self.run = run
        self.reporter = reporter
        self.start_time = self.last_checkpoint_time = time.monotonic()
        self.checkpoint_path = None if run.is_trial else reporter.context.checkpoint_path
        batches.split.cache_pixels_on_gpu()
        torch.manual_seed(run.seed)
        objective = Objective(network, batches)
        max_epochs = run.max_epochs if recipe.epochs is None else recipe.epochs
        self.max_images = len(batches.split) * max_epochs

        oom_retry_count = reporter.context.oom_retry_count
        checkpoint = None
        if self.checkpoint_path and self.checkpoint_path.exists():
            checkpoint = torch.load(self.checkpoint_path, map_location="cpu", weights_only=True)
            recipe = Recipe.model_validate_json(checkpoint["recipe"])
            # The checkpoint's batch size already reflects the retries before it.
            oom_retry_count = max(oom_retry_count - checkpoint["halvings"], 0)
        seconds = run.seconds if recipe.epochs is None else math.inf
        recipe = tune_recipe(recipe, objective, seconds, self.max_images)
        assert recipe.batch_size and recipe.learning_rate
        self.batch_size = max(recipe.batch_size >> oom_retry_count, 2)
        self.peak_rate = recipe.learning_rate
        self.recipe = recipe.model_copy(update={"batch_size": self.batch_size})
        self.frozen_parameters = _freeze_first_layers(network, recipe.frozen_share)
        self.train_step = TrainStep(objective, recipe)
        torch.manual_seed(run.seed)  # so that the run does not depend on whether trials ran
        self.state = _TrainerState()
        if checkpoint:
            self._load_checkpoint(checkpoint)

    @property
    def epochs(self) -> float:
        return self.state.step * self.batch_size / len(self.batches.split)

    def run_stages(self) -> None:
        state, recipe = self.state, self.recipe
        stage_count = STAGE_COUNT if recipe.stages is None else len(recipe.stages)
        schedule = SCHEDULES[recipe.schedule]
        batches = self.batches.iterate_batches(
            self.batch_size, self.run.seed, recipe.disturb_label, state.step
        )
        for stage in range(max(len(state.stages) - 1, 0), stage_count):
            if stage == len(state.stages):
                state.stages.append(self._choose_step_count(stage))
            first_step, end_step = state.step, sum(state.stages)
            timer_step, timer_start = first_step, time.monotonic()
            total_loss = torch.zeros((), device=self.batches.split.device)
            while state.step < end_step:
                if not state.seconds_a_step and state.step == end_step - 1:
                    # Time only the last step: earlier ones select kernels and capture a CUDA graph.
                    total_loss.item()
                    timer_step, timer_start = state.step, time.monotonic()
                progress = (stage + 1 - (end_step - state.step) / state.stages[stage]) / stage_count
                rate = self.peak_rate * min((state.step + 1) / WARMUP_STEPS, schedule(progress))
                total_loss += self.train_step(next(batches), rate)
                state.step += 1
                self._finish_step(progress)
            if end_step > first_step:
                loss = total_loss.item() / (end_step - first_step)  # synchronizes with the device
                state.seconds_a_step = (time.monotonic() - timer_start) / (end_step - timer_step)
                self._finish_stage(loss, rate)

    def _choose_step_count(self, stage: int) -> int:
        if self.recipe.stages is not None:
            return self.recipe.stages[stage]
        remaining_steps = max(math.ceil(self.max_images / self.batch_size) - self.state.step, 0)
        remaining_stages = STAGE_COUNT - stage
        step_count = remaining_steps / remaining_stages
        if self.recipe.epochs is None:
            if not self.state.seconds_a_step:
                return min(FIRST_STAGE_STEPS, remaining_steps)
            remaining_seconds = self.run.seconds - (time.monotonic() - self.start_time)
            stage_seconds = remaining_seconds / remaining_stages
            step_count = min(step_count, stage_seconds / self.state.seconds_a_step)
        return max(round(step_count), 0)

    def _finish_stage(self, loss: float, rate: float) -> None:
        if not math.isfinite(loss):
            raise CandidateError(f"training diverged at a learning rate of {rate:.2g}")
        if not self.run.is_trial:
            point = CurvePoint(
                model=self.run.name, epoch=self.epochs, loss=loss, learning_rate=rate
            )
            self.reporter.context.emit(point)

    def _finish_step(self, progress: float) -> None:
        context = self.reporter.context
        self.reporter.report_progress(f"training {self.run.name}", progress, may_stop=False)
        is_stopping = context.should_stop()
        is_due = time.monotonic() - self.last_checkpoint_time > context.checkpoint_seconds
        if self.checkpoint_path and (is_stopping or is_due):
            self._save_checkpoint(self.checkpoint_path)
        if is_stopping:
            raise Interrupted(f"stopped while training {self.run.name}")

    def _save_checkpoint(self, path: Path) -> None:
        self.state.seconds = time.monotonic() - self.start_time
        checkpoint = {
            "stepper": self.train_step.state_dict(),
            "position": vars(self.state),
            "recipe": self.recipe.model_dump_json(),
            "halvings": self.reporter.context.oom_retry_count,
        }
        buffer = BytesIO()  # so that a full disk raises a plain OSError
        torch.save(checkpoint, buffer)
        temporary_path = path.with_name(f"{path.name}.partial")
        temporary_path.write_bytes(buffer.getbuffer())
        fsync_tree(temporary_path)
        temporary_path.replace(path)
        self.last_checkpoint_time = time.monotonic()
        self.reporter.context.emit(Checkpointed())

    def _load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.train_step.load_state_dict(checkpoint["stepper"])
        self.state = _TrainerState(**checkpoint["position"])
        self.start_time -= self.state.seconds
        self.reporter.resumed_seconds += self.state.seconds
        self.reporter.log_message(f"Resumed training {self.run.name} from step {self.state.step}.")
