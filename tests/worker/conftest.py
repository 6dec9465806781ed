import pytest

from netlathe_worker.process import ChildProcess
from netlathe_worker.slots import detect_slots
from support.cluster import Cluster
from support.tiny_models import create_tiny_job
from tests.service.fixtures import clear_netlathe_variables, postgres, require_programs  # noqa: F401
from tests.worker.step_runner import write_minimal_job

SHORT_TIMEOUT_SETTINGS = {"NETLATHE_LEASE_SECONDS": 4, "NETLATHE_CHECKPOINT_SECONDS": 0.2}


@pytest.fixture(scope="session")
def short_job(tmp_path_factory):
    return create_tiny_job(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def long_job(short_job):
    """A job whose only candidate trains for several seconds, so that a fault can interrupt it."""
    return short_job | {"plans": [{"name": "long", "recipe": {"epochs": 50}}]}


@pytest.fixture(scope="session")
def minimal_job(tmp_path_factory):
    return write_minimal_job(tmp_path_factory.mktemp("minimal"))


@pytest.fixture(scope="session")
def system_temporary_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("tmpdir")


@pytest.fixture(scope="session")
def get_child(system_temporary_directory):
    """Return a function that returns a live child process. Starting one takes seconds."""
    children = []

    def get_live_child():
        if not children or children[-1].is_dead:
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("TMPDIR", str(system_temporary_directory))
                children.append(ChildProcess(detect_slots(1)[0]))
        return children[-1]

    yield get_live_child
    for child in children:
        child.kill()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    require_programs("postgres", "redis-server", "taskset")
    limits = {"NETLATHE_LIMITS__UNPACKED_BYTES": 1_000_000}
    with Cluster(tmp_path_factory.mktemp("cluster"), **SHORT_TIMEOUT_SETTINGS, **limits) as cluster:
        yield cluster
