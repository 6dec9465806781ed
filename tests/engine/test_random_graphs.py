"""Property test: any graph of supported operators, under any plan, trains, reloads and exports.

NETLATHE_TEST_GRAPHS sets the number of graphs.
"""

import math
import os
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.nn.functional as F
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st
from torch import nn

import netlathe
from netlathe.data.preprocessing import Preprocessing
from netlathe.errors import InputError
from netlathe.export.bundle import Bundle, save_bundle
from netlathe.export.onnx_export import export_onnx
from netlathe.export.runtime import open_session, run_session
from netlathe.graph.capture import are_outputs_close, capture_network
from netlathe.plan import Drop, Invert, Narrow, Resize, Split, Stretch, Volterra
from netlathe.surgery.apply import apply_edits, edit_structure
from netlathe.surgery.channel_importance import order_channels
from netlathe.surgery.parent import ParentStatistics
from support.tiny_models import LambdaModule, generate_smooth_images

CHANNEL_COUNTS = (4, 8, 12, 16)
ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.SiLU, nn.GELU, nn.Hardswish, nn.PReLU, nn.Identity)


def make_random_conv(random, in_channels, out_channels, groups=1, stride=1):
    kernel_size = random.choice([(1, 1), (3, 3), (3, 3), (1, 3)])
    dilation = random.choice([1, 1, 2])
    padding = [size // 2 * dilation for size in kernel_size]
    norms = (
        nn.BatchNorm2d(out_channels),
        nn.BatchNorm2d(out_channels),
        nn.GroupNorm(2, out_channels),
        nn.Identity(),
    )
    has_bias = random.random() < 0.5
    layer = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, padding, dilation, groups, has_bias
    )
    return nn.Sequential(layer, random.choice(norms), random.choice(ACTIVATIONS)())


def make_random_block(random, channels_in, depth):
    """Return a module that preserves the spatial size, and its number of output channels."""
    channels_out = random.choice(CHANNEL_COUNTS)

    def make_branch(in_channels, out_channels):
        first, hidden_channels = (
            make_random_block(random, in_channels, depth - 1)
            if depth
            else (nn.Identity(), in_channels)
        )
        return nn.Sequential(first, make_random_conv(random, hidden_channels, out_channels))

    def make_module(forward, channels, **modules):
        return LambdaModule(forward, **modules), channels

    def forward_halves(m, x):
        left, right = m.f(x).chunk(2, 1)
        return torch.cat([left, m.g(right)], 1)

    def forward_channels_last(m, x):
        y = m.linear(m.norm(x.permute(0, 2, 3, 1))) * m.scale
        return x + y.permute(0, 3, 1, 2)

    return random.choice(
        [
            lambda: (make_random_conv(random, channels_in, channels_out), channels_out),
            lambda: (make_random_conv(random, channels_in, channels_out, groups=2), channels_out),
            lambda: (
                make_random_conv(random, channels_in, channels_in, groups=channels_in),
                channels_in,
            ),
            lambda: (
                make_random_conv(random, channels_in, 2 * channels_in, groups=channels_in),
                2 * channels_in,
            ),
            lambda: (nn.Sequential(nn.MaxPool2d(3, 1, 1), nn.Dropout(0.1)), channels_in),
            lambda: (nn.ChannelShuffle(2), channels_in),
            lambda: make_module(lambda m, x: x.flip(1), channels_in),
            lambda: make_module(
                lambda m, x: x + m.f(x), channels_in, f=make_branch(channels_in, channels_in)
            ),
            lambda: make_module(
                lambda m, x: m.g(x) + m.f(x),
                channels_out,
                f=make_branch(channels_in, channels_out),
                g=make_random_conv(random, channels_in, channels_out),
            ),
            lambda: make_module(
                lambda m, x: torch.cat([x, m.f(x)], 1),
                channels_in + channels_out,
                f=make_branch(channels_in, channels_out),
            ),
            lambda: make_module(lambda m, x: torch.cat([x, x], 1), 2 * channels_in),
            lambda: make_module(
                forward_halves,
                2 * channels_out,
                f=make_branch(channels_in, 2 * channels_out),
                g=make_branch(channels_out, channels_out),
            ),
            lambda: make_module(
                lambda m, x: x * m.f(x).sigmoid(), channels_in, f=nn.Conv2d(channels_in, 1, 1)
            ),
            lambda: make_module(
                lambda m, x: x * m.g(m.f(x.mean((2, 3), True)).relu()).sigmoid(),
                channels_in,
                f=nn.Conv2d(channels_in, channels_out, 1),
                g=nn.Conv2d(channels_out, channels_in, 1),
            ),
            lambda: make_module(
                forward_channels_last,
                channels_in,
                norm=nn.LayerNorm(channels_in),
                linear=nn.Linear(channels_in, channels_in),
                scale=nn.Parameter(torch.rand(channels_in)),
            ),
        ]
    )()


