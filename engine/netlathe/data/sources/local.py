"""A local path: a directory, an archive, a manifest, a `data.yaml` or a parquet file."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from netlathe.archives import ExtractedArchive, extract_archive, is_archive
from netlathe.confinement import check_allowed
from netlathe.data.files import (
    IMAGE_SUFFIXES,
    PARQUET_MAGIC,
    YAML_SUFFIXES,
    DatasetFiles,
    is_data_yaml,
    is_manifest,
    list_files,
)
from netlathe.data.formats.data_yaml import MAX_YAML_BYTES
from netlathe.data.formats.manifests import POINTER_FILENAME
from netlathe.data.samples import DatasetOptions
from netlathe.data.sources.base import DeferredFiles, SourceContent, remove_confinement
from netlathe.data.sources.data_yaml import select_data_yaml
from netlathe.errors import InputError
from netlathe.input_files import InputDirectory, InputFile
from netlathe.spec import Limits

MAX_POINTER_BYTES = 1024
_SUPPORTED_DATASETS_HINT = (
    "use a directory, zip or tar of class directories, or of images with a manifest, masks or "
    "boxes; a data.yaml; parquet files; or a name like sample:digits"
)


def locate_local_dataset(reference: str, options: DatasetOptions) -> SourceContent:
    """Return the files at the path `reference`."""
    return _locate_path(Path(reference).expanduser(), reference, options.limits)


def locate_copy(
    path: Path, copy: ExtractedArchive, reference: str, limits: Limits
) -> SourceContent:
    """Return the files at `path`, the temporary copy of an archive or an S3 prefix."""
    return _locate_path(path, reference, remove_confinement(limits), copy)


def _locate_path(
    path: Path, reference: str, limits: Limits, copy: ExtractedArchive | None = None
) -> SourceContent:
    check_allowed(path, limits.allowed_roots)
    if path.is_dir():
        return _apply_pointer(list_files(path, limits, copy))
    if is_manifest(path):
        return replace(list_files(path.parent, limits), selected_manifest=path.name)
    if is_data_yaml(path):
        return select_data_yaml(path, limits)
    if path.is_file():
        # One stream is hashed and then unpacked, so a rename over `path` does not affect the job.
        directory = InputDirectory(path.parent, limits.allowed_roots)
        file = directory / path.name
        if file.read(len(PARQUET_MAGIC)) == PARQUET_MAGIC:  # an upload has no extension
            return DatasetFiles(path.parent, directory, selected_parquet={path.name: None})
        if is_archive(file):
            digest = "" if copy else file.compute_digest()  # a copy's origin identifies it
            return DeferredFiles(digest, partial(_unpack_dataset, file, reference, limits))
    problem = "is neither a directory nor a complete archive" if path.exists() else "does not exist"
    raise InputError(f"the dataset {reference!r} {problem}: {_SUPPORTED_DATASETS_HINT}")


def _unpack_dataset(
    archive: InputFile, reference: str, limits: Limits, directory: Path
) -> SourceContent:
    copy = extract_archive(archive, directory, limits, IMAGE_SUFFIXES)
    return locate_copy(directory, copy, reference, limits)


def _apply_pointer(files: DatasetFiles) -> DatasetFiles:
    """Select the manifest or `data.yaml` that an upload's pointer file names, if it has one."""
    name = os.fsdecode(files.read_head(POINTER_FILENAME, MAX_POINTER_BYTES))
    if name in files.tables:
        return replace(files, selected_manifest=name)
    if name in files.filter_by_suffix(*YAML_SUFFIXES):
        return replace(files, selected_yaml=(name, files.read_bytes(name, MAX_YAML_BYTES)))
    return files
