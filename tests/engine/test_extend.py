"""Extending a finished job, through the library."""

import json

import onnx
import pytest

import netlathe
from netlathe.errors import InputError
from netlathe.search.state import SearchState
from support.tiny_models import create_tiny_job


@pytest.fixture(scope="module")
def parent_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("parent")
    job = create_tiny_job(directory) | {"device": "cpu", "goal": {"min_recall": {"3": 0.9}}}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("NETLATHE_HOME", str(directory / "home"))
        netlathe.refine(out=directory / "result", **job | {"budget": {"candidates": 1}})
    return directory / "result"


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_extension_adds_models_for_another_goal(parent_directory, tmp_path):
    parent_files, directory = read_files(parent_directory), tmp_path / "out"
    parent = json.loads((parent_directory / "report.json").read_text())
    max_params = parent["candidates"][0]["params"] * 3 // 4
    goal = {"maximize": "accuracy", "max_params": max_params}
    report = netlathe.extend(parent_directory, minutes=5, candidates=1, goal=goal, out=directory)

    assert [model.name for model in report.models] == ["baseline", "c1", "c2"]
    assert report.recommended == "c2" and report.candidates[1].params <= max_params
    for name in ("splits.csv", "baseline/model.safetensors", "c1/model.safetensors"):
        assert (directory / name).read_bytes() == parent_files[parent_directory / name]
    metadata_keys = [entry.key for entry in onnx.load(directory / "c1/model.onnx").metadata_props]
    assert parent["candidates"][0]["class_thresholds"] and "class_thresholds" not in metadata_keys
    assert read_files(parent_directory) == parent_files

    state = SearchState.model_validate_json((directory / "search_state.json").read_bytes())
    assert [trial.is_inherited for trial in state.trials] == [True, False]
    assert all(trial.predicted_score and trial.model.test_score is None for trial in state.trials)
    assert state.probes and state.training_seconds < state.seconds <= report.seconds


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"minutes": 0}, "budget.minutes"),
        ({"goal": {"min_recall": {"ten": 0.9}}}, "names 'ten', which is no class"),
        ({"result": "nowhere"}, "result='nowhere' has no report.json"),
    ],
)
def test_extension_refuses_bad_input(parent_directory, tmp_path, fields, message):
    with pytest.raises(InputError, match=message):
        netlathe.extend(
            **{"result": parent_directory, "minutes": 1, "out": tmp_path / "o"} | fields
        )


def test_extension_refuses_to_overwrite_its_parent(parent_directory):
    with pytest.raises(InputError):
        netlathe.extend(parent_directory, minutes=1, out=parent_directory)
    assert (parent_directory / "c1/model.onnx").exists()
