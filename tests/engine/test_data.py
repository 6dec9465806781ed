"""Class directories, image files and archives."""

import io
import os
import shutil
import sys
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import create_transform

from netlathe.archives import MAX_DEFERRED_BYTES
from netlathe.data.preprocessing import Preprocessing
from netlathe.data.resolution import find_dataset
from netlathe.errors import InputError
from netlathe.image_io import load_rgb_image
from netlathe.spec import Limits


def collect_split_pixels(data):
    return {
        name: {data.pixels[row].tobytes() for row in rows} for name, rows in data.index.rows.items()
    }


def test_missing_splits_are_held_out_from_train_by_a_seeded_hash(write_images, load_dataset):
    root = write_images({"a": 40, "b": 20})
    data = load_dataset(root)
    # Pinned: a change of the hash would move every user's training images.
    assert data.report.counts == {"train": [21, 14], "val": [9, 5], "test": [10, 1]}
    assert len(set.union(*collect_split_pixels(data).values())) == 60
    assert load_dataset(root).index.rows == data.index.rows != load_dataset(root, seed=1).index.rows


def test_existing_splits_are_kept_and_classes_match_by_name(write_images, load_dataset):
    image_counts = {"Training/a": 5, "Training/b": 4, "Training/c": 2, "valid/a": 1, "valid/c": 2}
    report = load_dataset(write_images(image_counts | {"test/b": 3})).report
    assert report.counts == {"train": [5, 4, 2], "val": [1, 0, 2], "test": [0, 3, 0]}
    assert "Classes with no val image: 'b'." in report.notes


def test_a_class_may_be_named_train_and_a_split_may_have_a_longer_name(
    write_images, load_dataset, tmp_path
):
    assert load_dataset(write_images({"train": 5, "car": 5})).report.labels == ["car", "train"]
    image_counts = {f"seg_{s}/seg_{s}/{c}": 5 for s in ("train", "test") for c in ("train", "car")}
    report = load_dataset(write_images(image_counts, tmp_path / "doubled")).report
    assert (report.labels, report.counts["train"]) == (["car", "train"], [5, 5])
    assert report.images["val"] + report.images["test"] == 10


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow only Unicode names")
def test_non_utf8_class_names_stay_distinct(write_images, load_dataset):
    root = write_images({os.fsdecode(b"caf\xe9"): 5, os.fsdecode(b"caf\xe8"): 5})
    assert load_dataset(root).report.labels == [r"caf\xe8", r"caf\xe9"]


def test_unlabeled_test_directory_is_not_a_split(write_images, load_dataset):
    report = load_dataset(write_images({"train/a": 10, "train/b": 10, "test": 4})).report
    assert report.labels == ["a", "b"]
    assert report.notes[0].startswith("4 images, such as 'test/0.png', are in no class directory")


@pytest.mark.parametrize("container", ["directory", "zip", "gztar"])
def test_enclosing_and_hidden_directories_are_not_classes(
    write_images, load_dataset, tmp_path, container
):
    names = ["<b>é", "猫 =1"]
    ignored_counts = {"__MACOSX/set/a": 1, "set/.ipynb_checkpoints": 1, ".": 1}
    root = write_images({f"set/{name}": 5 for name in names} | ignored_counts)
    for name in (".DS_Store", "README.md", f"{names[0]}/Thumbs.db", f"{names[0]}/._0.png"):
        (root / "set" / name).write_text("x")
    reference = (
        root
        if container == "directory"
        else shutil.make_archive(str(tmp_path / "up"), container, root)
    )
    report = load_dataset(reference).report
    assert (report.labels, report.left_out) == (names, [])
    assert sum(map(sum, report.counts.values())) == 10


def test_unreadable_files_are_listed_and_many_are_an_error(write_images, load_dataset):
    root = write_images({"a": 10, "b": 10})
    (root / "a/0.png").write_bytes(b"")
    (root / "a/1.png").write_bytes((root / "a/1.png").read_bytes()[:200])
    left_out = load_dataset(root).report.left_out
    assert [entry.file for entry in left_out] == ["a/0.png", "a/1.png"]
    assert str(root) not in left_out[0].reason
    for index in range(4):
        (root / f"b/{index}.png").write_bytes(b"")
    with pytest.raises(InputError, match=r"6 of 20 images cannot be read.*a/0\.png"):
        load_dataset(root)


