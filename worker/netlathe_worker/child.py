"""The child process that runs steps. It is reused between steps, and has no credentials."""

import errno
import gc
import json
import os
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from pathlib import Path
from queue import SimpleQueue

from pydantic import BaseModel

from netlathe.context import StepContext
from netlathe.errors import InputError, Interrupted
from netlathe.pipeline.step_types import build_search_state
from netlathe_worker.protocol import (
    STOP_COMMAND,
    ChildReady,
    StepFailed,
    StepRequest,
    StepSucceeded,
)

MIN_FREE_BYTES = 2**20


def _serialize_json(value: object) -> str:
    # A file name may contain bytes that are not valid UTF-8.
    return json.dumps(value, ensure_ascii=False).encode(errors="replace").decode()


class Channel:
    """Reads requests from standard input, and writes replies to the original standard output."""

    def __init__(self) -> None:
        self.requests: SimpleQueue[StepRequest] = SimpleQueue()
        self.stop_event = threading.Event()
        self.path_aliases: dict[str, str] = {}
        self._replies = os.fdopen(os.dup(1), "w", encoding="utf-8")
        self._lock = threading.Lock()
        os.dup2(2, 1)  # a library's print() must not corrupt the replies

    def read_requests(self) -> None:
        """Queue requests and handle stop commands, and exit when standard input is closed."""
        try:
            for line in sys.stdin.buffer:
                if line.strip() == STOP_COMMAND.encode():
                    self.stop_event.set()
                else:
                    self.stop_event.clear()
                    self.requests.put(StepRequest.model_validate_json(line))
        finally:
            os._exit(0)  # the worker has closed the pipe

    def send_reply(self, reply: BaseModel) -> None:
        """Write one reply, with the server's paths replaced by their aliases."""
        line = _serialize_json(reply.model_dump())
        for path, alias in self.path_aliases.items():
            line = line.replace(_serialize_json(path)[1:-1], _serialize_json(alias)[1:-1])
        with self._lock:
            print(line, file=self._replies, flush=True)


def is_disk_full(error: BaseException | str, *directories: Path) -> bool:
    """Return True if `error` is ENOSPC, or one of `directories` has almost no free space.

    Libraries wrap ENOSPC in their own exceptions, and a memory-mapped file raises SIGBUS.
    """
    if os.strerror(errno.ENOSPC) in str(error):
        return True
    existing_directories = filter(Path.exists, directories)
    return any(shutil.disk_usage(path).free < MIN_FREE_BYTES for path in existing_directories)


def _execute_request(request: StepRequest, context: StepContext) -> StepSucceeded:
    from netlathe.export.prediction import predict_images
    from netlathe.pipeline import inspection, runner
    from netlathe.pipeline.artifacts import ArtifactStore

    spec, inputs = request.spec, request.inputs
    if request.step == "inspect":
        return StepSucceeded(
            inspection=inspection.inspect_job(spec, request.output_directory, context)
        )
    if request.step == "predict":
        [prediction] = predict_images(
            inputs["onnx"], [inputs["image"]], request.limits, request.output_directory
        )
        return StepSucceeded(prediction=prediction)
    artifacts = ArtifactStore(inputs, request.output_directory)
    state = build_search_state(request.finished)
    return StepSucceeded(result=runner.run_step(spec, state, request.step, artifacts, context))


def handle_request(request: StepRequest, channel: Channel) -> StepSucceeded | StepFailed:
    """Run one request, and return its result or the classified failure."""
    # The worker removes this directory after the attempt, also if this process is killed.
    tempfile.tempdir = os.environ["TMPDIR"] = str(request.temporary_directory)
    context = StepContext(
        job_id=request.job_id,
        cache_directory=request.cache_directory,
        cache_bytes=request.cache_bytes,
        checkpoint_path=request.checkpoint_path,
        checkpoint_seconds=request.checkpoint_seconds,
        oom_retry_count=request.oom_retry_count,
        limits=request.limits,
        emit=channel.send_reply,
        should_stop=channel.stop_event.is_set,
    )
    try:
        return _execute_request(request, context)
    except Interrupted:
        return StepFailed(cause="interrupted", reason="the worker stopped the step")
    except Exception as error:
        if is_disk_full(error, request.output_directory, request.cache_directory):
            return StepFailed(cause="disk_full", reason=str(error))
        if isinstance(error, InputError):
            return StepFailed(cause="bad_input", reason=str(error))
        traceback.print_exc()
        return StepFailed(cause="crash", reason=f"{type(error).__name__}: {error}"[:2000])


def main(cores: list[int]) -> None:
    """Pin the process to `cores`, import torch, and run requests until the worker exits."""
    # Ctrl-C and service managers signal every process; the worker decides how this one stops.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)  # before torch starts the threads that inherit it
    channel = Channel()
    gc.disable()  # collections during the import of torch are slow and free nothing
    from netlathe.pipeline.runner import warm_up

    warm_up()
    gc.freeze()
    gc.enable()
    # Not sooner: on Windows, loading a DLL waits for a thread that is reading standard input.
    threading.Thread(target=channel.read_requests, daemon=True).start()
    channel.send_reply(ChildReady())
    while True:
        request = channel.requests.get()
        channel.path_aliases = request.path_aliases
        channel.send_reply(handle_request(request, channel))


if __name__ == "__main__":
    main([int(core) for core in sys.argv[1:]])
