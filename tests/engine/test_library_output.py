"""`netlathe.refine` follows the same output policy as the commands."""

from pathlib import Path

import pytest
from PIL import Image

import netlathe
from netlathe.errors import InputError
from netlathe.output.integrity import verify_result
from support.tiny_models import create_tiny_job
from tests.file_trees import read_tree, write_files


def test_conflict_during_the_job_loses_neither_file_nor_result(tmp_path, write_images):
    output_directory = tmp_path / "out"
    write_files(output_directory, {"notes.txt": b"user"})
    job = create_tiny_job(tmp_path) | {
        "dataset": write_images({"a": 20, "b": 20}),
        "plans": [{"name": "same"}],
        "device": "cpu",
    }
    for image_path in (tmp_path / "images/a").iterdir():  # a class that is easy to learn
        Image.open(image_path).point(lambda value: value // 4).save(image_path)

    with pytest.raises(InputError, match="The job's result is in") as raised:
        netlathe.refine(
            out=output_directory,
            on_event=lambda _: write_files(output_directory, {"report.json": b"user"}),
            **job,
        )
    assert read_tree(output_directory) == {"notes.txt": b"user", "report.json": b"user"}
    result_directory = Path(str(raised.value).rpartition(" is in ")[2])
    verify_result(result_directory)

    events = []
    for changes in (
        {"out": output_directory},
        {"out": result_directory, "holdout_dataset": result_directory / "same"},
    ):
        with pytest.raises(InputError, match="another output directory"):
            netlathe.refine(on_event=events.append, **job | changes)
    assert not events
