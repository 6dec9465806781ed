"""The Volterra convolution on a CPU: one matrix product for each tile of the output.

A tile's taps and their pairwise products are written into one buffer that fits the CPU cache, each
as a row over positions. The backward pass recomputes the buffer, which is faster than loading it.
"""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

MAX_TILE_ELEMENTS = 3 * 2**20

# From (images, channels, height, width) to a view (channels, window y, window x, images, y, x).
UnfoldFunction = Callable[[Tensor], Tensor]
Tile = tuple[slice, slice]  # of the images, and of the output's rows


class TiledVolterra(torch.autograd.Function):
    """The tiled convolution, for a `weight` of shape (out, in, taps + pairs).

    `convolve_untiled` is the same function in standard operators, for higher-order gradients.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        unfold_patches: UnfoldFunction,
        convolve_untiled: Callable[[Tensor, Tensor, Tensor], Tensor],
        memory_format: torch.memory_format,
    ) -> Tensor:
        patches = unfold_patches(x)
        matrix = weight.flatten(1)
        image_count, height, width = patches.shape[3:]
        shape = (image_count, len(weight), height, width)
        output = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=memory_format)
        tiles = list(_iterate_tiles(patches, matrix.shape[1]))
        for tile in tiles:
            terms = _compute_terms(patches, tile)
            output_tile = _slice_tile(output, tile)
            sums = _multiply_matrices(matrix, terms.flatten(0, 1)).view(output_tile.shape)
            torch.add(sums, bias[:, None, None, None], out=output_tile)
        ctx.save_for_backward(x, weight, bias, terms if len(tiles) == 1 else None)
        ctx.unfold_patches = unfold_patches
        ctx.convolve_untiled = convolve_untiled
        ctx.tiles = tiles
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, saved_terms = ctx.saved_tensors
        if torch.is_grad_enabled():  # the gradient will itself be differentiated
            differentiable = [tensor for tensor in inputs if tensor.requires_grad]
            output = ctx.convolve_untiled(*inputs)
            grads = iter(
                torch.autograd.grad(output, differentiable, grad_output, create_graph=True)
            )
            input_grads = [next(grads) if tensor.requires_grad else None for tensor in inputs]
            return *input_grads, None, None, None

        x, weight, _ = inputs
        patches = ctx.unfold_patches(x)
        matrix = weight.flatten(1)
        grad_x = torch.zeros_like(x) if ctx.needs_input_grad[0] else None
        accumulator_dtype = torch.promote_types(x.dtype, torch.float32)
        grad_matrix = torch.zeros(matrix.shape[::-1], dtype=accumulator_dtype, device=x.device)
        grad_bias = grad_matrix.new_zeros(len(matrix))
        for tile in ctx.tiles:
            terms = _compute_terms(patches, tile) if saved_terms is None else saved_terms
            grad_sums = _slice_tile(grad_output, tile).contiguous().flatten(1)
            grad_bias += grad_sums.sum(1)
            if ctx.needs_input_grad[1]:
                grad_matrix += _multiply_matrices(terms.flatten(0, 1), grad_sums.T)
            if grad_x is not None:
                grad_terms = _multiply_matrices(matrix.T, grad_sums).view(terms.shape)
                grad_patches = ctx.unfold_patches(grad_x)[:, :, :, tile[0], tile[1]]
                _accumulate_input_gradient(grad_terms, terms, grad_patches)
        return grad_x, grad_matrix.T.reshape(weight.shape), grad_bias, None, None, None


def _iterate_tiles(patches: Tensor, terms_per_position: int) -> Iterator[Tile]:
    image_count, height, width = patches.shape[3:]
    rows_per_tile = max(MAX_TILE_ELEMENTS // (terms_per_position * width), 1)
    images_per_tile = max(rows_per_tile // height, 1)
    for image in range(0, image_count, images_per_tile):
        for row in range(0, height, rows_per_tile):
            yield slice(image, image + images_per_tile), slice(row, row + rows_per_tile)


def _slice_tile(feature_maps: Tensor, tile: Tile) -> Tensor:
    """Return a view (channels, images, rows, width) of an NCHW tensor."""
    return feature_maps[tile[0], :, tile[1]].transpose(0, 1)


def _count_terms(tap_count: int) -> list[int]:
    """Return the number of taps, then for each tap i the number of products x_i x_j with j >= i."""
    return [tap_count, *range(tap_count, 0, -1)]


def _compute_terms(patches: Tensor, tile: Tile) -> Tensor:
    """Return a tile's taps and their products, as (channels, taps + pairs, positions)."""
    patches = patches[:, :, :, tile[0], tile[1]]
    term_counts = _count_terms(patches.shape[1] * patches.shape[2])
    terms = patches.new_empty(len(patches), sum(term_counts), patches.shape[3:].numel())
    taps, *products = terms.split(term_counts, 1)
    taps.view(patches.shape).copy_(patches)
    for i, out in enumerate(products):
        torch.mul(taps[:, i:], taps[:, i : i + 1], out=out)
    return terms


def _accumulate_input_gradient(grad_terms: Tensor, terms: Tensor, grad_patches: Tensor) -> None:
    """Backpropagate `grad_terms` to the taps, and add the result to the view `grad_patches`."""
    tap_count = grad_patches.shape[1] * grad_patches.shape[2]
    taps = terms[:, :tap_count]
    grad_taps, *grad_products = grad_terms.split(_count_terms(tap_count), 1)
    for i, grad_product in enumerate(grad_products):
        grad_taps[:, i:].addcmul_(grad_product, taps[:, i : i + 1])
        grad_taps[:, i].add_(grad_product.mul_(taps[:, i:]).sum(1))
    grad_taps = grad_taps.view(grad_patches.shape)
    # One tap at a time, because patches overlap in memory.
    for y, x in product(*map(range, grad_patches.shape[1:3])):
        grad_patches[:, y, x].add_(grad_taps[:, y, x])


def _multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`. In float32 that operator calls MKL: half oneDNN's speed on AMD."""
    if left.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return left @ right
