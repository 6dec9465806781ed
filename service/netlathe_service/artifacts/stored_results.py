"""Read a job's result from the storage: its report, the sizes of its files, or a zip stream."""

import io
from collections.abc import Iterator
from typing import Any
from zipfile import ZipFile

from pydantic import ValidationError

from netlathe.output.integrity import IncompleteResultError
from netlathe.output.layout import REPORT_JSON, list_required_files
from netlathe.output.manifest import MANIFEST_FILENAME, OutputManifest
from netlathe.report import Report
from netlathe_service.artifacts.storage import Storage

REPORT_HTML = "report.html"


def read_report(storage: Storage, prefix: str) -> Report:
    """Return the result's report. Raise `IncompleteResultError` if it is missing or corrupt."""
    try:
        return Report.model_validate_json(storage.read_bytes(f"{prefix}/{REPORT_JSON}"))
    except (FileNotFoundError, ValidationError):
        raise IncompleteResultError([REPORT_JSON]) from None


def _read_manifest(storage: Storage, prefix: str) -> OutputManifest | None:
    try:
        content = storage.read_bytes(f"{prefix}/{MANIFEST_FILENAME}")
        return OutputManifest.model_validate_json(content)
    except (FileNotFoundError, ValidationError):
        return None


def verify_stored_sizes(storage: Storage, prefix: str, only_name: str | None = None) -> None:
    """Raise `IncompleteResultError` if a file of the result, or `only_name`, is lost or truncated.

    No model file is read. A client verifies the content after the download.
    """
    expected_sizes: dict[str, int | None] = {}
    if manifest := _read_manifest(storage, prefix):
        expected_sizes = {name: file.size_bytes for name, file in manifest.result_files.items()}
    elif only_name is None:
        report = read_report(storage, prefix)
        expected_sizes = dict.fromkeys(list_required_files(report))
        expected_sizes |= {model.onnx: model.file_bytes for model in report.models}
    sizes = storage.list_file_sizes(prefix)
    invalid_names = [
        name
        for name, size in sorted(expected_sizes.items())
        if only_name in (None, name) and (name not in sizes or size not in (None, sizes[name]))
    ]
    if invalid_names:
        raise IncompleteResultError(invalid_names)


class _ZipBuffer(io.RawIOBase):
    """Buffers the output of ZipFile. It is not seekable, so ZipFile never rewrites a header."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def write(self, data: Any) -> int:
        self._chunks.append(bytes(data))
        return len(data)

    def pop_bytes(self) -> bytes:
        """Return the buffered bytes, and empty the buffer."""
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)


def stream_result_zip(storage: Storage, prefix: str, report_html: bytes) -> Iterator[bytes]:
    """Yield the result directory and `report_html` as a zip archive, in bounded memory."""
    buffer = _ZipBuffer()
    with ZipFile(buffer, "w") as archive:
        archive.writestr(REPORT_HTML, report_html)
        for name in sorted(storage.list_file_sizes(prefix).keys() - {REPORT_HTML}):
            with archive.open(name, "w", force_zip64=True) as member:
                for chunk in storage.read_chunks(f"{prefix}/{name}"):
                    member.write(chunk)
                    yield buffer.pop_bytes()
    yield buffer.pop_bytes()