def make_random_module(random, images):
    channels_in = random.choice(CHANNEL_COUNTS)
    modules = [make_random_conv(random, images.shape[1], channels_in, stride=2)]
    for _ in range(random.randint(2, 4)):
        block, channels_in = make_random_block(random, channels_in, depth=2)
        modules.append(block)
    modules += [random.choice([nn.AdaptiveAvgPool2d(1), nn.AvgPool2d(3, 2)]), nn.Flatten()]
    module = nn.Sequential(*modules)
    module.append(nn.Linear(module(images[:2]).shape[1], 5))
    torch.optim.swa_utils.update_bn([images], module)
    return module.eval()


def make_random_edits(random, network):
    """Return up to six random edits. Each one that raises no InputError must work with the rest."""
    edits = []
    for _ in range(30):
        name, layer = random.choice(list(network.weighted_layers.items()))
        flags = {"linear": random.random() < 0.5, "depthwise": random.random() < 0.5}
        edit = random.choice(
            [
                Narrow(layer=name, channels=random.randint(1, len(layer.weight))),
                Narrow(layer=name, channels=math.ceil(len(layer.weight) / 2)),
                Narrow(layer=name, window=random.choice([1, 3])),
                Stretch(layer=name, factor=random.choice([1.2, 1.5, 2.5])),
                Split(layer=name, groups=random.choice([2, 4])),
                Drop(layer=name),
                Invert(layer=name, expansion=random.choice([0.5, 2]), **flags),
                Invert(layer=name, channels=random.randint(1, 20), **flags),
                Volterra(layer=name),
                Resize(size=random.choice([10, 12])),
            ]
        )
        with suppress(InputError):
            edit_structure(network, [*edits, edit], {})
            if len(edits) < 6:
                edits.append(edit)
    return edits


@settings(
    max_examples=int(os.environ.get("NETLATHE_TEST_GRAPHS", 6)),
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
)
@given(st.randoms(use_true_random=True))
def test_random_plan_on_random_graph_trains_reloads_and_matches_onnx(random):
    torch.manual_seed(random.getrandbits(32))
    images = generate_smooth_images(64)[:, : random.choice([1, 3]), :, : random.choice([12, 16])]
    network = capture_network(make_random_module(random, images), images.shape[1:])
    note(network.layers)
    for _ in range(2):  # a result is refined again
        parent = ParentStatistics(network, images)
        edits = make_random_edits(random, parent.network)
        note(edits)
        network = apply_edits(parent, edits, order_channels(parent.network, [images]).orders)

    F.cross_entropy(network.train()(images), torch.arange(64) % 5).backward()
    assert all(p.grad.isfinite().all() for p in network.parameters() if p.requires_grad)
    bundle = Bundle(network.eval(), list("abcde"), Preprocessing(input_size=images.shape[1:]))
    with TemporaryDirectory() as directory, torch.no_grad():
        save_bundle(bundle, Path(directory))
        export_onnx(bundle, images[:2], Path(directory, "model.onnx"))
        session = open_session(Path(directory, "model.onnx"))
        for batch in (images[:1], images[-7:]):
            assert are_outputs_close(netlathe.load(directory)(batch), network(batch), 1e-5)
            [onnx_output] = run_session(session, batch.contiguous().numpy())
            assert are_outputs_close(torch.from_numpy(onnx_output), network(batch))
