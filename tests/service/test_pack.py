"""`netlathe pack`."""

import runpy
import sys

import pytest
import torch
from typer.testing import CliRunner

import netlathe
from netlathe.errors import InputError
from netlathe.importers.packing import pack_model
from netlathe.importers.sources import load_source
from netlathe.spec import Limits
from netlathe_service.cli import app

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
IMAGES = torch.randn(3, 1, 8, 12, generator=torch.Generator().manual_seed(0))
SCRIPT = """
from torch import nn

class Net(nn.Module):
    def __init__(self, classes=2):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4)
        self.head = nn.Linear(240, classes)

    def forward(self, x):
        return self.head(self.norm(self.conv(x)).relu().view(x.size(0), -1))

if __name__ == "__main__":
    raise SystemExit("this would train it")
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)
    module = runpy.run_path("train.py", run_name="train")["Net"](3)
    module(IMAGES)
    return module.eval()


def save_pickle(module):
    """Save the whole module, as `torch.save(model)` in a training script does."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(module), "__module__", "__main__")
        patch.setattr(sys.modules["__main__"], "Net", type(module), raising=False)
        torch.save({"model": torch.nn.DataParallel(module), "epoch": 3}, "saved")


SAVERS = {
    "pickle": save_pickle,
    "torchscript": lambda module: torch.jit.trace(module, IMAGES[:1]).save("saved"),
    "pt2": lambda module: torch.export.save(torch.export.export(module, (IMAGES[:1],)), "saved"),
    "external data": lambda module: torch.onnx.export(module, (IMAGES[:1],), "saved"),
}


@pytest.mark.parametrize("file_format", SAVERS)
def test_formats_that_run_code_are_packed_into_a_bundle(module, tmp_path, file_format):
    SAVERS[file_format](module)
    for arch in (None, "timm:test_resnet")[: 1 if file_format == "external data" else 2]:
        with pytest.raises(InputError, match="netlathe pack"):
            load_source("saved", arch, Limits())
    pack_model("saved", tmp_path / "packed", code=tmp_path / "train.py", image_size=(8, 12))
    source = load_source("packed", None, Limits())
    assert source.preprocessing.input_size == (1, 8, 12)
    torch.testing.assert_close(source.module(IMAGES), module(IMAGES))


def test_pack_command_loads_a_class_with_its_checkpoint(module, tmp_path):
    torch.save({"state_dict": module.state_dict(prefix="model.")}, "best.ckpt")
    (tmp_path / "labels.txt").write_text("\ufeffant\r\nbée\r\ncat\r\n\r\n", encoding="utf-8")
    options = "--weights best.ckpt --image-size 8x12 --mean 0.5 --labels labels.txt"
    result = CliRunner().invoke(app, ["pack", "train.py:Net(classes=3)", *options.split()])
    assert result.exit_code == 0, result.exception
    network = netlathe.load("packed")
    assert network.pretrained_cfg["label_names"] == ["ant", "bée", "cat"]
    assert network.pretrained_cfg["mean"] == (0.5,)
    torch.testing.assert_close(network(IMAGES), module(IMAGES))


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("saved", {}, "Net.*--code"),
        ("weights.pth", {}, "contains no module.*--weights"),
        ("train.py:Net", {"weights": "weights.pth"}, r"'head.weight' as \[3, 240\]"),
        ("train.py:Net", {}, "does not run on 1 x 224 x 224"),
        ("train.py:Nett", {}, "NameError"),
        ("train.py:Net", {"image_size": (8, 12), "labels": ["ant"]}, "2 outputs and 1 labels"),
        ("missing.pt", {}, "is not a file"),
    ],
)
def test_invalid_model_is_rejected_with_a_hint(module, tmp_path, model, options, cause):
    save_pickle(module)
    torch.save(module.state_dict(), "weights.pth")
    paths = {"weights": tmp_path / options["weights"]} if "weights" in options else {}
    with pytest.raises(InputError, match=cause):
        pack_model(model, tmp_path / "packed", **options | paths)
    assert not (tmp_path / "packed").exists()
