"""Bundles and exported files reload with the same outputs, and corrupt bundles are rejected."""

import json
import subprocess
import sys
from dataclasses import replace

import onnx
import pytest
import torch
from torch import nn

import netlathe
from netlathe.data.preprocessing import Preprocessing
from netlathe.errors import CandidateError, InputError
from netlathe.export.bundle import Bundle, read_bundle, save_bundle
from netlathe.export.onnx_export import export_onnx, write_model
from netlathe.export.runtime import open_session, run_session
from netlathe.importers.onnx_files import read_onnx
from netlathe.model_files import MODEL_FILES
from netlathe.plan import Invert, Resize, Split, Volterra
from netlathe.surgery.apply import apply_edits
from netlathe.surgery.parent import ParentStatistics
from support.tiny_models import IMAGE_SIZE, TOPOLOGIES, generate_smooth_images

LABELS = ["ant", "bée", "猫", "<b>", "=1+1", "a b", "7"]
IMAGES = generate_smooth_images(5)

RELOAD_SCRIPT = """
import sys, torch, netlathe
for directory in sys.argv[1:]:
    images, expected = torch.load(directory + "/case.pt")
    network = netlathe.load(directory)
    torch.testing.assert_close(network(images), expected)
    norms = [m for m in network.modules() if isinstance(m, torch.nn.BatchNorm2d)]
    before = [(m.running_mean.clone(), m.weight.detach().clone()) for m in norms]
    network.train()(images + 1).square().sum().backward()
    torch.optim.SGD(network.parameters(), 0.1).step()
    for norm, (mean, weight) in zip(norms, before):
        assert not norm.running_mean.equal(mean) and not norm.weight.equal(weight)
    print(len(norms))
"""

STANDALONE_SCRIPT = """
import sys, torch
sys.modules["netlathe"] = None
images, expected = torch.load("case.pt")
extra_files = {"labels": ""}
model = torch.export.load("model.pt2", extra_files=extra_files).module()
torch.testing.assert_close(model(images), expected, atol=1e-4, rtol=1e-3)
print(extra_files["labels"])
"""


def build_edited_bundle(network):
    edits = [Volterra(layer="stem.0"), Split(layer="mix.0", groups=2)]
    edits += [Invert(layer="block.branch.0.0"), Resize(size=IMAGE_SIZE)]
    network = apply_edits(ParentStatistics(network, generate_smooth_images(64)), edits, {})
    nn.init.normal_(network.layers_by_name["stem.0"].quadratic, std=0.01)
    return Bundle(network, LABELS, Preprocessing().replace_image_size(IMAGE_SIZE))


def test_bundle_reloads_in_new_process_with_trainable_batch_norm(get_tiny_network, tmp_path):
    for name in TOPOLOGIES:
        bundle = build_edited_bundle(get_tiny_network(name))
        save_bundle(bundle, tmp_path / name)
        torch.save((IMAGES, bundle.network(IMAGES).detach()), tmp_path / name / "case.pt")
    directories = [str(tmp_path / name) for name in TOPOLOGIES]
    process = subprocess.run(
        [sys.executable, "-c", RELOAD_SCRIPT, *directories], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert [int(count) >= 2 for count in process.stdout.split()] == [True] * len(TOPOLOGIES)


def test_onnx_file_and_program_are_self_contained_with_dynamic_batch(
    topology, get_tiny_network, tmp_path
):
    bundle = build_edited_bundle(get_tiny_network(topology))
    path = tmp_path / "model.onnx"
    write_model(bundle, IMAGES[:3], tmp_path)
    session = open_session(path.read_bytes())
    program = torch.export.load(tmp_path / "model.pt2").module()
    for images in (IMAGES[:1], IMAGES):
        onnx_outputs = torch.from_numpy(run_session(session, images.numpy())[0])
        torch.testing.assert_close(onnx_outputs, bundle.network(images), atol=1e-4, rtol=1e-3)
        torch.testing.assert_close(program(images), onnx_outputs, atol=1e-4, rtol=1e-3)
    imported = read_onnx(path.read_bytes()).network
    torch.testing.assert_close(imported(IMAGES), bundle.network(IMAGES), atol=1e-4, rtol=1e-3)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["labels"]) == LABELS
    assert json.loads(metadata["preprocessing"])["input_size"] == [3, IMAGE_SIZE, IMAGE_SIZE]
    for file_path in tmp_path.iterdir():
        private_bytes = (
            b"site-packages",
            netlathe.__path__[0].encode(),
            IMAGES[0, 0].numpy().tobytes(),
        )
        assert not any(text in file_path.read_bytes() for text in private_bytes)


