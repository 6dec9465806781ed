"""Provided splits, holdout datasets, splits.csv, and splits that cannot compute the metric."""

import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

import netlathe
from netlathe.context import StepContext
from netlathe.data.preprocessing import Preprocessing
from netlathe.data.split_checks import find_metric_error
from netlathe.errors import InputError
from netlathe.pipeline.artifacts import ArtifactStore
from netlathe.pipeline.inputs.dataset_loading import open_dataset
from netlathe.pipeline.runtime import StepRuntime
from netlathe.progress import Deadline, ProgressReporter
from netlathe.spec import JobSpec
from support.tiny_models import create_tiny_job
from tests.engine.split_tables import read_splits
from tests.shape_datasets import (
    SHAPE_IMAGE_SIZE,
    format_voc_xml,
    generate_shape_images,
    write_mask_dataset,
)

FULL_SIZE = Preprocessing().replace_image_size(SHAPE_IMAGE_SIZE)


def count_by_split(splits, *directories):
    return Counter(split for file, split in splits.items() if file.startswith(directories))


@pytest.mark.parametrize("provided_split", ["val", "test"])
def test_missing_split_is_taken_from_the_provided_one(write_images, load_dataset, provided_split):
    data = load_dataset(
        write_images({f"{s}/{c}": 12 for s in ("train", provided_split) for c in "ab"})
    )
    splits = read_splits(data)
    assert count_by_split(splits, "train/") == {"train": 24}
    assert count_by_split(splits, provided_split).keys() == {"val", "test"}
    assert not data.index.evaluates_on_train_images and not data.index.is_single_split


def test_provided_split_too_small_to_divide_is_kept_and_flagged(write_images, load_dataset):
    data = load_dataset(write_images({"train/a": 8, "train/b": 8, "test/a": 1, "test/b": 1}))
    assert data.report.counts["test"] == [1, 1] and data.index.evaluates_on_train_images


def test_single_test_directory_is_scored_in_full(write_images, load_dataset):
    data = load_dataset(write_images({"test/a": 9, "test/b": 7}))
    assert data.index.is_single_split and data.index.evaluates_on_train_images
    assert data.get_split("train", "val", "test").labels.bincount().tolist() == [9, 7]


def test_all_of_the_dataset_trains_and_holdout_classes_match_by_name(
    write_images, load_dataset, tmp_path
):
    root = write_images({f"{s}/{c}": 4 for s in ("train", "test") for c in "abc"})
    holdout = write_images({"b": 8, "c": 6}, tmp_path / "holdout")
    data = load_dataset(root, holdout=holdout)
    assert data.report.counts["train"] == [8, 8, 8] and not data.index.evaluates_on_train_images
    assert data.get_split("val", "test").labels.bincount().tolist() == [0, 8, 6]
    assert count_by_split(read_splits(data, "holdout_dataset"), "").keys() == {"val", "test"}


@pytest.mark.parametrize(
    "expected",
    [
        {"train": "val", "test": "test"},
        {"train": "test", "val": "val"},
        {"train": None, "val": "val", "test": "test"},
    ],
)
def test_holdout_dataset_splits_are_kept(write_images, load_dataset, tmp_path, expected):
    holdout = write_images({f"{s}/{c}": 3 for s in expected for c in "ab"}, tmp_path / "holdout")
    data = load_dataset(write_images({"a": 3, "b": 3}), holdout=holdout)
    splits = read_splits(data, "holdout_dataset")
    for directory, split in expected.items():
        assert count_by_split(splits, directory) == ({split: 6} if split else {})


def test_holdout_copy_of_a_training_image_is_not_scored(write_images, load_dataset, tmp_path):
    root = write_images({"a": 5, "b": 5})
    holdout = write_images({"a": 5, "b": 5}, tmp_path / "holdout")
    shutil.copy(root / "a/0.png", holdout / "a/copy.png")
    Image.open(root / "b/0.png").save(holdout / "b/copy.jpg", quality=90)
    report = load_dataset(root, holdout=holdout).report
    assert report.images["train"] == 10
    assert sorted(entry.file for entry in report.left_out) == ["a/copy.png", "b/copy.jpg"]
    with pytest.raises(InputError, match="10 of the 10 images of holdout_dataset are duplicates"):
        load_dataset(root, holdout=root)


def test_holdout_may_be_the_dataset_test_directory(write_images, load_dataset):
    root = write_images({f"{s}/{c}": 5 for s in ("train", "test") for c in "ab"})
    data = load_dataset(root, holdout=root / "test")
    assert count_by_split(read_splits(data), "") == {"train": 10}
    assert len(data.get_split("val", "test")) == 10


def test_holdout_of_other_classes_or_another_task_is_rejected(write_images, load_dataset, tmp_path):
    root = write_images({"a": 3, "b": 3})
    with pytest.raises(InputError, match="holdout_dataset has the classes 'c'"):
        load_dataset(root, holdout=write_images({"a": 3, "c": 3}, tmp_path / "holdout"))
    with pytest.raises(InputError, match="holdout_dataset for segmentation"):
        load_dataset(root, holdout=write_mask_dataset(tmp_path / "masks", 4))


