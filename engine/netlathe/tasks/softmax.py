"""Operations on a softmax over axis 1, for the logits of an image, a pixel or an anchor."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from netlathe.class_selection import select_classes


def compute_divergence(logits: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
    """Return the distillation KL divergence, summed over axis 1.

    The factor `temperature**2` makes the size of its gradient independent of the temperature.
    """
    student, teacher = (F.log_softmax(x / temperature, 1) for x in (logits, teacher_logits))
    return F.kl_div(student, teacher, reduction="none", log_target=True).sum(1) * temperature**2


def apply_hessian_root(logits: Tensor, signs: Tensor) -> Tensor:
    """Return `signs` multiplied by a square root of the Hessian of cross-entropy at `logits`."""
    probabilities = logits.softmax(1)
    directions = probabilities.sqrt() * signs
    return directions - probabilities * directions.sum(1, keepdim=True)


def apply_thresholds(logits: Tensor, thresholds: Mapping[int, float]) -> Tensor:
    """Return one-hot logits of the classes that `select_classes` selects."""
    probabilities = logits.double().softmax(1).movedim(1, -1).numpy()
    selected = torch.from_numpy(select_classes(probabilities, dict(thresholds)))
    return torch.zeros_like(logits).scatter_(1, selected[:, None], 1)
