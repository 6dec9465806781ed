"""What the tasks with image-level labels share: classification and multi-label classification."""

import sys
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from netlathe.graph.network import Network
from netlathe.tasks.head import attach_linear_head, detect_dense_prediction_task
from netlathe.tasks.metrics import Evaluator
from netlathe.tasks.output_remapping import remap_outputs, reorder_logits
from netlathe.tasks.task import InvarianceTest, LabeledBatches, OutputIndices, Task

PERMUTATION_COUNT = 30
MAX_PERMUTED_IMAGES = 2000


class ImageTask(Task):
    """A task whose labels apply to the whole image.

    Predictions have the shape (images, 2, ...): the model's decision, then the ground truth.
    """

    default_image_size = None
    allows_cropping = True
    screening_image_count = None
    screens_class_orders = True

    supports_linear_probe = True
    reuses_unrelated_head = False
    max_class_order_images = sys.maxsize

    safe_augmentations = ()
    max_invariance_images = sys.maxsize
    padding_mode = "reflection"
    supports_mixup = True

    min_batch_size = 32
    max_baseline_epochs = 40  # the head starts as a fitted linear probe
    fine_tuning_rate_factor = 1.0
    supports_short_budget_recipe = True
    supports_cuda_graph = True
    loads_targets_per_batch = False

    teacher_feature_count = 128
    feature_position_count = 1
    projector_view_count = 512
    importance_position_count = 2048
    probe_temperature = 3.0  # so that a confident model has a gradient on every image

    supports_temperature_scaling = True
    has_drawable_annotations = False

    @abstractmethod
    def find_recalled_labels(self, predictions: Tensor) -> tuple[Tensor, Tensor]:
        """Return, for each true label, whether it was predicted, and its class."""

    @abstractmethod
    def correlate_with_labels(self, predictions: Tensor, num_classes: int) -> Tensor:
        """Return the matrix of `compute_class_agreement`, from the predictions of all batches."""

    @abstractmethod
    def get_top_labels(self, predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each image's most probable label, and whether it is a true label."""

    def accepts_network(self, network: Network) -> bool:
        return detect_dense_prediction_task(network) is None

    def may_have_head(
        self, declared_task: str, last_layers: Sequence[nn.Module], has_stated_size: bool
    ) -> bool:
        return True

    def replace_head(self, source: Network, num_classes: int, sample_targets: Tensor) -> Network:
        return attach_linear_head(source, num_classes)

    def remap_classes(self, network: Network, indices: OutputIndices) -> Network:
        return remap_outputs(network, indices)

    def reorder_results(self, results: Sequence[Tensor], indices: OutputIndices) -> list[Tensor]:
        return [reorder_logits(results[0], indices)]

    def compute_class_agreement(self, batches: LabeledBatches, num_classes: int) -> Tensor:
        predictions = torch.cat(
            [self.collect_predictions([outputs], targets) for outputs, targets in batches]
        )
        return self.correlate_with_labels(predictions, num_classes).float()

    def warp_targets(
        self, targets: Tensor, transforms: Tensor, image_size: Sequence[int]
    ) -> Tensor:
        return targets

    def create_invariance_test(
        self, train_features: LabeledBatches, num_classes: int, image_size: Sequence[int]
    ) -> InvarianceTest:
        """Use the network's head, which is already fitted. `train_features` is not read."""

        def classify_images(
            outputs: Tensor, features: Tensor, transforms: Tensor, targets: Tensor
        ) -> tuple[Tensor, Tensor]:
            return self.find_recalled_labels(self.collect_predictions([outputs], targets))

        return classify_images

    def estimate_chance_score(self, predictions: np.ndarray, labels: Tensor) -> tuple[float, float]:
        """Run a permutation test, which scores the same decisions against other images' labels."""
        rng = np.random.default_rng(0)
        shuffled = predictions[rng.permutation(len(predictions))[:MAX_PERMUTED_IMAGES]]
        scores = []
        for _ in range(PERMUTATION_COUNT):
            shuffled[:, 0] = rng.permutation(shuffled[:, 0])
            scores.append(Evaluator(self, self.balanced_metric).compute_score(shuffled))
        return float(np.mean(scores)), float(np.std(scores))

    def find_regressions(
        self, predictions: np.ndarray, reference: np.ndarray, max_count: int
    ) -> list[tuple[int, int, int]]:
        predicted, is_correct = self.get_top_labels(predictions)
        expected, is_reference_correct = self.get_top_labels(reference)
        rows = np.flatnonzero(is_reference_correct & ~is_correct)
        rows = rows[:: max(len(rows) // max_count, 1)][:max_count]
        return [(int(row), int(expected[row]), int(predicted[row])) for row in rows]
