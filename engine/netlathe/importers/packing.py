"""Convert a model that requires user code to a bundle. That code runs on the user's machine."""

import runpy
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from io import BytesIO
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import nn

from netlathe.data.preprocessing import Preprocessing
from netlathe.errors import InputError, NetlatheError
from netlathe.export.bundle import Bundle, save_bundle
from netlathe.export.onnx_export import suppress_export_warnings
from netlathe.graph.capture import capture_network, summarize_error
from netlathe.importers.checkpoints import load_weights
from netlathe.importers.onnx_files import read_onnx
from netlathe.importers.sources import (
    Source,
    create_source_from_bundle,
    create_source_from_module,
    is_onnx,
    list_assumed_settings,
    list_torch_records,
)
from netlathe.spec import PreprocessingChanges
from netlathe.tasks.head import count_classes, detect_dense_prediction_task, extract_logits_network

ImageSize = int | tuple[int, int]


def pack_model(
    model: str,
    output_directory: Path,
    *,
    weights: Path | None = None,
    code: Path | None = None,
    image_size: ImageSize | None = None,
    changes: PreprocessingChanges | None = None,
    labels: Sequence[str] = (),
) -> Bundle:
    """Write `model` as a bundle into `output_directory`, and return the bundle.

    `model` is a saved model's path, `FILE.py:EXPRESSION` or `MODULE:EXPRESSION`. `weights` is a
    checkpoint for it, and `code` is a script that defines the classes of a pickled model.
    """
    if output_directory.exists() and (
        not output_directory.is_dir() or any(output_directory.iterdir())
    ):
        raise InputError(
            f"{str(output_directory)!r} is not empty: pass a new directory for the bundle"
        )
    with _enable_user_imports(model, code):
        if Path(model).is_file():
            loaded = _load_saved_model(Path(model), image_size)
        else:
            loaded = _evaluate_model_expression(model)
        if weights:
            load_weights(weights, loaded if isinstance(loaded, nn.Module) else loaded.module)
        source = create_source_from_module(loaded) if isinstance(loaded, nn.Module) else loaded
        preprocessing = _adapt_preprocessing(source.preprocessing, source.module, image_size)
        network = capture_network(source.module, preprocessing.input_size)
    label_names = list(labels) or source.labels or []
    changes = changes or PreprocessingChanges()
    logits_network = extract_logits_network(network, class_counts=[len(label_names)])
    output_count = count_classes(logits_network)
    if labels and len(labels) != output_count:
        raise InputError(
            f"the model has {output_count} outputs and {len(labels)} labels: "
            "pass one label per output"
        )
    task = detect_dense_prediction_task(logits_network) or source.task
    assumed = tuple(list_assumed_settings(source, changes, bool(image_size)))
    bundle = Bundle(network, label_names, preprocessing.apply_overrides(changes), task, assumed)
    save_bundle(bundle, output_directory)
    return bundle


@contextmanager
def _enable_user_imports(model: str, code: Path | None) -> Iterator[None]:
    """Make the user's modules importable as during training, and report their exceptions."""
    original_path = sys.path[:]
    main_globals = vars(sys.modules["__main__"])
    added_globals: dict[str, Any] = {}
    sys.path.insert(0, str(Path.cwd()))
    try:
        if code:  # a pickle refers to its script's classes as members of `__main__`
            added_globals = {
                name: value for name, value in _run_script(code).items() if name not in main_globals
            }
            main_globals |= added_globals
        yield
    except NetlatheError:
        raise
    except Exception as error:  # user code can raise any exception
        raise InputError(
            f"cannot load {model!r} ({type(error).__name__}: {summarize_error(error)}): run the "
            "command where its classes are importable, or pass the file that defines them with "
            "--code"
        ) from error
    finally:
        sys.path[:] = original_path
        for name in added_globals:
            del main_globals[name]


def _run_script(path: Path) -> dict[str, Any]:
    """Return the globals of a script, which is run under a name other than `__main__`."""
    sys.path.insert(0, str(path.resolve().parent))
    return runpy.run_path(str(path), run_name=path.stem)


def _evaluate_model_expression(model: str) -> nn.Module:
    is_script = ".py:" in model
    location, _, expression = model.partition(".py:" if is_script else ":")
    if not expression:
        raise InputError(f"{model!r} is not a file: pass a saved model, or a class like net.py:Net")
    namespace = _run_script(Path(f"{location}.py")) if is_script else vars(import_module(location))
    value = eval(expression, dict(namespace))
    return _unwrap_module(value if isinstance(value, nn.Module) else value(), model)


def _load_saved_model(path: Path, image_size: ImageSize | None) -> Source | nn.Module:
    """Load a pickle directly, and compiled formats through ONNX, for a dynamic batch size."""
    torch_records = list_torch_records(path)
    buffer: Any = BytesIO()  # `torch.onnx.export` accepts one, but is annotated for paths only
    with suppress_export_warnings():
        if is_onnx(path):
            onnx.save(onnx.load(path, "protobuf"), buffer)  # embeds any external data
        elif "archive_format" in torch_records:
            extra_files = {"labels": ""}
            program = torch.export.load(BytesIO(path.read_bytes()), extra_files=extra_files)
            exported = torch.onnx.export(program, verbose=False)
            assert exported is not None
            metadata = {key: value for key, value in extra_files.items() if value}
            exported.model.metadata_props.update(metadata)
            onnx.save(exported.model_proto, buffer)
        elif "constants.pkl" in torch_records:
            script = torch.jit.load(path, "cpu").float().eval()
            image_shape = _adapt_preprocessing(Preprocessing(), script, image_size).input_size
            torch.onnx.export(script, (torch.zeros(1, *image_shape),), buffer, dynamo=False)
        else:
            return _unwrap_module(torch.load(path, "cpu", weights_only=False), path.name)
    return create_source_from_bundle(read_onnx(buffer.getvalue()))


def _unwrap_module(value: Any, name: str) -> nn.Module:
    """Return the module inside a checkpoint dict, `DataParallel` or `torch.compile`."""
    if isinstance(value, dict):
        entries = [value.get(key) for key in ("ema", "model", "net")]
        value = next((entry for entry in entries if isinstance(entry, nn.Module)), None)
    if not isinstance(value, nn.Module):
        raise InputError(
            f"{name!r} contains no module. For a state dict, pass its class too: "
            "netlathe pack net.py:Net --weights FILE"
        )
    while isinstance(value, nn.DataParallel) or hasattr(value, "_orig_mod"):
        [value] = value.children()
    return value


def _adapt_preprocessing(
    preprocessing: Preprocessing, module: nn.Module, image_size: ImageSize | None
) -> Preprocessing:
    """Return `preprocessing` for the input channels of the module's stem, and for `image_size`."""
    stem_weight = next((weight for weight in module.parameters() if weight.dim() == 4), None)
    if stem_weight is not None and stem_weight.shape[1] == 1:
        preprocessing = preprocessing.convert_to_grayscale()
    return preprocessing.replace_image_size(image_size) if image_size else preprocessing
