"""Properties of the split assignment, on sample lists with synthetic fingerprints."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from netlathe.data.fingerprints import Fingerprints
from netlathe.data.samples import SampleList, SampleRecord
from netlathe.data.split_assignment import compute_fractions
from netlathe.data.splits import make_splits


def make_samples(labels, groups=None):
    return [
        SampleRecord(
            Path(), str(row), str(row), tuple(sorted(row_labels)), "train", groups and groups[row]
        )
        for row, row_labels in enumerate(labels)
    ]


def assign_splits(samples, seed, task="classification", details=None):
    """Return the split by `file`, which stands for an image's content and indexes `details`."""
    fingerprints = Fingerprints(len(samples))
    fingerprints.digests = {row: sample.file.encode() for row, sample in enumerate(samples)}
    if details is not None:
        fingerprints.details[:] = details[[int(sample.file) for sample in samples]]
        fingerprints.layouts[:], fingerprints.sizes[:] = 1, 100
    splits = make_splits(SampleList(samples, task=task), fingerprints, seed)
    return {samples[row].file: name for name, rows in splits.rows.items() for row in rows}


def assert_train_images_stay(samples, counts, seed, **options):
    train_files = set()
    for count in counts:
        splits = assign_splits(samples[:count], seed, **options)
        assert {splits[file] for file in train_files} <= {"train"}
        train_files = {file for file, name in splits.items() if name == "train"}
    return splits


@pytest.mark.parametrize("seed", range(5))
def test_growth_never_moves_a_training_image(seed):
    generator = np.random.default_rng(seed)
    labels = [*"abcd" * 10, *generator.choice(list("abcd"), 3560, p=[0.8, 0.19, 0.008, 0.002])]
    counts = [*range(40, 60), 200, 2000, 2001, 2500, 3600]
    assert_train_images_stay(make_samples(labels), counts, seed)


@pytest.mark.parametrize("label_count", [5, 200])
def test_multilabel_splits_are_stable_and_keep_their_fractions(label_count):
    generator = np.random.default_rng(0)
    labels = [{str(k) for k in generator.integers(label_count, size=3)} for _ in range(400)]
    for seed in range(3):
        splits = assert_train_images_stay(
            make_samples(labels), range(40, 401, 20), seed, task="multilabel"
        )
        counts = Counter(splits.values())
        assert 0.10 < counts["test"] / 400 < 0.20 and 0.16 < counts["val"] / 400 < 0.29


def test_named_groups_are_stable_as_they_gain_images():
    generator = np.random.default_rng(0)
    groups = [f"p{number}" for number in (*range(40), *generator.integers(80, size=360))]
    samples = make_samples("ab" * 200, groups)
    for seed in range(5):
        splits = assert_train_images_stay(samples, range(40, 401, 40), seed)
        assert len({(sample.group, splits[sample.file]) for sample in samples}) == len(set(groups))


@pytest.mark.parametrize("seed", range(3))
def test_a_near_duplicate_that_joins_or_bridges_clusters_moves_no_training_image(seed):
    details = np.random.default_rng(seed).integers(-60, 60, (460, 144))
    details[400:430] = details[:30]
    details[430:] = details[100:160:2] + details[200:260:2]
    samples = make_samples("ab" * 230)
    splits = assert_train_images_stay(samples, range(400, 461, 10), seed, details=details)
    assert all(splits[str(400 + k)] == splits[str(k)] for k in range(30))
    bridged = ([430 + k, 100 + 2 * k, 200 + 2 * k] for k in range(30))
    assert sum(len({splits[str(row)] for row in rows}) == 1 for rows in bridged) >= 25


def test_a_dataset_of_repeated_shots_is_stable_and_keeps_its_fractions():
    details = np.random.default_rng(0).integers(-60, 60, (200, 144)).repeat(6, axis=0)
    samples = make_samples("aaaaaabbbbbb" * 100)
    splits = assert_train_images_stay(samples, range(240, 1201, 240), 0, details=details)
    assert all(splits[str(row)] == splits[str(row - row % 6)] for row in range(1200))
    assert 0.28 < np.mean([name != "train" for name in splits.values()]) < 0.47


def test_names_and_order_do_not_matter():
    samples = make_samples("abc" * 50)
    renamed = [replace(sample, name=f"x{row}") for row, sample in enumerate(reversed(samples))]
    assert assign_splits(samples, 0) == assign_splits(renamed, 0) != assign_splits(samples, 1)


def test_every_class_of_three_images_is_in_every_split():
    labels = "a" * 3 + "b" * 4 + "c" * 5 + "d" * 40
    for seed in range(100):
        splits = assign_splits(make_samples(labels), seed)
        assert len({(labels[int(file)], name) for file, name in splits.items()}) == 12


def test_a_dominant_group_is_trained_on():
    samples = make_samples("ab" * 55, ["large"] * 90 + [f"p{row // 2}" for row in range(20)])
    assert {assign_splits(samples, seed)["0"] for seed in range(20)} == {"train"}


def test_fractions_never_increase_and_are_capped():
    counts = np.unique(np.geomspace(1, 2e6, 300).astype(int))
    for name in ("val", "test"):
        fractions = np.array([compute_fractions(count)[name] for count in counts])
        assert (np.diff(fractions) <= 0).all() and (fractions * counts).max() < 10_001
    assert compute_fractions(2000) == {"val": 0.225, "test": 0.15}
    assert compute_fractions(5000) == {"val": 0.15, "test": 0.15}
