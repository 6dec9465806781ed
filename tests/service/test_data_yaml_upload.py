from zipfile import ZipFile

from netlathe.data.resolution import find_dataset
from netlathe.spec import Limits
from netlathe_service.clients.local_files import package_for_upload
from tests.engine.test_data_yaml import NAMES, get_split_directories, write_yolo


def test_data_yaml_upload_contains_only_referenced_images(tmp_path):
    root = write_yolo(tmp_path / "set", ["images/a", "images/b", "images/c"], {"key.json": "{}"})
    text = f"path: {root}\ntrain: images/a\nval: images/b\n{NAMES}"
    yaml_path = write_yolo(tmp_path / "configs", [], {"set.yaml": text}) / "set.yaml"
    with package_for_upload(yaml_path) as archive_path, ZipFile(archive_path) as archive:
        directories = {name.rpartition("/")[0] for name in archive.namelist()}
        assert directories == {"", "images/a", "images/b", "labels/a", "labels/b"}
        assert "key.json" not in archive.namelist()
        samples = find_dataset(str(archive_path), Limits()).read(tmp_path / "temporary")
    assert get_split_directories(samples) == {"train": {"a"}, "val": {"b"}}
