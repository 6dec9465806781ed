"""Run and time ONNX files in ONNX Runtime on the CPU. Imports no torch."""

import os
import platform
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnxruntime as ort

from netlathe.errors import InputError
from netlathe.target import DEFAULT_TARGET, Target

RUNS_PER_ROUND = 3  # only the last is recorded: the others warm the CPU's caches
MIN_ROUNDS = 5
LOG_LEVEL_ERROR = 3


def create_session_options(threads: int = 1) -> ort.SessionOptions:
    """Return session options for inference in a process that also runs PyTorch."""
    options = _create_base_options(threads)
    # Spinning threads would take the cores from PyTorch between runs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def create_timing_options(threads: int) -> ort.SessionOptions:
    """Return session options for timing: threads spin between layers, but not between runs."""
    options = _create_base_options(threads)
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _create_base_options(threads: int) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = LOG_LEVEL_ERROR
    return options


def open_session(
    model: Path | bytes, options: ort.SessionOptions | None = None
) -> ort.InferenceSession:
    """Return a CPU inference session for an ONNX file or a serialized model."""
    return ort.InferenceSession(
        model, options or create_session_options(), ["CPUExecutionProvider"]
    )


def run_session(session: ort.InferenceSession, images: np.ndarray) -> list[np.ndarray]:
    """Return all of the model's outputs for a batch of images."""
    return session.run(None, {session.get_inputs()[0].name: images})


def measure_latencies_ms(
    models: Sequence[Path | bytes], max_rounds: int, seconds: float, target: Target = DEFAULT_TARGET
) -> list[float]:
    """Return each model's median latency for one batch, at the target's threads and batch size."""
    timers = []
    for model in models:
        session = open_session(model, create_timing_options(target.threads))
        image_input = session.get_inputs()[0]
        shape = (target.batch, *image_input.shape[1:])
        inputs = {image_input.name: np.random.default_rng(0).standard_normal(shape, np.float32)}
        timers.append(partial(time_call, partial(session.run, None, inputs)))
    return time_interleaved(timers, max_rounds, seconds)


def time_call(function: Callable[[], object]) -> float:
    """Return the duration of a call in seconds, excluding the time that its thread was preempted.

    Other processes preempt a slow model in every run and a fast one in almost none, so wall time
    inflates speedups on a busy machine. ONNX Runtime computes on the calling thread, which spins
    while it waits for the others.
    """
    cpu_start, wall_start = time.thread_time(), time.perf_counter()
    function()
    wall_seconds, cpu_seconds = time.perf_counter() - wall_start, time.thread_time() - cpu_start
    # A coarse CPU clock, such as the 16 ms one of Windows, reads zero for a short call.
    return min(wall_seconds, cpu_seconds or wall_seconds)


def time_interleaved(
    timers: Sequence[Callable[[], float]], max_rounds: int, seconds: float
) -> list[float]:
    """Return each timer's median in milliseconds. They alternate, so drift affects all equally."""
    rounds: list[list[float]] = []
    deadline = time.monotonic() + seconds
    while len(rounds) < max_rounds and (len(rounds) < MIN_ROUNDS or time.monotonic() < deadline):
        rounds.append([[timer() for _ in range(RUNS_PER_ROUND)][-1] for timer in timers])
    return (np.median(rounds, axis=0) * 1000).tolist()


def check_thread_count(threads: int) -> None:
    """Raise InputError if this process has fewer CPU cores than `threads`."""
    if hasattr(os, "sched_getaffinity"):
        core_count = len(os.sched_getaffinity(0))
    else:
        core_count = os.cpu_count() or 1
    if threads > core_count:
        raise InputError(
            f"target.threads: {threads} threads exceed the {core_count} available CPU cores. Set "
            f"--threads to at most {core_count}, or run `netlathe measure --costs` on the target "
            "device and pass that cost table to the job"
        )


def describe_hardware(target: Target = DEFAULT_TARGET) -> str:
    """Return a description of this machine's CPU, the runtime and the target's settings."""
    threads = "one thread" if target.threads == 1 else f"{target.threads} threads"
    return f"{_get_cpu_name()}, ONNX Runtime {ort.__version__}, batch {target.batch}, {threads}"


@cache
def _get_cpu_name() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    lines = cpuinfo_path.read_text().splitlines() if cpuinfo_path.exists() else []
    # An ARM board has only the "Model" line, which names the board.
    names = [line.partition(":")[2] for line in lines if line.startswith(("model name", "Model"))]
    name = names[0].strip() if names else platform.processor() or "unknown processor"
    return f"{name} ({platform.machine()})"
