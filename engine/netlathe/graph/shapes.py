"""Tensor shapes per sample, which do not depend on the batch size."""

from dataclasses import dataclass

import torch

# Shape inference runs the graph on these batch sizes. Not on 1, which broadcasts and is squeezed.
PROBE_BATCH_SIZE = 2
SECOND_PROBE_BATCH_SIZE = 3


@dataclass(frozen=True)
class TensorSpec:
    """A tensor's shape without its batch axis, and the index of that axis.

    | tensor                           | sample_shape | batch_axis | items_per_sample |
    | feature map (N, C, H, W)         | (C, H, W)    | 0          | 1                |
    | attention windows (N * 16, L, C) | (L, C)       | 0          | 16               |
    | sequence-first tokens (L, N, C)  | (L, C)       | 1          | 1                |
    | constant (1, C, 1, 1)            | (1, C, 1, 1) | None       | 1                |
    """

    sample_shape: torch.Size
    batch_axis: int | None = 0
    items_per_sample: int = 1  # the length of the batch axis, divided by the batch size

    @property
    def is_batch_first(self) -> bool:
        """True if the first axis has exactly one entry per image."""
        return self.batch_axis == 0 and self.items_per_sample == 1

    @property
    def rank(self) -> int:
        """The number of axes at run time, including the batch axis."""
        return len(self.sample_shape) + (self.batch_axis is not None)

    @property
    def element_count(self) -> int:
        """The number of elements per image."""
        return self.sample_shape.numel() * self.items_per_sample

    def get_batched_shape(self, batch_size: int) -> torch.Size:
        """Return the tensor's shape at run time, for `batch_size` images."""
        sizes = list(self.sample_shape)
        if self.batch_axis is not None:
            sizes.insert(self.batch_axis, batch_size * self.items_per_sample)
        return torch.Size(sizes)


def infer_tensor_spec(probe_shape: torch.Size, second_probe_shape: torch.Size) -> TensorSpec:
    """Return the spec of a tensor, given its shapes at the two probe batch sizes.

    The batch axis is the first axis whose length is proportional to the batch size.
    """
    for axis, (size, second_size) in enumerate(zip(probe_shape, second_probe_shape, strict=False)):
        if size and size * SECOND_PROBE_BATCH_SIZE == second_size * PROBE_BATCH_SIZE:
            sample_shape = torch.Size([*probe_shape[:axis], *probe_shape[axis + 1 :]])
            return TensorSpec(sample_shape, axis, size // PROBE_BATCH_SIZE)
    return TensorSpec(probe_shape, batch_axis=None)
