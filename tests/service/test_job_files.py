"""Job and batch files."""

import json

import pytest

from netlathe.errors import InputError
from netlathe_service.clients.job_files import read_batch, read_job

GRID = """\
name: café
defaults:
  budget: {minutes: 5, candidates: 2}
grid:
  models: [timm:resnet18, models/custom]
  datasets: [sample:digits]
  settings:
    - {}
    - budget: {minutes: 1}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_grid_is_the_cartesian_product_over_the_defaults(tmp_path, encoding, newline):
    (tmp_path / "grid.yaml").write_text(GRID, encoding=encoding, newline=newline)
    assert read_batch(tmp_path / "grid.yaml") == (
        "café",
        [
            {
                "model": model,
                "dataset": "sample:digits",
                "budget": {"minutes": minutes, "candidates": 2},
            }
            for model in ("timm:resnet18", str(tmp_path / "models/custom"))
            for minutes in (5, 1)
        ],
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_may_be_indented_with_tabs(tmp_path, encoding):
    job = {"model": "timm:resnet18", "dataset": "upload:1", "name": "猫"}
    for name, content in (("job.json", job), ("list.json", [job])):
        text = json.dumps(content, indent="\t", ensure_ascii=False)
        (tmp_path / name).write_text(text, encoding=encoding, newline="\r\n")
    assert read_job(tmp_path / "job.json") == job
    assert read_batch(tmp_path / "list.json") == ("list", [job])


def test_label_keys_stay_strings(tmp_path):
    (tmp_path / "job.yaml").write_text("a: &a {no: 0.9, 01: 0.8}\nb: {<<: *a, no: 0.5}")
    assert read_job(tmp_path / "job.yaml")["b"] == {"no": 0.5, "01": 0.8}


@pytest.mark.parametrize(
    "content, expected",
    [
        (b"", "contains no jobs"),
        (b"jobs: [\n", "line 2"),
        (b"name: caf\xe9", "UTF-8"),
        (b"grid: {model: [a], datasets: [b]}", "did you mean 'models'"),
        (b"defaults: {seed: 1}\njobs: []\ndefaults: {}", "'defaults' is given twice"),
        (b"name:\xc2\xa0a\njobs: []", "no-break space"),
        (b"- timm:resnet18", "jobs.0"),
        (b"!!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_invalid_file_is_rejected_with_its_cause(tmp_path, content, expected):
    (tmp_path / "batch.yaml").write_bytes(content)
    with pytest.raises(InputError, match=expected):
        read_batch(tmp_path / "batch.yaml")
