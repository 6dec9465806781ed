"""List the files of a dataset whose reference is the path of its `data.yaml`."""

import os
from pathlib import Path

from netlathe.confinement import is_allowed
from netlathe.data.files import DatasetFiles, escape_filename, list_files
from netlathe.data.formats.annotation_matching import get_yolo_label_directory
from netlathe.data.formats.data_yaml import MAX_YAML_BYTES, DataYaml, parse_data_yaml
from netlathe.data.formats.data_yaml_splits import resolve_splits
from netlathe.input_files import InputDirectory
from netlathe.spec import Limits


def select_data_yaml(path: Path, limits: Limits) -> DatasetFiles:
    """Return the images that the file defines, with their label files and split lists."""
    path = Path(os.path.abspath(path))  # noqa: PTH100  (`resolve` would follow symbolic links)
    parent = DatasetFiles(path.parent, InputDirectory(path.parent, limits.allowed_roots))
    content = parent.read_bytes(path.name, MAX_YAML_BYTES)
    config = parse_data_yaml(content, escape_filename(path.name))
    root, included = _find_root(path.parent, config, limits)
    files = list_files(root, limits, included=included)
    splits = resolve_splits(files, [config])
    return DatasetFiles(
        root,
        files.file_root,
        images=[name for name in files.images if name in splits.by_image or not splits.is_complete],
        unsupported_images=files.unsupported_images,
        sidecars=files.filter_by_suffix(".txt", ".names"),
        selected_yaml=(escape_filename(path.name), content),
    )


def list_data_yaml_files(path: Path, limits: Limits) -> dict[str, str]:
    """Return the local path of each file of the dataset, by its name in an upload."""
    files = select_data_yaml(path, limits)
    local_paths = {name: f"{files.root}/{name}" for name in files.images + files.sidecars}
    return {path.name: str(path)} | local_paths


def _find_root(directory: Path, config: DataYaml, limits: Limits) -> tuple[Path, list[Path]]:
    """Return the dataset's root, and the subdirectories to list; none means all of them."""
    base = Path(os.path.normpath(directory / config.base_path))
    split_paths = [
        Path(os.path.normpath(base / path))
        for paths in config.split_paths.values()
        for path in paths
    ]
    # Whether a path outside the allowed roots exists must make no difference.
    existing_paths = [
        path
        for path in split_paths
        if is_allowed(path, limits.allowed_roots) and os.path.exists(path)  # noqa: PTH110
    ]
    if all(path.is_relative_to(directory) for path in existing_paths):
        return directory, []
    included = []
    for path in existing_paths:
        if path.is_dir():
            included += [path, Path(get_yolo_label_directory(path.as_posix()))]
        else:  # a list may name any image below the base path or in its own directory
            included.append(base if path.is_relative_to(base) else path.parent)
    root = Path(os.path.commonpath(included))
    return (root.parent if root in existing_paths else root), included
