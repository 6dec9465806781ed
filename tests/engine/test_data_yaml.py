"""`data.yaml` defines the splits and class names, whatever the directories are called."""

import shutil

import pytest
from PIL import Image

from netlathe.data.resolution import find_dataset
from netlathe.errors import InputError
from netlathe.spec import Limits

NAMES = "names: [cat, red fox]\n"


def write_yolo(root, directories, files):
    """Write two images with label files in each directory, and `files` as `{name: content}`."""
    for directory in directories:
        for index in range(2):
            image = root / directory / f"{index}.png"
            label = root / directory.replace("images", "labels") / f"{index}.txt"
            for path in (image, label):
                path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (4, 4)).save(image)
            label.write_text(f"{index} 0.5 0.5 0.5 0.5\n")
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


@pytest.fixture
def read_dataset(tmp_path_factory):
    def read_reference(reference, limits=None, **options):
        dataset = find_dataset(str(reference), limits or Limits(), **options)
        return dataset.read(tmp_path_factory.mktemp("scratch"))

    return read_reference


def get_split_directories(sample_list):
    """Return the names of the directories that each split's images are in."""
    directories = {}
    for sample in sample_list.samples:
        parts = [part for part in sample.file.split("/")[:-1] if part != "images"]
        directories.setdefault(sample.split, set()).add(parts[-1])
    return directories


EXPECTED_DIRECTORIES = {"train": {"val", "extra"}, "val": {"test"}, "test": {"train"}}
DEFINITIONS = {
    "relative": "train: [images/val, ./images/extra/]\nval: images/test\ntest: images/train\n",
    "path": "path: images\ntrain: [val, extra]\nvalidation: test\ntest: train\n",
    "datasets-directory": "path: ../datasets/set\ntrain: [images/val, images/extra]\n"
    "val: images/test\ntest: images/train\n",
    "other-machine": "path: /content/x\ntrain:\n- /mnt/x/images/val\n- images/extra\n"
    "val: C:\\data\\Images\\Test\ntest: /content/x/images/train\n",
    "lists": "train: [lists/a.txt, images/extra]\nval: b.txt\ntest: images/train\n",
}


@pytest.mark.parametrize("reference", ["directory", "zip", "yaml"])
@pytest.mark.parametrize("definition", DEFINITIONS)
def test_yaml_overrides_directory_names(tmp_path, read_dataset, definition, reference):
    directories = [f"images/{name}" for name in ("train", "val", "test", "extra", "valid")]
    files = {
        "data.yaml": DEFINITIONS[definition] + NAMES,
        "lists/a.txt": "./images/val/0.png\r\n\r\n/old/set/images/val/1.png\r\n",
        "b.txt": "./images/test/0.png\nimages/test/1.png",
        "train.txt": "images/train/0.png",
        "runs/args.yaml": "val: true\ndata: data.yaml\n",
    }
    root = write_yolo(tmp_path / "set", directories, files)
    if reference == "zip":
        root = shutil.make_archive(str(tmp_path / "upload"), "zip", tmp_path, "set")
    sample_list = read_dataset(root / "data.yaml" if reference == "yaml" else root)
    assert (sample_list.task, sample_list.labels) == ("detection", ["cat", "red fox"])
    assert (get_split_directories(sample_list), len(sample_list.samples)) == (
        EXPECTED_DIRECTORIES,
        8,
    )


def test_roboflow_paths_resolve_and_an_empty_split_may_be_missing(tmp_path, read_dataset):
    text = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 2\n" + NAMES
    root = write_yolo(tmp_path, ["train/images", "valid/images"], {"data.yaml": text})
    for reference in (root, root / "data.yaml"):
        sample_list = read_dataset(reference)
        assert get_split_directories(sample_list) == {"train": {"train"}, "val": {"valid"}}


def test_a_split_that_repeats_another_is_ignored(tmp_path, read_dataset):
    text = "train: images/a\nval: images/a\ntest:\n" + NAMES
    sample_list = read_dataset(write_yolo(tmp_path, ["images/a"], {"data.yaml": text}))
    assert [sample.split for sample in sample_list.samples] == ["train", "train"]


