"""ONNX files from PyTorch's exporters, other tools and netlathe import as trainable networks."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

from netlathe.data.preprocessing import Preprocessing
from netlathe.errors import InputError
from netlathe.export.bundle import Bundle
from netlathe.export.onnx_export import export_onnx
from netlathe.export.quantization import quantize_onnx
from netlathe.graph.coupling import ChannelCoupling
from netlathe.graph.summary import count_macs
from netlathe.importers.sources import load_source
from netlathe.plan import Narrow, Resize, Volterra
from netlathe.spec import Limits
from netlathe.surgery.apply import apply_edits, edit_structure
from netlathe.surgery.batch_norm import add_missing_norms
from netlathe.surgery.parent import ParentStatistics
from netlathe.surgery.resize import get_internal_image_size
from support.tiny_models import IMAGE_SIZE, LambdaModule, build_tiny_module, generate_smooth_images

IMAGES = generate_smooth_images(5)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def load_model(path):
    return load_source(str(path), None, Limits())


def export_by_tracing(module, path, images=IMAGES[:1], **options):
    torch.onnx.export(module, (images,), path, dynamo=False, **{"input_names": ["x"], **options})
    return path


def count_prunable_channels(network):
    return sum(group.size for group in ChannelCoupling(network).groups.values() if not group.pinned)


def test_traced_file_with_batch_size_1_imports_as_same_graph(topology, get_tiny_network, tmp_path):
    module = build_tiny_module(topology)
    original = get_tiny_network(topology)
    network = load_model(export_by_tracing(module, tmp_path / "upload", opset_version=17)).module
    torch.testing.assert_close(network(IMAGES), module(IMAGES), rtol=1e-3, atol=1e-4)
    assert count_macs(network) == count_macs(original)
    assert {"stem.0", "block.branch.1.0"} <= network.weighted_layers.keys()
    if topology not in ("group_norm", "ghost"):  # the exporter writes these as reshapes and slices
        assert count_prunable_channels(network) == count_prunable_channels(original)


@pytest.mark.parametrize("opset", [9, 11, 13, 20])
def test_dynamic_shape_arithmetic_is_constant_folded(tmp_path, opset):
    module = LambdaModule(
        lambda m, x: m.head(m.body(x).view(x.size(0), -1)).softmax(1),
        body=nn.Sequential(
            nn.ZeroPad2d((0, 1, 0, 1)),
            nn.Conv2d(3, 8, 3, 2),
            nn.ReLU6(),
            nn.MaxPool2d(3, 2, 1),
            nn.Upsample(scale_factor=2),
            nn.Conv2d(8, 8, 1),
            nn.Hardsigmoid(),
            nn.AvgPool2d(3, 1, 1),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten() if opset == 13 else nn.Identity(),
        ),
        head=nn.Linear(8, 5),
    ).eval()
    dynamic_axes = {"x": {0: "batch", 2: "height", 3: "width"}}
    source = load_model(
        export_by_tracing(
            module, tmp_path / "upload", opset_version=opset, dynamic_axes=dynamic_axes
        )
    )
    torch.testing.assert_close(source.module(IMAGES), module(IMAGES))
    assert count_prunable_channels(source.module) == 16
    assert source.preprocessing.model_fields_set == set()  # a dynamic size is searched for


def test_dynamo_export_with_folded_batch_norm_trains(get_tiny_network, tmp_path):
    module = build_tiny_module("squeeze_excite")
    torch.onnx.export(module, (IMAGES[:1],), tmp_path / "m.onnx", external_data=False)
    network = add_missing_norms(load_model(tmp_path / "m.onnx").module, generate_smooth_images(64))
    assert (
        network.weighted_layers.keys() == get_tiny_network("squeeze_excite").weighted_layers.keys()
    )
    assert sum(isinstance(layer, nn.BatchNorm2d) for layer in network.modules()) == 5
    pruned = apply_edits(
        ParentStatistics(network, generate_smooth_images(64)),
        [Narrow(layer="middle.conv.0", channels=8)],
        {},
    )
    optimizer = torch.optim.Adam(pruned.train().parameters(), 1e-2)
    losses = []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(pruned(IMAGES), torch.arange(5)))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_channels_last_grayscale_non_square_file_imports(tmp_path, dtype):
    weight = torch.randn(4, 1, 3, 3, generator=torch.Generator().manual_seed(0))
    nodes = [
        helper.make_node("Transpose", ["x"], ["nchw"], perm=[0, 3, 1, 2]),
        helper.make_node("Conv", ["nchw", "w"], ["maps"], auto_pad="SAME_UPPER", strides=[2, 2]),
        helper.make_node("ReduceMax", ["maps"], ["y"], axes=[2, 3], keepdims=0),
    ]
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    x, y = (
        helper.make_tensor_value_info(name, element_type, shape)
        for name, shape in (("x", ["n", 8, 12, 1]), ("y", ["n", 4]))
    )
    initializers = [numpy_helper.from_array(weight.numpy().astype(dtype), "w")]
    graph = helper.make_graph(nodes, "keras", [x], [y], initializers)
    opsets = [helper.make_opsetid("", 13)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), tmp_path / "m.onnx")
    source = load_model(tmp_path / "m.onnx")
    images = torch.randn(3, 1, 8, 12)
    assert source.preprocessing.input_size == (1, 8, 12) and len(source.preprocessing.mean) == 1
    expected = nn.functional.conv2d(nn.functional.pad(images, (0, 1, 0, 1)), weight, stride=2)
    torch.testing.assert_close(source.module(images), expected.amax((2, 3)), rtol=0.01, atol=0.01)


@pytest.fixture(scope="module")
def bundle(get_tiny_network):
    edits = [Volterra(layer="stem.0"), Resize(size=12)]
    network = apply_edits(
        ParentStatistics(get_tiny_network("residual"), generate_smooth_images(64)), edits, {}
    )
    nn.init.normal_(network.layers_by_name["stem.0"].quadratic, std=0.01)
    preprocessing = Preprocessing(mean=(0.5,), crop_pct=0.9).replace_image_size(IMAGE_SIZE)
    return Bundle(network, list("abcdefg"), preprocessing, "multilabel")


@pytest.fixture(scope="module")
def exported_path(bundle, tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "model.onnx"
    export_onnx(bundle, IMAGES, path)
    return path


def test_exported_file_is_a_source_with_its_metadata(bundle, exported_path):
    source = load_model(exported_path)
    assert (source.labels, source.task) == (bundle.labels, "multilabel")
    assert source.preprocessing == bundle.preprocessing
    torch.testing.assert_close(source.module(IMAGES), bundle.network(IMAGES), rtol=1e-3, atol=1e-4)
    assert bundle.network.weighted_layers.keys() <= source.module.weighted_layers.keys()
    assert get_internal_image_size(source.module) == 12
    assert len(edit_structure(source.module, [Resize(size=12)], {}).network.nodes) == len(
        source.module.nodes
    )


def test_int8_from_another_tool_is_rejected(tmp_path):
    path = export_by_tracing(
        build_tiny_module("grouped"), tmp_path / "m.onnx", IMAGES, input_names=["images"]
    )
    quantize_onnx(path, [IMAGES.numpy()], tmp_path / "int8.onnx")
    with pytest.raises(InputError, match=r"quantized \(int8\).*pass the float model"):
        load_model(tmp_path / "int8.onnx")


def test_external_data_is_rejected_even_if_present(exported_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.load(exported_path), tmp_path / "m.onnx", save_as_external_data=True)
    with pytest.raises(InputError, match=r"external data.*netlathe pack"):
        load_model(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"op_type": "Sin"}, "uses Sin"), ({"domain": "com.microsoft"}, "not a standard operator")],
)
def test_unsupported_operator_is_rejected_by_name(exported_path, tmp_path, changes, message):
    model = onnx.load(exported_path)
    node = next(node for node in model.graph.node if node.op_type == "Relu")
    node.MergeFrom(onnx.NodeProto(**changes))
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / "m.onnx")


def test_operator_with_different_pytorch_result_is_rejected(exported_path, tmp_path):
    model = onnx.load(exported_path)
    node = next(node for node in model.graph.node if node.op_type == "Relu")
    node.op_type = "Selu"
    node.attribute.append(helper.make_attribute("gamma", 2.0))
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(InputError, match="differ from ONNX Runtime's"):
        load_model(tmp_path / "m.onnx")


def test_truncated_or_oversized_file_is_rejected(exported_path, tmp_path):
    (tmp_path / "m.onnx").write_bytes(exported_path.read_bytes()[:5000])
    with pytest.raises(InputError, match="cannot read the ONNX model"):
        load_model(tmp_path / "m.onnx")
    with pytest.raises(InputError, match="past the limit"):
        load_source(str(exported_path), None, Limits(model_params=1000))
