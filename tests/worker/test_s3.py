"""Two workers that share no disk, only a real S3 server."""

import numpy as np
import pytest
import s3fs
from PIL import Image

from netlathe_service.orchestration.backend import Backend
from netlathe_service.settings import Settings
from netlathe_worker.workspace import trim_mirror
from support import faults
from support.cluster import Cluster
from support.processes import S3, wait_until
from tests.service.fixtures import require_programs
from tests.worker.conftest import SHORT_TIMEOUT_SETTINGS


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    require_programs("weed", "postgres", "redis-server", "taskset")
    with S3(tmp_path_factory.mktemp("s3")) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.variables.items():
            patch.setenv(name, value)
        yield server


def test_files_checkpoints_and_datasets_are_stored_in_s3(s3, long_job, tmp_path):
    settings = {"NETLATHE_STORAGE_URL": "s3://state/team", "NETLATHE_DATA_ROOTS": "s3://state/data"}
    with Cluster(tmp_path, **settings, **SHORT_TIMEOUT_SETTINGS, **s3.variables) as cluster:
        bucket = s3fs.S3FileSystem(use_listings_cache=False)
        rng = np.random.default_rng(0)
        for index in range(40):
            with bucket.open(f"state/data/set/class [{index % 2}]/{index}.png", "wb") as file:
                pixels = rng.integers(0, 128, (16, 16, 3), np.uint8) + 127 * (index % 2)
                Image.fromarray(pixels).save(file, "png")
        failed_job = cluster.client.wait(cluster.client.submit("timm:x", "s3://state/data/none").id)
        assert failed_job.bad_input and "s3://state/data/none" in failed_job.error

        plans = [{"name": "long", "recipe": {"epochs": 1000}}]
        fields = long_job | {"dataset": "s3://state/data/set", "plans": plans}
        job_id = cluster.client.submit(**fields).id
        _, worker = wait_until(lambda: faults.find_checkpointed_training(cluster), "a checkpoint")
        assert (
            s3.variables["AWS_SECRET_ACCESS_KEY"]
            not in worker.find_step_process().environ().values()
        )
        worker.stop()
        report = cluster.check_result(job_id, tmp_path / "out")
        assert report.labels == ["class [0]", "class [1]"] and cluster.find_events(
            job_id, "Resumed training"
        )
        assert report.spec.dataset == "s3://state/data/set"

        home, url = worker.log.parent, cluster.variables["NETLATHE_DATABASE_URL"]
        assert list(home.glob("mirror/jobs/*"))
        trim_mirror(Backend(Settings(home=home, database_url=url, cache_bytes=0)))
        assert not [path for path in (home / "mirror").rglob("*") if path.is_file()]

        wait_until(
            lambda: len(bucket.ls(f"state/team/jobs/{job_id}")) == 1,
            "intermediate files to be deleted",
        )
        cluster.client.delete(job_id)
        assert [name for name in bucket.find("state/team") if job_id in name] == []
