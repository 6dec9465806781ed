"""Real servers as temporary processes on loopback ports, for tests and benchmarks."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex

import httpx
import psutil
import psycopg
import redis

from netlathe_service import Client
from netlathe_service.web.server import create_server, open_listener

NETLATHE_COMMAND = [sys.executable, "-m", "netlathe_service"]
ADMIN_KEY = "the-tests-admin-key"


def find_program(name):
    debian_directories = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
    return shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *debian_directories]))


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, description="a condition", timeout_seconds=120, errors=()):
    """Poll `condition`, ignoring `errors`, and return its first true value."""
    deadline = time.monotonic() + timeout_seconds
    while time.monotonic() < deadline:
        with suppress(*errors):
            if value := condition():
                return value
        time.sleep(0.05)
    raise TimeoutError(f"waited {timeout_seconds} s for {description}")


def build_environment(**variables):
    """Return this process's environment with `variables`, and without netlathe or AWS settings.

    Bytecode caching stays enabled, or each process would compile all of netlathe again.
    """
    excluded_prefixes = ("NETLATHE_", "AWS_", "PYTHONDONTWRITEBYTECODE")
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(excluded_prefixes)}
    return inherited | {name: str(value) for name, value in variables.items()}


def filter_running_processes(processes):
    def is_running(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if is_running(process)]


@contextmanager
def serve_in_thread(backend):
    """Run the HTTP server in a thread, on a free loopback port, and yield its URL."""
    server = create_server(backend)
    listener, url = open_listener("127.0.0.1", 0)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join()


class Process:
    """A server process, which runs inside its `with` block."""

    stop_signal = signal.SIGTERM

    def __init__(self, command, log, port=None, **options):
        self.command = [str(part) for part in command]
        self.log = Path(log)
        self.options = options
        self.port = port
        self.popen = None

    def is_ready(self):
        if self.port:
            socket.create_connection(("127.0.0.1", self.port)).close()
        return True

    def start(self):
        with self.log.open("ab") as log:
            self.popen = subprocess.Popen(self.command, stdout=log, stderr=log, **self.options)

        def check_started():
            assert self.popen.poll() is None, f"{self.command} ended:\n{self.log.read_text()}"
            return self.is_ready()

        connection_errors = (
            OSError,
            httpx.TransportError,
            psycopg.OperationalError,
            redis.ConnectionError,
        )
        wait_until(check_started, f"{self.command} to start", errors=connection_errors)
        return self

    def list_descendants(self):
        return psutil.Process(self.popen.pid).children(recursive=True)

    def find_step_process(self):
        """Return the child process that runs the worker's steps."""
        return next(
            p
            for p in filter_running_processes(self.list_descendants())
            if "netlathe_worker.child" in p.cmdline()
        )

    def stop(self, stop_signal=None):
        self.popen.send_signal(signal.SIGCONT)
        self.popen.send_signal(stop_signal or self.stop_signal)
        try:
            return self.popen.wait(60)
        finally:
            self.popen.kill()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


class Postgres(Process):
    """A Postgres server with a new data directory."""

    stop_signal = signal.SIGINT  # Postgres's "fast" shutdown mode

    def __init__(self, user="netlathe", password=None, durable=False):
        # Postgres refuses to run as root, and `nobody` cannot access pytest's directories.
        self.directory = Path(tempfile.mkdtemp(prefix="netlathe-postgres-"))
        options = {"user": "nobody", "cwd": self.directory} if os.geteuid() == 0 else {}
        if options:
            shutil.chown(self.directory, "nobody")
        data_directory = self.directory / "data"
        password_path = self.directory / "secret"
        password = password or token_hex()
        password_path.write_text(password)
        initdb = [
            find_program("initdb"),
            data_directory,
            "-U",
            user,
            "-A",
            "scram-sha-256",
            "-E",
            "UTF8",
        ]
        initdb += ["--no-sync", "--no-locale", f"--pwfile={password_path}"]
        subprocess.run(initdb, check=True, capture_output=True, **options)
        self.port = find_free_port()
        self.address = f"postgresql://{user}:{password}@127.0.0.1:{self.port}"
        command = [
            find_program("postgres"),
            "-D",
            data_directory,
            "-h",
            "127.0.0.1",
            "-p",
            self.port,
            "-k",
            "",
        ]
        super().__init__(
            command + ([] if durable else ["-F"]), self.directory / "log", self.port, **options
        )

    def is_ready(self):
        with psycopg.connect(f"{self.address}/postgres"):
            return True

    def create_database(self, name=None):
        name = name or f"test_{token_hex(4)}"
        with psycopg.connect(f"{self.address}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{self.address}/{name}"

    def crash_and_restart(self, downtime_seconds=0):
        self.stop(signal.SIGQUIT)  # no checkpoint, so it recovers from its write-ahead log
        time.sleep(downtime_seconds)
        self.start()

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.directory)


