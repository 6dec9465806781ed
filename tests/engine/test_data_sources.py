"""Parquet, S3, the Hugging Face hub and torchvision's datasets, on small files in their formats."""

import hashlib
import inspect
import io
import json
import os
import pickle
import shutil
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from torchvision import datasets

from netlathe.data.resolution import find_dataset
from netlathe.data.sources.builtin import TORCHVISION_DATASETS
from netlathe.errors import InputError
from netlathe.spec import Limits
from support.tiny_models import IMAGE_SIZE

CLASS_LABEL = {"_type": "ClassLabel", "names": ["zebra", "ant", "mole"]}


def write_parquet(path, labels, feature=CLASS_LABEL, **extra_columns):
    """Each image is a uniform gray: its row index plus an offset from the file name's length."""

    def encode_image(index):
        file = io.BytesIO()
        Image.new("L", (4, 4), 20 * len(path.name) % 200 + index).save(file, "png")
        return {"bytes": file.getvalue(), "path": None}

    table = pa.table(
        {"img": list(map(encode_image, range(len(labels)))), "kind": labels, **extra_columns}
    )
    features = {"img": {"_type": "Image"}, "kind": feature}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.replace_schema_metadata(metadata), path, row_group_size=5)
    return path


@pytest.mark.parametrize("container", ["directory", "zip"])
def test_parquet_keeps_its_splits_and_the_order_of_its_classes(load_dataset, tmp_path, container):
    root = tmp_path / "set"
    write_parquet(root / "data/train-00000-of-00001.parquet", [0, 1, 2] * 4, label=["x", "y"] * 6)
    write_parquet(root / "data/validation-00000-of-00001.parquet", [2, 2, 0])
    write_parquet(root / "data/test-00000-of-00001.parquet", [-1, -1])
    data = load_dataset(
        root if container == "directory" else shutil.make_archive(str(root), container, root)
    )
    assert data.report.labels == CLASS_LABEL["names"]
    assert data.report.counts == {"train": [3, 3, 3], "val": [1, 0, 2], "test": [1, 1, 1]}
    assert "The test split has no labels, and is not used." in data.report.notes
    gray_levels = data.pixels[data.index.rows["train"], 0, 0, 0]
    assert ((gray_levels - 160) % 3).tolist() == data.index.targets["train"]


@pytest.mark.parametrize("feature", [{"_type": "List", "feature": CLASS_LABEL}, [CLASS_LABEL]])
def test_parquet_may_hold_lists_of_classes_and_groups(load_dataset, tmp_path, feature):
    labels = [[0, 2], [], [1]] * 4
    groups = [index // 3 for index in range(12)]
    data = load_dataset(
        write_parquet(tmp_path / "upload", labels, feature, lot=groups), group_by="lot"
    )
    assert (data.report.task, data.index.targets["test"]) == ("multilabel", [[0, 2], [], [1]])
    assert len({groups[row] for row in data.index.rows["test"]}) == 1


def test_invalid_parquet_is_rejected_with_the_cause(load_dataset, tmp_path):
    for subset in ("small", "large"):
        file = write_parquet(tmp_path / subset / "train/0000.parquet", [0, 1, 3] * 4)
    for reference, limits, expected_error in [
        (tmp_path, {}, "subsets 'large', 'small'"),
        (file, {}, "has the class 3, but only 3 names"),
        (file, {"images": 11}, "limit of 11 images"),
        (file, {"unpacked_bytes": 100}, "limit of 100 bytes"),
    ]:
        with pytest.raises(InputError, match=expected_error):
            load_dataset(reference, limits=Limits(**limits))
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"cannot read 0000\.parquet"):
        load_dataset(file.parent)


def test_unrelated_parquet_file_does_not_replace_class_directories(load_dataset, write_images):
    root = write_images({"a": 3, "b": 3})
    write_parquet(root / "features.parquet", [0, 1] * 3)
    assert load_dataset(root).report.labels == ["a", "b"]


def test_s3_reference_needs_a_bucket_and_rejects_url_chaining(tmp_path):
    for url in ("s3://", "s3:///set", f"s3://data/set::file://{tmp_path}"):
        with pytest.raises(InputError, match="not a valid dataset reference: use one like s3://"):
            find_dataset(url, Limits())


