"""Listing and zipping the local files that a job references."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile, ZipInfo

from netlathe.data.directory_walk import list_regular_files
from netlathe.data.files import is_data_yaml, is_manifest
from netlathe.data.formats.manifests import POINTER_FILENAME, list_manifest_images
from netlathe.data.sources.data_yaml import list_data_yaml_files
from netlathe.spec import Limits


def list_input_files(path: Path) -> dict[str, str]:
    """Return the paths of an input's files by archive name: for a manifest, the images it lists.

    The paths are strings, because creating a `Path` takes longer than reading a small image.
    """
    if is_data_yaml(path):
        return list_data_yaml_files(path, Limits())
    if path.is_dir():
        root = path
        names = list_regular_files(path)
        if (path / POINTER_FILENAME).is_file():
            names.insert(0, POINTER_FILENAME)
    else:
        image_names = list_manifest_images(path, Limits()) if is_manifest(path) else []
        root = path.parent
        names = [path.name, *image_names]
    return {name: f"{root}/{name}" for name in names}


@contextmanager
def package_for_upload(path: Path) -> Iterator[Path]:
    """Yield the file itself, or a zip without timestamps, so that equal content hashes equally."""
    if not (path.is_dir() or is_manifest(path) or is_data_yaml(path)):
        yield path
        return
    with TemporaryDirectory() as temporary_directory:
        archive_path = Path(temporary_directory, "upload.zip")
        with ZipFile(archive_path, "w") as archive:
            if not path.is_dir():
                archive.writestr(ZipInfo(POINTER_FILENAME), path.name.encode(errors="replace"))
            for name, file_path in list_input_files(path).items():
                member = ZipInfo(name.encode(errors="replace").decode())
                with open(file_path, "rb", buffering=0) as source:  # noqa: PTH123
                    member.file_size = os.fstat(source.fileno()).st_size
                    with archive.open(member, "w") as target:
                        shutil.copyfileobj(source, target)
        yield archive_path
