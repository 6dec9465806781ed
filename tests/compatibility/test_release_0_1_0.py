"""What release 0.1.0 stored opens without data loss. generate_fixture.py wrote the archive."""

import json

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient
from markupsafe import escape

import netlathe
from netlathe.report import Report
from netlathe_service.clients.local import LocalClient
from netlathe_service.reporting import results
from netlathe_service.store.keys import ADMIN
from netlathe_service.web.app import create_app
from tests.compatibility.conftest import read_rows
from tests.worker.step_runner import read_files

sqlite_only = pytest.mark.parametrize("deployment", ["sqlite"], indirect=True)
RENAMED_TABLES = {"receipts": "idempotency_keys"}
RENAMED_COLUMNS = {
    "served_at": "last_claim_at",
    "errand": "is_inference_request",
    "result_folder": "result_prefix",
    "crashes": "crash_count",
    "memory_halvings": "oom_retry_count",
    "lease_until": "lease_expires_at",
    "figures": "metrics",
    "folder": "storage_prefix",
    "alive_until": "heartbeat_expires_at",
}


def assert_contains(actual, expected, path="$"):
    """Assert that every expected value is unchanged. `actual` may have additional keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path}.{key} is missing"
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, f"{path}[{index}]")
    else:
        assert actual == expected, path


@pytest.fixture
def http(deployment):
    headers = {"Authorization": f"Bearer {deployment.expected['api_key']}"}
    return TestClient(create_app(deployment.backend), headers=headers)


def test_migration_preserves_every_row(deployment):
    assert all(deployment.original_rows.values()), "the fixture has rows in every table"
    expected_rows = {
        RENAMED_TABLES.get(table, table): [
            {RENAMED_COLUMNS.get(column, column): value for column, value in row.items()}
            for row in rows
        ]
        for table, rows in deployment.original_rows.items()
    }
    assert_contains(read_rows(deployment.backend.db), expected_rows)


def test_api_and_dashboard_serve_every_stored_value(deployment, http):
    expected, ids = deployment.expected, deployment.expected["ids"]
    for route, body in expected["responses"].items():
        assert_contains(http.get(f"/api/v1/{route}").raise_for_status().json(), body, route)
    revoked_headers = {"Authorization": f"Bearer {expected['revoked_key']}"}
    assert http.get("/api/v1/jobs", headers=revoked_headers).status_code == 401
    assert ids["failed"] in http.get(f"/api/v1/batches/{ids['batch']}/summary.csv").text

    http.get(f"/sign-in?key={expected['api_key']}", headers={"Sec-Fetch-Site": "none"})
    job_page = f"/jobs/{ids['succeeded']}"
    model_names = expected["bundle_outputs"]["logits"]
    pages = ["/", job_page, f"{job_page}/analysis", f"{job_page}/data"]
    for page in pages + [f"{job_page}/models/{name}" for name in model_names]:
        assert escape(expected["request"]["name"]) in http.get(page).raise_for_status().text, page
    for role in ("failed", "cancelled", "queued"):
        assert role in http.get(f"/jobs/{ids[role]}").raise_for_status().text
    for page in (f"/batches/{ids['batch']}", f"/errands/{ids['inspection']}"):
        assert http.get(page).status_code == 200, page


def test_idempotency_key_still_identifies_its_request(deployment, http):
    request, headers = deployment.expected["request"], {"Idempotency-Key": "first-job"}
    response = http.post("/api/v1/jobs", json=request, headers=headers)
    assert response.raise_for_status().json()["id"] == deployment.expected["ids"]["succeeded"]
    assert http.post("/api/v1/jobs", json=request | {"seed": 1}, headers=headers).status_code == 409


def test_download_has_every_stored_file(deployment, tmp_path):
    job_id = deployment.expected["ids"]["succeeded"]
    LocalClient(deployment.backend).download(job_id, tmp_path / "download")
    assert_contains(read_files(tmp_path / "download"), read_files(deployment.result_directory))


@sqlite_only
def test_report_keeps_every_field_and_renders(deployment):
    text = (deployment.result_directory / "report.json").read_bytes()
    report = Report.model_validate_json(text)
    assert_contains(report.model_dump(mode="json"), json.loads(text))
    (deployment.result_directory / "report.html").unlink()
    page = results.get_report_html(
        deployment.backend, ADMIN, deployment.expected["ids"]["succeeded"]
    )
    assert all(model.name in page.decode() for model in report.models)


@sqlite_only
def test_bundles_compute_the_same_logits(deployment):
    outputs = deployment.expected["bundle_outputs"]
    for name, expected_logits in outputs["logits"].items():
        module = netlathe.load(deployment.result_directory / name)
        assert sorted(module.pretrained_cfg["label_names"]) == ["blue", "grün", "red"]
        logits = module(torch.tensor(outputs["images"])).detach()
        np.testing.assert_allclose(logits, expected_logits, atol=1e-4, err_msg=name)
