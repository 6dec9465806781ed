"""An S3 prefix or object: `s3://BUCKET/KEY`."""

from pathlib import Path

from netlathe import remote
from netlathe.archives import ExtractedArchive
from netlathe.data.digests import hash_values
from netlathe.data.samples import DatasetOptions
from netlathe.data.sources.base import DeferredFiles, SourceContent
from netlathe.data.sources.local import locate_copy


def locate_s3_dataset(url: str, options: DatasetOptions) -> DeferredFiles:
    """Return the objects at `url`, identified by their names and ETags."""
    versions = remote.list_versions(url)

    def download_objects(destination: Path) -> SourceContent:
        remote.download_objects(url, destination, options.limits.unpacked_bytes, versions)
        return locate_copy(destination, ExtractedArchive(destination), url, options.limits)

    digest = hash_values((version.name, version.etag) for version in versions)
    return DeferredFiles(digest, download_objects)
