"""The parent of an extension, and standard names for internal columns and tables."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

RENAMED_COLUMNS = {
    "owners": {"served_at": "last_claim_at"},
    "jobs": {"errand": "is_inference_request", "result_folder": "result_prefix"},
    "steps": {
        "crashes": "crash_count",
        "memory_halvings": "oom_retry_count",
        "lease_until": "lease_expires_at",
    },
    "models": {"figures": "metrics", "folder": "storage_prefix"},
    "workers": {"alive_until": "heartbeat_expires_at"},
}


def upgrade() -> None:
    op.add_column("jobs", sa.Column("parent_job_id", sa.Text()))
    op.create_index(op.f("ix_jobs_parent_job_id"), "jobs", ["parent_job_id"])
    # In place: on SQLite, a batch migration would drop `jobs` and cascade to all dependent rows.
    for table, new_names in RENAMED_COLUMNS.items():
        for old_name, new_name in new_names.items():
            op.alter_column(table, old_name, new_column_name=new_name)
    _replace_receipts_table()


def _replace_receipts_table() -> None:
    """Copy the table under its new name, because SQLite cannot rename constraints."""
    op.create_table(
        "idempotency_keys",
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("job", sa.Text()),
        sa.Column("batch", sa.Text()),
        sa.ForeignKeyConstraint(
            ["batch"], ["batches.id"], name=op.f("fk_idempotency_keys_batch"), ondelete="CASCADE"
        ),
        sa.ForeignKeyConstraint(
            ["job"], ["jobs.id"], name=op.f("fk_idempotency_keys_job"), ondelete="CASCADE"
        ),
        sa.ForeignKeyConstraint(["owner"], ["owners.name"], name=op.f("fk_idempotency_keys_owner")),
        sa.PrimaryKeyConstraint("owner", "key", name=op.f("pk_idempotency_keys")),
    )
    for column in ("batch", "job"):
        op.create_index(op.f(f"ix_idempotency_keys_{column}"), "idempotency_keys", [column])
    op.execute("INSERT INTO idempotency_keys SELECT owner, key, digest, job, batch FROM receipts")
    op.drop_table("receipts")
