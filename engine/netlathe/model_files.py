"""The files of a model's directory in a result. This module imports no torch."""

from netlathe.inlining import inline_imports

ONNX_FILENAME = "model.onnx"
PROGRAM_FILENAME = "model.pt2"
SCRIPT_FILENAME = "predict.py"
GRAPH_FILENAME, WEIGHTS_FILENAME = "model.json", "model.safetensors"  # together, the bundle
MODEL_FILES = (ONNX_FILENAME, PROGRAM_FILENAME, SCRIPT_FILENAME, GRAPH_FILENAME, WEIGHTS_FILENAME)

# The hint for any file that cannot be opened without running its code.
PACK_HINT = "make a bundle of it with `netlathe pack`, which runs its code on your own machine"


def generate_predict_script() -> str:
    """Return the source of the standalone `predict.py`, which is the same for every model."""
    return inline_imports("netlathe.export.predict")
