"""The syntax of model and dataset references, and the resolution of NETLATHE_HOME."""

import re
from pathlib import Path

import pytest
from pydantic import ValidationError

from netlathe.errors import InputError
from netlathe.home import get_home_directory
from netlathe.references import (
    HUB_MODEL_PATTERN,
    HUB_SCHEMES,
    Reference,
    Scheme,
    format_upload_reference,
    get_local_path,
    get_upload_id,
    parse_dataset_reference,
    parse_model_reference,
)
from netlathe.spec import JobSpec

MODEL_REFERENCES = {
    "timm:resnet18.a1_in1k": Reference(Scheme.TIMM, "resnet18.a1_in1k"),
    "torchvision:googlenet": Reference(Scheme.TORCHVISION, "googlenet"),
    "hf:owner/net-50": Reference(Scheme.HUGGING_FACE, "owner/net-50"),
    "hf:owner/net@v1.0": Reference(Scheme.HUGGING_FACE, "owner/net", revision="v1.0"),
    "upload:0a1b": Reference(Scheme.UPLOAD, "0a1b"),
    "s3://bucket/a b.onnx": Reference(Scheme.S3, "bucket/a b.onnx"),
    "runs/12:00/net@1.pt": Reference(Scheme.PATH, "runs/12:00/net@1.pt"),
    "timm": Reference(Scheme.PATH, "timm"),
}
DATASET_REFERENCES = {
    "sample:digits": Reference(Scheme.SAMPLE, "digits"),
    "torchvision:Fashion-MNIST": Reference(Scheme.TORCHVISION, "Fashion-MNIST"),
    "hf:beans": Reference(Scheme.HUGGING_FACE, "beans"),
    "hf:owner/beans@v1": Reference(Scheme.HUGGING_FACE, "owner/beans", revision="v1"),
    "hf:owner/beans/full@v1": Reference(Scheme.HUGGING_FACE, "owner/beans", "full", "v1"),
}


@pytest.mark.parametrize(("reference", "expected"), MODEL_REFERENCES.items())
def test_model_reference_is_parsed(reference, expected):
    assert parse_model_reference(reference) == expected
    assert bool(re.match(HUB_MODEL_PATTERN, reference)) == (expected.scheme in HUB_SCHEMES)


@pytest.mark.parametrize(("reference", "expected"), DATASET_REFERENCES.items())
def test_dataset_reference_is_parsed(reference, expected):
    assert parse_dataset_reference(reference) == expected
    assert str(expected) == reference


@pytest.mark.parametrize(
    ("parse_reference", "reference", "example"),
    [
        (parse_model_reference, "timm:local-dir:weights", "timm:resnet18.a1_in1k"),
        (parse_model_reference, "timm:resnet18@v1", "timm:resnet18.a1_in1k"),
        (parse_model_reference, "timm:resnet18\n", "timm:resnet18.a1_in1k"),
        (parse_model_reference, "hf:owner/net/subset", "hf:microsoft/resnet-50"),
        (parse_model_reference, "sample:digits", "timm:resnet18.a1_in1k"),
        (parse_model_reference, "upload:a/b", "upload:ID"),
        (parse_dataset_reference, "timm:resnet18", "sample:digits"),
        (parse_dataset_reference, "hf:owner/..", "hf:uoft-cs/cifar10"),
        (parse_dataset_reference, "s3://", "s3://bucket/prefix"),
        (parse_dataset_reference, "s3://bucket/a::b", "s3://bucket/prefix"),
    ],
)
def test_malformed_reference_is_rejected_with_example(parse_reference, reference, example):
    with pytest.raises(InputError) as error:
        parse_reference(reference)
    assert repr(reference) in str(error.value)
    assert f"like {example}" in str(error.value)


def test_compare_with_accepts_hub_revision_but_no_path():
    fields = {"model": "hf:owner/net@v1.0", "dataset": "sample:digits"}
    assert JobSpec(**fields, compare_with=["hf:owner/net@v2"]).compare_with == ("hf:owner/net@v2",)
    with pytest.raises(ValidationError, match="compare_with"):
        JobSpec(**fields, compare_with=["models/net.onnx"])


def test_paths_and_uploads_are_recognized():
    assert get_local_path("~/images") == Path.home() / "images"
    assert get_local_path("s3://bucket/images") is None
    assert get_upload_id(format_upload_reference("0a1b")) == "0a1b"
    assert get_upload_id("uploads/0a1b") is None


def test_empty_netlathe_home_means_default(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("NETLATHE_HOME", "")
    assert get_home_directory() == tmp_path / ".netlathe"
    monkeypatch.delenv("NETLATHE_HOME")
    assert get_home_directory() == tmp_path / ".netlathe"
    monkeypatch.setenv("NETLATHE_HOME", "~/state")
    assert get_home_directory() == tmp_path / "state"