def test_exported_program_runs_without_netlathe(get_tiny_network, tmp_path):
    bundle = replace(build_edited_bundle(get_tiny_network("grouped")), task="multilabel")
    write_model(bundle, IMAGES, tmp_path)
    assert {file_path.name for file_path in tmp_path.iterdir()} == set(MODEL_FILES)
    assert read_bundle(tmp_path).task == "multilabel"
    torch.save((IMAGES, bundle.network(IMAGES).detach()), tmp_path / "case.pt")
    process = subprocess.run(
        [sys.executable, "-c", STANDALONE_SCRIPT], cwd=tmp_path, capture_output=True
    )
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == LABELS


def test_denormal_weights_are_flushed_before_export(get_tiny_network, tmp_path):
    bundle = Bundle(
        get_tiny_network("plain"), LABELS, Preprocessing().replace_image_size(IMAGE_SIZE)
    )
    bundle.network.layers_by_name["mix.0"].weight.data[:4] = 1e-40
    export_onnx(bundle, IMAGES, tmp_path / "model.onnx")
    for tensor in onnx.load(tmp_path / "model.onnx").graph.initializer:
        values = abs(onnx.numpy_helper.to_array(tensor))
        assert not ((values > 0) & (values < 1e-30)).any()


def test_export_rejects_nan_outputs(get_tiny_network, tmp_path):
    bundle = Bundle(
        get_tiny_network("grouped"), LABELS, Preprocessing().replace_image_size(IMAGE_SIZE)
    )
    bundle.network.layers_by_name["head"].bias.data[0] = torch.nan
    with pytest.raises(CandidateError, match="does not give the outputs"):
        export_onnx(bundle, IMAGES, tmp_path / "model.onnx")


@pytest.fixture
def bundle_directory(get_tiny_network, tmp_path):
    save_bundle(
        Bundle(get_tiny_network("plain"), LABELS, Preprocessing().replace_image_size(IMAGE_SIZE)),
        tmp_path,
    )
    return tmp_path


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ("aten.relu.default", "aten.from_file.default", "cannot run"),
        ('"format_version": 2', '"format_version": 99', "upgrade netlathe"),
        ('"kind": "conv"', '"kind": "eval"', "not a valid bundle"),
        ('"node": "input"', '"node": "head.3"', "not in topological order"),
        ('"out_channels": 32', '"out_channels": 31', "size mismatch"),
        ('"out_features": 32', '"out_features": 2000000000', "past the limit"),
    ],
)
def test_modified_bundle_is_rejected(bundle_directory, old_text, new_text, message):
    text = (bundle_directory / "model.json").read_text(encoding="utf-8")
    assert old_text in text
    (bundle_directory / "model.json").write_text(
        text.replace(old_text, new_text, 1), encoding="utf-8"
    )
    with pytest.raises(InputError, match=message):
        read_bundle(bundle_directory, max_params=10**8)


def test_head_of_loaded_network_is_replaceable(bundle_directory):
    network = netlathe.load(bundle_directory)
    network.layers["head/3"] = nn.Linear(32, 2)
    assert network(IMAGES).shape == (5, 2)


def test_bundle_task_defaults_to_classification(bundle_directory):
    stored = json.loads((bundle_directory / "model.json").read_bytes())
    del stored["task"]
    (bundle_directory / "model.json").write_text(json.dumps(stored), encoding="utf-8")
    assert read_bundle(bundle_directory).task == "classification"


def test_truncated_weights_are_rejected(bundle_directory):
    weights = bundle_directory / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(InputError, match="not a valid bundle"):
        netlathe.load(bundle_directory)
