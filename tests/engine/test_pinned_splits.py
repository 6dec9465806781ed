"""A job that extends a finished job keeps that job's splits."""

import json
import shutil
import tarfile
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from netlathe.data.decoded_dataset import DecodedDataset
from netlathe.data.decoding import decode_dataset
from netlathe.data.holdout import align_holdout
from netlathe.data.pinned_splits import read_pinned_splits
from netlathe.data.preprocessing import Preprocessing
from netlathe.data.resolution import find_dataset
from netlathe.errors import InputError
from netlathe.spec import Limits
from tests.compatibility.generate_fixture import ARCHIVE
from tests.engine.split_tables import read_splits
from tests.engine.test_near_duplicates import generate_texture, save_image


@pytest.fixture(scope="session")
def legacy_storage(tmp_path_factory):
    """The storage directory of a deployment of release 0.1.0."""
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(ARCHIVE) as archive:
        members = (member for member in archive if member.name.startswith("sqlite/home/storage"))
        archive.extractall(directory, members, filter="data")
    return directory / "sqlite/home/storage"


@pytest.fixture
def write_report(legacy_storage):
    """Return a function that writes a report.json with the given `data`, seed and mistakes."""
    [path] = legacy_storage.glob("jobs/*/finalise/1/report.json")

    def write_file(directory, data_report, seed=0, mistakes=()):
        report = json.loads(path.read_bytes())
        report |= {"data": data_report, "labels": data_report["labels"]}
        report["spec"]["seed"] = seed
        report["candidates"][0]["test_detail"]["mistakes"] = list(mistakes)
        directory.mkdir(exist_ok=True)
        (directory / "report.json").write_text(json.dumps(report))
        return directory

    return write_file


@pytest.fixture
def decode_extension(tmp_path):
    """Return a function that decodes a dataset with the splits of a result directory."""

    def decode_pinned_dataset(reference, result_directory, holdout=None, **options):
        def read_samples(reference):
            return find_dataset(str(reference), Limits(), **options).read(
                Path(mkdtemp(dir=tmp_path))
            )

        samples, directory = read_samples(reference), Path(mkdtemp(dir=tmp_path), "data")
        holdout = holdout and align_holdout(samples, read_samples(holdout))
        pinned_splits = read_pinned_splits(result_directory)
        preprocessing, unused_seed = Preprocessing().replace_image_size(16), 99
        arguments = preprocessing, unused_seed, Limits(), directory, lambda _: None, holdout
        decode_dataset(samples, *arguments, pinned_splits)
        return DecodedDataset(directory, torch.device("cpu"))

    return decode_pinned_dataset


@pytest.fixture
def run_parent(load_dataset, write_report):
    """Return a function that decodes a dataset, and returns it with a result directory."""

    def write_result(reference, **options):
        dataset = load_dataset(reference, **options)
        directory = Path(dataset.pixels.filename).parent
        return dataset, write_report(directory, dataset.report.model_dump(mode="json"))

    return write_result


@pytest.fixture
def root(tmp_path):
    for number in range(30):
        path = tmp_path / f"set/{'ab'[number % 2]}/p{number}_0.png"
        save_image(generate_texture(number, 32), path)
    return tmp_path / "set"


def find_file(dataset, split):
    return next(file for file, name in read_splits(dataset).items() if name == split)


def test_unchanged_dataset_gets_the_same_index(root, run_parent, decode_extension):
    shutil.copy(root / "a/p0_0.png", root / "a/duplicate.png")
    shutil.copy(root / "a/p2_0.png", root / "b/conflict.png")
    parent, result_directory = run_parent(root)
    child = decode_extension(root, result_directory)
    excluded = {"report": {"notes"}, "preprocessing": True}
    assert len(parent.report.left_out) == 3
    assert child.index.model_dump(exclude=excluded) == parent.index.model_dump(exclude=excluded)


