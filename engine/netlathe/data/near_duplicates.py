"""Cluster the images that are copies, or repeated shots, of one original."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from netlathe.data.annotation_kind import AnnotationKind
from netlathe.data.fingerprints import Fingerprints
from netlathe.data.samples import SampleList
from netlathe.data.similarity_search import MIN_DETAIL_SIMILARITY, build_similarity_forest

MAX_CLUSTER_SIZE = 50  # distinct images; a larger component is a chain of different originals
# An oversized component is clustered again at the next threshold. Only IDENTICAL passes the last.
THRESHOLDS = (MIN_DETAIL_SIMILARITY + 0.01, 0.8, 0.95, 0.995, 1.5)
IDENTICAL = 2.0  # the weight of an edge between equal pixels, or equal Roboflow names
# With over this fraction of its images in chains, a dataset's different images look alike
# (handwriting, one product), and its weak matches are not evidence.
MAX_CHAINED_FRACTION, HOMOGENEOUS_THRESHOLD = 1 / 3, 0.95
# An image is in a chain if weak matches connect it to this many more images than strong ones do.
MIN_CHAIN_SIZE, STRONG_THRESHOLD = 12, 0.9
_ROBOFLOW_NAME = re.compile(r"([^/]+)\.rf\.[0-9A-Za-z]+\.\w+$")


@dataclass(frozen=True)
class Clusters:
    """The near-duplicates of a dataset."""

    ids: list[int]  # by row; near-duplicates have the same id
    roboflow_keys: dict[int, bytes]  # by row: identifies the original of a Roboflow copy
    unresolved_rows: list[int]  # almost identical to too many images to be clustered with them


def cluster_near_duplicates(sample_list: SampleList, fingerprints: Fingerprints) -> Clusters:
    """Return the single-linkage clusters of equal pixels, similar detail and Roboflow names."""
    row_count = len(sample_list.samples)
    is_distinct = np.zeros(row_count, bool)
    is_distinct[list({digest: row for row, digest in fingerprints.digests.items()}.values())] = True
    roboflow_keys = _find_roboflow_keys(sample_list, fingerprints)
    forest = build_similarity_forest(fingerprints, np.flatnonzero(is_distinct))
    links = np.array(_link_equal_keys(fingerprints.digests) + _link_equal_keys(roboflow_keys), int)
    edges = np.concatenate([np.column_stack([forest.row, forest.col]), links.reshape(-1, 2)])
    weights = np.concatenate([forest.data, np.full(len(links), IDENTICAL)])

    def find_components(thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's component, and the number of distinct images in it."""
        sources, targets = edges[weights >= thresholds[edges[:, 0]]].T.astype(np.int32)
        graph = coo_array((np.ones(len(sources)), (sources, targets)), (row_count, row_count))
        ids = connected_components(graph, directed=False)[1]
        return ids, np.bincount(ids, is_distinct)[ids]

    thresholds = np.zeros(row_count)
    weak_sizes = find_components(thresholds)[1]
    strong_sizes = find_components(np.full(row_count, STRONG_THRESHOLD))[1]
    is_chained = weak_sizes > np.minimum(strong_sizes + MIN_CHAIN_SIZE, MAX_CLUSTER_SIZE)
    if is_chained[is_distinct].mean() > MAX_CHAINED_FRACTION:
        thresholds[:] = HOMOGENEOUS_THRESHOLD
    # With fewer clusters than classes need, the matches are whole classes and not originals.
    is_single_label = sample_list.annotation_kind is AnnotationKind.LABEL
    min_cluster_count = max(len(sample_list.labels) + 1 if is_single_label else 0, 3)
    is_oversized = np.ones(row_count, bool)
    for threshold in THRESHOLDS:
        is_retried = is_oversized
        thresholds[is_retried] = np.maximum(thresholds[is_retried], threshold)
        ids, sizes = find_components(thresholds)
        has_too_few_clusters = len(np.unique(ids[is_distinct])) < min_cluster_count
        is_oversized = sizes > (1 if has_too_few_clusters else MAX_CLUSTER_SIZE)
    return Clusters(ids.tolist(), roboflow_keys, np.flatnonzero(is_retried).tolist())


def _find_roboflow_keys(sample_list: SampleList, fingerprints: Fingerprints) -> dict[int, bytes]:
    """Roboflow names each copy of `1.jpg`, also a flipped or rotated one, `1_jpg.rf.HASH.jpg`."""
    keys = {}
    for row in fingerprints.digests:
        sample = sample_list.samples[row]
        if ".rf." in sample.name and (match := _ROBOFLOW_NAME.search(sample.name)):
            # Each class directory may have had its own `1.jpg`.
            labels = sample.labels if sample_list.annotation_kind is AnnotationKind.LABEL else ()
            keys[row] = ascii((match[1], labels)).encode()
    counts = Counter(keys.values())
    return {row: key for row, key in keys.items() if counts[key] <= MAX_CLUSTER_SIZE}


def _link_equal_keys(keys: dict[int, bytes]) -> list[tuple[int, int]]:
    first_rows: dict[bytes, int] = {}
    links = ((first_rows.setdefault(key, row), row) for row, key in keys.items())
    return [(first_row, row) for first_row, row in links if first_row != row]
