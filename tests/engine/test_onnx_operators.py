"""Imported ONNX operators match ONNX Runtime, and an incorrect import is rejected."""

from itertools import product

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from scipy.linalg import null_space
from torch import nn

from netlathe.errors import InputError
from netlathe.export.runtime import open_session, run_session
from netlathe.graph.capture import capture_network
from netlathe.graph.coupling import ChannelCoupling
from netlathe.graph.verification import verify_on_images
from netlathe.importers.onnx_files import read_onnx
from netlathe.importers.onnx_module import OnnxModule
from support.tiny_models import LambdaModule

RNG = np.random.default_rng(0)
PIXELS = RNG.uniform(0, 255, (3, 3, 6, 10)).astype(np.float32)
WEIGHTS = {
    "scale": np.float32(1 / 255),
    "stem": RNG.standard_normal((8, 3, 1, 1), np.float32),
    "head": RNG.standard_normal((5, 8, 1, 1), np.float32),
    "bias": np.full(8, 100, np.float32),
    "kernel": RNG.standard_normal((3, 2, 3, 3), np.float32),
    "double": np.float32([1, 1, 2, 2]),
    "fractional": np.float32([1, 1, 0.7, 1.55]),
    "sizes": np.int64([3, 3, 1, 13]),
    "flat_shape": np.int64([-1]),
    "indices": np.arange(8).reshape(1, 8, 1, 1),
    "spatial_sizes": np.int64([9, 9]),
    "roi": np.float32([0, 0, 0.1, 0.2, 1, 1, 0.8, 0.9]),
}
COORDINATE_MODE = "coordinate_transformation_mode"


def build_model(nodes, opset=19, outputs="float[a,b,c,d] y", shape="n,3,6,10"):
    header = f'<ir_version: 9, opset_import: ["" : {opset}]>'
    model = onnx.parser.parse_model(f"{header} m (float[{shape}] x) => ({outputs}) {{ {nodes} }}")
    inputs = {name for node in model.graph.node for name in node.input}
    for name in inputs & WEIGHTS.keys():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(WEIGHTS[name]), name))
    return model


def assert_operator_matches(op_type, inputs, opset=19, **attributes):
    model = build_model("y = Identity(x)", opset)
    model.graph.node[0].CopyFrom(helper.make_node(op_type, ["x", *inputs], ["y"], **attributes))
    model.graph.initializer.extend(numpy_helper.from_array(WEIGHTS[n], n) for n in inputs if n)
    [expected] = run_session(open_session(model.SerializeToString()), PIXELS)
    [actual] = OnnxModule(model.graph, opset, 1, False)(torch.from_numpy(PIXELS))
    np.testing.assert_allclose(
        actual.detach(), expected, atol=2e-3, err_msg=f"{inputs} {attributes}"
    )


