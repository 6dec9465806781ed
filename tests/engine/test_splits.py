import numpy as np
import pytest
import torch

from netlathe.errors import InputError


def write_manifest(root, column_name, cells, directory="."):
    rows = "".join(f"{directory}/{number}.png,{cell}\n" for number, cell in enumerate(cells))
    (root / "labels.csv").write_text(f"file,{column_name}\n{rows}")
    return root


def test_multilabel_splits_are_stratified_and_samples_are_balanced(write_images, load_dataset):
    multi_hot = np.random.default_rng(0).random((300, 3)) < [0.6, 0.3, 0.04]
    cells = [",".join(map(str, row)) for row in multi_hot.astype(int)]
    dataset = load_dataset(write_manifest(write_images({".": 300}), "common,some,rare", cells))
    assert (dataset.report.task, sum(dataset.report.images.values())) == ("multilabel", 300)
    for name, fraction in (("val", 0.225), ("test", 0.15)):
        counts, expected = np.array(dataset.report.counts[name]), fraction * multi_hot.sum(0)
        assert counts.min() > 0 and (abs(counts - expected) < 3 * np.sqrt(expected)).all()
    train = dataset.get_split("train")
    assert train.labels.dtype == torch.float32
    assert np.array_equal(train.labels, multi_hot[dataset.index.rows["train"]])
    sampled_labels = train.labels[train.sample_balanced_indices(16, seed=0)]
    assert sampled_labels.sum(0).min() >= 4 and (sampled_labels.sum(1) == 0).sum() >= 4


@pytest.mark.parametrize(
    ("group_by", "column_name"),
    [("Patient ID", "label"), ("patient_id", "remark"), (r"^(\d+)\d\.", None), (r"^\d\d", None)],
)
def test_each_group_stays_in_one_split(write_images, load_dataset, group_by, column_name):
    """A column may also give groups to images that class directories label."""
    root, numbers = write_images({"all": 300}), range(100, 300)
    files = [f"{'ab'[number % 2]}/{number}.png" for number in numbers]
    for file in files:
        (root / "set" / file).parent.mkdir(parents=True, exist_ok=True)
        (root / "all" / file[2:]).rename(root / "set" / file)
    if column_name:
        rows = "".join(f"{file},{file[0]},{file[2:4]}\n" for file in files)
        (root / "set/metadata.csv").write_text(f"file,{column_name},patient_id\n{rows}")
    dataset = load_dataset(root / "set", group_by=group_by)
    ordered_files = files if column_name == "label" else sorted(files)
    groups = [{ordered_files[row][2:4] for row in rows} for rows in dataset.index.rows.values()]
    assert sum(map(len, groups)) == len(set.union(*groups)) == 20
    assert dataset.report.group_counts["test"] == [len(groups[2])] * 2
    assert dataset.report.counts["test"] == [5 * len(groups[2])] * 2


def test_a_group_in_two_given_splits_is_not_trained_on(write_images, load_dataset):
    cells = [f"{'ab'[n % 2]},{'test' if n > 16 else 'train'},p{n // 2}" for n in range(20)]
    root = write_manifest(write_images({".": 20}), "label,split,patient", cells)
    left_out = load_dataset(root, group_by="patient").report.left_out
    assert [(e.file, e.reason) for e in left_out] == [
        ("16.png", "its group, 'p8', is in the test split")
    ]
    with pytest.raises(InputError, match="most of the train split shares its groups"):
        load_dataset(root, group_by="(png)")


@pytest.mark.parametrize(
    ("group_by", "message"),
    [
        ("patient", "no column"),
        ("(", "nor a valid pattern"),
        ("(png)", "too few groups"),
        ("^(a+)+$", "matches no file name"),  # exponential time with backtracking
        ("((a{999}){999}){999}", "nor a valid pattern"),
    ],
)
def test_invalid_group_by_is_rejected(write_images, load_dataset, group_by, message):
    root = write_images({"a": 5, "b": 5})
    (root / "a/0.png").rename(root / f"a/{'a' * 200}.png")
    with pytest.raises(InputError, match=message):
        load_dataset(root, group_by=group_by)


def test_class_of_two_images_is_trained_on_and_reported_as_rare(write_images, load_dataset):
    report = load_dataset(write_images({"a": 10, "b": 2, "c": 10})).report
    assert [report.counts[name][1] for name in ("train", "val", "test")] == [1, 0, 1]
    assert "Classes with no val image: 'b'." in report.notes
    assert (
        "Classes with under 10 test images, too few for a reliable score: 'a', 'b', 'c'."
        in report.notes
    )
