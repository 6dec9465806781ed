"""`netlathe measure`: runs on the target device, and needs no torch, database or server."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from netlathe_service.cli.errors import EXIT_GOAL_NOT_MET
from netlathe_service.cli.options import Json

if TYPE_CHECKING:
    from netlathe.report import Report
    from netlathe.target import Target


def measure_latency(
    path: Annotated[
        Path, typer.Argument(help="A job's result directory, or one model.onnx or its directory.")
    ],
    costs: Annotated[
        Path | None, typer.Option(help="Also write this machine's cost table, for refine --costs.")
    ] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, max=256, help="Default: the job's, or 1.")
    ] = None,
    batch: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Default: the job's, or 1.")
    ] = None,
    name: Annotated[
        str, typer.Option(help="For a result, write report-NAME.json and report-NAME.html.")
    ] = "measured",
    as_json: Json = False,
) -> None:
    """Time a result or a model on this machine, with ONNX Runtime alone."""
    from netlathe.errors import InputError
    from netlathe.pipeline.remeasurement import read_result_report
    from netlathe.target import Target

    if Path(name).name != name:
        raise InputError(
            f"--name {name!r} becomes part of a file name: use no path separator, as in pi5"
        )
    onnx_path = path / "model.onnx" if path.is_dir() else path
    report = read_result_report(path) if path.is_dir() and not onnx_path.exists() else None
    job_target = report.spec.target if report else Target()
    target = Target(threads=threads or job_target.threads, batch=batch or job_target.batch)
    if costs:
        _write_cost_table(path / report.baseline.onnx if report else onnx_path, target, costs)
    if report:
        _time_result(report, path, target, f"report-{name}", as_json)
    else:
        _time_model(onnx_path, target, as_json)


def _write_cost_table(onnx_path: Path, target: "Target", output_path: Path) -> None:
    from netlathe.errors import InputError
    from netlathe.latency.device import measure_cost_table
    from netlathe.output.single_file import check_output_file, write_output_file
    from netlathe_service.cli import display

    if not output_path.parent.is_dir():
        raise InputError(f"--costs {output_path}: give a new file in a directory that exists")
    check_output_file(output_path, _is_cost_table)
    with display.create_progress() as progress:
        task = progress.add_task("timing layers", total=1, detail="")
        table = measure_cost_table(
            onnx_path, target, lambda fraction: progress.update(task, completed=fraction)
        )
    write_output_file(output_path, table.model_dump_json().encode(), _is_cost_table)
    display.print_diagnostic(f"Cost table: {output_path}")


def _is_cost_table(path: Path) -> bool:
    from netlathe.errors import InputError
    from netlathe.latency.device import read_cost_table

    try:
        return bool(read_cost_table(path))
    except InputError:
        return False


def _time_result(
    report: "Report", directory: Path, target: "Target", stem: str, as_json: bool
) -> None:
    from netlathe.output.conflicts import check_user_files
    from netlathe.output.directory import stage_result
    from netlathe.output.integrity import find_unmodified_files
    from netlathe.pipeline.remeasurement import remeasure_report
    from netlathe_service.cli.reports import print_report
    from netlathe_service.rendering.report_page import render_report

    json_name, html_name = f"{stem}.json", f"{stem}.html"
    check_user_files(directory, (json_name, html_name), find_unmodified_files(directory))
    report = remeasure_report(report, directory, target)
    with stage_result(directory, is_addition=True) as staging_directory:
        staging_directory.mkdir()
        (staging_directory / json_name).write_text(
            report.model_dump_json(indent=1), encoding="utf-8"
        )
        (staging_directory / html_name).write_text(
            render_report(report, directory), encoding="utf-8"
        )
    if as_json:
        print(report.model_dump_json(indent=2))
    else:
        print_report(report, directory, html_name)
    raise typer.Exit(EXIT_GOAL_NOT_MET if report.spec.goal and not report.goal_met else 0)


def _time_model(onnx_path: Path, target: "Target", as_json: bool) -> None:
    from netlathe.latency.device import MAX_TIMING_ROUNDS, TIMING_SECONDS
    from netlathe.latency.meters import create_latency_meter, measure_target_metrics
    from netlathe_service.cli.display import print_output
    from netlathe_service.formatting import format_bytes, format_latency

    [measurement] = measure_target_metrics([onnx_path], target, MAX_TIMING_ROUNDS, TIMING_SECONDS)
    hardware = create_latency_meter(target).hardware
    if as_json:
        print(json.dumps(measurement | {"hardware": hardware}, indent=2))
    else:
        memory = format_bytes(measurement["peak_activation_bytes"])
        print_output(
            f"{format_latency(measurement['latency_ms'])}, and {memory} of activations at the peak"
        )
        print_output(f"Latency: {hardware}", "dim")
