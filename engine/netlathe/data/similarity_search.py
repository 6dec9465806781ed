"""Find the pairs of similar images, in time linear in the image count for large datasets."""

import math
from collections.abc import Iterator

import numpy as np
from scipy.ndimage import shift
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import minimum_spanning_tree

from netlathe.data.fingerprints import DETAIL_LENGTH, DETAIL_SIZE, Fingerprints

MIN_DETAIL_SIMILARITY, MIN_LAYOUT_SIMILARITY = 0.5, 0.9
# By min(width, height). Small images have too little detail for a weak match to be reliable.
MIN_SHOT_SIZE, SHOT_THRESHOLD = 96, 0.65
MATCH_THRESHOLDS = {0: 0.985, 16: 0.8, MIN_SHOT_SIZE: SHOT_THRESHOLD}
# Shots that are framed differently match after a shift of up to one cell of the detail descriptor.
SHIFTS = (-1, -0.5, 0, 0.5, 1)
MIN_SHIFTED_DETAIL_SIMILARITY, MIN_SHIFTED_LAYOUT_SIMILARITY = 0.72, 0.8
_SHIFT_MATRICES = np.stack(
    [shift(np.eye(DETAIL_SIZE, dtype=np.float32), (offset, 0), order=1) for offset in SHIFTS]
)
MAX_EXHAUSTIVE_COUNT = 16_384
TABLE_COUNT, MEAN_BUCKET_SIZE, MAX_BUCKET_SIZE = 16, 512, 2048
CODE_BITS = 32
MAX_NEIGHBOR_COUNT = 16
QUERY_BATCH_SIZE = 128


def build_similarity_forest(fingerprints: Fingerprints, rows: np.ndarray) -> coo_array:
    """Return a maximum spanning forest of the similarities between `rows`, indexed by row.

    At any threshold it has the connected components of the full graph, with at most one edge for
    each image. A pair below its MATCH_THRESHOLDS entry has the weight MIN_DETAIL_SIMILARITY.
    """
    shape = (len(fingerprints.details),) * 2
    forest = csr_array(shape)  # of negated similarities
    is_exhaustive = len(rows) <= MAX_EXHAUSTIVE_COUNT
    for buckets in [[rows]] if is_exhaustive else _generate_hash_tables(fingerprints.details, rows):
        edges = [
            e for bucket in buckets for e in _compare_all_pairs(fingerprints, bucket, is_exhaustive)
        ]
        sources, targets, similarities = map(np.concatenate, zip(*edges, strict=True))
        indices = sources.astype(np.int32), targets.astype(np.int32)  # SciPy 1.13 rejects int64
        graph = csr_array((-similarities, indices), shape)
        forest = minimum_spanning_tree(forest.minimum(graph))
    return coo_array(-forest)


def _generate_hash_tables(details: np.ndarray, rows: np.ndarray) -> Iterator[list[np.ndarray]]:
    """Yield the buckets of each table of random-hyperplane locality-sensitive hashing."""
    prefix_bits = math.ceil(math.log2(len(rows) / MEAN_BUCKET_SIZE))
    generator = np.random.default_rng(0)
    for _ in range(TABLE_COUNT):
        hyperplanes = generator.standard_normal((DETAIL_LENGTH, CODE_BITS), np.float32)
        signs = [details[batch] @ hyperplanes > 0 for batch in _split_by_size(rows, 2**14)]
        codes = np.packbits(np.concatenate(signs), axis=1).view(">u4")[:, 0].astype(np.int64)
        order = codes.argsort(kind="stable")
        starts = np.flatnonzero(np.diff(codes[order] >> CODE_BITS - prefix_bits)) + 1
        buckets = np.split(rows[order], starts)
        yield [part for bucket in buckets for part in _split_by_size(bucket, MAX_BUCKET_SIZE)]


def _compare_all_pairs(
    fingerprints: Fingerprints, rows: np.ndarray, try_shifts: bool
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield (source rows, target rows, weights) of each image's best matches in `rows`."""
    details = _normalize_rows(fingerprints.details[rows])
    layouts = _normalize_rows(fingerprints.layouts[rows])
    sizes = fingerprints.sizes[rows].min(1)
    size_classes = np.digitize(sizes, list(MATCH_THRESHOLDS)) - 1
    thresholds = np.array(list(MATCH_THRESHOLDS.values()))[size_classes]
    is_shiftable = try_shifts & (sizes >= MIN_SHOT_SIZE)
    neighbor_count = min(MAX_NEIGHBOR_COUNT, len(rows))
    for batch in _split_by_size(np.arange(len(rows)), QUERY_BATCH_SIZE):
        scores = details[batch] @ details.T
        scores[np.arange(len(batch)), batch] = 0
        has_candidate = is_shiftable[batch] | (scores.max(1) > MIN_DETAIL_SIMILARITY)
        scores = scores[has_candidate]
        neighbors = scores.argpartition(-neighbor_count, axis=1)[:, -neighbor_count:]
        similarities = np.take_along_axis(scores, neighbors, 1).ravel().astype(np.float64)
        sources, targets = batch[has_candidate].repeat(neighbor_count), neighbors.ravel()
        layout_similarities = (layouts[sources] * layouts[targets]).sum(1) * (sources != targets)
        is_near = similarities > MIN_DETAIL_SIMILARITY
        is_near &= layout_similarities > MIN_LAYOUT_SIMILARITY
        is_match = is_near & (similarities >= np.maximum(thresholds[sources], thresholds[targets]))
        weights = np.where(is_match, similarities, is_near * MIN_DETAIL_SIMILARITY)

        is_retried = ~is_match & is_shiftable[sources] & is_shiftable[targets]
        retried_indices = np.flatnonzero(
            is_retried & (layout_similarities > MIN_SHIFTED_LAYOUT_SIMILARITY)
        )
        shifted = _compute_shifted_similarity(
            details[sources[retried_indices]], details[targets[retried_indices]]
        )
        weights[retried_indices[shifted > MIN_SHIFTED_DETAIL_SIMILARITY]] = SHOT_THRESHOLD
        yield rows[sources[weights > 0]], rows[targets[weights > 0]], weights[weights > 0]


def _compute_shifted_similarity(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return each pair's highest cosine similarity over all SHIFTS of the source in x and y."""
    maps = sources.reshape(-1, 1, 1, DETAIL_SIZE, DETAIL_SIZE)
    shifted = _SHIFT_MATRICES[:, None] @ maps @ _SHIFT_MATRICES.transpose(0, 2, 1)
    shifted = shifted.reshape(-1, len(SHIFTS) ** 2, DETAIL_LENGTH)
    products = (shifted @ targets[:, :, None])[..., 0]
    return (products / (np.linalg.norm(shifted, axis=2) + 1e-6)).max(1)


def _normalize_rows(descriptors: np.ndarray) -> np.ndarray:
    vectors = descriptors.astype(np.float32)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1)


def _split_by_size(rows: np.ndarray, max_size: int) -> list[np.ndarray]:
    return np.array_split(rows, math.ceil(len(rows) / max_size))
