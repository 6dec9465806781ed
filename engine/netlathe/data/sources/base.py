"""What a dataset source returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from netlathe.data.files import DatasetFiles
from netlathe.data.samples import ResolvedDataset
from netlathe.spec import Limits


@dataclass(frozen=True)
class DeferredFiles:
    """Files that are downloaded or unpacked only on a cache miss."""

    digest: str  # identifies their content without fetching it
    fetch: Callable[[Path], "SourceContent"]  # takes an unused path, to which it may write
    notes: Sequence[str] = ()


# Local files, files to fetch, or samples that need no format reader.
SourceContent = DatasetFiles | DeferredFiles | ResolvedDataset


def remove_confinement(limits: Limits) -> Limits:
    """Return `limits` without `allowed_roots`, which do not apply to temporary copies."""
    return limits.model_copy(update={"allowed_roots": None})
