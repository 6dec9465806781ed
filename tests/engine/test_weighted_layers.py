"""The weighted-layer interface, and surgery on transposed convolutions and attention."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import netlathe
from netlathe.data.preprocessing import Preprocessing
from netlathe.export.bundle import Bundle, save_bundle
from netlathe.graph.builder import GraphBuilder
from netlathe.graph.capture import capture_network
from netlathe.graph.coupling import ChannelCoupling
from netlathe.graph.layers import rebuild_from_filters
from netlathe.graph.network import Ref
from netlathe.graph.sampling import gather_activations
from netlathe.graph.shapes import TensorSpec
from netlathe.graph.summary import count_macs, count_params, describe_layers
from netlathe.graph.weighted import get_adapter
from netlathe.plan import Narrow, Split, Stretch
from netlathe.surgery.apply import apply_edits
from netlathe.surgery.channel_importance import order_channels
from netlathe.surgery.parent import ParentStatistics
from support.tiny_models import IMAGE_SIZE, generate_smooth_images
from tests.engine.output_error import compute_output_error

INPUT_SHAPE = (3, IMAGE_SIZE, IMAGE_SIZE)
CALIBRATION_IMAGES = generate_smooth_images(128, seed=1)

# Each maps 8 channels to 16.
LAYER_FACTORIES = {
    "conv": lambda: nn.Conv2d(8, 16, (3, 2), (2, 1), (1, 2), dilation=(1, 2)),
    "grouped": lambda: nn.Conv2d(8, 16, 3, padding=1, groups=2),
    "depthwise": lambda: nn.Conv2d(8, 16, 3, groups=8),
    "linear": lambda: nn.Linear(8, 16),
    "transposed": lambda: nn.ConvTranspose2d(8, 16, 2, 2),
    "transposed_grouped": lambda: nn.ConvTranspose2d(8, 16, 4, 2, 1, groups=2),
    "transposed_depthwise": lambda: nn.ConvTranspose2d(8, 16, 4, 2, 1, groups=8),
    "transposed_dilated": lambda: nn.ConvTranspose2d(
        8, 16, (3, 2), (2, 3), (2, 0), output_padding=(1, 2), dilation=(2, 1)
    ),
}


class UNet(nn.Module):
    """A U-Net of one level, with a transposed convolution and a skip connection."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.down = nn.Conv2d(8, 16, 3, 2, 1)
        self.up = nn.ConvTranspose2d(16, 12, 4, 2, 1)
        self.norm = nn.BatchNorm2d(12)
        self.head = nn.Conv2d(20, 5, 1)

    def forward(self, images):
        skip = self.stem(images).relu()
        upsampled = self.norm(self.up(self.down(skip).relu())).relu()
        return self.head(torch.cat([upsampled, skip], 1)).mean((2, 3))


