"""Run one step of a job, from artifacts to artifacts. The library and the worker both call this."""

import ctypes
import platform
import shutil
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module

import torch

from netlathe.context import StepContext
from netlathe.errors import CandidateError, InputError
from netlathe.pipeline.artifacts import ArtifactStore
from netlathe.pipeline.runtime import StepRuntime, select_device
from netlathe.pipeline.step_types import Step, StepKind, StepResult
from netlathe.pipeline.steps.analyse import analyze_baseline
from netlathe.pipeline.steps.candidate import train_candidate
from netlathe.pipeline.steps.export import export_candidate
from netlathe.pipeline.steps.finalise import finalize_job
from netlathe.pipeline.steps.options import try_options
from netlathe.pipeline.steps.plan import plan_round
from netlathe.pipeline.steps.prepare import prepare_job
from netlathe.progress import Deadline, ProgressReporter
from netlathe.search.state import SearchState
from netlathe.spec import JobSpec

MAX_OOM_RETRIES = 5

_STEP_FUNCTIONS: dict[StepKind, Callable[[JobSpec, SearchState, Step, StepRuntime], StepResult]] = {
    "prepare": prepare_job,
    "analyse": analyze_baseline,
    "options": try_options,
    "plan": plan_round,
    "candidate": train_candidate,
    "export": export_candidate,
    "finalise": finalize_job,
}


def warm_up() -> None:
    """Do a process's one-time work, so that no step's time includes it."""
    for module in ("timm", "torch.export", "onnxscript"):
        import_module(module)
    keep_freed_memory()


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, to be faulted in again."""
    if platform.libc_ver()[0] == "glibc":
        for option in (-1, -3):  # M_TRIM_THRESHOLD, M_MMAP_THRESHOLD
            ctypes.CDLL(None).mallopt(option, 2**30)


def run_step(
    spec: JobSpec, state: SearchState, step: Step, artifacts: ArtifactStore, context: StepContext
) -> StepResult:
    """Run a step into an empty output directory. If memory runs out, retry with half the batch."""
    # These steps use a GPU only to time the cuda target, which selects its own device.
    is_cpu_step = step.kind in ("export", "finalise") or not step.needs_accelerator
    device = torch.device("cpu") if is_cpu_step else select_device(spec)
    reporter = ProgressReporter(context)
    runtime = StepRuntime(artifacts, Deadline(step.seconds), reporter, device)
    while True:
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                torch.manual_seed(spec.seed)
                result = _STEP_FUNCTIONS[step.kind](spec, state, step, runtime)
        except CandidateError as error:
            if step.plan is None:
                raise InputError(f"the baseline failed: {error}") from error
            result = StepResult(step=step, error=str(error))
        except (MemoryError, RuntimeError) as error:
            retry_count = reporter.context.oom_retry_count
            if not _is_out_of_memory(error) or retry_count >= MAX_OOM_RETRIES:
                raise
            reporter.log_message("Out of memory: trying again with half the batch.")
            reporter.context = replace(reporter.context, oom_retry_count=retry_count + 1)
            shutil.rmtree(artifacts.output_directory)
            artifacts.output_directory.mkdir()
            continue
        result.seconds = runtime.deadline.elapsed_seconds + reporter.resumed_seconds
        result.notes = list(dict.fromkeys(reporter.notes))
        return result


def _is_out_of_memory(error: Exception) -> bool:
    # PyTorch's CPU allocator raises a plain RuntimeError.
    is_cpu_error = "DefaultCPUAllocator" in str(error)
    return is_cpu_error or isinstance(error, MemoryError | torch.OutOfMemoryError)
