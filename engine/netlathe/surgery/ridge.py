"""Ridge regression that is regularized toward a prior instead of zero."""

import torch
from torch import Tensor

# The weight of the prior, in rows of data per unknown.
DEFAULT_RIDGE = 0.05


def solve_ridge(x: Tensor, y: Tensor, prior: Tensor, ridge: float = DEFAULT_RIDGE) -> Tensor:
    """Return w with x @ w close to y and w close to `prior`. `x` is (groups, rows, unknowns)."""
    row_count, unknown_count = x.shape[1:]
    residual = y - x @ prior
    if residual.norm() <= 1e-4 * y.norm():
        return prior
    use_dual = row_count < unknown_count  # the dual system is then the smaller one
    gram = x @ x.mT if use_dual else x.mT @ x
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal += diagonal.sum(1, keepdim=True) / row_count * ridge + 1e-12
    factor = torch.linalg.cholesky(gram)
    if use_dual:
        return prior + x.mT @ torch.cholesky_solve(residual, factor)
    return prior + torch.cholesky_solve(x.mT @ residual, factor)