class HubRequestHandler(BaseHTTPRequestHandler):
    """Serves the three hub endpoints that a download uses, for the repository `me/set`."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        commits = self.server.commits
        revisions = {"": "a" * 40, "refs/convert/parquet": "b" * 40, "v2": "c" * 40}
        endpoint, _, remainder = path.partition("/me/set")[2].strip("/").partition("/")
        commit = revisions.get(remainder, remainder[:40])
        self.server.calls += 1
        if "/me/busy" in path or self.server.calls == 1:
            return self.send_error(503)
        if "/me/set" not in path or commit not in commits:
            return self.send_error(404)
        files = commits[commit]
        if endpoint == "resolve":
            body = files[remainder[41:]]
        elif endpoint == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(files[name]), "oid": "0"}
                for name in files
            ]
            body = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": name, "size": len(files[name])} for name in files]
            siblings = siblings[:1001]  # the summary of a large repository is truncated
            body = json.dumps({"id": "me/set", "sha": commit, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET


READ_HUB_DATASETS_SCRIPT = Path(__file__).with_name("read_hub_datasets.py").read_text()


def test_hub_dataset_is_read_by_name_subset_and_revision(tmp_path):
    first_file, second_file = (
        write_parquet(tmp_path / "a", labels).read_bytes() for labels in ([0, 1], [2, 1])
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), HubRequestHandler) as server:
        server.commits = {
            "a" * 40: {"loader.py": b"raise"},
            "b" * 40: {"x/train/0000.parquet": first_file, "y/train/0000.parquet": second_file},
            "c" * 40: {f"{index}.txt": b"" for index in range(1001)}
            | {"x/train/0000.parquet": second_file},
        }
        server.calls = 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        # huggingface_hub reads these on import, so the client runs in a subprocess.
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_OFFLINE": "0",
        }
        names = ["hf:me/set/x", "hf:me/set/x@v2", "hf:me/set", "hf:me/none", "hf:me/busy"]
        command = [sys.executable, "-c", READ_HUB_DATASETS_SCRIPT, *names]
        output = subprocess.check_output(command, env=os.environ | environment, cwd=tmp_path)
        server.shutdown()
    converted, newer, ambiguous, missing, unavailable = map(json.loads, output.splitlines())
    assert (converted[1], newer[1]) == (["zebra", "ant"], ["mole", "ant"])
    assert converted[0] != newer[0]
    assert "subsets 'x', 'y': select one, as in hf:me/set/SUBSET" in ambiguous
    assert missing.startswith("cannot download hf:me/none")
    assert unavailable.endswith("try again later")


@pytest.fixture
def download_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    return tmp_path / "datasets"


def test_fashion_mnist_is_read_from_torchvisions_files(load_dataset, download_directory):
    (raw_directory := download_directory / "FashionMNIST/raw").mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(0, 256, (40, IMAGE_SIZE, IMAGE_SIZE), dtype=np.uint8)
    for name, split_pixels in (("train", pixels[:30]), ("t10k", pixels[30:])):
        labels = bytes(index % 10 for index in range(len(split_pixels)))
        images = struct.pack(">4I", 0x803, *split_pixels.shape) + split_pixels.tobytes()
        (raw_directory / f"{name}-images-idx3-ubyte").write_bytes(images)
        (raw_directory / f"{name}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2I", 0x801, len(split_pixels)) + labels
        )
    data = load_dataset("torchvision:Fashion-MNIST")
    assert data.report.labels[:2] == ["T-shirt/top", "Trouser"]
    assert data.index.targets["test"] == list(range(10))
    assert np.array_equal(data.pixels[data.index.rows["test"]][..., 0], pixels[30:])


def test_cifar10_is_read_from_torchvisions_files(load_dataset, download_directory, monkeypatch):
    (batch_directory := download_directory / datasets.CIFAR10.base_folder).mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(0, 256, (12, 3072), dtype=np.uint8)
    for name, content in {
        "train": {"data": pixels[:8], "labels": [0, 1] * 4},
        "test": {"data": pixels[8:], "labels": [1, 1, 1, 0]},
        "batches.meta": {"label_names": ["ship", "frog"]},
    }.items():
        (batch_directory / name).write_bytes(pickle.dumps(content))
    # Without the checksums of the real files.
    monkeypatch.setattr(datasets.CIFAR10, "train_list", [["train", None]])
    monkeypatch.setattr(datasets.CIFAR10, "test_list", [["test", None]])
    monkeypatch.setitem(datasets.CIFAR10.meta, "md5", None)
    report = load_dataset("torchvision:cifar10").report
    assert (report.labels, report.counts["test"]) == (["ship", "frog"], [1, 3])


def test_torchvision_image_files_are_read_without_a_copy(
    load_dataset, download_directory, write_images
):
    write_images({"Forest": 5, "River": 4}, download_directory / "eurosat/2750")
    report = load_dataset("torchvision:eurosat").report
    totals = np.sum(list(report.counts.values()), axis=0).tolist()
    assert (report.labels, totals) == (["Forest", "River"], [5, 4])


def test_torchvision_classes_accept_the_registered_arguments(load_dataset):
    for name, splits in TORCHVISION_DATASETS.items():
        for arguments in splits.values():
            inspect.signature(getattr(datasets, name)).bind("root", download=True, **arguments)
    with pytest.raises(InputError, match="closest matches are torchvision:cifar10"):
        load_dataset("torchvision:cifar1")


@pytest.mark.parametrize(
    ("reference", "expected_error"),
    [("sample:letters", "use sample:digits"), ("upload:abc", "only a netlathe server")],
)
def test_unresolvable_reference_is_not_read_as_a_path(reference, expected_error):
    with pytest.raises(InputError, match=expected_error):
        find_dataset(reference, Limits())
