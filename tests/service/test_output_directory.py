"""The output policy, on real results of release 0.1.0 and on results with a manifest."""

import json
import os
import shutil
import tarfile
import time
from pathlib import Path
from zipfile import ZipFile

import pytest

from netlathe.errors import InputError, NetlatheError
from netlathe.output.directory import check_output_directory, stage_result
from netlathe.output.discovery import is_result_directory
from netlathe.output.manifest import MANIFEST_FILENAME, write_result_manifest
from netlathe.spec import JobSpec
from netlathe_service import Client
from netlathe_service.cli.job_runner import _compute_fingerprint
from netlathe_service.clients.local import LocalClient
from netlathe_service.clients.local_files import package_for_upload
from netlathe_service.orchestration.backend import Backend
from netlathe_service.schemas import JobRequest
from netlathe_service.settings import Settings
from netlathe_service.store import job_details
from netlathe_service.store.keys import ADMIN
from support.fake_worker import JOB, run_ready_steps
from support.processes import ADMIN_KEY, serve_in_thread
from tests.compatibility.generate_fixture import ARCHIVE
from tests.file_trees import read_tree, write_files

NEW_FILES = {"report.json": b"new", "report.html": b"new", "baseline/model.onnx": b"new"}


@pytest.fixture(scope="module")
def original_result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(directory, filter="data")
    [path] = directory.glob("sqlite/home/storage/jobs/*/finalise/1")
    write_files(path, {"_images/7.png": b"IEND\xaeB`\x82"})  # a thumbnail of an earlier result
    return path


@pytest.fixture(params=["release 0.1.0", "with manifest"])
def result(request, original_result, tmp_path):
    directory = tmp_path / "data/result"
    shutil.copytree(original_result, directory, copy_function=shutil.copyfile)
    if request.param == "with manifest":
        write_result_manifest(directory)
    return directory


@pytest.fixture(scope="module")
def live_server(tmp_path_factory):
    backend = Backend(Settings(home=tmp_path_factory.mktemp("home"), api_key=ADMIN_KEY))
    with serve_in_thread(backend) as url, Client(url, ADMIN_KEY) as client:
        yield backend, client
    backend.db.close()


def write_result(directory, input_paths=()):
    with stage_result(directory, input_paths) as staging:
        write_files(staging, NEW_FILES)


def assert_refused(directory, input_paths=()):
    before = read_tree(directory.parent)
    with pytest.raises(InputError, match="another output directory"):
        check_output_directory(directory, JobSpec(**JOB), input_paths)
    with pytest.raises(InputError, match="another output directory"):
        write_result(directory, input_paths)
    assert read_tree(directory.parent) == before


def test_replacement_deletes_the_whole_result_and_keeps_user_files(result):
    user_files = {"notes.txt": b"1", "pruned/notes.txt": b"2", "custom/model.onnx": b"3"}
    write_files(result, user_files | {"int8/predict.py": b"edited"})
    input_paths = [result / "custom/model.onnx", result.parent]
    check_output_directory(result, JobSpec(**JOB), input_paths)
    write_result(result, input_paths)
    assert read_tree(result) == NEW_FILES | user_files | {"int8/predict.py": b"edited"}
    assert not (result / "grouped").exists() and not (result / "_images").exists()


