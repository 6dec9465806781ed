"""Tiny networks, one of each topology, and a job spec that refines one in a few seconds."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

IMAGE_SIZE = 16
CLASS_COUNT = 7


def build_conv_block(in_channels, out_channels, kernel_size=3, stride=1, groups=1, act=nn.ReLU):
    """Return a convolution, a BatchNorm and the activation `act`."""
    conv = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False
    )
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), act())


class LambdaModule(nn.Module):
    """A module with named children, whose forward pass is `forward_function(self, x)`."""

    def __init__(self, forward_function, **children):
        super().__init__()
        self.forward_function = forward_function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, x):
        return self.forward_function(self, x)


def build_residual_block(width):
    """Return the block that ends every topology, so that `drop` has a block to remove."""
    branch = nn.Sequential(
        build_conv_block(width, 32), build_conv_block(32, width, act=nn.Identity)
    )
    return LambdaModule(lambda m, x: F.relu(m.branch(x) + x), branch=branch)


def _build_classifier(middle, width=32):
    """Return a classifier that contains `middle`, which has `width` output channels."""
    children = {
        "stem": build_conv_block(3, 32, stride=2),
        "middle": middle,
        "mix": build_conv_block(width, 32, stride=2),
        "block": build_residual_block(32),
        "head": nn.Linear(32, CLASS_COUNT),
    }
    return LambdaModule(
        lambda m, x: m.head(m.block(m.mix(m.middle(m.stem(x)))).mean((2, 3))), **children
    )


def _forward_squeeze_excite(m, x):
    x = m.conv(x)
    scale = m.expand(F.relu(m.reduce(F.adaptive_avg_pool2d(x, 1).view(x.size(0), x.size(1)))))
    return x * scale.sigmoid().view(x.size(0), x.size(1), 1, 1).expand_as(x)


def _forward_shuffle(m, x):
    first_half, second_half = x.chunk(2, 1)
    x = torch.cat([first_half, m.branch(second_half)], 1)
    return x.view(x.size(0), 2, 16, 8, 8).transpose(1, 2).reshape(x.size(0), 32, 8, 8)


def _forward_channels_last(m, x):
    y = m.fc2(F.gelu(m.fc1(m.norm(m.dw(x).permute(0, 2, 3, 1)))))
    return x + (y * m.gamma).permute(0, 3, 1, 2)


def _forward_attention(m, x):
    tokens = x.flatten(2).transpose(1, 2)
    q, k, v = m.qkv(tokens).reshape(x.size(0), 64, 3, 2, 16).permute(2, 0, 3, 1, 4).unbind(0)
    attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(x.size(0), 64, 32)
    return (tokens + attended).transpose(1, 2).reshape(x.size(0), 32, 8, 8)


def _forward_ghost(m, x):
    """Chunk one layer's output, and add the concatenation of two layers to another's."""
    first_half, second_half = m.conv(x).chunk(2, 1)
    y = m.primary(first_half) + second_half
    return x + torch.cat([y, m.cheap(y)], 1)[:, :32]


def _forward_group_norm(m, x):
    x = m.act(m.norm(m.conv(x)))
    return x * m.gate(torch.cat([x.mean(1, True), x.amax(1, True)], 1)).sigmoid()


def _build_plain_classifier():
    """Return a classifier whose stem has no BatchNorm, with a flatten into linear layers."""
    children = {
        "stem": nn.Sequential(nn.Conv2d(3, 32, 3, 2, 1), nn.ReLU()),
        "mix": nn.Sequential(nn.Conv2d(32, 32, 3, padding="same"), nn.ReLU(True), nn.MaxPool2d(2)),
        "block": build_residual_block(32),
        "head": nn.Sequential(
            nn.Linear(512, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, CLASS_COUNT)
        ),
    }
    return LambdaModule(lambda m, x: m.head(m.block(m.mix(m.stem(x))).view(-1, 512)), **children)


TOPOLOGIES = {
    "plain": _build_plain_classifier,
    "residual": lambda: _build_classifier(
        LambdaModule(
            lambda m, x: F.relu(m.branch(x).add_(m.shortcut(x))),
            branch=nn.Sequential(
                build_conv_block(32, 32), build_conv_block(32, 48, act=nn.Identity)
            ),
            shortcut=build_conv_block(32, 48, 1, act=nn.Identity),
        ),
        48,
    ),
    "concatenating": lambda: _build_classifier(
        LambdaModule(
            lambda m, x: F.relu(m.norm(torch.cat([x, m.a(x), x, m.b(x)], 1))),
            a=build_conv_block(32, 16),
            b=build_conv_block(32, 16, 1),
            norm=nn.BatchNorm2d(96),
        ),
        96,
    ),
    "depthwise": lambda: _build_classifier(
        nn.Sequential(
            build_conv_block(32, 32, groups=32, act=nn.ReLU6), build_conv_block(32, 64, groups=32)
        ),
        64,
    ),
    "squeeze_excite": lambda: _build_classifier(
        LambdaModule(
            _forward_squeeze_excite,
            conv=build_conv_block(32, 32, act=nn.SiLU),
            reduce=nn.Linear(32, 8),
            expand=nn.Linear(8, 32),
        )
    ),
    "grouped": lambda: _build_classifier(build_conv_block(32, 32, groups=4)),
    "spatial_attention": lambda: _build_classifier(
        LambdaModule(lambda m, x: x * m.gate(x).sigmoid(), gate=nn.Conv2d(32, 1, 3, padding=1))
    ),
    "shuffle": lambda: _build_classifier(
        LambdaModule(
            _forward_shuffle,
            branch=nn.Sequential(build_conv_block(16, 16), build_conv_block(16, 16)),
        )
    ),
    "channels_last": lambda: _build_classifier(
        LambdaModule(
            _forward_channels_last,
            dw=nn.Conv2d(32, 32, 5, padding=2, groups=32),
            norm=nn.LayerNorm(32),
            fc1=nn.Linear(32, 64),
            fc2=nn.Linear(64, 32),
            gamma=nn.Parameter(torch.rand(32)),
        )
    ),
    "ghost": lambda: _build_classifier(
        LambdaModule(
            _forward_ghost,
            conv=build_conv_block(32, 32),
            primary=build_conv_block(16, 16),
            cheap=build_conv_block(16, 16, groups=16),
        )
    ),
    "group_norm": lambda: _build_classifier(
        LambdaModule(
            _forward_group_norm,
            conv=nn.Conv2d(32, 32, 3, padding=1),
            norm=nn.GroupNorm(4, 32),
            act=nn.PReLU(32),
            gate=nn.Conv2d(2, 1, 3, padding=1),
        )
    ),
    "transformer": lambda: _build_classifier(
        LambdaModule(_forward_attention, qkv=nn.Linear(32, 96))
    ),
}


def generate_smooth_images(count, seed=0):
    """Return random images whose neighboring pixels are correlated, as in photographs."""
    coarse = torch.randn(count, 3, 4, 4, generator=torch.Generator().manual_seed(seed))
    return F.interpolate(coarse, IMAGE_SIZE, mode="bilinear")


def build_tiny_module(topology):
    """Return a module with calibrated BatchNorm, without which its outputs are nearly constant."""
    torch.manual_seed(0)
    module = TOPOLOGIES[topology]()
    torch.optim.swa_utils.update_bn([generate_smooth_images(128)], module)
    return module.eval()


def create_tiny_job(directory):
    """Write a bundle into `directory`, and return the fields of a job that refines it."""
    from netlathe.data.preprocessing import Preprocessing
    from netlathe.export.bundle import Bundle, save_bundle
    from netlathe.graph.capture import capture_network

    network = capture_network(build_tiny_module("grouped"), (3, IMAGE_SIZE, IMAGE_SIZE))
    labels = [f"class {index}" for index in range(CLASS_COUNT)]
    save_bundle(
        Bundle(network, labels, Preprocessing().replace_image_size(IMAGE_SIZE)),
        Path(directory, "tiny"),
    )
    return {
        "model": str(Path(directory, "tiny")),
        "dataset": "sample:digits",
        "operations": ["stretch", "narrow", "split", "drop", "invert", "volterra", "resize"],
        "budget": {"minutes": 5, "candidates": 2},
        "training": {
            "max_epochs": 2,
            "disturb_label": 0.0,
            "volterra": False,
            "stretch_split": False,
        },
    }
