"""The API's latency as the number of stored jobs grows, and its throughput under many pollers.

python -m benchmarks.api_load
"""

import asyncio
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import httpx
import psycopg
from fastapi import FastAPI
from sqlalchemy import create_engine, text

from netlathe_service.orchestration.backend import Backend
from netlathe_service.schemas import BatchRequest, KeyRequest
from netlathe_service.settings import Settings
from netlathe_service.store import keys, leases
from support import fake_worker
from support.processes import Api, Postgres, Process, Redis, build_environment, find_free_port

JOB_COUNT = 10_000
CURVE_POINTS_PER_JOB = 100
OWNERS = ("user-1", "user-2")
REQUEST_COUNT = 300
POLLER_COUNT = 50
ROUND_COUNT = 5
ROUND_SECONDS = 2.0


class Deployment(NamedTuple):
    """A running API, a user's key, and the URL paths to time by request name."""

    api: Api
    key: str
    paths: dict[str, str]


def create_reference_app() -> FastAPI:
    """Return an app with one SELECT on the same pool size: no key, middleware or transaction."""
    app = FastAPI()
    engine = create_engine(os.environ["URL"], isolation_level="AUTOCOMMIT", pool_size=20)
    query = text("SELECT id, state FROM jobs WHERE id = :id")

    @app.get("/api/v1/jobs/{job_id}")
    def get_job(job_id: str) -> dict[str, str]:
        with engine.connect() as connection:
            return connection.execute(query, {"id": job_id}).one()._asdict()

    return app


def populate_database(home: Path, url: str, job_count: int) -> tuple[str, dict[str, str]]:
    """Store `job_count` jobs, half of them succeeded. Return a key, and the URL paths to time."""
    backend = Backend(Settings(home=home, database_url=url))
    batch = BatchRequest(jobs=[fake_worker.JOB] * (job_count // 20))
    for owner in OWNERS * 10:
        backend.submit_request(keys.Caller(owner), batch)
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(
            "UPDATE jobs SET state = 'succeeded' WHERE number <= %s", [job_count // 2]
        )
        connection.execute(
            "UPDATE steps SET state = 'succeeded' FROM jobs "
            "WHERE jobs.id = steps.job AND jobs.state = 'succeeded'"
        )
        connection.execute(
            "INSERT INTO curve_points (job, model, epoch, loss, learning_rate) "
            "SELECT id, 'baseline', n, 1.0 / n, 0.1 FROM jobs, generate_series(1, %s) n ORDER BY n",
            [CURVE_POINTS_PER_JOB],
        )
        lease = fake_worker.claim_step(backend, seconds=3600)
        leases.start_attempt(backend.db, lease)
        connection.execute("VACUUM ANALYZE")
        query = "SELECT id FROM jobs WHERE owner = %s ORDER BY -number"
        [last_job_id] = connection.execute(query, [OWNERS[0]]).fetchone()
    middle_point_id = job_count * CURVE_POINTS_PER_JOB // 2
    return keys.create_key(backend.db, KeyRequest(owner=OWNERS[0])).key, {
        "poll a running job": f"/api/v1/jobs/{lease.job}",
        "poll the last queued job": f"/api/v1/jobs/{last_job_id}",
        "poll its curves": f"/api/v1/jobs/{lease.job}/curves?after={middle_point_id}",
        "list the first page": "/api/v1/jobs",
        "list a deep page": f"/api/v1/jobs?before={job_count // 4}",
        "list by state": "/api/v1/jobs?state=succeeded",
    }


def measure_latency_ms(client: httpx.Client, path: str) -> float:
    start_time = time.perf_counter()
    client.get(path).raise_for_status()
    return 1000 * (time.perf_counter() - start_time)


async def measure_throughput(port: int, path: str, key: str) -> float:
    """Return requests per second. Raw sockets keep the client's CPU time far below the server's."""
    request = f"GET {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {key}\r\n\r\n".encode()
    start_time = time.perf_counter()

    async def run_poller() -> int:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        response_count = 0
        while time.perf_counter() < start_time + ROUND_SECONDS:
            writer.write(request)
            headers = await reader.readuntil(b"\r\n\r\n")
            assert headers.startswith(b"HTTP/1.1 200"), headers
            await reader.readexactly(int(headers.split(b"content-length: ")[1].split()[0]))
            response_count += 1
        writer.close()
        return response_count

    response_counts = await asyncio.gather(*(run_poller() for _ in range(POLLER_COUNT)))
    return sum(response_counts) / (time.perf_counter() - start_time)


def compare_latencies(small: Deployment, large: Deployment) -> None:
    small_client, large_client = (
        httpx.Client(base_url=api.url, headers={"Authorization": f"Bearer {key}"})
        for api, key, _ in (small, large)
    )
    print(f"{'median ms':26}{JOB_COUNT // 10:>7} jobs{JOB_COUNT:>7} jobs   ratio")
    for name in large.paths:
        small_samples, large_samples = [], []
        for _ in range(REQUEST_COUNT):
            small_samples.append(measure_latency_ms(small_client, small.paths[name]))
            large_samples.append(measure_latency_ms(large_client, large.paths[name]))
        small_ms, large_ms = statistics.median(small_samples), statistics.median(large_samples)
        print(f"{name:26}{small_ms:12.2f}{large_ms:12.2f}{large_ms / small_ms:8.2f}")


def compare_throughput(deployment: Deployment, reference_port: int) -> None:
    print(f"\n{f'{POLLER_COUNT} pollers, requests/s':26}{'reference':>12}{'netlathe':>12}   ratio")
    ports = (reference_port, deployment.api.port)
    for name in ("poll a running job", "poll the last queued job"):
        path = deployment.paths[name]
        rates = [
            [asyncio.run(measure_throughput(port, path, deployment.key)) for port in ports]
            for _ in range(ROUND_COUNT)
        ]
        reference_rate, rate = map(statistics.median, zip(*rates, strict=True))
        print(f"{name:26}{reference_rate:12.0f}{rate:12.0f}{rate / reference_rate:8.2f}")


def time_batch_submission(deployment: Deployment) -> None:
    start_time = time.perf_counter()
    jobs = [fake_worker.JOB | {"seed": seed} for seed in range(1000)]
    batch = deployment.api.create_client(deployment.key).submit_batch(jobs)
    print(f"\nA batch of {len(batch.jobs)} took {time.perf_counter() - start_time:.2f} s")


def main() -> None:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        postgres = stack.enter_context(Postgres(durable=True))
        broker_url = stack.enter_context(Redis(directory)).url
        deployments = []
        for job_count in (JOB_COUNT // 10, JOB_COUNT):
            database_url = postgres.create_database()
            home = directory / str(job_count)
            key, paths = populate_database(home, database_url, job_count)
            api = Api(home, NETLATHE_DATABASE_URL=database_url, NETLATHE_BROKER_URL=broker_url)
            deployments.append(Deployment(stack.enter_context(api), key, paths))
        small, large = deployments
        compare_latencies(small, large)

        port = find_free_port()
        command = [sys.executable, "-m", "uvicorn", "--port", str(port), "--no-access-log"]
        command += ["--factory", "benchmarks.api_load:create_reference_app"]
        environment = build_environment(URL=database_url)  # the larger database
        stack.enter_context(Process(command, directory / "reference.log", port, env=environment))
        compare_throughput(large, port)
        time_batch_submission(large)


if __name__ == "__main__":
    main()
