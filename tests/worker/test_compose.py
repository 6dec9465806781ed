"""docker-compose.yml without a Docker engine: its commands and settings, as plain processes."""

import json
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from secrets import token_hex

import pytest

from netlathe_service import Client
from netlathe_service.settings import Settings
from support.cluster import check_result_directory
from support.processes import (
    Postgres,
    Process,
    Redis,
    build_environment,
    find_free_port,
    find_program,
    wait_until,
)
from tests.service.fixtures import require_programs

ROOT = Path(__file__).parents[2]
SECRETS = ("POSTGRES_PASSWORD", "REDIS_PASSWORD", "NETLATHE_API_KEY")


@pytest.fixture
def compose(tmp_path):
    require_programs("docker-compose")
    shutil.copy(ROOT / "docker-compose.yml", tmp_path)

    def render_config(secrets=SECRETS, **variables):
        text = (ROOT / ".env.example").read_text()
        for name in secrets:
            text = text.replace(f"{name}=\n", f"{name}={token_hex()}\n")
        (tmp_path / ".env").write_text(text)
        command = ["docker-compose", "--profile", "gpu", "config", "--format", "json"]
        return subprocess.run(
            command,
            cwd=tmp_path,
            env=build_environment(**variables),
            capture_output=True,
            text=True,
        )

    return render_config


@pytest.mark.parametrize("missing_secret", SECRETS)
def test_no_secret_has_a_default(compose, missing_secret):
    process = compose(set(SECRETS) - {missing_secret})
    assert process.returncode != 0 and missing_secret in process.stderr


def test_services_run_unprivileged_on_loopback(compose):
    services = json.loads(compose().stdout)["services"]
    assert "\nUSER 10001\n" in (ROOT / "Dockerfile").read_text()
    for name, service in services.items():
        assert "build" in service or service["user"] == name
        assert {port["host_ip"] for port in service.get("ports", [])} <= {"127.0.0.1"}
    for worker in ("worker", "gpu-worker"):
        assert services[worker]["stop_grace_period"] == "1m0s" and Settings().stop_seconds < 60


def test_worker_on_second_host_connects_to_the_first(compose):
    variables = json.loads(compose(BACKEND_HOST="first").stdout)["services"]["worker"][
        "environment"
    ]
    assert "@first:5432/" in variables["NETLATHE_DATABASE_URL"]
    assert "@first:6379/" in variables["NETLATHE_BROKER_URL"]


def test_compose_commands_and_settings_run_a_job(compose, short_job, tmp_path):
    require_programs("postgres", "redis-server")
    text = compose().stdout
    original_services = json.loads(text)["services"]
    database = original_services["postgres"]["environment"]
    with ExitStack() as stack:
        postgres = Postgres(database["POSTGRES_USER"], database["POSTGRES_PASSWORD"])
        stack.enter_context(postgres).create_database(database["POSTGRES_DB"])
        redis = stack.enter_context(Redis(tmp_path, original_services["redis"]["command"][1:]))
        port = find_free_port()
        # Only what a container would provide is changed: host names, ports and mount points.
        for container_value, local_value in {
            "@postgres:5432": f"@127.0.0.1:{postgres.port}",
            "@redis:6379": f"@127.0.0.1:{redis.port}",
            '"pg_isready"': json.dumps(find_program("pg_isready")),
            '"5432"': f'"{postgres.port}"',
            "-p 6379": f"-p {redis.port}",
            "0.0.0.0": "127.0.0.1",
            '"8000"': f'"{port}"',
            ":8000/": f":{port}/",
            "/tmp/worker-alive": str(tmp_path / "alive"),
            "/var/lib/netlathe": str(tmp_path / "files"),
        }.items():
            assert container_value in text
            text = text.replace(container_value, local_value)
        services = json.loads(text)["services"]

        def build_service_environment(name):
            inherited = build_environment(**services[name]["environment"])
            return inherited | {"PATH": f"{Path(sys.executable).parent}:{inherited['PATH']}"}

        def is_healthy(name):
            kind, *command = services[name]["healthcheck"]["test"]
            use_shell = kind == "CMD-SHELL"
            process = subprocess.run(
                command, shell=use_shell, env=build_service_environment(name), capture_output=True
            )
            return process.returncode == 0

        assert is_healthy("postgres") and is_healthy("redis")
        assert not is_healthy("api") and not is_healthy("worker")
        subprocess.run(
            services["migrate"]["command"], env=build_service_environment("migrate"), check=True
        )
        processes = {
            name: Process(
                services[name]["command"],
                tmp_path / f"{name}.log",
                env=build_service_environment(name),
            )
            for name in ("api", "worker")
        }
        for process in processes.values():
            stack.enter_context(process)
        wait_until(lambda: is_healthy("api") and is_healthy("worker"), "the health checks")

        client = Client(
            f"http://127.0.0.1:{port}", build_service_environment("api")["NETLATHE_API_KEY"]
        )
        job = client.wait(client.submit(**short_job).id)
        assert job.state == "succeeded", job.error
        assert check_result_directory(client.download(job.id, tmp_path / "out")).candidates
        assert [process.stop() for process in processes.values()] == [0, 0]
