"""What the dense prediction tasks share: segmentation and detection."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from netlathe.graph.network import Network
from netlathe.tasks.backbone import extract_backbone
from netlathe.tasks.head import detect_dense_prediction_task, fit_linear_probe
from netlathe.tasks.task import FEATURE_GRID_SIZE, InvarianceTest, LabeledBatches, Task
from netlathe.warp import warp_images


class DensePredictionTask(Task):
    """A task whose labels apply to positions in the image, so that one image is many samples."""

    allows_cropping = False
    screening_image_count = 12
    screens_class_orders = False

    supports_linear_probe = False
    reuses_unrelated_head = True
    max_class_order_images = 64

    safe_augmentations = ("shift", "zoom")  # masks and boxes are warped and clipped with the image
    max_invariance_images = 64
    padding_mode = "zeros"  # a reflected border would show objects that have no mask or box
    supports_mixup = False

    min_batch_size = 8
    max_baseline_epochs = math.inf
    fine_tuning_rate_factor = 2.5  # a classifier's features must also learn to localize
    supports_short_budget_recipe = False
    # Box matching has data-dependent control flow, and large feature maps saturate a GPU anyway.
    supports_cuda_graph = False
    loads_targets_per_batch = True

    teacher_feature_count = 32
    feature_position_count = FEATURE_GRID_SIZE**2
    projector_view_count = 32
    importance_position_count = 12_288
    probe_temperature = 1.0  # every image has positions at which the model is uncertain

    supports_temperature_scaling = False
    has_drawable_annotations = True

    @abstractmethod
    def attach_head(self, backbone: Network, num_classes: int, sample_targets: Tensor) -> Network:
        """Return `backbone` with an untrained head, initialized for `sample_targets`."""

    @abstractmethod
    def sample_grid_labels(
        self, targets: Tensor, grid_size: int, image_size: Sequence[int]
    ) -> Tensor:
        """Return (images, grid_size, grid_size): the class at each cell's center, or -1."""

    @abstractmethod
    def classify_samples(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the predicted and the true class of each labeled pixel or box."""

    @abstractmethod
    def get_constant_score(self, num_classes: int) -> float:
        """Return the highest score of a model that predicts the same class everywhere."""

    def accepts_network(self, network: Network) -> bool:
        return detect_dense_prediction_task(network) == self.name

    def may_have_head(
        self, declared_task: str, last_layers: Sequence[nn.Module], has_stated_size: bool
    ) -> bool:
        is_convolutional = not any(isinstance(layer, nn.Linear) for layer in last_layers)
        return declared_task == self.name or (has_stated_size and is_convolutional)

    def replace_head(self, source: Network, num_classes: int, sample_targets: Tensor) -> Network:
        network = self.attach_head(extract_backbone(source), num_classes, sample_targets)
        return network.to(memory_format=torch.channels_last)

    def attach_missing_head(
        self, network: Network, num_classes: int, sample_targets: Tensor
    ) -> Network:
        if self.accepts_network(network):
            return network
        return self.attach_head(extract_backbone(network), num_classes, sample_targets)

    def compute_class_agreement(self, batches: LabeledBatches, num_classes: int) -> Tensor:
        confusion = torch.zeros(num_classes, num_classes)
        for outputs, targets in batches:
            predicted, true = self.classify_samples(outputs, targets)
            confusion.index_put_((true, predicted), torch.ones(()), accumulate=True)
        return confusion

    def create_invariance_test(
        self, train_features: LabeledBatches, num_classes: int, image_size: Sequence[int]
    ) -> InvarianceTest:
        """Fit a linear probe to the cells of a grid, since the network's head may be untrained."""

        def select_labeled_cells(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            labels = self.sample_grid_labels(targets, FEATURE_GRID_SIZE, image_size)
            return features.cpu()[labels >= 0], labels[labels >= 0]

        batches = [select_labeled_cells(features, targets) for features, targets in train_features]
        fit_features, fit_labels = map(torch.cat, zip(*batches, strict=True))
        weight, bias = torch.zeros(num_classes, fit_features.shape[1]), torch.zeros(num_classes)
        if len(fit_features):  # small boxes can miss the center of every cell
            weight, bias = fit_linear_probe(fit_features, fit_labels, num_classes, self)

        def classify_cells(
            outputs: Tensor, features: Tensor, transforms: Tensor, targets: Tensor
        ) -> tuple[Tensor, Tensor]:
            # Each flip and the transposition is its own inverse.
            unwarped = warp_images(features.permute(0, 3, 1, 2), transforms).permute(0, 2, 3, 1)
            cell_features, labels = select_labeled_cells(unwarped, targets)
            return (cell_features @ weight.T + bias).argmax(1) == labels, labels

        return classify_cells

    def estimate_chance_score(self, predictions: np.ndarray, labels: Tensor) -> tuple[float, float]:
        present_class_count = int(labels.any(0).sum())
        return self.get_constant_score(max(present_class_count, 2)), 0.0
