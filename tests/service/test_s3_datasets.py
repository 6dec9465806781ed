"""The library reads a dataset from a real S3 server."""

import pytest
import s3fs

from netlathe.data.resolution import find_dataset
from netlathe.errors import InputError
from netlathe.spec import Limits
from support.processes import S3
from tests.engine import conftest as engine_fixtures
from tests.service.fixtures import require_programs

load_dataset, write_images = engine_fixtures.load_dataset, engine_fixtures.write_images


def test_library_reads_s3_dataset_and_detects_modification(
    load_dataset, write_images, tmp_path, monkeypatch
):
    require_programs("weed")
    root, url = write_images({"a": 4, "b [1]": 4}), "s3://data/set/"
    with S3(tmp_path) as server:
        for name, value in server.variables.items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        bucket = s3fs.S3FileSystem()
        bucket.mkdir("data")
        bucket.pipe({f"{url}{f.relative_to(root)}": f.read_bytes() for f in root.glob("*/*")})
        assert load_dataset(url).report == load_dataset(root).report
        original_dataset = find_dataset(url, Limits())
        bucket.pipe(f"{url}a/0.png", (root / "a/1.png").read_bytes())
        assert find_dataset(url, Limits()).digest != original_dataset.digest
        with pytest.raises(InputError, match="was modified while the job was reading it"):
            original_dataset.read(tmp_path / "temporary")
        with pytest.raises(InputError, match="s3://data/none does not exist"):
            load_dataset("s3://data/none")
        with pytest.raises(InputError, match="over the limit of 1,000 bytes"):
            load_dataset(url, limits=Limits(unpacked_bytes=1000))
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        s3fs.S3FileSystem.clear_instance_cache()
        with pytest.raises(InputError, match=r"cannot read s3://data/set/ .*AWS_SECRET_ACCESS_KEY"):
            load_dataset(url)
        s3fs.S3FileSystem.clear_instance_cache()
