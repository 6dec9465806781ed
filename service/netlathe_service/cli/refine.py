"""`netlathe refine`: one job, from submission to its result directory."""

from pathlib import Path
from typing import Annotated

import typer

from netlathe_service.cli import options
from netlathe_service.cli.options import create_option

TARGET_PANEL = "Latency target"
SEARCH_PANEL = "Search"
TRAINING_PANEL = "Training"
SWITCH_METAVAR = "auto|on|off"


def refine_model(
    model: options.Model = None,
    dataset: options.Dataset = None,
    output_directory: options.OutputDirectory = Path("result"),
    minutes: Annotated[float | None, typer.Option(help="The time budget. Default: 10.")] = None,
    candidates: Annotated[
        int | None, typer.Option(help="The number of candidates. Default: by --minutes.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Default: 0.")] = None,
    spec: options.Spec = None,
    name: Annotated[str | None, typer.Option(help="The job's display name.")] = None,
    priority: options.Priority = None,
    server: options.Server = None,
    as_json: options.Json = False,
    holdout_dataset: options.HoldoutDataset = None,
    assume_no_train_overlap: options.AssumeNoTrainOverlap = False,
    arch: options.Arch = None,
    image_size: options.ImageSize = None,
    mean: options.Mean = None,
    std: options.Std = None,
    task: options.Task = None,
    metric: options.Metric = None,
    group_by: options.GroupBy = None,
    label_column: options.LabelColumn = None,
    ignore_index: options.IgnoreIndex = None,
    fence: options.Fence = None,
    minimize: options.Minimize = None,
    max_accuracy_drop: options.MaxAccuracyDrop = None,
    maximize: options.Maximize = None,
    max_latency_ms: options.MaxLatencyMs = None,
    max_params: options.MaxParams = None,
    max_macs: options.MaxMacs = None,
    min_recall: options.MinRecall = None,
    min_precision: options.MinPrecision = None,
    runtime: Annotated[
        str | None, create_option(TARGET_PANEL, "onnxruntime (default) or cuda.")
    ] = None,
    threads: Annotated[
        int | None, create_option(TARGET_PANEL, "ONNX Runtime's thread count. Default: 1.")
    ] = None,
    batch: Annotated[
        int | None, create_option(TARGET_PANEL, "The inference batch size. Default: 1.")
    ] = None,
    costs: Annotated[
        Path | None,
        create_option(TARGET_PANEL, "Another device's cost table, from netlathe measure."),
    ] = None,
    strategy: Annotated[
        str | None, create_option(SEARCH_PANEL, "search (default) or separation.")
    ] = None,
    operations: Annotated[
        str | None,
        create_option(
            SEARCH_PANEL,
            "The allowed operations: narrow (channel pruning), stretch (widening), split (grouped "
            "convolution), drop, invert, volterra, resize, quantize. Default: all.",
            "A,B",
        ),
    ] = None,
    compare_with: Annotated[
        str | None,
        create_option(
            SEARCH_PANEL, "Pretrained models to add to the Pareto frontier, by hub name.", "A,B"
        ),
    ] = None,
    stretch_split: Annotated[
        str | None,
        create_option(SEARCH_PANEL, "The paper's plan. auto keeps it if it helps.", SWITCH_METAVAR),
    ] = None,
    volterra: Annotated[
        str | None,
        create_option(SEARCH_PANEL, "A Volterra stem. auto keeps it if it helps.", SWITCH_METAVAR),
    ] = None,
    disturb_label: Annotated[
        str | None,
        create_option(
            TRAINING_PANEL, "The DisturbLabel rate. on is 0.1.", f"{SWITCH_METAVAR}|RATE"
        ),
    ] = None,
    augmentation: Annotated[
        str | None,
        create_option(
            TRAINING_PANEL, "auto, none, or some of mirror,flip,transpose,shift,zoom.", "A,B"
        ),
    ] = None,
    max_epochs: Annotated[
        int | None, create_option(TRAINING_PANEL, "The epoch limit, even if budget remains.")
    ] = None,
    epochs: Annotated[
        float | None,
        create_option(TRAINING_PANEL, "A fixed epoch count for each plan and a control."),
    ] = None,
    seeds: Annotated[
        int | None, create_option(TRAINING_PANEL, "With --epochs: runs of each plan.")
    ] = None,
    device: Annotated[
        str | None, create_option(TRAINING_PANEL, "auto (default), cpu or cuda.")
    ] = None,
) -> None:
    """Refine a model for a dataset. After Ctrl-C, the same command resumes."""
    from netlathe_service.cli.job_runner import run_job

    cost_table = None
    if costs:
        from netlathe.latency.device import read_cost_table

        cost_table = read_cost_table(costs).model_dump(mode="json")
    overrides = {
        "model": model,
        "dataset": dataset,
        "holdout_dataset": holdout_dataset,
        "assume_no_train_overlap": assume_no_train_overlap or None,
        "budget.minutes": minutes,
        "budget.candidates": candidates,
        "seed": seed,
        "name": name,
        "priority": priority,
        "arch": arch,
        "image_size": image_size,
        "preprocessing.mean": mean,
        "preprocessing.std": std,
        "task": task,
        "metric": metric,
        "group_by": group_by,
        "label_column": label_column,
        "ignore_index": ignore_index,
        "fence": fence,
        "goal.minimize": minimize,
        "goal.max_accuracy_drop": max_accuracy_drop,
        "goal.maximize": maximize,
        "goal.max_latency_ms": max_latency_ms,
        "goal.max_params": max_params,
        "goal.max_macs": max_macs,
        "goal.min_recall": options.join_repeated_option(min_recall),
        "goal.min_precision": options.join_repeated_option(min_precision),
        "target.runtime": runtime,
        "target.threads": threads,
        "target.batch": batch,
        "target.costs": cost_table,
        "strategy": strategy,
        "operations": operations,
        "compare_with": compare_with,
        "training.stretch_split": stretch_split,
        "training.volterra": volterra,
        "training.disturb_label": disturb_label,
        "training.augmentation": augmentation,
        "training.max_epochs": max_epochs,
        "recipe.epochs": epochs,
        "seeds": seeds,
        "device": device,
    }
    run_job(options.build_job_fields(spec, overrides), output_directory, server, as_json)
