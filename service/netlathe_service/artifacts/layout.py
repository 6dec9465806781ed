"""Storage keys. Each attempt has its own prefix, to which no other attempt writes."""

JOBS_PREFIX = "jobs"
UPLOADS_PREFIX = "uploads"


def get_job_prefix(job_id: str) -> str:
    """Return the prefix of all of a job's files."""
    return f"{JOBS_PREFIX}/{job_id}"


def get_step_prefix(job_id: str, step_name: str) -> str:
    """Return the prefix of the outputs and checkpoints of all attempts of a step."""
    return f"{get_job_prefix(job_id)}/{step_name}"


def get_output_prefix(job_id: str, step_name: str, attempt: int) -> str:
    """Return the prefix of one attempt's output."""
    return f"{get_step_prefix(job_id, step_name)}/{attempt}"


def get_manifest_key(output_prefix: str) -> str:
    """Return the key of the manifest that lists an attempt's output files."""
    return f"{output_prefix}.json"


def get_checkpoints_prefix(job_id: str, step_name: str) -> str:
    """Return the prefix of a step's checkpoints."""
    return f"{get_step_prefix(job_id, step_name)}/checkpoints"


def get_checkpoint_key(job_id: str, step_name: str, attempt: int) -> str:
    """Return the key of one attempt's checkpoint."""
    return f"{get_checkpoints_prefix(job_id, step_name)}/{attempt}"


def get_upload_key(owner: str, upload_id: str) -> str:
    """Return the key of an uploaded file."""
    return f"{UPLOADS_PREFIX}/{owner}/{upload_id}"
