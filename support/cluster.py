"""A complete deployment on one host, and the checks that its results must pass after any fault."""

import subprocess
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np
import onnxruntime
import psycopg
from psycopg.rows import namedtuple_row
from safetensors.numpy import load_file

from netlathe.report import Report
from support.processes import (
    ADMIN_KEY,
    NETLATHE_COMMAND,
    Api,
    Postgres,
    Redis,
    Worker,
    build_environment,
)


class Cluster(ExitStack):
    """Postgres, Redis, the API and single-core workers, each with its own home directory."""

    def __init__(self, directory, workers=2, durable=False, **settings):
        super().__init__()
        self.directory = Path(directory)
        self._worker_count = workers
        self._durable = durable
        self.variables = {"NETLATHE_STORAGE_URL": self.directory / "storage"} | settings

    def __enter__(self):
        with ExitStack() as stack:
            self.postgres = stack.enter_context(Postgres(durable=self._durable))
            self.redis = stack.enter_context(Redis(self.directory))
            self.variables["NETLATHE_DATABASE_URL"] = self.postgres.create_database()
            self.variables["NETLATHE_BROKER_URL"] = self.redis.url
            variables = build_environment(NETLATHE_HOME=self.directory / "api", **self.variables)
            subprocess.run(
                [*NETLATHE_COMMAND, "migrate"], env=variables, check=True, capture_output=True
            )
            self.api = stack.enter_context(Api(self.directory / "api", **self.variables))
            self.client = stack.enter_context(self.api.create_client())
            headers = {"Authorization": f"Bearer {ADMIN_KEY}", "Connection": "close"}
            self.http = httpx.Client(base_url=f"{self.api.url}/api/v1", headers=headers)
            self.workers = [
                stack.enter_context(
                    Worker(self.directory / f"worker-{index}", index, **self.variables)
                )
                for index in range(self._worker_count)
            ]
            self.enter_context(stack.pop_all())
        return self

    def get_json(self, path):
        return self.http.get(path).raise_for_status().json()

    def run_sql(self, query, *values):
        url = self.variables["NETLATHE_DATABASE_URL"]
        with psycopg.connect(url, row_factory=namedtuple_row) as connection:
            return connection.execute(query, values).fetchall()

    def list_steps(self, job_id):
        return self.get_json(f"jobs/{job_id}/steps")

    def find_events(self, job_id, text):
        return [event for event in self.client.events(job_id) if text in event.text]

    def check_result(self, job_id, output_directory):
        """Assert that the job succeeded with each planned candidate once, and return its report."""
        job = self.client.wait(job_id)
        assert job.state == "succeeded", job.error
        report = check_result_directory(self.client.download(job_id, output_directory))
        steps = self.list_steps(job_id)
        assert {step["state"] for step in steps} == {"succeeded"}, steps
        step_rows = self.run_sql("SELECT result FROM steps WHERE job = %s", job_id)
        trials = [trial for row in step_rows for trial in row.result.get("trials", [])]
        planned_names = sorted(trial["plan"]["name"] for trial in trials)
        assert sorted(model.name for model in report.candidates) == planned_names
        assert len(set(planned_names)) == (len(job.spec.plans) or job.spec.budget.max_candidates), (
            planned_names
        )
        stored_names = [model["name"] for model in self.get_json(f"jobs/{job_id}/models")]
        assert stored_names == [model.name for model in report.models]
        return report


def check_result_directory(directory):
    """Assert that every model file in `directory` loads and runs, and return the report."""
    report = Report.model_validate_json((directory / "report.json").read_bytes())
    assert report.recommended in (directory / "report.html").read_text()
    image_size = report.data.image_size
    for model in report.models:
        session = onnxruntime.InferenceSession(directory / model.onnx)
        images = {
            session.get_inputs()[0].name: np.zeros((2, 3, image_size, image_size), np.float32)
        }
        logits = session.run(None, images)[0]
        assert logits.shape == (2, len(report.labels)) and np.isfinite(logits).all()
        assert load_file((directory / model.onnx).with_name("model.safetensors"))
        assert (directory / model.onnx).with_name("model.json").read_text().startswith("{")
    return report
