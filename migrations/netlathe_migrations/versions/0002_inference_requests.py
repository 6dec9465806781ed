"""Inference requests: jobs with one short step, which are claimed before training steps."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column(
        "jobs", sa.Column("errand", sa.Boolean(), nullable=False, server_default=sa.false())
    )
