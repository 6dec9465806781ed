"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

INPUTS_PANEL = "Model and data"
GOAL_PANEL = "Goal"


def create_option(panel: str, help_text: str, metavar: str | None = None) -> Any:
    """Return a Typer option that `--help` lists in `panel`."""
    return typer.Option(help=help_text, metavar=metavar, rich_help_panel=panel, show_default=False)


Server = Annotated[
    str | None,
    typer.Option(
        "--server",
        envvar="NETLATHE_SERVER",
        metavar="URL",
        help="A netlathe server; its key is read from NETLATHE_API_KEY. Default: this machine.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Priority = Annotated[int | None, typer.Option(help="From -100 to 100; higher runs first.")]
OutputDirectory = Annotated[
    Path, typer.Option("--out", help="The output directory, for the report and the models.")
]
Spec = Annotated[
    Path | None, typer.Option(help="A job in YAML or JSON. Options override its fields.")
]
Model = Annotated[
    str | None,
    typer.Argument(
        metavar="MODEL",
        help="timm:NAME, torchvision:NAME, hf:OWNER/NAME, upload:ID, or the path of a checkpoint, "
        "an ONNX file, a timm or transformers directory, or a bundle.",
    ),
]
Dataset = Annotated[
    str | None,
    typer.Argument(
        metavar="DATASET",
        help="A directory or archive: of class directories, of parquet files, or of images with a "
        "manifest, masks or boxes. Or sample:digits, hf:OWNER/NAME, torchvision:NAME, upload:ID, "
        "or s3://...",
    ),
]
HoldoutDataset = Annotated[
    str | None,
    create_option(
        INPUTS_PANEL,
        "Images that the model was not trained on, for validation and test.",
        "DATASET",
    ),
]
AssumeNoTrainOverlap = Annotated[
    bool,
    typer.Option(
        "--assume-no-train-overlap",
        help="The model was not trained on any image of DATASET.",
        rich_help_panel=INPUTS_PANEL,
    ),
]
Arch = Annotated[
    str | None,
    create_option(INPUTS_PANEL, "A bare checkpoint's architecture, by hub name.", "timm:NAME"),
]
ImageSize = Annotated[
    str | None,
    create_option(INPUTS_PANEL, "In pixels. Default: from the model and data.", "PX|HxW"),
]
Mean = Annotated[
    str | None, create_option(INPUTS_PANEL, "The model's normalization mean.", "R,G,B")
]
Std = Annotated[
    str | None,
    create_option(
        INPUTS_PANEL, "The normalization standard deviation, for pixels from 0 to 1.", "R,G,B"
    ),
]
Task = Annotated[
    str | None,
    create_option(
        INPUTS_PANEL,
        "classification, multilabel, segmentation or detection. Default: from the data.",
    ),
]
Metric = Annotated[
    str | None,
    create_option(
        INPUTS_PANEL, "top1, balanced_accuracy, map, miou or map50. Default: from the data."
    ),
]
IgnoreIndex = Annotated[
    int | None, create_option(INPUTS_PANEL, "The mask value to ignore. Default: 255.")
]
LabelColumn = Annotated[
    list[str] | None,
    create_option(
        INPUTS_PANEL, "The manifest's label column, if it is ambiguous. May be repeated."
    ),
]
GroupBy = Annotated[
    str | None,
    create_option(
        INPUTS_PANEL, "A manifest column or file-name pattern: each group stays in one split."
    ),
]
Fence = Annotated[
    str | None,
    create_option(INPUTS_PANEL, "Ignored layers, which keep their shape: conv1,layer4.*", "A,B"),
]
Minimize = Annotated[
    str | None, create_option(GOAL_PANEL, "latency, params or macs. refine's default: latency.")
]
MaxAccuracyDrop = Annotated[
    float | None, create_option(GOAL_PANEL, "A fraction. refine's default: 0.01, one point.")
]
Maximize = Annotated[
    str | None,
    create_option(GOAL_PANEL, "Replaces --minimize and --max-accuracy-drop.", "accuracy"),
]
MaxLatencyMs = Annotated[
    float | None, create_option(GOAL_PANEL, "The maximum latency on the target.")
]
MaxParams = Annotated[int | None, create_option(GOAL_PANEL, "The maximum parameter count.")]
MaxMacs = Annotated[int | None, create_option(GOAL_PANEL, "The maximum multiply-add count.")]
MinRecall = Annotated[
    list[str] | None,
    create_option(GOAL_PANEL, "One class's minimum recall. May be repeated.", "LABEL=0.95"),
]
MinPrecision = Annotated[
    list[str] | None,
    create_option(GOAL_PANEL, "One class's minimum precision. May be repeated.", "LABEL=0.95"),
]


def join_repeated_option(values: list[str] | None) -> str | None:
    """Return a repeated option's values as lines of one text, or None if it has no value."""
    return "\n".join(values) if values else None


def build_job_fields(spec_path: Path | None, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of the spec file with `overrides`, keyed by dotted path, applied."""
    from netlathe_service.clients.job_files import merge_fields, read_job
    from netlathe_service.validation.field_parsing import unflatten_fields

    return merge_fields(read_job(spec_path) if spec_path else {}, unflatten_fields(overrides))
