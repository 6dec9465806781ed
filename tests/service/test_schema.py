import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import CheckConstraint, inspect, text

import netlathe_migrations
from netlathe_service.store.database import Database
from netlathe_service.store.tables import Table
from support.processes import NETLATHE_COMMAND, build_environment


def test_migrations_match_the_models(backend):
    with backend.db.engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"compare_type": True})
        assert compare_metadata(context, Table.metadata) == []
        for table in Table.metadata.tables.values():
            check_names = {
                check["name"] for check in inspect(connection).get_check_constraints(table.name)
            }
            assert check_names == {
                c.name for c in table.constraints if isinstance(c, CheckConstraint)
            }


def test_head_names_the_last_migration():
    scripts = ScriptDirectory(Path(netlathe_migrations.__file__).parent)
    assert scripts.get_heads() == [netlathe_migrations.HEAD]


def test_concurrent_migrations_succeed(database_url, tmp_path):
    def run_migration(_):
        variables = build_environment(NETLATHE_HOME=tmp_path, NETLATHE_DATABASE_URL=database_url)
        return subprocess.run([*NETLATHE_COMMAND, "migrate"], env=variables).returncode

    assert list(ThreadPoolExecutor().map(run_migration, range(2))) == [0, 0]
    assert Database(database_url).get_revision() == netlathe_migrations.HEAD


@pytest.mark.parametrize("revision, hint", [("0000", "netlathe migrate"), ("9999", "upgrade")])
def test_worker_rejects_another_schema_revision(postgres, tmp_path, revision, hint):
    url = postgres.create_database()
    db = Database(url)
    db.migrate_schema()
    with db.begin_transaction() as session:
        session.execute(text("UPDATE alembic_version SET version_num = :r"), {"r": revision})
    variables = build_environment(
        NETLATHE_HOME=tmp_path, NETLATHE_DATABASE_URL=url, NETLATHE_BROKER_URL="memory://localhost"
    )
    process = subprocess.run(
        [*NETLATHE_COMMAND, "worker"], env=variables, capture_output=True, text=True
    )
    assert process.returncode == 2
    assert revision in process.stderr and hint in process.stderr
