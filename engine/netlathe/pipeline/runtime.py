"""What a running step has besides its job's spec and search state."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from safetensors.torch import load_file

from netlathe.cache import Cache
from netlathe.data.decoded_dataset import DatasetSplit, DecodedDataset
from netlathe.errors import InputError
from netlathe.export.bundle import Bundle
from netlathe.graph.network import Network
from netlathe.pipeline.artifacts import DATASET, TEACHER_OUTPUTS, ArtifactStore
from netlathe.plan import Augmentation
from netlathe.progress import Deadline, ProgressReporter
from netlathe.spec import JobSpec, Metric
from netlathe.tasks import TASKS
from netlathe.tasks.metrics import Evaluator
from netlathe.training.batches import TrainingBatches
from netlathe.training.distillation import get_distillation_targets
from netlathe.training.forward_pass import predict_split


@dataclass(frozen=True)
class StepRuntime:
    """A step's files, time limit, event sink and device."""

    artifacts: ArtifactStore
    deadline: Deadline
    reporter: ProgressReporter
    device: torch.device

    @property
    def cache(self) -> Cache:
        """The cache of the job's owner on this host."""
        context = self.reporter.context
        return Cache(context.cache_directory, context.cache_bytes, context.job_id)


def select_device(spec: JobSpec) -> torch.device:
    """Return the device that the job trains on."""
    if spec.device == "cuda" and not torch.cuda.is_available():
        raise InputError("the job asks for CUDA, and PyTorch sees no GPU: set device to auto")
    return torch.device("cuda" if spec.device != "cpu" and torch.cuda.is_available() else "cpu")


class JobData:
    """A job's decoded dataset on the step's device, with its task and metric."""

    def __init__(self, runtime: StepRuntime, metric: Metric | None) -> None:
        self._artifacts = runtime.artifacts
        directory, context = runtime.artifacts.get_path(DATASET), runtime.reporter.context
        self.dataset = DecodedDataset(directory, runtime.device, context.oom_retry_count)
        self.report = self.dataset.report
        self.task = TASKS[self.report.task]
        self.evaluator = Evaluator.create_for_dataset(self.task, metric, self.report)

    @cached_property
    def train(self) -> DatasetSplit:
        """The train split, with its pixels cached on the GPU if they fit."""
        split = self.dataset.get_split("train")
        split.cache_pixels_on_gpu()
        return split

    @cached_property
    def val(self) -> DatasetSplit:
        """The validation split."""
        return self.dataset.get_split("val")

    def make_batches(
        self, augmentations: list[Augmentation], distill: bool = False, max_views: int | None = None
    ) -> TrainingBatches:
        """Return the training batches; with `distill`, of the teacher's cached views."""
        views = None
        if distill:
            views = get_distillation_targets(
                load_file(self._artifacts.get_path(TEACHER_OUTPUTS)), max_views
            )
        is_balanced = self.evaluator.metric == "balanced_accuracy"
        return TrainingBatches(self.train, augmentations, is_balanced, views)

    def make_bundle(self, network: Network) -> Bundle:
        """Return the network with the dataset's labels and preprocessing."""
        return Bundle(network, self.report.labels, self.dataset.preprocessing, self.report.task)

    def predict_validation(self, network: Network, image_count: int | None = None) -> np.ndarray:
        """Return PyTorch's predictions. Reported scores come from the ONNX file instead."""
        indices = self.val.sample_balanced_indices(image_count or len(self.val), 0)
        return predict_split(network, self.val, indices).numpy()

    def compare_networks(self, networks: dict[str, Network], image_count: int) -> dict[str, float]:
        """Return validation scores: on a sample if the first network wins there, else on all."""

        def score_networks(count: int) -> dict[str, float]:
            return {
                name: self.evaluator.compute_score(self.predict_validation(network, count))
                for name, network in networks.items()
            }

        scores = score_networks(image_count)
        is_decided = next(iter(scores.values())) == max(scores.values())
        return (
            scores if is_decided or image_count >= len(self.val) else score_networks(len(self.val))
        )
