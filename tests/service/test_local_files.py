"""The upload of local inputs."""

from zipfile import ZipFile

import pytest
from PIL import Image

from netlathe.data.resolution import find_dataset
from netlathe.spec import JobSpec, Limits
from netlathe_service.clients.local_files import package_for_upload
from netlathe_service.errors import BadField
from netlathe_service.validation import references


@pytest.fixture
def manifest(tmp_path):
    for name in ("a/0.png", "b/1.png", "b/private.png"):
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4)).save(tmp_path / "set" / name)
    (tmp_path / "set/second try.csv").write_text("id,kind\n0,cat\n1,dog\n")
    return tmp_path / "set/second try.csv"


def test_manifest_upload_contains_only_the_listed_images(manifest, tmp_path):
    with package_for_upload(manifest) as archive_path, ZipFile(archive_path) as archive:
        assert archive.namelist() == [".manifest", manifest.name, "a/0.png", "b/1.png"]
        samples = find_dataset(str(archive_path), Limits()).read(tmp_path / "scratch")
    assert samples.labels == ["cat", "dog"]


def test_directory_upload_has_annotations_but_no_hidden_files(tmp_path):
    expected_names = ["a/1.jpg", "a/1.txt", "a/1.xml", "coco.json", "data.yaml", "masks/1.png"]
    for name in (*expected_names, ".env", ".git/config", "a/._1.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    with package_for_upload(tmp_path) as archive_path, ZipFile(archive_path) as archive:
        assert [archive.read(name).decode() for name in archive.namelist()] == expected_names


def test_server_accepts_hub_names_and_only_manifests_in_a_readable_directory(manifest):
    for name in ("torchvision:cifar10", "hf:me/set", "hf:me/set/subset@v2", str(manifest)):
        references.validate_references(
            JobSpec(model="timm:resnet18", dataset=name), [str(manifest.parent)]
        )
    for name, expected in (
        ("hf:me/../set", "not a valid dataset reference"),
        (str(manifest), "NETLATHE_DATA_ROOTS"),
    ):
        with pytest.raises(BadField, match=expected):
            references.validate_references(
                JobSpec(model="timm:resnet18", dataset=name), [str(manifest)]
            )
