"""Small ONNX files built without torch, whose tensor sizes are easy to compute."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def write_onnx_model(path, channel_count, image_size=16):
    """Write a stride-2 stem, a ReLU, a residual convolution, pooling and a five-class head."""
    rng = np.random.default_rng(0)
    shapes = {
        "stem": (channel_count, 3, 3, 3),
        "inner": (channel_count, channel_count, 3, 3),
        "head": (channel_count, 5),
    }
    nodes = [
        helper.make_node("Conv", ["images", "stem"], ["a"], strides=[2, 2], pads=[1] * 4),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("Conv", ["b", "inner"], ["c"], pads=[1] * 4),
        helper.make_node("Add", ["b", "c"], ["d"]),
        helper.make_node("GlobalAveragePool", ["d"], ["e"]),
        helper.make_node("Flatten", ["e"], ["f"]),
        helper.make_node("Gemm", ["f", "head"], ["logits"]),
    ]
    graph = helper.make_graph(
        nodes,
        "chain",
        [
            helper.make_tensor_value_info(
                "images", TensorProto.FLOAT, ["batch", 3, image_size, image_size]
            )
        ],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 5])],
        [
            numpy_helper.from_array(rng.standard_normal(shape, "f"), name)
            for name, shape in shapes.items()
        ],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path