class AttentionClassifier(nn.Module):
    """Attention in four windows per image. `nn.MultiheadAttention` moves the batch to axis 1."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 1)
        self.embed = nn.Conv2d(16, 8, 4, 4)
        self.norm = nn.LayerNorm(8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.head = nn.Linear(128, 5)

    def forward(self, images):
        maps = self.embed(self.stem(images).relu())
        windows = self.norm(maps.permute(0, 2, 3, 1).reshape(-1, 4, 8))
        attended = self.attention(windows, windows, windows, need_weights=False)[0]
        return self.head(attended.reshape(-1, 128))


@pytest.fixture(params=LAYER_FACTORIES)
def layer(request):
    torch.manual_seed(0)
    return LAYER_FACTORIES[request.param]()


@pytest.fixture(scope="module")
def unet():
    torch.manual_seed(0)
    module = UNet()
    torch.optim.swa_utils.update_bn([CALIBRATION_IMAGES], module)
    return capture_network(module, INPUT_SHAPE)


@pytest.fixture(scope="module")
def attention_network():
    torch.manual_seed(0)
    return capture_network(AttentionClassifier(), INPUT_SHAPE)


def generate_inputs(layer):
    """Return a random batch for `layer`, and its channel axis."""
    channel_axis = get_adapter(layer).get_channel_axis(4)
    return torch.randn(3, 8, 5, 7).movedim(1, channel_axis), channel_axis


def test_design_matrix_times_filters_equals_layer_output(layer):
    adapter = get_adapter(layer)
    inputs, channel_axis = generate_inputs(layer)
    outputs = layer(inputs)
    position_count = outputs[0].numel() // adapter.output_channels
    positions = torch.stack([torch.randperm(position_count) for _ in inputs])
    design_matrix = adapter.build_design_matrix(inputs, positions)
    weight = adapter.get_filters()["weight"]
    products = torch.einsum(
        "rtgi,goit->rgo",
        design_matrix.unflatten(2, (adapter.groups, -1)),
        weight.reshape(adapter.groups, -1, weight.shape[1], design_matrix.shape[1]),
    )
    expected = gather_activations(outputs, channel_axis, positions)
    torch.testing.assert_close(products.flatten(1) + layer.bias, expected)


def test_sliced_layer_computes_selected_channels(layer):
    adapter = get_adapter(layer)
    inputs, channel_axis = generate_inputs(layer)
    input_indices = torch.tensor([0, 3, 5, 6])
    output_indices = torch.tensor([0, 1, 6, 7, 10, 11, 12, 13])
    sliced = rebuild_from_filters(layer, *adapter.slice_filters(output_indices, input_indices))
    masked_inputs = inputs.index_fill(channel_axis, torch.tensor([1, 2, 4, 7]), 0)
    torch.testing.assert_close(
        sliced(inputs.index_select(channel_axis, input_indices)),
        layer(masked_inputs).index_select(channel_axis, output_indices),
    )


def test_transposed_convolution_is_reported_as_prunable_layer(unet):
    [report] = [report for report in describe_layers(unet) if report.name == "up"]
    assert (report.kind, report.in_channels, report.out_channels) == ("conv_transpose", 16, 12)
    assert report.macs == 16 * 12 * 4**2 * (IMAGE_SIZE // 2) ** 2
    assert report.pinned is None
    assert ChannelCoupling(unet).get_pin_reason("down") is None


@pytest.mark.parametrize(
    "edit",
    [Narrow(layer="down", channels=8), Narrow(layer="up", channels=6), Split(layer="up", groups=2)],
    ids=["prune_inputs", "prune_outputs", "group"],
)
def test_refit_recovers_outputs_after_shrinking_transposed_convolution(unet, edit):
    parent = ParentStatistics(unet, CALIBRATION_IMAGES)
    orders = order_channels(parent.network, [parent.images]).orders
    refitted = apply_edits(parent, [edit], orders)
    unfitted = apply_edits(parent, [edit], orders, refit=False)
    assert (
        count_params(refitted.layers_by_name["up"])
        == count_params(unet.layers_by_name["up"]) // 12 * 6 - 6
    )
    assert compute_output_error(refitted, unet) < 0.5 * compute_output_error(unfitted, unet)


def test_widened_transposed_convolution_keeps_outputs_through_bundle(unet, tmp_path):
    edits = [Stretch(layer="down", factor=1.5), Stretch(layer="up", factor=2)]
    widened = apply_edits(ParentStatistics(unet, CALIBRATION_IMAGES), edits, {})
    save_bundle(
        Bundle(widened, list("abcde"), Preprocessing().replace_image_size(IMAGE_SIZE)), tmp_path
    )
    loaded = netlathe.load(tmp_path)
    assert (loaded.layers_by_name["up"].in_channels, loaded.layers_by_name["up"].out_channels) == (
        24,
        24,
    )
    assert compute_output_error(loaded, unet) < 1e-3


def test_bundle_with_transposed_convolution_as_operator_loads(unet, tmp_path):
    """Bundle format 1 stores a transposed convolution as an operator that reads a constant."""
    encoder, weight = unet.extract_subgraph(["down"]), torch.randn(16, 4, 2, 2)
    builder = GraphBuilder(encoder)
    arguments = {"input": Ref("down"), "weight": Ref(builder.add_constant("up:constant", weight))}
    output = builder.add_operator("up", "aten.conv_transpose2d.input", **arguments, stride=[2, 2])
    bundle = Bundle(
        builder.build_network([output]),
        list("abcd"),
        Preprocessing().replace_image_size(IMAGE_SIZE),
    )
    save_bundle(bundle, tmp_path)
    graph_path = tmp_path / "model.json"
    graph_path.write_text(json.dumps(json.loads(graph_path.read_text()) | {"format_version": 1}))

    loaded, images = netlathe.load(tmp_path), generate_smooth_images(3)
    expected = F.conv_transpose2d(encoder(images), weight, stride=2)
    torch.testing.assert_close(loaded(images), expected)
    assert count_macs(loaded) == count_macs(encoder) + weight.numel() * (IMAGE_SIZE // 2) ** 2
    assert "conv_transpose2d" in ChannelCoupling(loaded).get_pin_reason("down")


def test_tensor_specs_locate_batch_axis_in_windowed_attention(attention_network):
    specs = attention_network.tensor_specs
    assert specs["embed"] == TensorSpec(torch.Size([8, 4, 4]))
    assert specs["norm:layer_norm"] == TensorSpec(torch.Size([4, 8]), 0, items_per_sample=4)
    assert specs["attention"] == TensorSpec(torch.Size([4, 24]), 1, items_per_sample=4)
    assert specs["norm:constant"] == TensorSpec(torch.Size([8]), batch_axis=None)

    def check_shape(node, values):
        output = attention_network.evaluate_node(node, values)
        if node.name in specs:
            assert specs[node.name].get_batched_shape(5) == output.shape
        return output

    attention_network.run_graph(generate_smooth_images(5), check_shape)


def test_refit_recovers_outputs_through_sequence_first_attention(attention_network):
    network = attention_network.copy()
    for parameter in network.layers_by_name["stem"].parameters():
        parameter.data[12:] = parameter.data[:4]  # the pruned channels are redundant
    parent = ParentStatistics(network, CALIBRATION_IMAGES)
    pruned = apply_edits(parent, [Narrow(layer="stem", channels=12)], {})
    assert compute_output_error(pruned, network) < 0.05
