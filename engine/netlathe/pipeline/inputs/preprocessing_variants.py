"""The common variants of preprocessing: normalization, channel order, image size and crop."""

from collections.abc import Collection, Sequence
from statistics import fmean
from typing import Literal

import torch
from pydantic import BaseModel, ConfigDict
from torch import nn

from netlathe.data.preprocessing import Preprocessing
from netlathe.graph.layers import rebuild_layer
from netlathe.graph.network import INPUT, Network, Node, Ref, make_unique_name
from netlathe.spec import PreprocessingChanges

Normalization = tuple[tuple[float, ...], tuple[float, ...]]  # mean and std, for pixels of 0 to 1

_IMAGENET = Preprocessing()
NORMALIZATIONS: tuple[Normalization, ...] = (
    (_IMAGENET.mean, _IMAGENET.std),
    ((0.0,), (1.0,)),  # 0 to 1
    ((0.5,), (0.5,)),  # -1 to 1
    ((0.0,), (1 / 255,)),  # 0 to 255
    (_IMAGENET.mean, (1 / 255,)),  # Caffe's: 0 to 255, minus the mean
)
IMAGE_SIZES = (32, 48, 64, 96, 128, 160, 192, 224, 256, 299, 384)
MAX_SIZE_FACTOR = 1.35  # over the assumed size: the cost grows with its square
CROPS: tuple[tuple[float, Literal["squash", "center"]], ...] = (
    (1.0, "squash"),
    (0.875, "center"),
    (1.0, "center"),
)


class Variant(BaseModel):
    """A preprocessing, and the channel order, which timm's transform cannot express."""

    model_config = ConfigDict(frozen=True)

    preprocessing: Preprocessing
    is_bgr: bool = False

    def list_normalizations(
        self, assumed: Collection[str], dataset_normalization: Normalization
    ) -> list["Variant"]:
        """Return the variants of mean, std and "channel_order", as far as they are `assumed`."""
        is_gray = self.preprocessing.channels == 1
        orders = (False, True) if "channel_order" in assumed and not is_gray else (False,)
        options = []
        for normalization in (*NORMALIZATIONS, dataset_normalization):
            fields = {
                name: (fmean(values),) if is_gray else values
                for name, values in zip(("mean", "std"), normalization, strict=True)
                if name in assumed
            }
            options.append(
                self.preprocessing.apply_overrides(PreprocessingChanges.model_validate(fields))
            )
        return [
            Variant(preprocessing=option, is_bgr=is_bgr)
            for is_bgr in orders
            for option in dict.fromkeys([self.preprocessing, *options])
        ]

    def list_crops(self) -> list["Variant"]:
        """Return this variant with each of `CROPS`."""
        changes = (PreprocessingChanges(crop_pct=pct, crop_mode=mode) for pct, mode in CROPS)
        return [
            self._replace_preprocessing(self.preprocessing.apply_overrides(change))
            for change in changes
        ]

    def list_sizes(self, sizes: Sequence[int | tuple[int, int]]) -> list["Variant"]:
        """Return this variant at each of `sizes`."""
        return [
            self._replace_preprocessing(self.preprocessing.replace_image_size(size))
            for size in sizes
        ]

    def format_settings(self) -> str:
        """Return the settings as a phrase for a note."""
        settings = self.preprocessing
        mean, std = ([round(x, 4) for x in values] for values in (settings.mean, settings.std))
        scale = " (pixels of 0 to 255)" if max(settings.std) < 1 / 254 else ""
        channels = "gray" if settings.channels == 1 else "BGR" if self.is_bgr else "RGB"
        return (
            f"{channels}, mean {mean}, std {std}{scale}, {settings.input_size[1]} x "
            f"{settings.input_size[2]} px, crop_pct {settings.crop_pct}, crop_mode "
            f"{settings.crop_mode}"
        )

    def _replace_preprocessing(self, preprocessing: Preprocessing) -> "Variant":
        return Variant(preprocessing=preprocessing, is_bgr=self.is_bgr)


def reverse_input_channels(network: Network) -> Network:
    """Return a network for RGB images that computes what this one does on BGR images."""
    consumers = {name: network.layers_by_name.get(name) for name in network.consumers[INPUT]}
    convs = {
        name: layer
        for name, layer in consumers.items()
        if type(layer) is nn.Conv2d and layer.groups == 1
    }
    if len(convs) == len(consumers):
        layers = {
            name: rebuild_layer(conv, conv.state_dict() | {"weight": torch.flip(conv.weight, [1])})
            for name, conv in convs.items()
        }
        return network.copy_with_changes(layers=layers)
    slices = [
        Node(
            make_unique_name(f"input:channel{channel}", network.nodes),
            "aten.slice.Tensor",
            {"self": Ref(INPUT), "dim": 1, "start": channel, "end": channel + 1, "step": 1},
        )
        for channel in (2, 1, 0)
    ]
    args = {"tensors": [Ref(node.name) for node in slices], "dim": 1}
    concat = Node(make_unique_name("input:bgr", network.nodes), "aten.cat.default", args)
    return network.copy_with_changes(redirect={INPUT: concat.name}, add=[*slices, concat])