def test_duplicates_of_evaluation_images_are_removed_from_train(write_images, load_dataset):
    root = write_images({f"{s}/{c}": 5 for s in ("train", "val", "test") for c in "ab"})
    shutil.copy(root / "test/a/0.png", root / "train/a/leak.png")
    shutil.copy(root / "val/a/0.png", root / "train/a/leak2.png")
    shutil.copy(root / "train/a/1.png", root / "train/b/other.png")
    data = load_dataset(root)
    split_pixels = collect_split_pixels(data)
    assert not split_pixels["train"] & (split_pixels["val"] | split_pixels["test"])
    assert data.report.counts["test"] == [5, 5]
    assert {entry.file for entry in data.report.left_out} == {
        f"train/{name}.png" for name in ("a/leak", "a/leak2", "a/1", "b/other")
    }


def test_decoded_pixels_match_the_exported_preprocessing(write_images, load_dataset):
    root = write_images({"train/a": 3, "train/b": 3, "test/a": 0})
    image = Image.effect_mandelbrot((50, 31), (-2, -1, 1, 1), 20).convert("RGB")
    image.save(root / "test/a/wide.BMP")
    data = load_dataset(root)
    expected = create_transform(**data.preprocessing.model_dump())(image)
    torch.testing.assert_close(data.get_split("test").get_images(torch.tensor([0]))[0], expected)


@pytest.mark.parametrize(
    ("image", "suffix", "expected_color"),
    [
        (Image.fromarray(np.full((4, 4), 32896, np.uint16)), "png", (128, 128, 128)),
        (Image.new("L", (4, 4), 50), "tiff", (50, 50, 50)),
        (Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "tiff", (0, 255, 255)),
        (Image.new("RGBA", (4, 4), (9, 9, 9, 0)), "png", (255, 255, 255)),
        (Image.new("RGB", (4, 4), (255, 0, 0)).convert("P"), "png", (255, 0, 0)),
        (Image.new("F", (4, 4), 0.2), "tif", (51, 51, 51)),
        (Image.new("RGB", (4, 4), (128, 128, 128)), "webp", (128, 128, 128)),
        (Image.new("CMYK", (4, 4), (0, 0, 0, 255)), "JPG", (0, 0, 0)),
    ],
    ids=["16-bit", "gray", "cmyk", "transparent", "palette", "float", "webp", "cmyk-jpeg"],
)
def test_every_image_mode_converts_to_rgb(tmp_path, image, suffix, expected_color):
    image.save(tmp_path / f"image.{suffix}")
    assert load_rgb_image(tmp_path / f"image.{suffix}", 100).getpixel((1, 1)) == expected_color


def test_transparent_level_of_16_bit_gray_is_white(tmp_path):
    image = Image.fromarray(np.array([[2570, 5140]], np.uint16))
    image.save(tmp_path / "image.png", transparency=2570)
    assert np.asarray(load_rgb_image(tmp_path / "image.png", 100))[0, :, 0].tolist() == [255, 20]


def test_mixed_image_formats_and_sizes_are_read_but_postscript_is_not(write_images, load_dataset):
    root = write_images({"a": 3, "b": 3})
    for index, name in enumerate(["1.JPG", "2.jpeg", "3.bmp", "4.tiff", "5.webp", "6.gif"]):
        Image.new("RGB", (5 + 9 * index, 20), (40 * index, 0, 0)).save(root / "a" / name)
    Image.new("RGB", (4, 4)).save(root / "b/postscript.png", "eps")
    (root / "b/phone.HEIC").touch()
    report = load_dataset(root).report
    assert sum(report.images.values()) == 12
    assert [entry.reason for entry in report.left_out] == [
        "unreadable: cannot identify image file 'b/postscript.png'"
    ]
    assert "such as 'b/phone.HEIC', are in an unsupported format" in report.notes[0]


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save(tmp_path / "photo.jpg", exif=exif)
    assert load_rgb_image(tmp_path / "photo.jpg", 100).size == (4, 8)


