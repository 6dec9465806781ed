"""Remove this host's cache entries and mirrored files of deleted jobs and uploads."""

from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from netlathe.cache import Cache
from netlathe_service.artifacts import layout
from netlathe_service.artifacts.storage import delete_path
from netlathe_service.settings import Settings
from netlathe_service.store import job_views, uploads
from netlathe_service.store.database import Database

LOCK_TIMEOUT_SECONDS = 1.0


def purge_host_files(db: Database, settings: Settings) -> None:
    """Delete the local files that no job or upload references.

    Files are listed before rows are queried, so the files of a new job are never removed.
    """
    for directory in _list_directories(settings.cache_directory):
        with suppress(TimeoutError):  # a step is using this cache; the next sweep purges it
            cache = Cache(directory, settings.cache_bytes)
            cache.remove_unreferenced(partial(_select_live_jobs, db), LOCK_TIMEOUT_SECONDS)

    job_directories = _list_directories(settings.mirror_directory / layout.JOBS_PREFIX)
    job_ids = job_views.select_ids(db, [directory.name for directory in job_directories])
    for directory in job_directories:
        if directory.name not in job_ids:
            delete_path(directory)

    for directory in _list_directories(settings.mirror_directory / layout.UPLOADS_PREFIX):
        upload_paths = [path for path in directory.iterdir() if path.is_file()]
        upload_ids = uploads.select_ids(db, directory.name)
        for path in upload_paths:
            if path.name not in upload_ids:
                delete_path(path)


def _select_live_jobs(db: Database, job_ids: Collection[str]) -> set[str]:
    """Return the jobs that exist, and whose uploads all exist."""
    return job_views.select_ids(db, list(job_ids), uploads.HAS_ALL_UPLOADS)


def _list_directories(parent: Path) -> list[Path]:
    return [path for path in parent.glob("*") if path.is_dir()]
