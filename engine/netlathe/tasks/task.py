"""The interface between a task and the rest of the engine.

Its methods exchange four kinds of tensor:

    targets       the ground truth, as `Split.targets` returns it
    outputs       what a `Network` returns
    results       what the network's ONNX file returns; for a detector, after suppression
    predictions   one row per image that holds both the model's decisions and the ground truth, so
                  that any subset of the rows can be scored
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netlathe.graph.network import Network
from netlathe.plan import Augmentation
from netlathe.report import TestDetail
from netlathe.spec import Metric, TaskName

FEATURE_GRID_SIZE = 8  # for dense prediction, features are resampled to 8 x 8 positions
PROBE_LABEL_SMOOTHING = 0.05

# For each class of the dataset: the index of the source's output, or None for a new class.
OutputIndices = Sequence[int | None]
# Batches of a network's outputs or features, each with its targets.
LabeledBatches = Iterable[tuple[Tensor, Tensor]]
# A mask of class indices, or the class and the corners of each box.
DecodedAnnotations = np.ndarray | list[tuple[int, list[float]]]
# Takes the outputs and features of warped images, the transforms and the unwarped targets.
# Returns, for each labeled sample, whether it is classified correctly, and its class.
InvarianceTest = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class Task(ABC):
    """A vision task: its head, losses, metrics, export format and training defaults."""

    name: TaskName
    label_noun = "classes"  # follows the class count in log messages
    metrics: tuple[Metric, ...]  # the default first
    balanced_metric: Metric  # the metric that weights all classes equally
    output_names: tuple[str, ...] = ("logits",)

    # Preprocessing
    default_image_size: int | None  # the largest default image size; None for the source model's
    allows_cropping: bool
    has_fixed_input_size = False  # a trained model works at one image size only
    screening_image_count: int | None  # per preprocessing variant; None to follow the budget
    screens_class_orders: bool  # the preprocessing search fits a class order to each variant

    # Adapting a source model
    supports_linear_probe: bool  # a linear layer on pooled features is a complete head
    accepts_single_logit = False  # one sigmoid output can stand for two exclusive classes
    reuses_unrelated_head: bool  # a head for other classes is a better start than a new one
    max_class_order_images: int

    # Augmentation
    safe_augmentations: tuple[Augmentation, ...]  # these preserve the labels of any dataset
    max_invariance_images: int
    padding_mode: str  # of a warp, as in `F.grid_sample`
    supports_mixup: bool

    # Training
    min_batch_size: int
    max_baseline_epochs: float
    fine_tuning_rate_factor: float  # multiplies the learning rate when there is no teacher
    supports_short_budget_recipe: bool  # a short fine-tuning run may freeze the first layers
    supports_cuda_graph: bool
    loads_targets_per_batch: bool  # an epoch's targets are too large for the device

    # Distillation and channel importance
    teacher_feature_count: int  # principal components that are cached per feature position
    feature_position_count: int  # per image
    projector_view_count: int  # views to which the student's feature projector is fitted
    importance_position_count: int  # feature map positions that are sampled, over all images
    probe_temperature: float  # softens the outputs in `compute_fisher_loss`

    # Export and reports
    supports_temperature_scaling: bool
    has_drawable_annotations: bool  # masks or boxes, which reports draw on the images

    @property
    def fixed_preprocessing(self) -> set[str]:
        """The preprocessing settings that a search must not vary."""
        settings = set() if self.allows_cropping else {"crop_pct", "crop_mode"}
        if self.has_fixed_input_size:
            settings.add("input_size")
        return settings

    @abstractmethod
    def accepts_network(self, network: Network) -> bool:
        """Return True if the outputs of `network` have this task's form."""

    @abstractmethod
    def may_have_head(
        self, declared_task: str, last_layers: Sequence[nn.Module], has_stated_size: bool
    ) -> bool:
        """Return False if a source that is not captured yet cannot have a head for this task."""

    @abstractmethod
    def replace_head(self, source: Network, num_classes: int, sample_targets: Tensor) -> Network:
        """Return the backbone of `source` with an untrained head for this task."""

    def attach_missing_head(
        self, network: Network, num_classes: int, sample_targets: Tensor
    ) -> Network:
        """Return `network` with all the layers of its future baseline that a plan can edit."""
        return network

    @abstractmethod
    def remap_classes(self, network: Network, indices: OutputIndices) -> Network:
        """Return a copy of `network` whose trained head predicts the classes at `indices`."""

    @abstractmethod
    def compute_class_agreement(self, batches: LabeledBatches, num_classes: int) -> Tensor:
        """Return a (classes, outputs) matrix of how well each output predicts each class."""

    @abstractmethod
    def warp_targets(
        self, targets: Tensor, transforms: Tensor, image_size: Sequence[int]
    ) -> Tensor:
        """Return the targets of images that `warp_images` has warped by `transforms`."""

    @abstractmethod
    def create_invariance_test(
        self, train_features: LabeledBatches, num_classes: int, image_size: Sequence[int]
    ) -> InvarianceTest:
        """Return the classifier by which augmentations are checked to preserve the labels."""

    def encode_class_membership(self, labels: Tensor, num_classes: int) -> Tensor:
        """Return an (images, classes) matrix that is 1 where an image contains a class."""
        return labels

    @abstractmethod
    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the loss of each image if the task supports mixup, or else of the batch."""

    def compute_probe_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the mean loss of a linear probe: by default, class-balanced cross-entropy."""
        class_weights = 1 / labels.bincount(minlength=logits.shape[1]).clamp_min(1)
        return F.cross_entropy(logits, labels, class_weights, label_smoothing=PROBE_LABEL_SMOOTHING)

    def compress_outputs(self, outputs: Tensor) -> Tensor:
        """Return the part of a teacher's outputs that is cached for distillation."""
        return outputs

    def count_cached_values(self, num_classes: int) -> int:
        """Return the maximum number of values per image that `compress_outputs` returns."""
        return num_classes

    @abstractmethod
    def compute_distillation_loss(self, outputs: Tensor, teacher_outputs: Tensor) -> Tensor:
        """Return the mean divergence of `outputs` from the compressed `teacher_outputs`."""

    @abstractmethod
    def apply_hessian_root(self, outputs: Tensor, signs: Tensor) -> Tensor:
        """Map random `signs` to directions whose second moment is the Hessian of the loss."""

    def compute_fisher_loss(
        self, outputs: Tensor, generator: torch.Generator | None = None
    ) -> Tensor:
        """Return a scalar whose gradients have the Fisher information as their second moment.

        Labels sampled from the model have that property too, but for a confident model nearly
        all of them give a zero gradient.
        """
        signs = torch.randint(2, outputs.shape, generator=generator, dtype=torch.int8)
        softened = outputs.detach() / self.probe_temperature
        return (outputs * self.apply_hessian_root(softened, signs.to(outputs) * 2 - 1)).sum()

    @abstractmethod
    def disturb_targets(
        self,
        targets: Tensor,
        train_labels: Tensor,
        num_classes: int,
        rate: float,
        generator: torch.Generator,
    ) -> Tensor:
        """Return `targets` after DisturbLabel. `train_labels` are those of the whole split."""

    def build_export_module(self, network: Network) -> nn.Module:
        """Return the module that is exported to ONNX, whose outputs are named `output_names`."""
        return network

    def append_postprocessing(self, model: onnx.ModelProto) -> onnx.ModelProto:
        """Return `model` with the postprocessing that PyTorch cannot export."""
        return model

    def postprocess_outputs(self, outputs: Tensor, input_shape: Sequence[int]) -> list[Tensor]:
        """Return the results that the ONNX file would give for these `outputs`."""
        return [outputs]

    @abstractmethod
    def reorder_results(self, results: Sequence[Tensor], indices: OutputIndices) -> list[Tensor]:
        """Return the results of `remap_classes(network, indices)`, from those of `network`."""

    @abstractmethod
    def get_true_probabilities(
        self, results: Sequence[Tensor], targets: Tensor, class_index: int
    ) -> Tensor:
        """Return the probability of a class for each image, pixel or box that belongs to it."""

    @abstractmethod
    def apply_thresholds(
        self, results: Sequence[Tensor], thresholds: Mapping[int, float]
    ) -> list[Tensor]:
        """Return results whose predictions are the decisions that `predict.py` makes."""

    @abstractmethod
    def collect_predictions(self, results: Sequence[Tensor], targets: Tensor) -> Tensor:
        """Return the predictions, from which the metrics are computed."""

    @abstractmethod
    def compute_score(self, predictions: np.ndarray, metric: Metric) -> float:
        """Return the value of `metric`, from 0 to 1."""

    @abstractmethod
    def compute_margin_of_error(
        self, predictions: np.ndarray, reference: np.ndarray, metric: Metric
    ) -> float:
        """Return the half-width of the paired 95% interval of the two models' score difference."""

    @abstractmethod
    def estimate_chance_score(self, predictions: np.ndarray, labels: Tensor) -> tuple[float, float]:
        """Return the `balanced_metric` score of guessing on a split, and its standard error."""

    @abstractmethod
    def compute_class_metrics(
        self, predictions: np.ndarray, num_classes: int, metric: Metric
    ) -> TestDetail:
        """Return the recall, precision and other metrics of each class."""

    def decode_annotations(self, target: np.ndarray, ignored_class: int) -> DecodedAnnotations:
        """Return what is drawn of one image's `target`. Ignored parts get `ignored_class`."""
        return []

    def compute_extra_metrics(self, predictions: np.ndarray) -> dict[str, Any]:
        """Return the fields of a model's report that only this task has."""
        return {}

    def find_regressions(
        self, predictions: np.ndarray, reference: np.ndarray, max_count: int
    ) -> list[tuple[int, int, int]]:
        """Return (row, true class, predicted class) for images that only `reference` gets right.

        The list is empty for a task whose predictions are not right or wrong as a whole.
        """
        return []