def test_a_yaml_outside_the_dataset_reads_only_what_it_names(tmp_path, read_dataset):
    root = write_yolo(tmp_path / "data/set", ["images/a", "images/b", "images/c"], {"x.json": "{}"})
    text = f"path: {root}\ntrain: images/a\nval: images/b\n{NAMES}"
    yaml_path = write_yolo(tmp_path / "configs", [], {"set.yaml": text}) / "set.yaml"
    expected = {"train": {"a"}, "val": {"b"}}
    assert get_split_directories(read_dataset(yaml_path)) == expected
    with pytest.raises(InputError, match=r"`train` in set\.yaml .* names no image"):
        read_dataset(yaml_path, Limits(allowed_roots=(yaml_path.parent,)))


SPLITS = "train: images/a\nval: images/b\n"


@pytest.mark.parametrize(
    ("content", "expected_labels"),
    [
        (SPLITS + "names: {1: '1.50', 0: 007}", ["007", "1.50"]),
        (SPLITS + "Names:\n  0: no\n  1: true", ["no", "true"]),
        ((SPLITS + NAMES).encode("utf-16"), ["cat", "red fox"]),
        (SPLITS + "nc: 3", ["0", "1", "2"]),
    ],
)
def test_class_names_stay_as_written(tmp_path, read_dataset, content, expected_labels):
    sample_list = read_dataset(
        write_yolo(tmp_path, ["images/a", "images/b"], {"data.yaml": content})
    )
    assert sample_list.labels == expected_labels
    assert get_split_directories(sample_list) == {"train": {"a"}, "val": {"b"}}


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        ("", "data.yaml is not a YAML mapping"),
        ("classes: 2", "data.yaml has none of the keys"),
        (SPLITS, "data.yaml has neither `names` nor `nc`"),
        (SPLITS + "names: cat, red fox", "`names` in data.yaml is 'cat, red fox'"),
        (SPLITS + "names:\n  0:cat\n  1:dog", "`names` in data.yaml .* space after the colon"),
        (SPLITS + NAMES + "nc: 3", "nc=3, but 2 entries"),
        ((SPLITS + "names: [é, b]").encode("cp1252"), "data.yaml is not YAML in UTF-8"),
        ("train: images/a\nval: valid/images\n" + NAMES, "`val` in data.yaml is 'valid/images'"),
        ("train: images/a\nval: images/a\ntest: c\n" + NAMES, "`test` in data.yaml is 'c'"),
        ("train: {a: b}\n" + NAMES, "`train` in data.yaml is {'a': 'b'}"),
    ],
)
def test_invalid_yaml_is_rejected_with_the_cause(tmp_path, read_dataset, content, expected_error):
    with pytest.raises(InputError, match=expected_error):
        read_dataset(write_yolo(tmp_path, ["images/a", "images/b"], {"data.yaml": content}))


def test_directories_are_not_classes_where_few_images_have_labels(tmp_path, read_dataset):
    text = "train: images\nval: images\n" + NAMES
    root = write_yolo(tmp_path, ["images/day", "images/night"], {"data.yaml": text})
    first, *others = root.glob("labels/*/*")
    for label_file in others:
        label_file.unlink()
    sample_list = read_dataset(root)
    assert (sample_list.task, len(sample_list.samples)) == ("detection", 4)
    first.unlink()
    with pytest.raises(InputError, match="have no YOLO label files"):
        read_dataset(root)


def test_yaml_defines_the_splits_of_class_directories(write_images, read_dataset):
    root = write_images({f"{split}/{name}": 1 for split in ("train", "other") for name in "ab"})
    (root / "data.yaml").write_text("train: other\nval: train\nnames: [a, b]")
    assert [
        (sample.file, sample.labels, sample.split) for sample in read_dataset(root).samples
    ] == [
        ("other/a/0.png", ("a",), "train"),
        ("other/b/0.png", ("b",), "train"),
        ("train/a/0.png", ("a",), "val"),
        ("train/b/0.png", ("b",), "val"),
    ]
