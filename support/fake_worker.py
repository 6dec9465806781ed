"""A fake worker with synthetic results, which tests the store and the API without torch."""

from netlathe.context import CurvePoint, Message, Progress
from netlathe.output.manifest import write_result_manifest
from netlathe.pipeline.step_types import STEP_RESULT_ADAPTER, build_search_state
from netlathe.plan import Plan
from netlathe.report import AnalysisReport, DataReport, ModelReport, Report
from netlathe.search.state import Trial
from netlathe_service.store import leases, transitions, workers

JOB = {
    "model": "timm:resnet18",
    "dataset": "sample:digits",
    "budget": {"candidates": 2},
    "operations": ["narrow"],
    "training": {"disturb_label": 0, "volterra": False, "stretch_split": False},
}
DATA = DataReport(labels=["a", "b"], counts={"train": [8, 8], "val": [2, 2]}, image_size=8)
ANALYSIS = AnalysisReport(separation=[], shown_labels=[0, 1])


def claim_step(backend, seconds=60, worker="fake-worker", queues=("cpu", "gpu")):
    return leases.claim_step(backend.db, worker, queues, seconds)


def _build_model_report(name, params):
    sizes = {"params": params, "macs": params, "file_bytes": 4, "latency_ms": params / 100}
    return ModelReport(name=name, onnx=f"{name}/model.onnx", val_score=0.9, **sizes)


def _write_model_file(backend, lease, model):
    file = backend.storage.get_local_path(lease.output_prefix) / model.onnx
    file.parent.mkdir(parents=True)
    file.write_text(f"weights of {model.name}")


def run_step(backend, lease):
    """Complete a claimed step."""
    inputs = leases.start_attempt(backend.db, lease)
    step = inputs.step
    report = None
    fields = {}
    models = build_search_state(inputs.finished).models
    if step.kind == "prepare":
        fields = {"model": _build_model_report("baseline", 1000), "data": DATA, "metric": "top1"}
    elif step.kind == "analyse":
        fields = {"analysis": ANALYSIS}
    elif step.kind == "plan":
        fields = {"trials": [Trial(plan=Plan(name=f"{step.name}-{i}")) for i in range(step.count)]}
    elif step.kind == "export":
        fields = {"model": _build_model_report(step.plan.name, 1000 // (len(models) + 1))}
    elif step.kind == "finalise":
        final_models = [model.model_copy(update={"test_score": 0.8}) for model in models]
        report = Report(
            netlathe_version="0",
            spec=inputs.spec,
            metric="top1",
            labels=DATA.labels,
            recommended=final_models[-1].name,
            goal_met=len(final_models) > 1,
            baseline=final_models[0],
            candidates=final_models[1:],
            hardware="none",
            seconds=6,
            data=DATA,
            analysis=ANALYSIS,
        )
        for model in final_models:
            _write_model_file(backend, lease, model)
        (backend.storage.get_local_path(lease.output_prefix) / "report.json").write_text(
            report.model_dump_json()
        )
        write_result_manifest(backend.storage.get_local_path(lease.output_prefix))
    events = [Message(text=f"working on {step.name}"), Progress(phase="training", fraction=0.5)]
    result = STEP_RESULT_ADAPTER.validate_python({"step": step, "seconds": 1, **fields})
    if "model" in fields:
        _write_model_file(backend, lease, result.model)
    if step.kind in ("prepare", "candidate"):
        name = step.plan.name if step.plan else "baseline"
        events.append(CurvePoint(model=name, epoch=1, loss=0.5, learning_rate=0.1))
    leases.renew_lease(backend.db, lease, 60, 1, events)
    # A live worker with two slots, so that a round has two candidates.
    worker_name = f"for {lease.job} {step.name}"
    workers.record_heartbeat(backend.db, worker_name, ["cpu", "gpu"], ["cpu", "cpu"], 60)
    transitions.complete_step(backend.db, lease, result, report)
    workers.deregister_worker(backend.db, worker_name)


def run_ready_steps(backend, max_count=1000):
    """Claim and complete ready steps until there are none."""
    for _ in range(max_count):
        if not (lease := claim_step(backend)):
            return
        run_step(backend, lease)
