"""Select the augmentations that preserve a dataset's labels.

A mirror turns a left arrow into a right one, and a shift can move a defect out of the image. An
augmentation is used only if a classifier that was not trained with it keeps its recall under it.
"""

from typing import get_args

import torch
from torch import Tensor

from netlathe.data.decoded_dataset import DecodedDataset
from netlathe.graph.network import Network
from netlathe.plan import Augmentation
from netlathe.tasks import TASKS
from netlathe.training.augmentation import MAX_SHIFT, sample_transforms
from netlathe.training.forward_pass import iterate_labeled_batches, run_inference
from netlathe.warp import warp_images

# A drop in recall counts if it exceeds both a fraction of the correct samples and a number of
# standard errors.
OVERALL_LIMITS = (0.08, 2.0)
PER_CLASS_LIMITS = (0.25, 3.0)


def select_augmentations(
    network: Network, data: DecodedDataset, image_count: int
) -> list[Augmentation]:
    """Return the augmentations that preserve the labels of `image_count` validation images."""
    task = TASKS[data.report.task]
    train, val = data.get_split("train"), data.get_split("val")
    _, height, width = val.input_shape
    image_count = min(image_count, task.max_invariance_images)
    train_features = (
        (run_inference(network, images)[1], targets)
        for images, targets in iterate_labeled_batches(
            train, train.sample_balanced_indices(image_count, 0)
        )
    )
    run_test = task.create_invariance_test(train_features, train.class_count, (height, width))
    indices = val.sample_balanced_indices(image_count, 0)
    generator = torch.Generator().manual_seed(0)

    def classify_samples(
        applied: list[Augmentation], max_shift: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return whether each sample is correct after augmentation, and its class."""
        batch_results = []
        for images, targets in iterate_labeled_batches(val, indices):
            transforms = sample_transforms(len(images), applied, (height, width), generator, 1.0)
            if max_shift:
                transforms[..., 2] = torch.tensor(2 * MAX_SHIFT).copysign(transforms[..., 2])
            transforms = transforms.to(images.device)
            warped = warp_images(images, transforms) if applied else images
            outputs, features = run_inference(network, warped)
            batch_results.append(run_test(outputs, features, transforms, targets))
        is_correct, labels = map(torch.cat, zip(*batch_results, strict=True))
        return is_correct, labels

    was_correct, labels = classify_samples([])

    def preserves_labels(augmentation: Augmentation) -> bool:
        is_correct, _ = classify_samples([augmentation])
        if _has_recall_drop(was_correct, is_correct, torch.zeros_like(labels), *OVERALL_LIMITS):
            return False
        if augmentation == "shift":
            # Most random shifts keep any one edge in the image, which would hide the other shifts.
            is_correct, _ = classify_samples([augmentation], max_shift=True)
        return not _has_recall_drop(was_correct, is_correct, labels, *PER_CLASS_LIMITS)

    candidates = [name for name in get_args(Augmentation) if name != "transpose" or height == width]
    return [
        name for name in candidates if name in task.safe_augmentations or preserves_labels(name)
    ]


def _has_recall_drop(
    was_correct: Tensor, is_correct: Tensor, groups: Tensor, min_fraction: float, min_z_score: float
) -> bool:
    """Return True if recall drops significantly in any of the `groups` (McNemar's test)."""
    correct_counts = groups.bincount(was_correct.double())
    lost_counts = groups.bincount((was_correct & ~is_correct).double())
    gained_counts = groups.bincount((is_correct & ~was_correct).double())
    drops = lost_counts - gained_counts
    is_large = drops > min_fraction * correct_counts
    is_significant = drops > min_z_score * (lost_counts + gained_counts).sqrt()
    return bool((is_large & is_significant).any())
