"""Extract a user's zip or tar archive, after checking its members' paths and sizes."""

import errno
import lzma
import posixpath
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from netlathe.errors import InputError
from netlathe.input_files import FileSource, ZipMember, open_binary
from netlathe.spec import Limits

MAX_FILES_PER_IMAGE = 5  # allows for an annotation file, and the metadata files that macOS adds
MAX_DEFERRED_BYTES = 2**22  # the largest member that is read from the zip on demand
_UTF8_NAME_FLAG = 0x800
_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS, errno.EFBIG)


@dataclass(frozen=True, eq=False)
class ExtractedArchive:
    """An extracted archive. `archive / name` is a path, or a member that is still in the zip."""

    directory: Path
    archive: zipfile.ZipFile | None = None
    # The members that were not extracted, by directory and name.
    deferred_members: dict[str, dict[str, zipfile.ZipInfo]] = field(default_factory=dict)

    def __truediv__(self, file: str) -> Path | ZipMember:
        directory, name = posixpath.split(file)
        if self.archive and (member := self.deferred_members.get(directory, {}).get(name)):
            with _translate_archive_errors(self.directory):
                return ZipMember(self.archive.read(member), file)
        return self.directory / file


def is_archive(source: FileSource) -> bool:
    """Return True if `source` is a tar or zip archive, by its content."""
    if isinstance(source, Path) and not source.is_file():
        return False
    return _is_tar(source) or zipfile.is_zipfile(source)


def _is_tar(source: FileSource) -> bool:
    if not isinstance(source, Path):
        source.seek(0)
    return tarfile.is_tarfile(source)


def extract_archive(
    archive: FileSource,
    output_directory: Path,
    limits: Limits,
    deferred_suffixes: tuple[str, ...] = (),
) -> ExtractedArchive:
    """Extract `archive` into `output_directory`. Raise InputError if it is unsafe or too large.

    Small zip members with a suffix in `deferred_suffixes` are read on demand: writing them is slow.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    with _translate_archive_errors(output_directory), ExitStack() as stack:
        if _is_tar(archive):
            file = stack.enter_context(open_binary(archive))
            file.seek(0)
            tar = stack.enter_context(tarfile.open(fileobj=file))
            _check_members(
                ((member.name, member.size, member.isfile() or member.isdir()) for member in tar),
                limits,
            )
            tar.extractall(output_directory, filter="data")
            return ExtractedArchive(output_directory)
        zip_file = stack.enter_context(zipfile.ZipFile(archive))
        members = zip_file.infolist()
        extracted = ExtractedArchive(output_directory, zip_file)
        for member in members:
            member.filename = _decode_zip_name(member)
        entries = (
            (member.filename, member.file_size, not stat.S_ISLNK(member.external_attr >> 16))
            for member in members
        )
        _check_members(entries, limits)
        for member in members:
            if (
                member.filename.lower().endswith(deferred_suffixes)
                and member.file_size <= MAX_DEFERRED_BYTES
            ):
                directory, name = posixpath.split(posixpath.normpath(member.filename))
                extracted.deferred_members.setdefault(directory, {})[name] = member
            else:
                zip_file.extract(member, output_directory)
        for directory in extracted.deferred_members:
            (output_directory / directory).mkdir(parents=True, exist_ok=True)
        if extracted.deferred_members:
            stack.pop_all()  # the zip closes with its last reader
        return extracted


@contextmanager
def _translate_archive_errors(output_directory: Path) -> Iterator[None]:
    try:
        yield
    except (
        tarfile.TarError,
        zipfile.BadZipFile,
        zlib.error,
        lzma.LZMAError,
        EOFError,
        RuntimeError,  # a password, or an unknown compression
        OSError,  # a corrupt stream, an overlong name, or a file and directory of one name
        UnicodeError,
    ) as error:
        if getattr(error, "errno", None) in _DISK_ERRNOS:
            raise
        cause = str(error).replace(str(output_directory), "")[:200]
        raise InputError(f"cannot unpack the archive ({cause}): pack it again as zip") from error


def _decode_zip_name(member: zipfile.ZipInfo) -> str:
    """Windows PowerShell writes backslashes; macOS and Linux write UTF-8 without its flag."""
    name = member.filename.replace("\\", "/")
    try:
        return name if member.flag_bits & _UTF8_NAME_FLAG else name.encode("cp437").decode()
    except UnicodeError:
        return name


def _check_members(members: Iterable[tuple[str, int, bool]], limits: Limits) -> None:
    """Check each (name, size in bytes, is a regular file or directory)."""
    total_bytes = 0
    for index, (name, size_bytes, is_regular) in enumerate(members):
        total_bytes += size_bytes
        path = PureWindowsPath(name)  # stricter than POSIX: either slash, and drive letters
        if path.anchor or ".." in path.parts:
            raise InputError(f"the archive's {name!r} points outside it: pack the directory itself")
        if not is_regular:
            raise InputError(f"the archive's {name!r} is a link or device: pack regular files only")
        if total_bytes > limits.unpacked_bytes:
            raise InputError(
                f"the archive unpacks to more than the limit of {limits.unpacked_bytes:,} bytes: "
                "use fewer or smaller images"
            )
        if index >= MAX_FILES_PER_IMAGE * limits.images:
            raise InputError(
                f"the archive holds more files than the limit of {limits.images:,} images allows: "
                "use fewer"
            )
