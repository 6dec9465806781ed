"""Groups of coupled channels, and their layout along each tensor's channel axis."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass
class ChannelGroup:
    """Channels that must be pruned or widened together, such as those of a residual stream."""

    name: str  # the name of its first producer
    size: int
    producers: list[str] = field(default_factory=list)  # each outputs it one or more times
    pinned: str | None = None  # the reason why it cannot change; None if it can
    block_count: int = 1  # grouped convolutions and GroupNorm require this many equal blocks
    is_pooled: bool = False  # a statistic spans the channels, so even an unused one has an effect


Segment = tuple[str, int]  # a group's name, and how many times each channel repeats consecutively


@dataclass(frozen=True)
class ChannelLayout:
    """The sequence of channel groups along a tensor's channel axis."""

    axis: int  # counts the batch axis
    segments: tuple[Segment, ...]

    def repeat_channels(self, count: int) -> "ChannelLayout":
        """Return the layout in which each channel is repeated `count` times consecutively."""
        return ChannelLayout(
            self.axis, tuple((name, repeat * count) for name, repeat in self.segments)
        )


class ChannelGroups:
    """A union-find structure of channel groups, with the channel layout of each tensor."""

    def __init__(self) -> None:
        self.groups: dict[str, ChannelGroup] = {}
        # A tensor with fixed channels has no layout: the image, or an opaque operator's output.
        self.layouts: dict[str, ChannelLayout] = {}
        self._merged_into: dict[str, str] = {}

    def get_segments(self, tensor: str) -> list[tuple[ChannelGroup, int]]:
        """Return the (group, repeat count) pairs along the channel axis of `tensor`."""
        layout = self.layouts.get(tensor)
        if layout is None:
            return []
        return [(self._find_group(name), repeat) for name, repeat in layout.segments]

    def get_group(self, tensor: str) -> ChannelGroup | None:
        """Return the group of all channels of `tensor`, or None if there is not exactly one."""
        groups = [group for group, _ in self.get_segments(tensor)]
        return groups[0] if groups and all(group is groups[0] for group in groups) else None

    def get_pin_reason(self, tensor: str) -> str | None:
        """Return why no channel of `tensor` can be pruned or added, or None if some can."""
        reasons = [group.pinned for group, _ in self.get_segments(tensor)]
        if not reasons:
            return "they are coupled to fixed channels"
        return reasons[0] if all(reasons) else None

    def get_channel_indices(self, tensor: str, selection: Mapping[str, Tensor]) -> Tensor | None:
        """Return the channels of `tensor` that `selection` keeps; None if it is unaffected.

        `selection` maps group names to channel indices within the group.
        """
        segments = self.get_segments(tensor)
        if not any(group.name in selection for group, _ in segments):
            return None
        indices = []
        offset = 0
        for group, repeat in segments:
            selected = selection.get(group.name, torch.arange(group.size))
            indices.append(offset + (selected[:, None] * repeat + torch.arange(repeat)).flatten())
            offset += group.size * repeat
        return torch.cat(indices)

    def _couple_tensors(self, tensors: Sequence[str], chunk_count: int = 1) -> bool:
        """Couple all equal chunks of `tensors` channel by channel. Return False if impossible."""
        is_aligned = self._are_chunks_aligned(tensors, chunk_count)
        if not is_aligned and not self._subdivide_groups(tensors, chunk_count):
            return False
        first_chunk, *other_chunks = self._chunk_segments(tensors, chunk_count)
        for chunk in other_chunks:
            for (first, _), (other, _) in zip(first_chunk, chunk, strict=True):
                self._merge_groups(self._find_group(first), self._find_group(other))
        return True

    def _chunk_segments(
        self, tensors: Sequence[str], chunk_count: int
    ) -> list[tuple[Segment, ...]]:
        """Return the segments of each tensor, divided into `chunk_count` consecutive chunks."""
        chunks = []
        for tensor in tensors:
            segments = self.layouts[tensor].segments
            for index in range(chunk_count):
                start = len(segments) * index // chunk_count
                stop = len(segments) * (index + 1) // chunk_count
                chunks.append(segments[start:stop])
        return chunks

    def _are_chunks_aligned(self, tensors: Sequence[str], chunk_count: int) -> bool:
        """Return True if all chunks have the same group sizes and repeat counts."""
        signatures = {
            tuple((self._find_group(name).size, repeat) for name, repeat in chunk)
            for chunk in self._chunk_segments(tensors, chunk_count)
        }
        return len(signatures) == 1

    def _subdivide_groups(self, tensors: Sequence[str], chunk_count: int) -> bool:
        """Rewrite wide groups as several segments of one smaller size. Return False if impossible.

        A layer whose output is chunked in halves, or added to two concatenated halves, then keeps
        the same channels in each half.
        """
        segments = [segment for tensor in tensors for segment in self.get_segments(tensor)]
        channel_counts = {
            sum(group.size for group, _ in self.get_segments(tensor)) for tensor in tensors
        }
        chunk_size, remainder = divmod(min(channel_counts), chunk_count)
        new_size = min(chunk_size, *(group.size for group, _ in segments))
        if remainder or new_size < 2 or chunk_size % new_size or len(channel_counts) > 1:
            return False
        for group, repeat in segments:
            if (
                repeat > 1
                or group.size % new_size
                or (group.size > new_size and group.block_count > 1)
            ):
                return False
        segment_counts = {group.name: group.size // new_size for group, _ in segments}
        for tensor, layout in self.layouts.items():
            new_segments = []
            for group, repeat in self.get_segments(tensor):
                new_segments += [(group.name, repeat)] * segment_counts.get(group.name, 1)
            self.layouts[tensor] = ChannelLayout(layout.axis, tuple(new_segments))
        for group, _ in segments:
            group.size = new_size
        return True

    def _merge_groups(self, first: ChannelGroup, second: ChannelGroup) -> None:
        if first is second:
            return
        root, merged = sorted(
            (first, second), key=lambda group: list(self.groups).index(group.name)
        )
        root.producers += merged.producers
        root.pinned = root.pinned or merged.pinned
        root.block_count = math.lcm(root.block_count, merged.block_count)
        root.is_pooled |= merged.is_pooled
        self._merged_into[merged.name] = root.name
        del self.groups[merged.name]

    def _find_group(self, name: str) -> ChannelGroup:
        while name in self._merged_into:
            name = self._merged_into[name]
        return self.groups[name]

    def _pin_channels(self, tensors: Iterable[str], reason: str) -> None:
        for tensor in tensors:
            for group, _ in self.get_segments(tensor):
                group.pinned = group.pinned or reason
