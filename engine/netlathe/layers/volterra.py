"""Second-order Volterra convolution (Zoumpourlis, Doumanoglou, Vretos and Daras, ICCV 2017).

On each patch x of one input channel, y = x'W2 x + w1'x, summed over channels. Departures from
the paper: W2 starts at zero, and on a kernel larger than 3 x 3 it covers the central 3 x 3 window.
"""

import math
from itertools import combinations_with_replacement, product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netlathe.layers.volterra_tiles import TiledVolterra

MAX_WINDOW_SIZE = 3  # of the part of the kernel that the quadratic term covers


class VolterraConv2d(nn.Conv2d):
    """`nn.Conv2d`, with the same arguments, plus a quadratic term.

    `quadratic` is (out, in / groups, pairs): W2's upper triangle, row by row.

    On a CPU it runs in tiles. On a GPU, with groups, and when it is traced or exported, it uses
    standard operators: a product x_i x_j depends only on the position of tap i and on the offset
    j - i, and a 3 x 3 window has 13 offsets, so 13 product maps and one convolution suffice.
    """

    pair_indices: Tensor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.window = tuple(min(size, MAX_WINDOW_SIZE) for size in self.kernel_size)
        taps = list(product(*map(range, self.window)))
        pairs = list(combinations_with_replacement(taps, 2))
        offsets = [(j[0] - i[0], j[1] - i[1]) for i, j in pairs]
        self.offsets = sorted(set(offsets))
        # The pair index for each offset and tap. The index len(pairs) selects a weight of zero.
        pair_indices = torch.full((len(self.offsets), *self.window), len(pairs), device="cpu")
        for index, ((tap, _), offset) in enumerate(zip(pairs, offsets, strict=True)):
            pair_indices[self.offsets.index(offset), tap[0], tap[1]] = index
        self.register_buffer("pair_indices", pair_indices.to(self.weight.device), persistent=False)
        self.quadratic = nn.Parameter(self.weight.new_zeros(*self.weight.shape[:2], len(pairs)))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if hasattr(self, "quadratic"):  # absent during `nn.Conv2d.__init__`
            nn.init.zeros_(self.quadratic)

    def forward(self, input: Tensor) -> Tensor:
        if self.window == self.kernel_size and self._can_tile_input(input):
            return self._convolve_tiled(input, self.weight.flatten(2), self.bias)
        return super().forward(input) + self.quadratic_term(input)

    def quadratic_term(self, input: Tensor) -> Tensor:
        """Return the quadratic part of the output, without the linear term and the bias."""
        if self._can_tile_input(input):
            zero_weight = self.weight.new_zeros(*self.weight.shape[:2], math.prod(self.window))
            return self._convolve_tiled(input, zero_weight, None)
        return self._convolve_product_maps(self._pad_and_crop(input), self.quadratic)

    def _pad_and_crop(self, input: Tensor) -> Tensor:
        """Return the padded input, without the border that only taps outside the window read."""
        dy, dx = self.dilation
        wy, wx = self.window
        ky, kx = self.kernel_size
        mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
        x = F.pad(input, self._reversed_padding_repeated_twice, mode)
        top, left = (ky - wy) // 2 * dy, (kx - wx) // 2 * dx
        height, width = x.shape[-2] - (ky - wy) * dy, x.shape[-1] - (kx - wx) * dx
        return x[..., top : top + height, left : left + width]

    def _convolve_product_maps(self, x: Tensor, quadratic: Tensor) -> Tensor:
        dy, dx = self.dilation
        wy, wx = self.window
        height, width = x.shape[-2:]
        margin = (wx - 1) * dx
        padded = F.pad(x, (margin, margin, 0, (wy - 1) * dy))
        shifted = [
            padded[..., i * dy : i * dy + height, margin + j * dx : margin + j * dx + width]
            for i, j in self.offsets
        ]
        products = (torch.stack(shifted, -3) * x.unsqueeze(-3)).flatten(-4, -3)
        kernel = F.pad(quadratic, (0, 1))[:, :, self.pair_indices].flatten(1, 2)
        return F.conv2d(products, kernel, None, self.stride, 0, self.dilation, self.groups)

    def _can_tile_input(self, input: Tensor) -> bool:
        """Return True if tiling applies. An invalid input is not tiled, so PyTorch reports it."""
        return (
            type(input) is Tensor
            and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
            and not torch._C._are_functorch_transforms_active()
            and input.is_cpu
            and self.groups == 1
            and input.dim() == 4
            and input.shape[1] == self.in_channels
            and input.numel() > 0
            and (input.dtype == self.weight.dtype or torch.is_autocast_enabled("cpu"))
        )

    def _convolve_tiled(self, input: Tensor, linear: Tensor, bias: Tensor | None) -> Tensor:
        dtype = self.weight.dtype
        if torch.is_autocast_enabled("cpu") and dtype != torch.float64:
            dtype = torch.get_autocast_dtype("cpu")
        # The same choice as in `nn.Conv2d`.
        is_contiguous = input.is_contiguous() and self.weight.is_contiguous()
        memory_format = torch.contiguous_format if is_contiguous else torch.channels_last
        return TiledVolterra.apply(
            self._pad_and_crop(input.to(dtype).contiguous()),
            torch.cat([linear, self.quadratic], 2).to(dtype),
            (linear.new_zeros(len(linear)) if bias is None else bias).to(dtype),
            self._unfold_patches,
            self._convolve_untiled,
            memory_format,
        )

    def _unfold_patches(self, x: Tensor) -> Tensor:
        dy, dx = self.dilation
        wy, wx = self.window
        sy, sx = self.stride
        windows = x.unfold(2, (wy - 1) * dy + 1, sy).unfold(3, (wx - 1) * dx + 1, sx)
        return windows[..., ::dy, ::dx].permute(1, 4, 5, 0, 2, 3)

    def _convolve_untiled(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        linear, quadratic = weight.tensor_split([math.prod(self.window)], 2)
        y = F.conv2d(x, linear.unflatten(2, self.window), bias, self.stride, 0, self.dilation)
        return y + self._convolve_product_maps(x, quadratic)
