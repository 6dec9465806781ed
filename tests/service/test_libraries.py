"""Cases where the default behavior of a database, broker or file system must be overridden."""

import os
import subprocess
from pathlib import Path

import pytest
import redis
from sqlalchemy import text

from netlathe_service.artifacts.storage import Storage
from netlathe_service.errors import Unavailable
from netlathe_service.orchestration.broker import Broker
from netlathe_service.store.database import Database
from support.fake_worker import JOB
from support.processes import Redis, find_free_port
from tests.service.fixtures import require_programs


def test_nul_character_in_a_job_does_not_break_queries(user_client, backend):
    reasons = ["a\0b", "a\\u0000b", "a\\\0\0"]
    plans = [{"name": f"p{index}", "reason": reason} for index, reason in enumerate(reasons)]
    user_client.post("uploads", content=b"old")
    user_client.post("jobs", json=JOB | {"plans": plans})
    [job] = user_client.get("jobs", params={"search": "resnet"}).json()["items"]
    stored_reasons = [plan["reason"] for plan in job["spec"]["plans"]]
    assert stored_reasons == [reason.replace("\0", "\ufffd") for reason in reasons]
    backend.delete_expired_data(-1)


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_sqlite_search_is_case_insensitive_for_unicode(user_client):
    user_client.post("jobs", json=JOB | {"name": "Écrous"})
    assert user_client.get("jobs", params={"search": "écrou"}).json()["items"]


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_sqlite_needs_no_returning(user_client, backend, monkeypatch):
    dialect = backend.db.engine.dialect
    for kind in ("insert", "update", "delete"):
        monkeypatch.setattr(dialect, f"{kind}_returning", False)
    monkeypatch.setattr(dialect.statement_compiler, "returning_clause", None)
    first_upload, _ = (user_client.post("uploads", content=body).json() for body in (b"1", b"2"))
    assert user_client.delete(f"uploads/{first_upload['id']}").status_code == 204
    assert user_client.post("batches", json={"jobs": [JOB] * 2}).status_code == 202
    backend.delete_expired_data(-1)
    assert user_client.get("uploads").json()["items"] == []


def test_postgres_url_options_are_preserved(postgres):
    url = postgres.create_database().replace("postgresql://", "postgres://")
    db = Database(f"{url}?options=-c+search_path%3Dcustom", idle_timeout_seconds=7)
    for _ in range(2):
        with db.begin_transaction() as session:
            assert session.scalar(text("SHOW search_path")) == "custom"
            assert session.scalar(text("SHOW idle_in_transaction_session_timeout")) == "7s"
    db.close()


def test_broker_is_isolated_from_other_celery_programs(tmp_path, monkeypatch):
    require_programs("redis-server")
    monkeypatch.setenv("CELERY_BROKER_URL", "memory://")
    with Redis(tmp_path) as server, redis.Redis.from_url(server.url) as connection:
        Broker(server.url).notify_workers("gpu", 2)
        assert connection.llen("netlathe:gpu") == 2 and not connection.exists("gpu")


def test_broker_tls_certificate_is_verified(tmp_path):
    require_programs("redis-server", "openssl")
    key, certificate, port = tmp_path / "key", tmp_path / "certificate", find_free_port()
    command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=custom"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    tls_arguments = ["--tls-port", port, "--tls-key-file", key, "--tls-cert-file", certificate]
    with Redis(tmp_path, ["--save", "", "--tls-auth-clients", "no", *tls_arguments]):
        url = f"rediss://127.0.0.1:{port}/0"
        Broker(f"{url}?ssl_ca_certs={certificate}").check_connection()
        with pytest.raises(Exception, match="CERTIFICATE_VERIFY_FAILED"):
            Broker(url).check_connection()


def test_stored_files_and_directories_are_fsynced(tmp_path, monkeypatch):
    storage = Storage(str(tmp_path), tmp_path / "mirror")
    synced_inodes = set()
    fsync = os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: synced_inodes.add(os.fstat(fd).st_ino) or fsync(fd))
    storage.get_local_path("jobs/1/prepare/baseline").mkdir(parents=True)
    storage.get_local_path("jobs/1/prepare/baseline/model.onnx").write_text("weights")
    storage.publish_files("jobs/1/prepare")
    with storage.create_staging_directory() as staging_directory:
        Path(staging_directory, "file").write_text("images")
        storage.store_file(Path(staging_directory, "file"), "uploads/ada/1")
    stored_paths = [tmp_path, *(path for path in tmp_path.rglob("*") if path.name != "incoming")]
    assert synced_inodes == {path.stat().st_ino for path in stored_paths}


def test_unusable_storage_error_names_the_setting(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Unavailable, match="NETLATHE_STORAGE_URL"):
        Storage(str(tmp_path / "file/storage"), tmp_path)