@pytest.mark.parametrize(
    "coordinates",
    ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"],
)
def test_resize_matches_in_every_mode(coordinates):
    roundings = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    modes = [{"nearest_mode": rounding} for rounding in roundings]
    modes += [{"mode": "linear"}, {"mode": "linear", "antialias": 1}, {"mode": "cubic"}]
    modes += [{"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1}]
    for mode, inputs in product(modes, (["", "double"], ["", "fractional"], ["", "", "sizes"])):
        assert_operator_matches("Resize", inputs, **mode, **{COORDINATE_MODE: coordinates})


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_matches_in_old_opsets_and_with_axes_or_a_region(mode):
    assert_operator_matches("Upsample", ["double"], 9, mode=mode)
    assert_operator_matches("Upsample", [], 7, mode=mode, scales=[1.0, 1.0, 1.5, 3.0])
    assert_operator_matches("Resize", ["fractional"], 10, mode=mode)
    for policy in ("stretch", "not_larger", "not_smaller"):
        attributes = {"axes": [2, 3], "keep_aspect_ratio_policy": policy}
        assert_operator_matches("Resize", ["", "", "spatial_sizes"], mode=mode, **attributes)
    attributes = {COORDINATE_MODE: "tf_crop_and_resize"}
    assert_operator_matches("Resize", ["roi", "", "sizes"], mode=mode, **attributes)


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax"])
def test_softmax_flattens_from_its_axis_before_opset_13(op_type):
    for opset, attributes in product((12, 13), ({}, {"axis": 2}, {"axis": -1})):
        assert_operator_matches(op_type, [], opset, **attributes)


def test_transposed_convolution_matches():
    for padding in ({"pads": [1, 1, 1, 1]}, {"pads": [0, 1, 2, 0]}, {"auto_pad": "SAME_UPPER"}):
        assert_operator_matches("ConvTranspose", ["kernel"], strides=[2, 2], **padding)


@pytest.mark.parametrize(
    ("coordinates", "is_pinned"), [("asymmetric", True), ("half_pixel", False)]
)
def test_resize_after_division_by_255_matches_source_outputs(coordinates, is_pinned):
    content = build_model(f"""
        scaled = Mul(x, scale)
        maps = Conv(scaled, stem, bias)
        resized = Resize<mode="linear", {COORDINATE_MODE}="{coordinates}">(maps, , double)
        y = Conv(resized, head)
    """).SerializeToString()
    network = read_onnx(content).network
    [expected] = run_session(open_session(content), PIXELS)
    np.testing.assert_allclose(network(torch.from_numpy(PIXELS)).detach(), expected, atol=1e-3)
    assert (
        bool(ChannelCoupling(network).get_pin_reason(next(iter(network.weighted_layers))))
        == is_pinned
    )


def test_incorrect_import_after_division_by_255_is_rejected():
    """The importer ignores Cast, whose truncation to zero is invisible on unit noise."""
    model = build_model("""
        scaled = Mul(x, scale)
        maps = Conv(scaled, stem)
        integers = Cast<to=6>(maps)
        truncated = Cast<to=1>(integers)
        y = Conv(truncated, head, offset)
    """)
    model.graph.initializer.append(numpy_helper.from_array(np.full(5, 100, np.float32), "offset"))
    with pytest.raises(InputError, match="differ from ONNX Runtime's"):
        read_onnx(model.SerializeToString())


def test_pooling_with_a_strided_view_imports_for_any_batch_size():
    """PyTorch exports channels-last pooling in this form, which results of release 0.1.0 have."""
    nodes = """
        maps = Conv(x, stem)
        pooled = GlobalAveragePool(maps)
        flat = Reshape(pooled, flat_shape)
        view = Gather(flat, indices)
        y = Conv(view, head)
    """
    content = build_model(nodes, shape="1,3,6,10").SerializeToString()
    network, session = read_onnx(content).network, open_session(content)
    expected = np.concatenate([run_session(session, image[None])[0] for image in PIXELS])
    np.testing.assert_allclose(network(torch.from_numpy(PIXELS)).detach(), expected, atol=1e-2)
    assert not ChannelCoupling(network).get_pin_reason(next(iter(network.weighted_layers)))


def test_float_outputs_are_kept_and_dynamic_size_is_marked_as_assumed():
    nodes = "features = Conv(x, stem) y = Conv(features, head) label = ArgMax<axis=1>(y)"
    outputs = "int64[a,b,c,d] label, float[a,b,c,d] features, float[a,b,c,d] y"
    for shape, assumed in (("n,3,6,10", ()), ("1,3,h,w", ("input_size",))):
        bundle = read_onnx(build_model(nodes, 19, outputs, shape).SerializeToString())
        assert [output.shape[1] for output in bundle.network(torch.zeros(2, 3, 6, 10))] == [8, 5]
        assert bundle.assumed == assumed


def build_branching_module(condition):
    """Return a module with a branch that tracing does not record."""

    def forward(module, x):
        is_taken = not torch.compiler.is_exporting() and condition(x)
        return module.conv(x / 2 if is_taken else x)

    torch.manual_seed(0)
    return LambdaModule(forward, conv=nn.Conv2d(3, 4, 1))


def test_capture_is_verified_on_pixel_values_up_to_255():
    with pytest.raises(InputError, match=r"in 0\.\.255.*does not give the model's outputs"):
        capture_network(build_branching_module(lambda x: x.max() > 10), (3, 8, 8))


def test_capture_is_verified_on_the_dataset_images():
    network = capture_network(build_branching_module(lambda x: (x == 255).any()), (3, 8, 8))
    pixels = torch.randint(200, (2, 12, 12, 3), dtype=torch.uint8)
    verify_on_images(network, pixels)
    pixels[0, :6] = 255
    with pytest.raises(InputError, match="does not give the model's outputs"):
        verify_on_images(capture_network(network, (3, 12, 12)), pixels)


def test_rounding_errors_amplified_by_cancellation_are_accepted():
    """Two linear layers, as after `invert`, whose large terms sum to a small result."""
    model = build_model("wide = Conv(x, expand) y = Conv(wide, project)")
    rng = np.random.default_rng(0)
    expand, project = rng.standard_normal((64, 3)), rng.standard_normal((5, 64))
    project += 1e5 * rng.standard_normal((5, 61)) @ null_space(expand.T).T
    for name, weight in (("expand", expand), ("project", project)):
        array = weight.astype(np.float32)[..., None, None]
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    assert len(read_onnx(model.SerializeToString()).network.weighted_layers) == 2