def test_decoding_and_reading_keep_only_part_of_the_pixels_in_memory(load_dataset):
    load_dataset("sample:digits")  # so that no import is counted
    tracemalloc.start()
    data = load_dataset("sample:digits", preprocessing=Preprocessing().replace_image_size(96))
    count = sum(map(len, data.get_split("train").iterate_batches()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == data.report.images["train"]
    assert peak < data.pixels.nbytes / 3


def test_sampling_balances_a_rare_class(write_images, load_dataset):
    train = load_dataset(write_images({"common": 100, "rare": 7})).get_split("train")
    assert train.labels[train.sample_balanced_indices(10, seed=0)].bincount().tolist() == [5, 5]


@pytest.mark.parametrize(
    ("image_counts", "limits", "expected_error"),
    [
        ({"cats": 5}, {}, "one class, 'cats'"),
        ({"train/cats": 5}, {}, "one class, 'cats'"),
        ({".": 5}, {}, "no image is in a class directory"),
        ({f"{s}/{c}": 5 for s in ("learn", "check") for c in "ab"}, {}, "unclear which are"),
        ({"train": 5, "test": 5}, {}, "are splits, not classes"),
        ({"a": 0}, {}, "holds no images"),
        ({"a": 1, "b": 1}, {}, "too few different images"),
        ({"a": 5, "b": 5}, {"images": 9}, "limit of 9 images"),
        ({"a": 5, "b": 5}, {"image_pixels": 255}, "limit of 255 pixels"),
    ],
)
def test_invalid_dataset_is_rejected_with_the_cause(
    write_images, load_dataset, image_counts, limits, expected_error
):
    with pytest.raises(InputError, match=expected_error):
        load_dataset(write_images(image_counts), limits=Limits(**limits))


@pytest.mark.parametrize(
    ("name", "size", "expected_error"),
    [
        ("../escaped.png", 1, "points outside"),
        ("a\\..\\..\\escaped.png", 1, "points outside"),
        ("a" * 300, 1, "cannot unpack"),
        ("a/large.png", 2000, "limit of 1,000 bytes"),
    ],
)
def test_unsafe_zip_is_rejected(load_dataset, tmp_path, name, size, expected_error):
    with zipfile.ZipFile(tmp_path / "set.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, bytes(size))
    with pytest.raises(InputError, match=expected_error):
        load_dataset(tmp_path / "set.zip", limits=Limits(unpacked_bytes=1000))


def test_zip_read_without_extraction_equals_its_directory(write_images, load_dataset, tmp_path):
    root = write_images({"a": 10, "a/deeper": 2, "b": 10})
    (root / "a/0.png").write_bytes(b"")
    with (root / "b/0.png").open("ab") as large_file:
        large_file.write(bytes(MAX_DEFERRED_BYTES))
    with zipfile.ZipFile(tmp_path / "set.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for file in sorted(root.rglob("*.png"), reverse=True):
            archive.writestr(f"./{file.relative_to(root)}".replace("/", "\\"), file.read_bytes())
    unzipped, zipped = load_dataset(root), load_dataset(tmp_path / "set.zip")
    assert zipped.index == unzipped.index and len(unzipped.report.left_out) == 1
    assert (zipped.pixels == unzipped.pixels).all()
    find_dataset(str(tmp_path / "set.zip"), Limits()).read(tmp_path / "scratch")
    assert [file.name for file in (tmp_path / "scratch").rglob("*.png")] == ["0.png"]


def test_zip_with_a_corrupt_member_is_rejected(write_images, load_dataset, tmp_path):
    root = write_images({"a": 5, "b": 5})
    with zipfile.ZipFile(path := tmp_path / "set.zip", "w") as archive:
        for file in root.rglob("*.png"):
            archive.write(file, file.relative_to(root))
    path.write_bytes(path.read_bytes().replace(b"IEND", b"IEMD", 1))
    with pytest.raises(InputError, match=r"cannot unpack the archive \(Bad CRC"):
        load_dataset(path)


def test_symlink_in_an_archive_is_rejected(load_dataset, tmp_path):
    link = tarfile.TarInfo("a/link.png")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open(tmp_path / "set.tar", "w") as archive:
        archive.addfile(link, io.BytesIO())
    with pytest.raises(InputError, match="is a link"):
        load_dataset(tmp_path / "set.tar")