def test_multilabel_dataset_takes_a_holdout_of_single_labels(write_images, load_dataset, tmp_path):
    root = write_images({".": 6})
    rows = "".join(f"{index}.png,1,{index % 2},{index // 3}\n" for index in range(6))
    (root / "labels.csv").write_text(f"file,c,b,a\n{rows}")
    data = load_dataset(root, holdout=write_images({"a": 4, "b": 3}, tmp_path / "holdout"))
    assert data.get_split("val", "test").labels.sum(0).tolist() == [0, 3, 4]


def test_holdout_masks_match_by_class_name(load_dataset, tmp_path):
    holdout, expected = write_mask_dataset(tmp_path / "holdout", 0), set()
    (holdout / "classes.txt").write_text("background\nsquare\ndisc")
    for index, (image, mask, _) in enumerate(generate_shape_images(8, seed=1)):
        image.save(holdout / f"images/{index}.png")
        Image.fromarray(np.uint8([0, 2, 1])[mask]).save(holdout / f"masks/{index}.png")
        expected.add(mask.tobytes())
    data = load_dataset(
        write_mask_dataset(tmp_path / "dataset", 6), holdout=holdout, preprocessing=FULL_SIZE
    )
    masks = data.get_split("val", "test").get_targets(torch.arange(8))
    assert {mask.numpy().tobytes() for mask in masks} == expected


def test_holdout_boxes_match_by_class_name_and_rows_can_be_decoded_again(tmp_path):
    for seed, name in enumerate(("dataset", "holdout")):
        (tmp_path / name).mkdir()
        for index, (image, _, boxes) in enumerate(generate_shape_images(8, seed)):
            image.save(tmp_path / name / f"{index}.png")
            boxes = [("square", *box[1:]) for box in boxes] if seed else boxes
            (tmp_path / name / f"{index}.xml").write_text(format_voc_xml(boxes))
    spec = JobSpec(
        model="unused", dataset=f"{tmp_path}/dataset", holdout_dataset=f"{tmp_path}/holdout"
    )
    reporter = ProgressReporter(StepContext(cache_directory=tmp_path / "cache"))
    (tmp_path / "out").mkdir()
    artifacts = ArtifactStore({}, tmp_path / "out")
    runtime = StepRuntime(artifacts, Deadline(0), reporter, torch.device("cpu"))
    with open_dataset(spec, runtime) as dataset:
        dataset.decode_images(FULL_SIZE)
        rows, split = (
            dataset.data.dataset.index.rows,
            dataset.data.dataset.get_split("val", "train"),
        )
        boxes = split.get_targets(torch.arange(len(split)))
        assert set(boxes[: len(rows["val"]), :, 4].flatten().tolist()) - {-1} == {1}
        resized = dataset.decode_rows(
            rows["val"] + rows["train"], FULL_SIZE.replace_image_size(2 * SHAPE_IMAGE_SIZE)
        )
        assert torch.equal(
            resized.get_targets(torch.arange(len(split)))[..., :4], 2 * boxes[..., :4]
        )
        dataset.decode_images(FULL_SIZE.replace_image_size(16))
        assert (dataset.data.dataset.index.rows, dataset.data.dataset.pixels.shape[1]) == (rows, 16)


def test_split_table_cells_are_paths_and_never_formulas(write_images, load_dataset):
    root = write_images({"=1+1": 3, "-a": 3, '@b,"c"': 3, "é": 3})
    files = read_splits(load_dataset(root))
    assert len(files) == 12 and all((root / file).is_file() for file in files)
    assert not any(file.startswith(("=", "-", "@")) for file in files)


def test_validation_with_one_class_stops_the_job(write_images, tmp_path):
    job = create_tiny_job(tmp_path) | {"dataset": str(write_images({"a": 198, "b": 2}))}
    with pytest.raises(InputError, match=r"val split has only the class 'a'\. Add images of 'b'"):
        netlathe.refine(out=tmp_path / "out", **job)


@pytest.mark.parametrize(
    ("task", "unusable", "usable"),
    [
        ("multilabel", {}, {"a": 1}),
        ("multilabel", {"a": 5, "b": 0}, {"a": 5, "b": 1}),
        ("segmentation", {"background": 5}, {"background": 5, "a": 1}),
        ("detection", {"a": 0}, {"a": 5}),
    ],
)
def test_each_task_needs_positives_and_negatives(task, unusable, usable):
    assert find_metric_error(task, Counter(unusable), 5)
    assert not find_metric_error(task, Counter(usable), 5)


def test_dataset_of_only_val_and_test_is_a_holdout(write_images, load_dataset, tmp_path):
    holdout = write_images({f"{s}/{c}": 3 for s in ("val", "test") for c in "ab"}, tmp_path / "h")
    splits = read_splits(
        load_dataset(write_images({"a": 3, "b": 3}), holdout=holdout), "holdout_dataset"
    )
    assert len(splits) == 12 and all(file.startswith(split) for file, split in splits.items())
    with pytest.raises(InputError, match="no train split"):
        load_dataset(holdout)
