import pytest
from fastapi.testclient import TestClient

from netlathe_service.orchestration.backend import Backend
from netlathe_service.schemas import KeyRequest
from netlathe_service.settings import Settings
from netlathe_service.store import keys
from netlathe_service.web.app import create_app
from support.processes import ADMIN_KEY, serve_in_thread
from tests.service.fixtures import clear_netlathe_variables, postgres  # noqa: F401

MAX_UPLOAD_BYTES = 100_000


def open_backend(home, **settings):
    return Backend(
        Settings(home=home, api_key=ADMIN_KEY, max_upload_bytes=MAX_UPLOAD_BYTES, **settings)
    )


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'test.db'}"
    return request.getfixturevalue("postgres").create_database()


@pytest.fixture
def backend(tmp_path, database_url):
    roots = [str(tmp_path / "data"), "s3://data/shared"]
    limits = {"max_batch_jobs": 50, "max_queued_jobs": 120}
    backend = open_backend(tmp_path / "home", database_url=database_url, data_roots=roots, **limits)
    yield backend
    backend.db.close()


@pytest.fixture(scope="session")
def shared_app(tmp_path_factory):
    return create_app(open_backend(tmp_path_factory.mktemp("home")))


@pytest.fixture
def app(shared_app, backend):
    shared_app.state.backend = backend
    return shared_app


@pytest.fixture
def create_client(app, backend):
    """Return a function that creates a key for an owner, and returns a client that uses it."""

    def create_owner_client(owner, admin=False):
        key = keys.create_key(backend.db, KeyRequest(owner=owner, admin=admin)).key
        headers = {"Authorization": f"Bearer {key}"}
        return TestClient(app, "http://testserver/api/v1", headers=headers)

    return create_owner_client


@pytest.fixture
def user_client(create_client):
    return create_client("ada")


@pytest.fixture
def server(tmp_path):
    """A backend and the URL of its HTTP server, without a worker."""
    backend = open_backend(tmp_path / "home")
    with serve_in_thread(backend) as url:
        yield backend, url
    backend.db.close()