def test_new_images_train_unless_they_leak_a_held_out_image(root, run_parent, decode_extension):
    parent, result_directory = run_parent(root, group_by=r"^(p\d+)_")
    train_file, val_file, test_file = (find_file(parent, s) for s in ("train", "val", "test"))
    new_files = [f"a/p{number}_0.png" for number in range(100, 120)]
    for number, file in enumerate(new_files, 100):
        generate_texture(number, 32).save(root / file)
    shutil.copy(root / test_file, root / "a/copy.png")
    Image.open(root / val_file).save(root / "a/reencoded.jpg", quality=90)
    group_member = test_file.replace("_0", "_1")
    generate_texture(200, 32).save(root / group_member)
    (root / train_file).rename(root / train_file.replace(".png", "_renamed.png"))

    child = decode_extension(root, result_directory, group_by=r"^(p\d+)_")
    expected = read_splits(parent) | dict.fromkeys(new_files, "train")
    expected[train_file.replace(".png", "_renamed.png")] = expected.pop(train_file)
    assert read_splits(child) == expected
    left_out = {entry.file for entry in child.report.left_out}
    assert left_out == {"a/copy.png", "a/reencoded.jpg", group_member}
    assert any("1 training images of the parent job" in note for note in child.report.notes)


def test_new_holdout_image_is_not_trained_on(write_images, root, run_parent, decode_extension):
    holdout = write_images({"a": 6, "b": 6})
    for path in holdout.glob("*/*.png"):  # the same paths as in the dataset
        path.rename(path.with_name(f"p{2 * int(path.stem) + (path.parent.name == 'b')}_0.png"))
    parent, result_directory = run_parent(root, holdout=holdout)
    write_images({"a": 1})
    child = decode_extension(root, result_directory, holdout)
    for dataset_name in ("dataset", "holdout_dataset"):
        assert read_splits(child, dataset_name) == read_splits(parent, dataset_name)
    assert [entry.file for entry in child.report.left_out] == ["a/0.png"]
    assert not child.index.evaluates_on_train_images


def test_parquet_rows_with_one_name_keep_their_splits(root, run_parent, decode_extension, tmp_path):
    def write_parquet(paths):
        images = [{"bytes": path.read_bytes(), "path": "0.png"} for path in paths]
        labels = [path.parent.name for path in paths]
        pq.write_table(pa.table({"image": images, "label": labels}), tmp_path / "rows.parquet")
        return tmp_path / "rows.parquet"

    paths = sorted(root.glob("*/*"))
    parent, result_directory = run_parent(write_parquet(paths))
    child = decode_extension(write_parquet(paths[::-1]), result_directory)
    for split, rows in parent.index.rows.items():
        assert child.index.rows[split] == [len(paths) - 1 - row for row in reversed(rows)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("delete", "1 validation and test images are missing or unreadable"),
        ("truncate", "1 validation and test images are missing or unreadable"),
        ("overwrite", "are now the same image"),
        ("rename class", "it has the new classes 'c'"),
    ],
)
def test_changed_dataset_is_rejected(root, run_parent, decode_extension, change, message):
    parent, result_directory = run_parent(root)
    test_path = root / find_file(parent, "test")
    changes = {
        "delete": test_path.unlink,
        "truncate": lambda: test_path.write_bytes(b""),
        "overwrite": lambda: shutil.copy(root / find_file(parent, "train"), test_path),
        "rename class": lambda: (root / "b").rename(root / "c"),
    }
    changes[change]()
    with pytest.raises(InputError, match=message):
        decode_extension(root, result_directory)


def test_digest_covers_the_table_and_a_damaged_table_is_rejected(root, run_parent):
    result_directory = run_parent(root)[1]
    path = result_directory / "splits.csv"
    text, digest = path.read_text(), read_pinned_splits(result_directory).digest
    assert read_pinned_splits(run_parent(root)[1]).digest == digest
    path.write_text(text.replace("p0_0", "other"))
    assert read_pinned_splits(result_directory).digest != digest
    for damaged_text in ("", text[:-5], text.rsplit("\n", 2)[0], text.replace("val", "dev")):
        path.write_text(damaged_text)
        with pytest.raises(InputError, match=r"splits\.csv is missing or corrupt"):
            read_pinned_splits(result_directory)
    path.unlink()
    with pytest.raises(InputError, match=r"splits\.csv is missing or corrupt"):
        read_pinned_splits(result_directory)


