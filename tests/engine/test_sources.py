"""Source models load from hub names, checkpoints and bundles."""

import argparse
import shutil
from pathlib import PurePosixPath

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file

from netlathe.errors import InputError
from netlathe.graph.capture import capture_network
from netlathe.importers.sources import load_source
from netlathe.spec import Limits
from support.tiny_models import create_tiny_job

ARCH = "timm:test_resnet.r160_in1k"


@pytest.fixture(scope="module")
def state_dict():
    return timm.create_model("test_resnet", num_classes=5).state_dict()


class AttributeDict(dict):
    """A dict subclass, like the one in which Lightning stores hyperparameters."""


def add_key_prefix(prefix, state_dict):
    return {prefix + name: tensor for name, tensor in state_dict.items()}


def test_torchvision_weights_load_from_cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    original = torchvision.models.squeezenet1_1().eval()
    filename = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url.rpartition("/")[2]
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(original.state_dict(), tmp_path / "hub/checkpoints" / filename)

    source = load_source("torchvision:squeezenet1_1", None, Limits())
    images = torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(
        capture_network(source.module, (3, 64, 64))(images), original(images)
    )
    assert (source.preprocessing.input_size, source.preprocessing.crop_pct) == (
        (3, 224, 224),
        0.875,
    )


@pytest.mark.parametrize(
    "wrap_state_dict",
    [
        lambda weights: weights,
        lambda weights: {"epoch": 3, "state_dict": add_key_prefix("model.", weights)},
        lambda weights: {"model": add_key_prefix("module._orig_mod.", weights), "optimizer": {}},
        lambda weights: {
            "state_dict": {k: v * 0 for k, v in weights.items()},
            "state_dict_ema": weights,
        },
        lambda weights: (
            add_key_prefix("net.", {k: v * 0 for k, v in weights.items()})
            | add_key_prefix("ema.module.", weights)
        ),
        lambda weights: {
            "state_dict": weights,
            "args": argparse.Namespace(data_directory=PurePosixPath("/data"), best=np.float64(0.9)),
            "hyper_parameters": AttributeDict(rate=0.1),
        },
        lambda weights: {k.replace("fc.", "fc.1."): v for k, v in weights.items()},
    ],
    ids=["bare", "lightning", "parallel", "averaged", "two copies", "settings", "dropout head"],
)
def test_wrapped_checkpoint_loads_every_tensor(state_dict, tmp_path, wrap_state_dict):
    torch.save(wrap_state_dict(state_dict), tmp_path / "upload")
    module = load_source(str(tmp_path / "upload"), ARCH, Limits()).module
    torch.testing.assert_close(module.state_dict(), state_dict, rtol=0, atol=0)


def test_half_precision_safetensors_load(state_dict, tmp_path):
    save_file({k: v.half() if v.dim() else v for k, v in state_dict.items()}, tmp_path / "upload")
    module = load_source(str(tmp_path / "upload"), ARCH, Limits()).module
    torch.testing.assert_close(module.state_dict(), state_dict, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("modify_state_dict", "message"),
    [
        (lambda weights: {k: v for k, v in weights.items() if k != "bn1.bias"}, "lacks 'bn1.bias'"),
        (lambda weights: weights | {"more": torch.ones(1)}, "an extra 'more'"),
        (lambda weights: weights | {"bn1.bias": torch.ones(1)}, r"'bn1.bias' as \[1\]"),
        (lambda weights: torch.nn.Linear(1, 1), "not a checkpoint of plain tensors.*netlathe pack"),
    ],
)
def test_mismatched_checkpoint_is_rejected_with_key_name(
    state_dict, tmp_path, modify_state_dict, message
):
    torch.save(modify_state_dict(state_dict), tmp_path / "upload")
    with pytest.raises(InputError, match=message):
        load_source(str(tmp_path / "upload"), ARCH, Limits())


class FileCreatingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_code_in_a_checkpoint_does_not_run(state_dict, tmp_path):
    torch.save(
        {"model": state_dict, "hook": FileCreatingPickle(tmp_path / "ran")}, tmp_path / "upload"
    )
    module = load_source(str(tmp_path / "upload"), ARCH, Limits()).module
    assert module.fc.weight.equal(state_dict["fc.weight"])
    assert not (tmp_path / "ran").exists()


def test_checkpoint_requires_arch(state_dict, tmp_path):
    torch.save(state_dict, tmp_path / "upload")
    with pytest.raises(InputError, match="contains only weights: set arch"):
        load_source(str(tmp_path / "upload"), None, Limits())


def test_checkpoint_preprocessing_is_assumed_from_architecture(state_dict, tmp_path):
    torch.save(state_dict, tmp_path / "upload")
    preprocessing = load_source(str(tmp_path / "upload"), ARCH, Limits()).preprocessing
    assert (preprocessing.input_size, preprocessing.model_fields_set) == ((3, 160, 160), set())


def test_grayscale_checkpoint_loads(tmp_path):
    grayscale_module = timm.create_model("test_resnet", in_chans=1).eval()
    images = torch.randn(2, 1, 32, 48)
    torch.save(grayscale_module.state_dict(), tmp_path / "upload")
    module = load_source(str(tmp_path / "upload"), ARCH, Limits()).module
    torch.testing.assert_close(module.eval()(images), grayscale_module(images))


def test_fine_tuned_googlenet_loads_with_stale_auxiliary_heads(tmp_path):
    fine_tuned = torchvision.models.googlenet(transform_input=True, init_weights=False).eval()
    fine_tuned.fc = torch.nn.Linear(1024, 5)
    images = torch.randn(2, 3, 32, 32)
    torch.save(fine_tuned.state_dict(), tmp_path / "upload")
    module = load_source(str(tmp_path / "upload"), "torchvision:googlenet", Limits()).module
    torch.testing.assert_close(module.eval()(images), fine_tuned(images), rtol=0, atol=0)


def test_zipped_bundle_is_a_source(tmp_path):
    create_tiny_job(tmp_path)
    zipped = shutil.make_archive(str(tmp_path / "zipped"), "zip", tmp_path, "tiny")
    assert load_source(zipped, None, Limits()).labels[0] == "class 0"


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("timm:resnet18.a1_in1", "the closest matches are timm:resnet18.a1_in1k"),
        ("torchvision:resnet81", "the closest matches are torchvision:resnet"),
        ("timm:local-dir:/models", "not a valid model reference"),
        ("hf:../models", "not a valid model reference"),
        ("missing.pth", "does not exist"),
        (__file__, "not a model by itself"),
        ("timm:resnet18.a1_in1k", "past the limit of 1,000,000"),
    ],
)
def test_invalid_reference_is_rejected_with_hint(reference, message):
    with pytest.raises(InputError, match=message):
        load_source(reference, None, Limits(model_params=10**6))
