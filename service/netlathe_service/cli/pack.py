"""`netlathe pack`: convert a model that needs its source code to a bundle."""

from pathlib import Path
from typing import Annotated

import typer

from netlathe_service.cli import options


def pack_model(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A class or call, as net.py:Net or 'my.nets:Net(classes=5)'; or the path of a "
            "whole pickled model, TorchScript, a .pt2 program or ONNX with external data.",
        ),
    ],
    output_directory: Annotated[
        Path, typer.Option("--out", help="The bundle's new directory.")
    ] = Path("packed"),
    weights: Annotated[Path | None, typer.Option(help="A checkpoint for the class.")] = None,
    code: Annotated[
        Path | None, typer.Option(help="The script that defines a pickled model's classes.")
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(help="A text file of labels, one per line, in output order.")
    ] = None,
    image_size: Annotated[
        str | None,
        options.create_option(
            options.INPUTS_PANEL, "In pixels. Default: the model's, or 224.", "PX|HxW"
        ),
    ] = None,
    mean: options.Mean = None,
    std: options.Std = None,
) -> None:
    """Create a bundle that refine accepts as MODEL. This runs the model's code on this machine."""
    from netlathe.errors import InputError
    from netlathe.importers import packing
    from netlathe.spec import JobSpec
    from netlathe_service.clients.base import validate_request

    overrides = {"image_size": image_size, "preprocessing.mean": mean, "preprocessing.std": std}
    # These options are job fields, so JobSpec validates them.
    placeholders = {"model": "packed", "dataset": "any"}
    job = validate_request(JobSpec, placeholders | options.build_job_fields(None, overrides))
    try:
        lines = labels.read_text(encoding="utf-8-sig").splitlines() if labels else []
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read --labels ({error}): give a UTF-8 text file") from None
    bundle = packing.pack_model(
        model,
        output_directory,
        weights=weights,
        code=code,
        image_size=job.image_size,
        changes=job.preprocessing,
        labels=[line.strip() for line in lines if line.strip()],
    )
    preprocessing = bundle.preprocessing
    input_size = " x ".join(map(str, preprocessing.input_size))
    print(
        f"Packed into {output_directory}, for {input_size} images with mean "
        f"{list(preprocessing.mean)} and standard deviation {list(preprocessing.std)}."
    )
