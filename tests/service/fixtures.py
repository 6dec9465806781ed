"""Fixtures that the tests of the service and of the worker share."""

import os

import pytest

from support.processes import Postgres, find_program

ARE_SERVERS_REQUIRED = os.environ.get("NETLATHE_TEST_SERVERS") == "required"


def skip_unless(condition, reason):
    """Skip the test if `condition` is false; fail instead if NETLATHE_TEST_SERVERS=required."""
    if not condition:
        if ARE_SERVERS_REQUIRED:
            pytest.fail(reason)
        pytest.skip(reason)


def require_programs(*programs):
    for program in programs:
        skip_unless(find_program(program), f"{program} is not installed: see .ci/install-servers")


@pytest.fixture(autouse=True)
def clear_netlathe_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("NETLATHE_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def postgres():
    require_programs("postgres")
    with Postgres() as server:
        yield server