class Redis(Process):
    """A Redis server without persistence."""

    def __init__(self, directory, arguments=("--save", "")):
        self.port = find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        command = [find_program("redis-server"), *arguments, "--bind", "127.0.0.1"]
        super().__init__(
            [*command, "--port", self.port], Path(directory, "redis.log"), self.port, cwd=directory
        )

    def flush(self):
        with redis.Redis.from_url(self.url) as connection:
            connection.flushall()


class S3(Process):
    """SeaweedFS, on loopback only and with its telemetry off."""

    stop_signal = signal.SIGKILL

    def __init__(self, directory):
        port = find_free_port()
        secret = token_hex()
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": secret,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        credentials = [{"accessKey": "test", "secretKey": secret}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
        Path(directory, "s3.json").write_text(json.dumps({"identities": [identity]}))
        command = [find_program("weed"), "server", f"-dir={directory}", "-master.telemetry=false"]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.peers=none", "-volume.max=100"]
        command += ["-s3", "-s3.ip.bind=127.0.0.1", "-s3.config=s3.json", f"-s3.port={port}"]
        command += ["-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64"]
        command += [f"-{part}.localSocket={part}.sock" for part in ("filer", "s3")]
        command += [f"-{part}.port={find_free_port()}" for part in ("master", "volume", "filer")]
        self._grpc_ports = {part: find_free_port() for part in ("master", "volume", "filer", "s3")}
        command += [f"-{part}.port.grpc={port}" for part, port in self._grpc_ports.items()]
        super().__init__(
            command, Path(directory, "weed.log"), cwd=directory, env=build_environment()
        )

    def is_ready(self):
        return httpx.get(self.variables["AWS_ENDPOINT_URL"] + "/healthz").is_success

    def __exit__(self, *_):
        self.stop()
        for part, port in self._grpc_ports.items():
            Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink(missing_ok=True)


class Api(Process):
    """`netlathe serve`. If `variables` sets no broker, it also runs the jobs."""

    def __init__(self, home, **variables):
        Path(home).mkdir(parents=True, exist_ok=True)
        port = find_free_port()
        self.url = f"http://127.0.0.1:{port}"
        variables = {"NETLATHE_HOME": home, "NETLATHE_API_KEY": ADMIN_KEY} | variables
        command = [*NETLATHE_COMMAND, "serve", "--port", port]
        super().__init__(command, Path(home, "api.log"), port, env=build_environment(**variables))

    def is_ready(self):
        return httpx.get(f"{self.url}/healthz").is_success

    def create_client(self, key=ADMIN_KEY):
        return Client(self.url, key, retry_seconds=60)


class Worker(Process):
    """`netlathe worker` with one slot, pinned to one core to simulate a separate host."""

    def __init__(self, home, core, **variables):
        Path(home).mkdir(parents=True, exist_ok=True)
        self.name = None
        self._start_count = 0
        cores = sorted(os.sched_getaffinity(0))
        super().__init__(
            ["taskset", "-c", cores[core % len(cores)], *NETLATHE_COMMAND, "worker"],
            Path(home, "worker.log"),
            env=build_environment(NETLATHE_HOME=home, CUDA_VISIBLE_DEVICES="", **variables),
        )

    def is_ready(self):
        lines = [line for line in self.log.read_text().splitlines() if "is ready, with" in line]
        if len(lines) == self._start_count:
            return False
        self.name = json.loads(lines[-1])["message"].split()[1]
        self._start_count = len(lines)
        return True
