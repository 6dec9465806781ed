"""A dataset's digest covers the bytes that are decoded, and a confined job reads only its roots."""

import gc
import io
import shutil
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from netlathe.confinement import check_tree_allowed
from netlathe.data.resolution import find_dataset
from netlathe.errors import InputError
from netlathe.image_io import load_rgb_image
from netlathe.input_files import BLOCK_BYTES, InputDirectory
from netlathe.spec import Limits
from tests.shape_datasets import write_box_dataset, write_mask_dataset

MODIFIED, OUTSIDE = "was modified while the job", "outside the server's NETLATHE_DATA_ROOTS"


def read_pixels(dataset, scratch_directory):
    sample_list = dataset.read(scratch_directory)
    return {
        sample.name: load_rgb_image(sample.path, 10**6).tobytes() for sample in sample_list.samples
    }


def write_parquet(path, gray_values):
    def encode_image(gray_value):
        file = io.BytesIO()
        Image.new("L", (4, 4), gray_value).save(file, "png")
        return {"bytes": file.getvalue()}

    labels = ["ab"[index % 2] for index in range(len(gray_values))]
    pq.write_table(pa.table({"image": list(map(encode_image, gray_values)), "label": labels}), path)
    return path


@pytest.mark.parametrize("size", [0, 1, BLOCK_BYTES, 2 * BLOCK_BYTES + 7])
def test_input_file_reads_like_a_file_and_detects_any_change(tmp_path, size):
    content = np.random.default_rng(0).bytes(size)
    (path := tmp_path / "file").write_bytes(content)
    directory = InputDirectory(tmp_path)
    file = directory / "file"
    file.seek(size // 2)
    assert file.read(BLOCK_BYTES + 1) == content[size // 2 :][: BLOCK_BYTES + 1]
    assert file.compute_digest() == (InputDirectory(tmp_path) / "file").compute_digest()
    assert (directory / "file").read() == content
    inverted_tail = content[:-1] + bytes(255 - byte for byte in content[-1:])
    for changed in {content + b"\0", content[:-1], inverted_tail} - {content}:
        path.write_bytes(changed)
        with pytest.raises(InputError, match=MODIFIED):
            (directory / "file").read()


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_a_replaced_archive_is_never_read_under_the_old_digest(
    write_images, tmp_path, archive_format
):
    def write_archive(name):
        root = write_images({"a": 3, "b": 3}, tmp_path / name)
        (root / "padding").write_bytes(np.random.default_rng(0).bytes(2 * BLOCK_BYTES))
        return Path(shutil.make_archive(str(root), archive_format, root))

    old, new, latest = write_archive("old"), write_archive("new"), tmp_path / "latest"
    expected = read_pixels(find_dataset(str(old), Limits()), tmp_path / "expected")
    overwritten = find_dataset(str(shutil.copy(old, latest)), Limits())
    latest.write_bytes(new.read_bytes())
    with pytest.raises(InputError, match=MODIFIED):
        read_pixels(overwritten, tmp_path / "overwritten")
    renamed = find_dataset(str(shutil.copy(old, latest)), Limits())
    new.replace(latest)
    assert read_pixels(renamed, tmp_path / "renamed") == expected


@pytest.mark.parametrize(
    ("write_dataset", "pattern"),
    [
        (write_mask_dataset, "images/*"),
        (write_mask_dataset, "masks/*"),
        (write_box_dataset, "Annotations/*"),
    ],
)
@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_file_changed_after_hashing_stops_the_job(tmp_path, write_dataset, pattern, is_deleted):
    write_dataset(tmp_path / "set", 6)
    dataset = find_dataset(str(tmp_path / "set"), Limits())
    first, second, *_ = sorted((tmp_path / "set").glob(pattern))
    first.unlink()
    if not is_deleted:
        shutil.copy(second, first)
    with pytest.raises(InputError, match=MODIFIED):
        read_pixels(dataset, tmp_path / "scratch")


def test_a_parquet_file_changed_after_hashing_stops_the_job(tmp_path):
    dataset = find_dataset(str(write_parquet(tmp_path / "a.parquet", [1, 2])), Limits())
    write_parquet(tmp_path / "a.parquet", [3, 4])
    with pytest.raises(InputError, match=MODIFIED):
        dataset.read(tmp_path / "scratch")


def test_decoding_leaves_no_file_open(write_images, load_dataset):
    root = write_images({"a": 4, "b": 4})
    for suffix in ("jpg", "tiff", "webp", "gif"):
        Image.open(root / "a/0.png").rotate(len(suffix)).save(root / f"a/x.{suffix}")
    (root / "a/empty.png").touch()
    gc.disable()
    try:
        load_dataset(root)
        open_paths = [Path(file.path) for file in psutil.Process().open_files()]
    finally:
        gc.enable()
    assert not [path for path in open_paths if path.is_relative_to(root)]


@pytest.mark.parametrize(
    "name",
    ["images/0.png", "masks/0.png", "masks", "classes.txt", "labels.csv", "x.parquet", "."],
)
def test_link_out_of_the_allowed_roots_is_rejected(tmp_path, name):
    root, private = tmp_path / "allowed/set", tmp_path / "allowed-private"
    write_mask_dataset(root, 6)
    (root / "classes.txt").write_text("a\nb\nc")
    (root / "labels.csv").touch()
    pq.write_table(pa.table({"x": [1]}), root / "x.parquet")
    (root / name).rename(private)
    (root / name).symlink_to(private)
    with pytest.raises(InputError, match=OUTSIDE) as error:
        find_dataset(str(root), Limits(allowed_roots=(root.parent,)))
    assert private.name not in str(error.value)
    unconfined = find_dataset(str(root), Limits())
    confined = find_dataset(str(root), Limits(allowed_roots=(root.parent, private)))
    assert confined.digest == unconfined.digest
    assert len(read_pixels(confined, tmp_path / "scratch")) == 6


def test_a_link_created_after_listing_is_not_followed(write_images, tmp_path):
    root = write_images({"a": 3, "b": 3})
    dataset = find_dataset(str(root), Limits(allowed_roots=(root,)))
    (root / "a").rename(tmp_path / "private")
    (root / "a").symlink_to(tmp_path / "private")
    with pytest.raises(InputError, match=OUTSIDE):
        read_pixels(dataset, tmp_path / "scratch")


def test_an_archive_is_confined_but_its_unpacked_copy_is_not(write_images, tmp_path):
    archive = Path(shutil.make_archive(str(tmp_path / "x"), "tar", write_images({"a": 3, "b": 3})))
    dataset = find_dataset(str(archive), Limits(allowed_roots=(archive,)))
    assert len(read_pixels(dataset, tmp_path / "scratch")) == 6
    (link := tmp_path / "images/link.tar").symlink_to(archive)
    with pytest.raises(InputError, match=OUTSIDE):
        find_dataset(str(link), Limits(allowed_roots=(link.parent,)))


def test_links_inside_a_model_directory_are_confined(tmp_path):
    (directory := tmp_path / "allowed/model/nested").mkdir(parents=True)
    (tmp_path / "private").touch()
    (directory / "model.safetensors").symlink_to(tmp_path / "private")
    check_tree_allowed(directory.parent, None)
    check_tree_allowed(directory.parent, [tmp_path])
    with pytest.raises(InputError, match=OUTSIDE):
        check_tree_allowed(directory.parent, [tmp_path / "allowed"])
