"""Structured logging: one JSON object per line, with the job and step of each record."""

import json
import logging
from datetime import UTC, datetime

CONTEXT_FIELDS = ("job", "step", "method", "path", "status", "ms")


class JsonFormatter(logging.Formatter):
    """Formats a record as JSON, including those `CONTEXT_FIELDS` that it has."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        entry |= {
            key: value
            for key in CONTEXT_FIELDS
            if (value := getattr(record, key, None)) is not None
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure_logging(handler: logging.Handler) -> None:
    """Send all log records and warnings to `handler`, as JSON."""
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in ("netlathe_service", "netlathe_worker"):
        logging.getLogger(package).setLevel(logging.INFO)
