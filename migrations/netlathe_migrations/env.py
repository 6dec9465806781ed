"""Alembic runs this file, with the connection that `upgrade` has opened."""

from alembic import context

connection = context.config.attributes["connection"]
if connection.dialect.name == "postgresql":
    # Serialize concurrent migrations. On SQLite, BEGIN IMMEDIATE does so already.
    connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
    connection.exec_driver_sql("SELECT pg_advisory_xact_lock(hashtext('netlathe migrate'))")
context.configure(connection=connection)
context.run_migrations()