@pytest.mark.parametrize("name", ["report.html", "report.json", "baseline/model.onnx", "baseline"])
def test_user_file_at_a_result_path_is_refused(tmp_path, name):
    write_files(tmp_path / "out", {name: b"{}"})
    assert_refused(tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == [Path(name).parts[0]]


@pytest.mark.parametrize("name", ["report.html", "baseline/model.onnx"])
def test_modified_result_file_is_refused(result, name):
    with (result / name).open("ab") as file:
        file.write(b"edit")
    assert_refused(result)


def test_later_edit_of_the_same_size_is_refused(result):
    path = result / "baseline/model.onnx"
    path.write_bytes(path.read_bytes()[::-1])
    os.utime(path, (time.time() + 3600,) * 2)
    assert_refused(result)


def test_symlinked_model_directory_is_not_written_through(result):
    (result / "baseline").rename(result.parent / "deployed")
    (result / "baseline").symlink_to(result.parent / "deployed")
    assert_refused(result)


def test_inputs_are_refused_by_any_path(result, tmp_path):
    (tmp_path / "link.onnx").symlink_to(result / "pruned/model.onnx")
    (tmp_path / "alias").symlink_to(result)
    (tmp_path / "linked_bundle").mkdir()
    (tmp_path / "linked_bundle/model.json").symlink_to(result / "pruned/model.json")
    for name in (
        *("data/result/baseline/model.onnx", "data/result/int8/../pruned", "data/result"),
        *("link.onnx", "alias/_images", "linked_bundle"),
    ):
        assert_refused(result, [tmp_path / name])


def test_interrupted_replacement_is_completed_by_the_next(result, monkeypatch):
    original_replace = Path.replace

    def fail_on_report(path, target):
        if path.name == "report.json":
            raise KeyboardInterrupt
        return original_replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", fail_on_report)
        write_result(result)
    write_result(result)
    assert read_tree(result) == NEW_FILES


def test_manifest_paths_outside_the_directory_are_ignored(tmp_path):
    write_files(tmp_path, {"out/x": b"user", "x": b"user"})
    write_result_manifest(tmp_path / "out")
    manifest = tmp_path / "out" / MANIFEST_FILENAME
    manifest.write_text(manifest.read_text().replace('"x"', '"../x"'))
    write_result(tmp_path / "out")
    assert (tmp_path / "x").exists()


def list_uploaded_names(directory):
    with package_for_upload(directory) as path, ZipFile(path) as archive:
        return archive.namelist()


def test_output_inside_a_dataset_is_neither_uploaded_nor_fingerprinted(result, tmp_path):
    dataset, holdout = result.parent, tmp_path / "holdout"
    write_files(dataset, {"cat/1.png": b"1", "dog/1.png": b"2", "dog/1.mask.png": b"3"})
    write_files(holdout, {"cat/2.png": b"4"})
    request = JobRequest(model="timm:a", dataset=str(dataset), holdout_dataset=str(holdout))
    fingerprint = _compute_fingerprint(request)
    assert is_result_directory(result)

    write_result(dataset / "second")
    write_result(dataset / "cat")
    write_files(dataset, {"second/log.txt": b"", "out/1.drawn.jpg": b"", "out/1.mask.png": b""})
    assert list_uploaded_names(dataset) == ["cat/1.png", "dog/1.mask.png", "dog/1.png"]
    assert _compute_fingerprint(request) == fingerprint
    write_files(holdout, {"cat/3.png": b"5"})
    assert _compute_fingerprint(request) != fingerprint


def run_job(live_server, stored_files=None, **fields):
    """Return the ID and the storage directory of a job that has succeeded."""
    backend, client = live_server
    job_id = client.submit(**JOB | fields).id
    run_ready_steps(backend)
    directory = backend.storage.get_local_path(
        job_details.get_result_prefix(backend.db, ADMIN, job_id)
    )
    if stored_files:
        shutil.rmtree(directory)
        shutil.copytree(stored_files, directory)
    return job_id, directory


@pytest.mark.parametrize("is_remote", [True, False])
def test_incomplete_stored_result_leaves_the_local_copy(live_server, result, tmp_path, is_remote):
    job_id, stored_directory = run_job(live_server, result)
    client = live_server[1] if is_remote else LocalClient(live_server[0])
    expected = read_tree(client.download(job_id, tmp_path / "out"))
    assert expected == read_tree(result)
    for path in (stored_directory / "report.json", *(stored_directory / "pruned").iterdir()):
        content = path.read_bytes()
        for corrupt_file in (path.unlink, lambda: path.write_bytes(content[:-20])):  # noqa: B023
            corrupt_file()
            with pytest.raises(NetlatheError, match=f"corrupt.*{path.name}"):
                client.download(job_id, tmp_path / "out")
            assert read_tree(tmp_path / "out") == expected
        path.write_bytes(content)


def test_routes_do_not_serve_a_truncated_file(live_server):
    job_id, stored_directory = run_job(live_server)
    (stored_directory / "baseline/model.onnx").write_bytes(b"weights")
    for route in ("result.zip", "files/baseline/model.onnx", "models/baseline/model.onnx"):
        with pytest.raises(NetlatheError, match=r"corrupt.*baseline/model\.onnx"):
            live_server[1]._transport.send_request("GET", f"jobs/{job_id}/{route}")


@pytest.mark.parametrize("name", ["pruned/model.onnx", "pruned"])
def test_download_keeps_the_uploaded_source_model(live_server, result, name):
    client = live_server[1]
    job_id, _ = run_job(live_server, model=result / name)
    before = read_tree(result)
    with pytest.raises(InputError, match=f"job's input .*{name}"):
        client.download(job_id, result)
    assert read_tree(result) == before


def test_holdout_dataset_is_uploaded_and_checked_against_data_roots(live_server, tmp_path):
    client = live_server[1]
    write_files(tmp_path, {"cat/1.png": b"1"})
    reference = client.upload(tmp_path)
    job_id, stored_directory = run_job(live_server, holdout_dataset=tmp_path)
    assert client.job(job_id).spec.holdout_dataset == reference
    assert (
        json.loads((stored_directory / "report.json").read_text())["spec"]["holdout_dataset"]
        == reference
    )
    with pytest.raises(InputError, match=r"holdout_dataset.*NETLATHE_DATA_ROOTS"):
        client.submit(**JOB, holdout_dataset=tmp_path / "missing")
