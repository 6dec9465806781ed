"""Low-rank factorization of a convolution's weight that minimizes the increase in loss.

A weight error E increases the loss by about tr(F E S E') / 2, where S is the second moment of the
layer's input and F that of the loss gradient at its output. With S approximated as a Kronecker
product over channels and kernel taps, whitening the weight by the three Cholesky factors makes
that a sum of squares. Each term of a CP decomposition of the result (Lebedev et al., ICLR 2015)
has an input factor, a spatial filter and an output factor: a MobileNetV2 block without activations.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from netlathe.devices import has_bfloat16

# Added to each moment's diagonal, as a fraction of its mean: few images give noisy eigenvalues.
INPUT_DAMPING = 0.01
TAP_DAMPING = 0.05
OUTPUT_DAMPING = 0.1
ALS_ITERATIONS = 9
ALS_RIDGE = 1e-3  # prevents large terms that cancel each other, which are unstable in training


@dataclass(frozen=True)
class SecondMoments:
    """The matrices that weight the error along each axis of a weight."""

    outputs: Tensor  # of the loss gradient
    inputs: Tensor
    taps: Tensor  # 1 x 1 if the taps are flattened into the inputs


class LowRankFactorization:
    """The CP decompositions, at any rank, of a weight of shape (outputs, inputs, taps)."""

    def __init__(self, weight: Tensor, moments: SecondMoments) -> None:
        output_root = _compute_damped_cholesky(moments.outputs, OUTPUT_DAMPING)
        input_root = _compute_damped_cholesky(moments.inputs, INPUT_DAMPING)
        tap_root = _compute_damped_cholesky(moments.taps, TAP_DAMPING)
        self._roots = output_root, input_root, tap_root
        whitened = (output_root.T @ weight.flatten(1)).view_as(weight) @ tap_root
        self._whitened = whitened.mT @ input_root  # (outputs, taps, inputs)
        self._scale = self._whitened.norm() + 1e-30
        self._whitened /= self._scale
        # Orthogonal initial terms: principal components over outputs, then each one's over taps.
        matrix = self._whitened.flatten(1)
        if len(matrix) <= matrix.shape[1]:
            _, eigenvectors = _compute_eigenpairs(matrix @ matrix.T)
            components = eigenvectors @ matrix
        else:
            eigenvalues, eigenvectors = _compute_eigenpairs(matrix.T @ matrix)
            components = eigenvalues.sqrt()[:, None] * eigenvectors
        self._components = components.unflatten(1, self._whitened.shape[1:])
        energies, self._filters = _compute_eigenpairs(self._components @ self._components.mT)
        self._energies, self._term_order = energies.flatten().sort(descending=True, stable=True)

    @property
    def losses(self) -> Tensor:
        """The predicted increase in loss with 0, 1, ... all of the orthogonal terms."""
        return F.pad(self._energies.flip(0).cumsum(0).flip(0), (0, 1)) * self._scale**2 / 2

    def compute_factors(
        self, rank: int, initial_factors: tuple[Tensor, Tensor] | None = None
    ) -> list[Tensor]:
        """Return the output, input and tap factors, each with `rank` columns.

        `initial_factors` are initial values of the input and tap factors.
        """
        _, tap_count, input_count = self._whitened.shape
        # a, b and c are the whitened output, input and tap factors.
        if initial_factors is None:
            terms = self._term_order[torch.arange(rank) % len(self._term_order)]
            filters = self._filters.flatten(0, 1)[terms]
            b = (filters[:, None] @ self._components[terms // tap_count])[:, 0].T
            c = filters.T
        else:
            _, input_root, tap_root = self._roots
            b = input_root.T @ initial_factors[0]
            c = tap_root.T @ initial_factors[1]
        # Noise separates terms that are initially equal or zero.
        noise = torch.randn(b.shape, generator=torch.Generator().manual_seed(0)).to(b)
        b = F.normalize(b, dim=0) + noise * 1e-3 / input_count**0.5
        c = F.normalize(c, dim=0)

        def solve_output_factor(weight: Tensor) -> Tensor:
            projected = (weight @ b.to(weight.dtype)).float()
            return _solve_factor((projected * c).sum(1), (b.T @ b) * (c.T @ c))

        # Alternating least squares. Rounding errors do not accumulate, so bfloat16 is sufficient.
        weight = self._whitened.bfloat16() if has_bfloat16(b.device) else self._whitened
        if tap_count > 1:
            for _ in range(ALS_ITERATIONS):
                a = F.normalize(solve_output_factor(weight), dim=0)
                projected = (weight.flatten(1).T @ a.to(weight.dtype)).float()
                projected = projected.view(tap_count, input_count, rank)
                b = _solve_factor((projected * c[:, None]).sum(0), (a.T @ a) * (c.T @ c))
                b = F.normalize(b, dim=0)
                c = _solve_factor((projected * b).sum(1), (a.T @ a) * (b.T @ b))
                c = F.normalize(c, dim=0)
        a = solve_output_factor(self._whitened) * self._scale
        return [
            torch.linalg.solve_triangular(root.T, factor, upper=True)
            for root, factor in zip(self._roots, (a, b, c), strict=True)
        ]


def _compute_damped_cholesky(moment: Tensor, damping: float) -> Tensor:
    damped = moment.clone()
    damped.diagonal().add_(damping * moment.diagonal().mean() + 1e-30)
    return torch.linalg.cholesky(damped)


def _compute_eigenpairs(gram: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues, and the eigenvectors as rows."""
    # In single precision, the solver can fail to converge on a matrix that is nearly zero.
    eigenvalues, eigenvectors = torch.linalg.eigh(gram.double())
    return eigenvalues.clamp_min(0).float(), eigenvectors.mT.float()


def _solve_factor(right_hand_side: Tensor, gram: Tensor) -> Tensor:
    gram.diagonal().add_(ALS_RIDGE)
    return torch.cholesky_solve(right_hand_side.T, torch.linalg.cholesky(gram)).T
