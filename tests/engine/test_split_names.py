"""Which names and dataset cards give splits, and which directories are never data."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer

import pytest

from netlathe.data.formats.dataset_card import select_subset
from netlathe.data.resolution import find_dataset
from netlathe.errors import InputError
from netlathe.output.manifest import write_result_manifest
from netlathe.spec import Limits
from tests.engine.test_data_sources import (
    READ_HUB_DATASETS_SCRIPT,
    HubRequestHandler,
    write_parquet,
)
from tests.shape_datasets import format_voc_xml


def read_samples(reference, scratch_directory):
    return find_dataset(str(reference), Limits()).read(scratch_directory / "scratch").samples


def get_splits(samples):
    return {sample.file.rpartition("/")[0]: sample.split for sample in samples}


@pytest.mark.parametrize("labels", ["directories", "manifest", "boxes"])
def test_dev_and_eval_are_splits_beside_train_and_may_be_classes_too(
    write_images, tmp_path, labels
):
    splits = {"train": "train", "dev": "val", "eval": "test"}
    expected = {f"{name}/{c}": split for name, split in splits.items() for c in ("dev", "eval")}
    root = write_images(dict.fromkeys(expected, 1))
    if labels == "manifest":
        rows = "".join(f"{name}/0.png,{len(name) % 2}\n" for name in expected)
        (root / "metadata.csv").write_text(f"file_name,label\n{rows}")
    if labels == "boxes":
        for name in expected:
            (root / "Annotations" / name).mkdir(parents=True)
            (root / "Annotations" / name / "0.xml").write_text(format_voc_xml([("a", 1, 1, 9, 9)]))
    assert get_splits(read_samples(root, tmp_path)) == expected


def test_dev_and_eval_are_no_splits_without_train(write_images, tmp_path):
    root = write_images({"dev": 2, "eval": 2})
    assert {sample.labels for sample in read_samples(root, tmp_path)} == {("dev",), ("eval",)}
    rows = "".join(f"{d}/{n}.png,{n},{d}\n" for d in ("dev", "eval", "prod") for n in range(2))
    write_images({"prod": 2})
    (root / "labels.csv").write_text(f"file,label,stage\n{rows}")
    assert {sample.split for sample in read_samples(root, tmp_path)} == {"train"}


def test_a_holdout_dataset_keeps_val_and_test(write_images, tmp_path):
    expected = {f"{split}/{name}": split for split in ("val", "test") for name in "ab"}
    assert get_splits(read_samples(write_images(dict.fromkeys(expected, 1)), tmp_path)) == expected


CARD = b"""---
license: mit
configs:
- config_name: small
  default: true
  data_files:
  - {split: train, path: "data/s-[ab]*"}
  - {split: dev, path: [data/s-train.parquet]}
  - {split: extra, path: data/s-x*}
- config_name: 2024
  data_dir: data/large
- config_name: nested
  data_files: "**/test.parquet"
---
# Title
"""
FILES = ["data/s-a.parquet", "data/s-train.parquet", "data/s-x.parquet", "data/large/test.parquet"]


def test_a_card_defines_subsets_and_splits(tmp_path):
    for count, name in enumerate(FILES, 2):
        write_parquet(tmp_path / "set" / name, [0, 1] * count)
    (tmp_path / "set/README.md").write_bytes(CARD)
    splits = [sample.split for sample in read_samples(tmp_path / "set", tmp_path)]
    assert splits == ["train"] * 4 + ["val"] * 6


def test_a_subset_is_selected_by_its_config_name():
    for subset in ("2024", "nested"):
        assert select_subset(CARD, FILES, subset, "hint") == {"data/large/test.parquet": None}
    assert select_subset(b"# No front matter", FILES, None, "hint") is None
    for card, subset, message in [
        (CARD, "large", "no subset 'large', only 'small', '2024', 'nested'"),
        (CARD.replace(b"true", b"false"), None, "has the subsets 'small', '2024'"),
        (CARD.replace(b"{split: dev", b"[split: dev"), None, "cannot read `configs`"),
    ]:
        with pytest.raises(InputError, match=message):
            select_subset(card, FILES, subset, "hint")


def test_a_hub_dataset_is_read_by_its_cards_configs(tmp_path):
    files = {
        name: write_parquet(tmp_path / name, [0, 1] * count).read_bytes()
        for count, name in enumerate(FILES, 1)
    }
    with ThreadingHTTPServer(("127.0.0.1", 0), HubRequestHandler) as server:
        server.commits, server.calls = {"a" * 40: files | {"README.md": CARD}}, 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_OFFLINE": "0",
        }
        command = [sys.executable, "-c", READ_HUB_DATASETS_SCRIPT, "hf:me/set", "hf:me/set/2024"]
        output = subprocess.check_output(command, env=environment, cwd=tmp_path)
        server.shutdown()
    image_counts = [len(json.loads(line)[1]) for line in output.splitlines()]
    assert image_counts == [2 + 4, 8]


@pytest.mark.parametrize("archive_format", [None, "zip", "tar"])
@pytest.mark.parametrize("result_path", ["result", "a/result", "."])
def test_a_result_inside_the_dataset_is_skipped(
    write_images, tmp_path, result_path, archive_format
):
    root = tmp_path / "set"
    write_result_manifest(write_images({"images": 3}, root / result_path))
    write_images({"a": 2, "b": 2}, root)
    reference = shutil.make_archive(str(root), archive_format, root) if archive_format else root
    assert get_splits(read_samples(reference, tmp_path)) == {"a": "train", "b": "train"}