def test_stored_job_of_release_0_1_0_keeps_its_splits(legacy_storage, decode_extension):
    [result_directory] = legacy_storage.glob("jobs/*/finalise/1")
    [index_path] = legacy_storage.glob("jobs/*/prepare/1/data/index.json")  # of the same request
    reference = json.loads((result_directory / "report.json").read_bytes())["spec"]["dataset"]
    upload_path = legacy_storage / "uploads/ada" / reference.removeprefix("upload:")
    child = decode_extension(upload_path, result_directory)
    assert child.index.rows == json.loads(index_path.read_bytes())["rows"]


def write_legacy_dataset(name, root):
    """Write the dataset of one entry of legacy_splits.json, and return its job options."""
    generator = np.random.default_rng(0)

    def write_noise(file):
        save_image(Image.fromarray(generator.integers(0, 256, (16, 16, 3), np.uint8)), root / file)

    if name == "duplicates":
        for number in range(50):
            write_noise(f"{'aaaaaabbbc'[number % 10]}/{number}.png")
        shutil.copy(root / "a/0.png", root / "a/copy.png")
        shutil.copy(root / "a/1.png", root / "b/conflict.png")
        (root / "b/empty.png").touch()
    elif name == "given val":
        for number in range(40):
            write_noise(f"{'train' if number < 30 else 'val'}/{'ab'[number % 2]}/{number}.png")
        shutil.copy(root / "val/a/30.png", root / "train/a/copy.png")
    elif name == "grouped label sets":
        lines = ["file,common,rare,patient"]
        for number in range(60):
            write_noise(f"{number}.png")
            lines.append(f"{number}.png,{number % 2},{int(number % 7 == 0)},p{number * 7 % 23}")
        (root / "labels.csv").write_text("\n".join(lines))
        return {"group_by": "patient"}
    else:
        (root / "masks").mkdir(parents=True)
        for number in range(30):
            write_noise(f"images/{number}.png")
            mask = np.tri(16, dtype=np.uint8) * (1 + (number % 3 == 0))
            Image.fromarray(mask).save(root / f"masks/{number}.png")
    return {}


# By dataset: the seed, and the report and held-out rows that the code of release 0.1.0 produced.
LEGACY_SPLITS = json.loads(Path(__file__).with_name("legacy_splits.json").read_bytes())


@pytest.mark.parametrize("name", LEGACY_SPLITS)
def test_splits_of_release_0_1_0_are_reproduced(write_report, decode_extension, tmp_path, name):
    expected, options = LEGACY_SPLITS[name], write_legacy_dataset(name, tmp_path / "set")
    result_directory = write_report(tmp_path / "result", expected["data"], expected["seed"])
    child = decode_extension(tmp_path / "set", result_directory, **options)
    assert (child.index.rows["val"], child.index.rows["test"]) == (
        expected["val"],
        expected["test"],
    )
    assert child.report.images == expected["data"]["images"]


def test_changed_dataset_of_release_0_1_0_is_rejected(write_report, decode_extension, tmp_path):
    expected, root = LEGACY_SPLITS["duplicates"], tmp_path / "set"
    write_legacy_dataset("duplicates", root)
    mistake = {"image": f"_images/{expected['test'][0]}.png", "label": 0, "predicted": 1}
    result_directory = write_report(tmp_path / "out", expected["data"], expected["seed"], [mistake])
    decode_extension(root, result_directory)
    # The counts stay the same, and the rows of the training images shift by one.
    (root / "a/1.png").rename(root / "a/z.png")
    renamed_report = json.loads(json.dumps(expected["data"]).replace("a/1.png", "a/z.png"))
    write_report(result_directory, renamed_report, expected["seed"], [mistake])
    with pytest.raises(InputError, match="its files are in another order"):
        decode_extension(root, result_directory)
    (root / "a/2.png").unlink()
    with pytest.raises(InputError, match=r"its train split has \d+ images, and had \d+"):
        decode_extension(root, result_directory)
