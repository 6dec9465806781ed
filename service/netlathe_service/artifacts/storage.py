"""File storage through fsspec: a local directory, or S3 if there are several hosts.

Steps read and write local paths. With a local directory, those are the stored files themselves, so
nothing is copied. With S3, they are in a mirror directory on the worker's disk.
"""

import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from netlathe.fsync import fsync_tree
from netlathe_service.errors import Unavailable

CHUNK_BYTES = 2**20
STAGING_RETENTION_SECONDS = 86_400
MAX_CONCURRENT_UPLOADS = 4  # s3fs buffers up to 500 MiB per upload


class Storage:
    """Files addressed by keys. The key of a directory is the prefix of its files' keys."""

    def __init__(self, url: str, mirror_directory: Path) -> None:
        from netlathe.remote import open_filesystem

        self._fs, root = open_filesystem(url)
        self._root = root.rstrip("/")
        self.mirror_directory = mirror_directory
        self.is_remote = "file" not in self._fs.protocol
        self.local_root = mirror_directory if self.is_remote else Path(root)
        self.ensure_root_exists()

    def _get_storage_path(self, key: str) -> str:
        return f"{self._root}/{key}"

    def get_local_path(self, key: str) -> Path:
        """Return the local path of `key`, where a file is written before it is published."""
        return self.local_root / key

    def publish_files(self, key: str) -> None:
        """Store the local file or directory durably, so that a database row may reference it."""
        local_path = self.get_local_path(key)
        fsync_tree(local_path, self.local_root)  # the mirror too: it is not reverified
        if self.is_remote:
            if local_path.is_dir() and not any(local_path.iterdir()):
                (local_path / ".empty").touch()  # S3 cannot store an empty directory
            files = (
                [local_path]
                if local_path.is_file()
                else list(filter(Path.is_file, local_path.rglob("*")))
            )
            storage_paths = [
                self._get_storage_path(file.relative_to(self.local_root).as_posix())
                for file in files
            ]
            self._fs.put(list(map(str, files)), storage_paths, batch_size=MAX_CONCURRENT_UPLOADS)

    def fetch_files(self, key: str) -> Path:
        """Return a read-only local path of a stored file or directory, downloaded if needed."""
        if self.is_remote and not self.get_local_path(key).exists():
            self.copy_to_local(key, self.get_local_path(key))
        return self.get_local_path(key)

    def copy_to_local(self, key: str, destination: Path) -> None:
        """Copy the stored files under `key` to the local path `destination`."""
        from netlathe.remote import download_tree

        if self.is_remote:
            download_tree(self._fs, self._get_storage_path(key), destination)
        else:
            shutil.copytree(self.get_local_path(key), destination, copy_function=shutil.copyfile)

    def create_staging_directory(self) -> TemporaryDirectory[str]:
        """Return a temporary directory, on the storage's file system, for a file to be stored."""
        staging_root = self.get_local_path("incoming")
        staging_root.mkdir(parents=True, exist_ok=True)
        for directory in staging_root.iterdir():  # left by killed processes
            with suppress(FileNotFoundError):
                if directory.stat().st_mtime < time.time() - STAGING_RETENTION_SECONDS:
                    delete_path(directory)
        return TemporaryDirectory(dir=staging_root)

    def store_file(self, file: Path, key: str) -> None:
        """Store a file of a staging directory under `key`."""
        if self.is_remote:
            self._fs.put_file(str(file), self._get_storage_path(key))
        else:
            fsync_tree(file)  # before it replaces an intact copy
            self.get_local_path(key).parent.mkdir(parents=True, exist_ok=True)
            file.replace(self.get_local_path(key))
            self.publish_files(key)

    def list_file_sizes(self, prefix: str) -> dict[str, int]:
        """Return the size in bytes of each file under `prefix`, by relative path."""
        root = self._get_storage_path(prefix) + "/"
        file_details = self._fs.find(self._get_storage_path(prefix), detail=True)
        return {
            name.removeprefix(root): file_details[name]["size"] for name in sorted(file_details)
        }

    def has_key(self, key: str) -> bool:
        """Return True if a file or directory exists at `key`, locally or in the storage."""
        return self.get_local_path(key).exists() or self._fs.exists(self._get_storage_path(key))

    def list_names(self, key: str) -> list[str]:
        """Return the names of a directory's children; none if it does not exist."""
        try:
            paths = self._fs.ls(self._get_storage_path(key), detail=False)
        except FileNotFoundError:
            return []
        return [path.rstrip("/").rpartition("/")[2] for path in paths]

    def read_chunks(self, key: str) -> Iterator[bytes]:
        """Yield the content of a stored file in chunks."""
        with self._fs.open(self._get_storage_path(key), "rb", block_size=8 * CHUNK_BYTES) as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

    def read_bytes(self, key: str) -> bytes:
        """Return the content of a stored file."""
        return b"".join(self.read_chunks(key))

    def remove_files(self, key: str) -> None:
        """Delete the file or directory at `key`, and its local copy."""
        delete_path(self.get_local_path(key))
        if self.is_remote:
            with suppress(FileNotFoundError):
                self._fs.rm(self._get_storage_path(key), recursive=True)

    def ensure_root_exists(self) -> None:
        """Create the root directory or bucket if it is missing. Raise `Unavailable` on failure."""
        try:
            if not self._fs.exists(self._root):
                self._fs.makedirs(self._root, exist_ok=True)
        except Exception as error:  # s3fs also raises botocore's credential and connection errors
            raise Unavailable(
                f"the storage at {self._root} cannot be used ({error}): check "
                "NETLATHE_STORAGE_URL and, for S3, the AWS_ variables"
            ) from error


def delete_path(path: Path) -> None:
    """Delete a local file or directory, if it exists."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
