import json
import subprocess
import tarfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest
from sqlalchemy import MetaData, select

from netlathe_service.orchestration.backend import Backend, open_database
from netlathe_service.settings import Settings
from support.processes import find_program
from tests.compatibility.generate_fixture import ARCHIVE
from tests.service.fixtures import clear_netlathe_variables, postgres  # noqa: F401


@dataclass(frozen=True)
class Deployment:
    """A deployment of release 0.1.0, opened and migrated by the current code."""

    backend: Backend
    expected: dict
    original_rows: dict
    result_directory: Path


def read_rows(db):
    """Return every row by table, with the columns that the database has at this time."""
    metadata = MetaData()
    metadata.reflect(db.engine)
    return {
        name: [row._asdict() for row in db.fetch_rows(select(table).order_by(*table.primary_key))]
        for name, table in metadata.tables.items()
        if name != "alembic_version"
    }


@pytest.fixture(params=["sqlite", "postgres"])
def deployment(request, tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    directory, database_url = tmp_path / request.param, None
    if request.param == "postgres":
        database_url = request.getfixturevalue("postgres").create_database()
        command = [find_program("psql"), "-v", "ON_ERROR_STOP=1", "-f", directory / "dump.sql"]
        subprocess.run([*command, database_url], check=True, stdout=subprocess.DEVNULL)
    settings = Settings(home=directory / "home", database_url=database_url)
    with closing(open_database(settings)) as db:
        original_rows = read_rows(db)
    backend = Backend(settings)
    expected = json.loads((directory / "expected.json").read_text())
    result_directory = backend.storage.get_local_path(
        f"jobs/{expected['ids']['succeeded']}/finalise/1"
    )
    yield Deployment(backend, expected, original_rows, result_directory)
    backend.db.close()
