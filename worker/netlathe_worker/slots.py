"""Divide a host into slots: one per GPU, or a partition of the CPU cores."""

import os
import subprocess
from dataclasses import dataclass

import psutil
from celery.utils.sysinfo import cpu_budget

from netlathe.errors import InputError


@dataclass(frozen=True)
class Slot:
    """The resources of one running step. Slots share no core, so that latencies are accurate."""

    cores: tuple[int, ...]
    threads: int
    gpu: str | None = None

    @property
    def label(self) -> str:
        """The slot's GPU or cores as text, such as `cuda:0` or `cpu:0,1`."""
        return f"cuda:{self.gpu}" if self.gpu else f"cpu:{','.join(map(str, self.cores))}"


def list_visible_gpus() -> list[str]:
    """Return the IDs of the GPUs that this process may use."""
    if (visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu.strip() for gpu in visible_devices.split(",") if gpu.strip() not in ("", "-1")]
    try:
        command = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).split()
    except (OSError, subprocess.CalledProcessError):
        return []


def partition_slots(
    cores: list[int], thread_count: int, gpus: list[str], slot_count: int | None
) -> list[Slot]:
    """Return `slot_count` slots: by default one per GPU, or one with all cores."""
    slot_count = slot_count or len(gpus) or 1
    if gpus and slot_count > len(gpus):
        raise InputError(
            f"--slots={slot_count} exceeds the {len(gpus)} visible GPUs. Reduce --slots."
        )
    if slot_count > len(cores):
        raise InputError(
            f"--slots={slot_count} exceeds the {len(cores)} CPU cores. Reduce --slots."
        )
    # Strided, because Linux lists the second hyperthread of each core in the second half.
    return [
        Slot(
            tuple(cores[index::slot_count]),
            max(thread_count // slot_count, 1),
            gpus[index] if gpus else None,
        )
        for index in range(slot_count)
    ]


def detect_slots(slot_count: int | None = None) -> list[Slot]:
    """Return the slots for this host's available cores and GPUs."""
    logical_core_count = psutil.cpu_count() or 1
    allowed_cores = (
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(logical_core_count)
    )
    thread_count = min(cpu_budget().count, psutil.cpu_count(logical=False) or logical_core_count)
    return partition_slots(sorted(allowed_cores), thread_count, list_visible_gpus(), slot_count)
