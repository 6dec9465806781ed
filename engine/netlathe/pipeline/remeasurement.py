"""Measure a finished job's latencies again on another machine. Imports no torch."""

from pathlib import Path

from netlathe.errors import InputError
from netlathe.latency.device import MAX_TIMING_ROUNDS, TIMING_SECONDS, read_json_file
from netlathe.latency.meters import create_latency_meter, measure_target_metrics
from netlathe.report import FORMAT_VERSION, Report
from netlathe.search.frontier import explain_unmet_goal, is_on_frontier
from netlathe.search.goal_status import build_verdict_fields
from netlathe.spec import Goal
from netlathe.target import Target


def read_result_report(result_directory: Path) -> Report:
    """Return the `report.json` of a result directory. Raise InputError if it is unreadable."""
    hint = "give a job's result directory, or a model.onnx"
    report = read_json_file(Report, result_directory / "report.json", hint)
    if report.format_version > FORMAT_VERSION:
        raise InputError(
            f"{result_directory} has format_version={report.format_version}, above the supported "
            f"{FORMAT_VERSION}: upgrade netlathe"
        )
    return report


def remeasure_report(report: Report, result_directory: Path, target: Target) -> Report:
    """Return the report with this machine's latencies, Pareto frontier and recommendation."""
    goal = report.spec.goal or Goal()
    onnx_paths = [result_directory / model.onnx for model in report.models]
    metrics = measure_target_metrics(onnx_paths, target, MAX_TIMING_ROUNDS, TIMING_SECONDS)
    models = [
        model.model_copy(update=model_metrics)
        for model, model_metrics in zip(report.models, metrics, strict=True)
    ]
    models = [
        model.model_copy(update={"on_frontier": is_on_frontier(model, models)}) for model in models
    ]

    previous_best = next(model for model in report.models if model.name == report.recommended)
    # Reports of release 0.1.0 have the explanation of an unmet goal among their notes.
    stale_note = explain_unmet_goal(previous_best, report.baseline, goal)
    notes = [note for note in report.notes if note != stale_note]
    notes.append(
        f"Timed again after the job, which chose {previous_best.name} by: {report.hardware}."
    )
    changes = {
        "spec": report.spec.model_copy(update={"target": target}),
        "hardware": create_latency_meter(target).hardware,
        "baseline": models[0],
        "candidates": models[1:],
        **build_verdict_fields(models, goal, report.labels),
        "notes": notes,
    }
    return report.model_copy(update=changes)
