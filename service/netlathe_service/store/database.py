"""Connections, transactions and the clock, with the same behavior on SQLite and Postgres."""

import json
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from sqlalchemy import (
    Connection,
    Double,
    Engine,
    Executable,
    create_engine,
    event,
    inspect,
    make_url,
    text,
)
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.orm import Session
from sqlalchemy.sql.functions import FunctionElement

import netlathe_migrations
from netlathe.errors import InputError

WAL_RESERVE_BYTES = 12 * 2**20  # SQLite checkpoints the write-ahead log at 4 MiB
MIN_SQLITE_VERSION = (3, 32)  # earlier versions allow only 999 parameters per query


class Now(FunctionElement[float]):
    """The database's Unix time, so that clock skew between hosts cannot affect a lease."""

    type = Double()
    inherit_cache = True


@compiles(Now, "postgresql")
def _compile_now_for_postgres(*_: Any, **__: Any) -> str:
    return "date_part('epoch', statement_timestamp())"


@compiles(Now, "sqlite")
def _compile_now_for_sqlite(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


def _serialize_json(value: Any) -> str:
    """Replace NUL characters: Postgres stores them in JSON, but fails to query that column."""
    return re.sub(r"(?<!\\)((?:\\\\)*)\\u0000", r"\1\\ufffd", json.dumps(value))


_create_engine = partial(create_engine, json_serializer=_serialize_json)


class Database:
    """A connection pool for reads, and one for write transactions."""

    def __init__(self, url: str, idle_timeout_seconds: float = 15) -> None:
        """`idle_timeout_seconds` limits how long a stalled process keeps its Postgres locks."""
        try:
            self.url = make_url(url)
        except ArgumentError:
            self.url = make_url("unknown://")
        self._is_sqlite = self.url.get_backend_name() == "sqlite"
        if self._is_sqlite:
            self._reader, self.engine = self._open_sqlite()
        elif self.url.get_backend_name() in ("postgresql", "postgres"):
            self._reader, self.engine = self._open_postgres(idle_timeout_seconds)
        else:
            raise InputError("NETLATHE_DATABASE_URL must start with postgresql:// or sqlite:///")

    def _open_sqlite(self) -> tuple[Engine, Engine]:
        if sqlite3.sqlite_version_info < MIN_SQLITE_VERSION:
            raise InputError(
                f"this Python has SQLite {sqlite3.sqlite_version}, and netlathe needs 3.32: use "
                "a newer Python build, or Postgres with NETLATHE_DATABASE_URL"
            )
        reader, writer = (_create_engine(self.url, connect_args={"timeout": 30}) for _ in range(2))

        @event.listens_for(reader, "connect")
        def register_unicode_lower(connection: Any, _: Any) -> None:
            connection.create_function("lower", 1, str.lower)  # the built-in handles only ASCII

        @event.listens_for(writer, "connect")
        def configure_connection(connection: Any, _: Any) -> None:
            connection.isolation_level = None  # the driver would defer BEGIN until the first write
            connection.execute("PRAGMA foreign_keys = ON")
            connection.execute("PRAGMA journal_mode = WAL")

        @event.listens_for(writer, "begin")
        def begin_immediate(connection: Connection) -> None:
            connection.exec_driver_sql("BEGIN IMMEDIATE")

        return reader, writer

    def _open_postgres(self, idle_timeout_seconds: float) -> tuple[Engine, Engine]:
        defaults = {"connect_timeout": "5", "keepalives_idle": "10", "tcp_user_timeout": "20000"}
        url = self.url.set(drivername="postgresql+psycopg", query={**defaults, **self.url.query})
        reader = _create_engine(url, isolation_level="AUTOCOMMIT", pool_size=20, max_overflow=0)
        writer = _create_engine(url, pool_pre_ping=True)

        # Not passed in libpq's `options`, which would replace the options in the URL.
        @event.listens_for(writer, "connect")
        def configure_connection(connection: Any, _: Any) -> None:
            connection.execute(
                f"SET idle_in_transaction_session_timeout = {idle_timeout_seconds * 1e3:.0f}"
            )
            connection.commit()

        return reader, writer

    def fetch_rows(self, query: Executable, **parameters: Any) -> Sequence[Any]:
        """Return the rows of one query, in one round trip and without a lock."""

        def execute_query() -> Sequence[Any]:
            with self._reader.connect() as connection:
                return connection.execute(query, parameters).all()

        try:
            return execute_query()
        except DBAPIError as error:
            if not error.connection_invalidated:
                raise
            return execute_query()  # retry once: the server restarted after this connection opened

    @contextmanager
    def begin_transaction(self) -> Iterator[Session]:
        """Yield a session whose transaction commits on exit, or rolls back on an exception."""
        with Session(self.engine, expire_on_commit=False) as session, session.begin():
            yield session

    def preallocate_wal(self) -> None:
        """Preallocate SQLite's write-ahead log, so that a failure can be recorded on a full disk.

        The log file is reused and never shrinks while it is open, so a large write that is rolled
        back reserves that much disk space.
        """
        if self._is_sqlite:
            with suppress(DBAPIError), self.engine.connect() as connection:
                connection.execute(
                    text(f"CREATE TABLE filler AS SELECT zeroblob({WAL_RESERVE_BYTES})")
                )
                connection.rollback()

    def get_revision(self) -> str | None:
        """Return the schema's Alembic revision, or None for an empty database."""
        with self._reader.connect() as connection:
            if not inspect(connection).has_table("alembic_version"):
                return None
            return connection.scalar(text("SELECT version_num FROM alembic_version"))

    def migrate_schema(self) -> None:
        """Upgrade the schema to the current revision."""
        if not self._is_schema_outdated():
            return
        from filelock import FileLock

        # SQLite will not wait for another process that is switching a new file to WAL.
        file_lock = FileLock(f"{self.url.database}.lock") if self._is_sqlite else nullcontext()
        with file_lock, self.engine.begin() as connection:
            netlathe_migrations.upgrade(connection)

    def require_current_schema(self) -> None:
        """Raise `InputError` unless the schema is at the current revision."""
        if self._is_schema_outdated():
            raise InputError(
                f"the database is at schema {self.get_revision() or 'none'} and this netlathe "
                f"needs {netlathe_migrations.HEAD}: run `netlathe migrate`"
            )

    def _is_schema_outdated(self) -> bool:
        revision, head = self.get_revision() or "", netlathe_migrations.HEAD
        if revision > head:
            raise InputError(
                f"the database is at schema {revision}, newer than this netlathe's {head}: "
                "upgrade netlathe on this host"
            )
        return revision < head

    def close(self) -> None:
        """Close all pooled connections."""
        self._reader.dispose()
        self.engine.dispose()
