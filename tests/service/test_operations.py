import json
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from netlathe_service.orchestration.backend import Backend
from netlathe_service.settings import Settings
from support.fake_worker import JOB, run_ready_steps
from support.processes import ADMIN_KEY, Api, Redis, serve_in_thread
from tests.service.fixtures import require_programs

ADMIN_HEADERS = {"Authorization": f"Bearer {ADMIN_KEY}"}


def test_metrics_count_jobs_and_requests(server):
    _, url = server
    httpx.post(f"{url}/api/v1/jobs", json=JOB, headers=ADMIN_HEADERS)
    families = text_string_to_metric_families(
        httpx.get(f"{url}/metrics", headers=ADMIN_HEADERS).text
    )
    values = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    assert values["netlathe_jobs", "cpu", "queued"] == 1
    assert values["netlathe_http_request_seconds_count", "submit_job", "202"] == 1
    assert values[("netlathe_workers",)] == 0


def test_the_api_process_serves_everything_without_torch(postgres, tmp_path):
    require_programs("redis-server")
    url = postgres.create_database()
    backend = Backend(Settings(home=tmp_path, database_url=url))
    with Redis(tmp_path) as redis:
        variables = {"NETLATHE_DATABASE_URL": url, "NETLATHE_BROKER_URL": redis.url}
        with (
            Api(tmp_path, PYTHONPROFILEIMPORTTIME=1, **variables) as api,
            api.create_client() as client,
        ):
            job = client.submit(**JOB | {"model": __file__})
            run_ready_steps(backend)
            client.download(job.id, tmp_path / "out")
            for path in httpx.get(f"{api.url}/openapi.json").json()["paths"]:
                httpx.get(api.url + path.replace("{job_id}", job.id), headers=ADMIN_HEADERS)
            assert api.list_descendants() == []

            redis.stop()
            assert "broker" in httpx.get(f"{api.url}/readyz").json()["error"]["message"]
            assert client.submit(**JOB).state == "queued"  # submission needs only the database
            redis.start()
            assert httpx.get(f"{api.url}/readyz").status_code == 200
            client.cancel(next(client.jobs()).id)

    lines = api.log.read_text().splitlines()
    imported_modules = {
        line.rpartition("|")[2].strip() for line in lines if line.startswith("import time")
    }
    assert "fastapi" in imported_modules and not imported_modules & {"torch", "timm", "onnxruntime"}
    log_entries = [json.loads(line) for line in lines if line.startswith("{")]
    assert any(line.get("job") == job.id for line in log_entries)


@pytest.mark.parametrize("database_url", ["postgres"], indirect=True)
def test_schemathesis_finds_no_server_error(backend, user_client, tmp_path):
    job_id = user_client.post("jobs", json=JOB).json()["id"]
    run_ready_steps(backend)
    # Half of the requests name a job that has a result, to get past the 404.
    (tmp_path / "schemathesis.toml").write_text(
        f'[dictionaries.jobs]\nvalues = ["{job_id}"]\n'
        '[parameters]\n"path.job_id" = { dictionary = "jobs", probability = 0.5 }\n'
    )
    with serve_in_thread(backend) as url:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{url}/openapi.json"]
        command += ["--header", f"Authorization: Bearer {ADMIN_KEY}", "--max-examples", "15"]
        command += ["--checks", "not_a_server_error,response_schema_conformance"]
        command += ["--phases", "examples,fuzzing", "--generation-deterministic"]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-5000:] + process.stderr
