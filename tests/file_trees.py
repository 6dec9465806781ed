"""Read and write small directory trees."""


def write_files(directory, contents):
    """Write `{relative path: bytes}` under `directory`."""
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def read_tree(directory):
    """Return the content of each file that is not hidden, by relative path."""
    paths = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
