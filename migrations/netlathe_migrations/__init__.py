"""The Alembic migrations of the database schema."""

from pathlib import Path

from sqlalchemy import Connection

# A constant, so that checking the schema does not import Alembic. Revisions are sequential.
HEAD = "0004"


def upgrade(connection: Connection) -> None:
    """Run all pending migrations on `connection`."""
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    command.upgrade(config, "head")
