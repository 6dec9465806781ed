"""DisturbLabel (Xie, Wang, Wei, Wang and Tian, CVPR 2016)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def disturb_labels(
    labels: Tensor, class_count: int, rate: float, generator: torch.Generator | None = None
) -> Tensor:
    """Return `labels` with each replaced, with probability `rate`, by a uniformly random class.

    The true class may be drawn, so a label stays correct with probability 1 - rate (C - 1) / C.
    """
    is_replaced = torch.rand(labels.shape, generator=generator, device=labels.device) < rate
    random_labels = torch.randint(
        class_count, labels.shape, generator=generator, device=labels.device
    )
    return torch.where(is_replaced, random_labels, labels)


class DisturbLabelLoss(nn.Module):
    """Cross-entropy with `disturb_labels` applied at each call, except in eval mode."""

    def __init__(self, rate: float = 0.1, ignore_index: int = -100) -> None:
        super().__init__()
        if not 0 <= rate <= 1:
            raise ValueError(f"rate must be from 0 to 1, not {rate}")
        self.rate = rate
        self.ignore_index = ignore_index

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.training:
            disturbed = disturb_labels(labels, logits.shape[1], self.rate)
            labels = torch.where(labels == self.ignore_index, labels, disturbed)
        return F.cross_entropy(logits, labels, ignore_index=self.ignore_index)
