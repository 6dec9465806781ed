"""`netlathe inspect` and `netlathe predict`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from netlathe_service.cli import options

# The fields of an inspection that have no meaning without a DATASET
DATASET_FIELDS = {"data", "metric", "samples", "source_score", "needs_holdout", "notes"}
DATASET_FIELDS |= {"scored_split", "scored_image_count", "available_image_count"}


def inspect_model(
    model: options.Model = None,
    dataset: options.Dataset = None,
    spec: options.Spec = None,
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
) -> None:
    """Show a model's layers and a dataset's classes and splits, without training."""
    from netlathe.errors import InputError
    from netlathe_service.cli import display, reports
    from netlathe_service.cli.connection import open_client

    overrides = {
        "model": model,
        "dataset": dataset,
        "arch": arch,
        "holdout_dataset": holdout_dataset,
        "assume_no_train_overlap": assume_no_train_overlap or None,
        "image_size": image_size,
        "ignore_index": ignore_index,
        "preprocessing.mean": mean,
        "preprocessing.std": std,
        "fence": fence,
        "task": task,
        "metric": metric,
        "group_by": group_by,
        "label_column": label_column,
    }
    fields = options.build_job_fields(spec, overrides)
    if "model" not in fields:
        raise InputError("give a MODEL, as in: timm:resnet18.a1_in1k")
    if fields.get("holdout_dataset") and "dataset" not in fields:
        raise InputError(
            f"holdout_dataset={fields['holdout_dataset']!r} needs a DATASET to train on: "
            "give one after MODEL"
        )
    with (
        open_client(server, needs_worker=True) as client,
        display.stderr_console.status("inspecting"),
    ):
        # Capturing a model needs images, and sample:digits needs no download.
        inspection = client.inspect(**{"dataset": "sample:digits"} | fields)
    if as_json:
        excluded_fields = set() if "dataset" in fields else DATASET_FIELDS
        print(inspection.model_dump_json(indent=2, exclude=excluded_fields))
    else:
        reports.print_inspection(inspection, has_dataset="dataset" in fields)


def predict_images(
    model: Annotated[
        Path, typer.Argument(metavar="MODEL", help="A result's model.onnx, or its directory.")
    ],
    images: Annotated[list[Path], typer.Argument(metavar="IMAGE...")],
    output_directory: Annotated[
        Path, typer.Option("--out", help="The directory for masks and boxes. No file is replaced.")
    ] = Path("predictions"),
    min_score: Annotated[
        float,
        typer.Option(
            min=0, max=1, help="A box must score above this, unless its class has a threshold."
        ),
    ] = 0.5,
    as_json: options.Json = False,
) -> None:
    """Run a refined model on images, on this machine: for labels, masks or boxes."""
    from netlathe.export import prediction
    from netlathe.spec import Limits
    from netlathe_service.cli.reports import print_predictions

    onnx_path = model / "model.onnx" if model.is_dir() else model
    results = prediction.predict_images(onnx_path, images, Limits(), output_directory, min_score)
    for image_path, result in zip(images, results, strict=True):
        result.image = str(image_path)
        result.drawn = result.drawn and str(output_directory / result.drawn)
        result.mask = result.mask and str(output_directory / result.mask)
    if as_json:
        print(json.dumps([result.model_dump(exclude_none=True) for result in results], indent=2))
    else:
        print_predictions(results)
