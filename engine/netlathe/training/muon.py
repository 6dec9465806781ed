"""Muon (Jordan et al., 2024): momentum whose update of each weight matrix is orthogonalized.

`torch.optim.Muon` always iterates on whole matrices in bfloat16, which many CPUs only emulate.
This one iterates on their small Gram matrices, batched by size, and reads its learning rate
from a tensor, as a CUDA graph requires.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
# Each iteration maps a singular value s to a s + b s^3 + c s^5. Together, these three map any
# value from 0.034 to MAX_SINGULAR_VALUE to 1 +- 0.125.
POLYNOMIALS = ((3.9487, -2.9089, 0.5518), (3.3184, -2.4885, 0.5100), (2.3007, -1.6689, 0.4188))
MAX_SINGULAR_VALUE = 1.93
EPSILON = 1e-8  # as in Adam. Much below it, the norm of a Gram matrix underflows.
ADAM_RMS = 0.2  # updates are scaled to Adam's typical RMS, so that both use one learning rate


class Muon(torch.optim.Optimizer):
    """An optimizer for matrices. Products whose rounding errors do not accumulate use `dtype`."""

    def __init__(
        self, params: Iterable[Tensor], lr: Tensor, weight_decay: float, dtype: torch.dtype
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights, rate = group["params"], group["lr"]
            for weight in weights:
                if "momentum" not in self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
            momenta = [self.state[weight]["momentum"] for weight in weights]
            gradients = [weight.grad for weight in weights]
            torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
            directions = torch._foreach_lerp(momenta, gradients, 1 - MOMENTUM)  # Nesterov
            torch._foreach_mul_(weights, 1 - rate * group["weight_decay"])

            pairs_by_size = defaultdict(list)
            for weight, direction in zip(weights, directions, strict=True):
                x = direction.to(self.dtype)
                is_wide = x.shape[0] <= x.shape[1]
                pairs_by_size[min(x.shape)].append((weight, x) if is_wide else (weight.T, x.T))
            for pairs in pairs_by_size.values():
                grams = torch.stack([x @ x.T for _, x in pairs]).float()
                whiteners = (_compute_inverse_roots(grams, self.dtype) * rate).to(self.dtype)
                for (weight, x), whitener in zip(pairs, whiteners, strict=True):
                    update = whitener @ x if x.is_contiguous() else (x.T @ whitener.T).T
                    weight.sub_(update, alpha=ADAM_RMS * x.shape[1] ** 0.5)


def _compute_inverse_roots(gram: Tensor, dtype: torch.dtype) -> Tensor:
    """Return Q for each X X' such that the singular values of Q X are near 1."""
    scale = MAX_SINGULAR_VALUE * (torch.linalg.matrix_norm(gram, keepdim=True) + EPSILON**2).rsqrt()
    identity = torch.eye(gram.shape[1], device=gram.device)
    # Rounding can leave an eigenvalue just below zero, and the iteration would diverge on it.
    gram = (gram * scale**2).add_(identity, alpha=8e-3 / gram.shape[1] ** 0.5)
    factors: list[Tensor] = []
    for a, b, c in POLYNOMIALS:
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(torch.baddbmm(gram, gram, gram, beta=b, alpha=c).add_(identity, alpha=a))
    return reduce(torch.matmul, (factor.to(dtype) for factor in reversed(factors))) * scale
