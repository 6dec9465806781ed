"""One attempt of one step: stage its inputs, run it, publish its output and record its result."""

import logging

from netlathe.errors import InputError
from netlathe.output.layout import REPORT_JSON
from netlathe.report import Report
from netlathe_service.artifacts import layout
from netlathe_service.artifacts.storage import delete_path
from netlathe_service.artifacts.stored_results import REPORT_HTML
from netlathe_service.errors import LeaseLost
from netlathe_service.store import job_views, leases, recovery, transitions
from netlathe_worker import outputs, workspace
from netlathe_worker.heartbeat import Heartbeat
from netlathe_worker.outputs import FINAL_STEP, MissingInputs, OutputExists, StoredResult
from netlathe_worker.process import ChildProcess
from netlathe_worker.protocol import StepFailed, StepSucceeded
from netlathe_worker.supervisor import StepSupervisor, StopReason, WorkerContext

DISK_FULL_MESSAGE = (
    "the worker's disk is full: free some space under its NETLATHE_HOME or its storage, "
    "then retry the job"
)

logger = logging.getLogger(__name__)

AttemptResult = StepSucceeded | StepFailed | outputs.StorageMismatch


class Attempt:
    """The execution of a claimed step, under one lease."""

    def __init__(self, context: WorkerContext, lease: leases.Lease, child: ChildProcess) -> None:
        self._context = context
        self._lease = lease
        self._child = child
        self._backend = context.backend
        self._db = context.backend.db
        self._storage = context.backend.storage
        self._heartbeat = Heartbeat(self._db, lease, self._backend.settings.lease_seconds, child)
        self._supervisor = StepSupervisor(context, lease, child, self._heartbeat)
        self._report: Report | None = None
        # False for files that existed before this attempt, and for a job's complete result.
        self._may_remove_output = False

    def run_step(self) -> None:
        """Run the step, record its result in the database, and delete files that are obsolete."""
        backend, lease = self._backend, self._lease
        result: AttemptResult | None = None
        try:
            inputs = backend.run_with_retry(lambda: leases.start_attempt(self._db, lease))
            with self._heartbeat:
                result = self._execute_step(inputs)
                delete_path(workspace.get_temporary_directory(backend, lease))
                if isinstance(result, StepFailed) and self._may_remove_output:
                    # On a full disk, this frees the space that recording the failure needs.
                    delete_path(self._storage.get_local_path(lease.output_prefix))
            backend.run_with_retry(self._heartbeat.flush_events)
            backend.run_with_retry(lambda: self._record_result(result))
        except LeaseLost as error:
            logger.info(error, extra={"job": lease.job, "step": lease.step})
            # The commit may have succeeded although its acknowledgment was lost.
            if not leases.is_output_committed(self._db, lease):
                self._delete_output()
                return
        if isinstance(result, StoredResult):
            final_lease = leases.Lease(lease.job, FINAL_STEP, result.attempt)
            workspace.delete_intermediate_files(backend, final_lease)
        elif self._report:
            workspace.delete_intermediate_files(backend, lease)
        elif isinstance(result, StepSucceeded):
            workspace.delete_attempt_files(backend, lease)

    def _execute_step(self, inputs: leases.StepInputs) -> AttemptResult:
        try:
            if mismatch := outputs.find_storage_mismatch(self._storage, self._lease, inputs):
                return mismatch
            self._may_remove_output = True
            request = workspace.stage_request(self._backend, self._lease, inputs)
            reply = self._supervisor.run_request(request)
            if isinstance(reply, StepSucceeded) and not self._heartbeat.is_lease_lost:
                self._publish_output(inputs, reply)
            return reply
        except InputError as error:
            return StepFailed(cause="bad_input", reason=str(error))
        except Exception as error:
            logger.exception("Failed to fetch or store files", extra={"job": self._lease.job})
            self._child.kill()
            detail = getattr(error, "strerror", None) or type(error).__name__
            return self._supervisor.build_crash_reply(
                f"the step's files could not be fetched or stored ({detail})"
            )

    def _publish_output(self, inputs: leases.StepInputs, reply: StepSucceeded) -> None:
        if reply.result and reply.result.step.kind == FINAL_STEP:
            report = self._complete_result_directory()
            step_results = [*inputs.finished, reply.result]
            outputs.publish_output(self._storage, self._lease.output_prefix, step_results)
            self._report = report
            self._may_remove_output = False
        else:
            outputs.publish_output(self._storage, self._lease.output_prefix, [])

    def _complete_result_directory(self) -> Report:
        """Add report.html to the result, and return the report."""
        result_directory = self._storage.get_local_path(self._lease.output_prefix)
        try:
            self._context.write_report_html(self._backend, self._lease.job, result_directory)
        except Exception:  # not fatal: a download renders report.html if it is missing
            logger.exception("Failed to render report.html", extra={"job": self._lease.job})
            delete_path(result_directory / REPORT_HTML)
        return Report.model_validate_json((result_directory / REPORT_JSON).read_bytes())

    def _record_result(self, result: AttemptResult) -> None:
        db, lease = self._db, self._lease
        if isinstance(result, StoredResult):
            recovery.adopt_result(db, lease, result.attempt, result.step_results, result.report)
        elif isinstance(result, MissingInputs):
            recovery.roll_back_steps(db, lease, result.step_names)
        elif isinstance(result, OutputExists):
            transitions.requeue_step(
                db, lease, "found that this attempt's directory already exists"
            )
        elif isinstance(result, StepFailed):
            self._record_failure(result)
        elif result.result:
            transitions.complete_step(db, lease, result.result, self._report)
        else:
            transitions.complete_inference_request(db, lease, result.model_dump(mode="json"))

    def _record_failure(self, failure: StepFailed) -> None:
        db, lease = self._db, self._lease
        if failure.cause == "interrupted":
            if self._supervisor.stop_reason is StopReason.PREEMPTED:
                transitions.requeue_step(db, lease, "must run an inspection or a prediction first")
            else:
                transitions.requeue_step(db, lease, "is shutting down")
        elif failure.cause == "bad_input":
            transitions.fail_job(db, lease, failure.reason, bad_input=True)
        elif failure.cause == "disk_full":
            transitions.fail_job(db, lease, DISK_FULL_MESSAGE)
        else:
            max_crashes = self._backend.settings.max_crashes
            transitions.record_crash(
                db, lease, failure.reason, max_crashes, failure.cause == "out_of_memory"
            )

    def _delete_output(self) -> None:
        """Delete this attempt's output. Its checkpoint is kept while the job may still resume."""
        if not job_views.has_job(self._db, self._lease.job):
            self._storage.remove_files(layout.get_job_prefix(self._lease.job))
            self._backend.purge_host_files()
        elif self._may_remove_output:
            outputs.remove_output(self._storage, self._lease.output_prefix)
