"""The overhead of the command line and the HTTP API.

python -m benchmarks.interface_overhead [commands] [job] [images]

commands: each client command against `python -c "import httpx, typer"`.
job, images: one job of fixed epochs against `netlathe.refine`, on digits and on 100,000 files.
The library call is also timed on 10,000 files.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import httpx

from benchmarks.worker_scaling import add_fixed_plans
from netlathe.errors import InputError
from netlathe_service.orchestration.backend import Backend
from netlathe_service.schemas import JobRequest
from netlathe_service.settings import Settings
from netlathe_service.store.keys import ADMIN
from support.processes import ADMIN_KEY, NETLATHE_COMMAND, Api, build_environment, serve_in_thread
from support.synthetic_datasets import write_brightness_dataset
from support.tiny_models import IMAGE_SIZE, create_tiny_job

ROUND_COUNT = 3
IMAGE_COUNT = 100_000
CLASS_COUNT = 10
LIBRARY_SCRIPT = """
import json, resource, sys, time
import netlathe.pipeline.local, netlathe.pipeline.runner
netlathe.pipeline.runner.warm_up()
start_time = time.perf_counter()
netlathe.refine(out=sys.argv[2], **json.load(open(sys.argv[1])))
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10)
"""


def run_command(command: list, home: Path) -> tuple[float, str]:
    """Run `command` with NETLATHE_HOME set to `home`, and return its seconds and stdout."""
    environment = build_environment(NETLATHE_API_KEY=ADMIN_KEY, NETLATHE_HOME=home)
    start_time = time.perf_counter()
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return time.perf_counter() - start_time, process.stdout


def write_job_file(job: dict, directory: Path) -> Path:
    path = directory / "job.json"
    path.write_text(json.dumps(job))
    return path


def read_step_seconds(result_directory: Path) -> float:
    return json.loads((result_directory / "report.json").read_bytes())["seconds"]


def time_client_commands(home: Path) -> None:
    """Time each command, locally and with --server. `home` holds exactly one, finished job."""
    _, stdout = run_command([*NETLATHE_COMMAND, "jobs", "--json"], home)
    [finished_job] = json.loads(stdout)
    backend = Backend(Settings(home=home, api_key=ADMIN_KEY))
    request = JobRequest(model="timm:resnet18", dataset="sample:digits")
    queued_id = backend.submit_request(ADMIN, request)
    arguments_by_name = {
        "jobs": ["jobs"],
        "show": ["show", finished_job["id"]],
        "cancel": ["cancel", queued_id],
        "keys list": ["keys", "list"],
        "download": ["download", finished_job["id"], "--out", home / "downloaded"],
    }
    with serve_in_thread(backend) as url:
        commands = {"reference": [sys.executable, "-c", "import httpx, typer"]}
        commands["--help"] = [*NETLATHE_COMMAND, "--help"]
        for name, arguments in arguments_by_name.items():
            commands[name] = [*NETLATHE_COMMAND, *arguments]
            commands[f"{name} --server"] = [*NETLATHE_COMMAND, *arguments, "--server", url]
        samples_by_name = defaultdict(list)
        for _ in range(ROUND_COUNT):
            for name, command in commands.items():
                samples_by_name[name].append(run_command(command, home)[0])
    reference_seconds = statistics.median(samples_by_name.pop("reference"))
    print(f"import httpx, typer: {reference_seconds * 1000:.0f} ms")
    for name, samples in samples_by_name.items():
        seconds = statistics.median(samples)
        print(f"netlathe {name}: {seconds * 1000:.0f} ms, {seconds / reference_seconds:.2f}x")


def time_http_job(job: dict, directory: Path, upload_inputs: bool) -> float:
    """Return the seconds from the request to the downloaded result, on a new, ready server."""
    data_roots = "" if upload_inputs else f"{job['model']},{job['dataset']}"
    result_directory = directory / "result"
    with (
        Api(directory / "server", NETLATHE_DATA_ROOTS=data_roots) as server,
        server.create_client() as client,
    ):
        with suppress(InputError):  # returns once the worker has imported torch
            client.inspect(__file__, __file__)
        start_time = time.perf_counter()
        if upload_inputs:
            job_id = client.submit(**job).id
        else:
            headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
            job_id = httpx.post(f"{server.url}/api/v1/jobs", json=job, headers=headers).json()["id"]
        submit_seconds = time.perf_counter() - start_time
        finished_job = client.wait(job_id, lambda job, events: None)
        assert finished_job.state == "succeeded", finished_job.error
        client.download(job_id, result_directory)
        seconds = time.perf_counter() - start_time
    step_seconds = read_step_seconds(result_directory)
    print(f"  (submitting {submit_seconds:.1f} s; steps {step_seconds:.1f} s)")
    return seconds


def time_library_job(job: dict, directory: Path) -> tuple[float, float]:
    """Return the seconds of a whole script, and of its call of `netlathe.refine`."""
    job_path = write_job_file(job, directory)
    command = [sys.executable, "-c", LIBRARY_SCRIPT, job_path, directory / "library-result"]
    script_seconds, stdout = run_command(command, directory)
    call_seconds, peak_mib = map(float, stdout.split())
    print(
        f"A script: {script_seconds:.1f} s, of which the call {call_seconds:.1f} s; "
        f"peak memory {peak_mib:.0f} MiB"
    )
    return script_seconds, call_seconds


def time_cli_job(job: dict, directory: Path) -> float:
    """Return the seconds of `netlathe refine`, whose home is `cli` and whose output is `result`."""
    options = ["--spec", write_job_file(job, directory), "--out", directory / "result"]
    return run_command([*NETLATHE_COMMAND, "refine", *options], directory / "cli")[0]


def compare_interfaces(job: dict, directory: Path) -> None:
    """Time `job` through each interface, with a separate home so that every cache is cold."""
    script_seconds, call_seconds = time_library_job(job, directory)
    seconds = time_cli_job(job, directory)
    print(f"netlathe refine: {seconds:.1f} s, {seconds / script_seconds:.2f}x the script")
    print(f"  (steps {read_step_seconds(directory / 'result'):.1f} s)")
    input_modes = ["upload"]
    if Path(job["dataset"]).is_dir():
        input_modes.append("data root")
    for mode in input_modes:
        (directory / mode).mkdir()
        seconds = time_http_job(job, directory / mode, upload_inputs=mode == "upload")
        print(f"HTTP, {mode}: {seconds:.1f} s, {seconds / call_seconds:.2f}x the call")


def make_fixed_length_job(job: dict, candidate_count: int, epochs: float) -> dict:
    """Return `job` with settings under which its computation does not depend on elapsed time."""
    job = add_fixed_plans(job, candidate_count, epochs)
    training = {"baseline": job["plans"][0]["recipe"], "augmentation": [], "teacher_views": 2000}
    return job | {"training": job["training"] | training, "budget": {"minutes": 30}}


def benchmark_image_files(tiny_job: dict, root: Path) -> None:
    for image_count in (IMAGE_COUNT // 10, IMAGE_COUNT):
        print(f"With {image_count:,} image files:")
        directory = root / str(image_count)
        dataset = write_brightness_dataset(
            directory / "images", image_count, CLASS_COUNT, IMAGE_SIZE
        )
        os.sync()  # otherwise the first measurement would include the write-back
        job = make_fixed_length_job(tiny_job | {"dataset": str(dataset)}, 1, epochs=0.5)
        if image_count == IMAGE_COUNT:
            compare_interfaces(job, directory)
        else:
            time_library_job(job, directory)


def main(parts: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch_directory:
        tiny_job = create_tiny_job(scratch_directory)
        digits_directory = Path(scratch_directory, "small")
        digits_directory.mkdir()
        if "job" in parts:
            compare_interfaces(make_fixed_length_job(tiny_job, 3, epochs=45), digits_directory)
        if "commands" in parts:
            if "job" not in parts:
                time_cli_job(tiny_job, digits_directory)  # creates the job to show and download
            time_client_commands(digits_directory / "cli")
        if "images" in parts:
            benchmark_image_files(tiny_job, Path(scratch_directory))


if __name__ == "__main__":
    main(sys.argv[1:] or ["job", "commands", "images"])
