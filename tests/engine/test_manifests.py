"""Manifests: CSV, TSV and JSON Lines tables that label image files."""

import json
import shutil
import unicodedata

import pytest

from netlathe.data.resolution import find_dataset
from netlathe.errors import InputError
from netlathe.spec import Limits

ANIMALS = ["cat", "red fox", "café", "cat", "red fox", "café"]
BASE_MANIFEST = "file,label\n" + "".join(
    f"img/{index}.png,{label}\n" for index, label in enumerate(ANIMALS)
)
LABEL_SETS = [("sea",), ("sea", "sun"), (), ("sun", "tree"), ("tree",), ("sea", "sun", "tree")]


@pytest.fixture
def read_dataset(tmp_path_factory):
    def read_reference(reference, **options):
        dataset = find_dataset(str(reference), Limits(), **options)
        return dataset.read(tmp_path_factory.mktemp("scratch"))

    return read_reference


@pytest.fixture
def write_dataset(write_images):
    """Return a function that writes `{name: text}` and six images, or `image_counts`."""

    def write_tables(tables, image_counts=None):
        root = write_images(image_counts or {"img": 6})
        for name, text in tables.items():
            (root / name).parent.mkdir(exist_ok=True)
            (root / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return root

    return write_tables


def list_sample_labels(sample_list):
    return [sample.labels for sample in sample_list.samples]


def format_manifest(header, format_cell, rows=LABEL_SETS):
    return (
        header
        + "\n"
        + "".join(f"{index}.png,{format_cell(row)}\n" for index, row in enumerate(rows))
    )


@pytest.mark.parametrize(
    "text",
    [
        BASE_MANIFEST,
        BASE_MANIFEST.replace(",", ";"),
        BASE_MANIFEST.replace(",", "\t"),
        BASE_MANIFEST.replace(",", " , "),
        "\ufeff" + BASE_MANIFEST.replace("\n", "\r\n"),
        BASE_MANIFEST.replace("\n", "\r"),
        "Animals of 2024,\nExported by,me\n\n" + BASE_MANIFEST,
        "sep=,\n" + BASE_MANIFEST,
        BASE_MANIFEST.replace("\n", "\n\n,\n") + "The end\n",
        BASE_MANIFEST.replace("file,label", "File Name,LABEL"),
        BASE_MANIFEST.replace("file,label", "Datei,Tier"),
        BASE_MANIFEST.removeprefix("file,label\n"),
        BASE_MANIFEST.replace("/", "\\"),
        BASE_MANIFEST.replace("img/", "").replace(".png", ""),
        BASE_MANIFEST.replace("img/", "00").replace(".png", ".0"),
        BASE_MANIFEST.replace("img/", "C:\\Users\\me\\set\\IMG\\").replace(".png", ".PNG"),
        BASE_MANIFEST.replace("img/", "../input/set/img/"),
        BASE_MANIFEST.replace("é", "e\u0301", 1),
        ",id,label\n"
        + "".join(f"{5 - index},{index},{label}\n" for index, label in enumerate(ANIMALS)),
        "".join(
            json.dumps({"file_name": f"{index}.png", "label": label}) + "\n"
            for index, label in enumerate(ANIMALS)
        ),
    ],
    ids=lambda text: ascii(text[:32]),
)
def test_manifest_formatting_variants_yield_the_same_samples(write_dataset, read_dataset, text):
    sample_list = read_dataset(write_dataset({"a.jsonl" if text[0] == "{" else "a.CSV": text}))
    assert [(sample.name, *sample.labels) for sample in sample_list.samples] == [
        (f"img/{index}.png", unicodedata.normalize("NFC", label))
        for index, label in enumerate(ANIMALS)
    ]
    assert (sample_list.task, sample_list.left_out) == ("classification", [])


def make_indicator_formatter(true_text, false_text):
    return lambda row: ",".join(
        true_text if label in row else false_text for label in ("sea", "sun", "tree")
    )


@pytest.mark.parametrize(
    "text",
    [
        format_manifest("Filenames,sea,sun,tree", make_indicator_formatter("1", "0")),
        format_manifest("filename, sea, sun, tree", make_indicator_formatter(" 1.0", " 0.0")),
        format_manifest("file,sea,sun,tree", make_indicator_formatter("1.00E+00", '"0,00"')),
        format_manifest("file,sea,sun,tree", make_indicator_formatter("x", "")),
        format_manifest("file,sea,sun,tree", make_indicator_formatter("TRUE", "FALSE")),
        format_manifest("file,sea,sun,tree", make_indicator_formatter("1", "-1")),
        format_manifest("file,labels", ";".join),
        format_manifest("file,Finding Labels", "|".join),
        format_manifest("file,tags", " ".join),
        format_manifest("file,tags", "\xa0".join),
        format_manifest("file,labels", lambda row: f'"{", ".join(row)}"'),
        format_manifest("file,labels", lambda row: f'"{list(row)}"'),
        "".join(
            json.dumps({"image": f"{index}.png", "labels": row}) + "\n"
            for index, row in enumerate(LABEL_SETS)
        ),
    ],
    ids=lambda text: ascii(text[:48]),
)
def test_multiple_labels_may_be_indicator_columns_or_a_list(write_dataset, read_dataset, text):
    sample_list = read_dataset(write_dataset({"a.jsonl" if text[0] == "{" else "a.csv": text}))
    assert (sample_list.task, list_sample_labels(sample_list)) == ("multilabel", LABEL_SETS)
    assert sample_list.labels == ["sea", "sun", "tree"]


def test_empty_indicator_cell_is_reported(write_dataset, read_dataset):
    sample_list = read_dataset(
        write_dataset({"a.csv": format_manifest("file,sea,sun", str, ["NaN,1", "0,1", "1,0"])})
    )
    assert "Empty cells are read as 0 in the columns 'sea'." in sample_list.notes


def test_integer_labels_are_sorted_numerically(write_dataset, read_dataset):
    sample_list = read_dataset(
        write_dataset(
            {"a.csv": format_manifest("id,Target", str, ["10 2", "2", "1", "0", "0 1", "2"])}
        )
    )
    assert (sample_list.labels, list_sample_labels(sample_list)[0]) == (
        ["0", "1", "2", "10"],
        ("10", "2"),
    )
    sample_list = read_dataset(
        write_dataset({"a.csv": format_manifest("id,label", str, ["[0 1 1]", "[1. 0. 0.]"] * 3)})
    )
    assert list_sample_labels(sample_list)[:2] == [("1", "2"), ("0",)]


def test_row_per_label_is_multilabel_but_one_repeated_row_is_not(write_dataset, read_dataset):
    rows = "".join(
        f"{index}.png,{label}\n" for index in range(6) for label in ("sea", f"sun{index % 2}")
    )
    assert list_sample_labels(read_dataset(write_dataset({"a.csv": "file,label\n" + rows})))[1] == (
        "sea",
        "sun1",
    )
    assert (
        read_dataset(write_dataset({"a.csv": BASE_MANIFEST + "img/0.png,red fox\n"})).task
        == "classification"
    )


def test_empty_cell_is_unlabeled_unless_the_task_is_multilabel(write_dataset, read_dataset):
    root = write_dataset({"a.csv": BASE_MANIFEST.replace("0.png,cat", "0.png,")})
    assert [(entry.file, entry.reason) for entry in read_dataset(root).left_out] == [
        ("img/0.png", "no label")
    ]
    assert list_sample_labels(read_dataset(root, task="multilabel"))[:2] == [(), ("red fox",)]


def test_task_decides_whether_a_cell_is_a_list(write_dataset, read_dataset):
    rows = [f"{color} {garment}" for color in ("red", "blue") for garment in ("hat", "tie", "bag")]
    root = write_dataset({"a.csv": format_manifest("file,label", str, rows)})
    with pytest.raises(InputError, match=r"'red hat'.*may be one label or several: set task"):
        read_dataset(root)
    assert list_sample_labels(read_dataset(root, task="classification"))[0] == ("red hat",)
    assert list_sample_labels(read_dataset(root, task="multilabel"))[0] == ("hat", "red")


def test_label_column_selects_among_ambiguous_columns(write_dataset, read_dataset):
    root = write_dataset(
        {"a.csv": format_manifest("file,Animal,place", str, ["cat,in", "dog,out", "dog,in"] * 2)}
    )
    with pytest.raises(InputError, match="among 'Animal', 'place': set label_column"):
        read_dataset(root)
    assert read_dataset(root, label_column="animal").labels == ["cat", "dog"]
    assert list_sample_labels(read_dataset(root, label_column=("animal", "place")))[0] == (
        "cat",
        "in",
    )


@pytest.mark.parametrize(
    ("text", "options", "expected_error"),
    [
        ("", {}, "a.csv has no rows"),
        (format_manifest("file,label", str, ["", ""]), {}, "no image of the dataset has a label"),
        (BASE_MANIFEST.encode("cp1252"), {}, "not UTF-8"),
        (BASE_MANIFEST.encode("utf-16"), {}, "not UTF-8"),
        (BASE_MANIFEST.replace("cat", "Cat", 1), {}, "labels 'Cat' and 'cat'"),
        (BASE_MANIFEST.replace("cat", "cat,dog", 1), {}, "line 2, has more cells"),
        (BASE_MANIFEST.replace("cat", '"cat', 1), {}, "line 2.*check its quotes"),
        (BASE_MANIFEST.replace("img/", "img/x"), {}, "no column of a.csv names an image"),
        (
            BASE_MANIFEST.replace("img/", "img/x", 4),
            {},
            r"4 of 6 listed.*'img/x0.png' \(a.csv, line 2",
        ),
        (BASE_MANIFEST, {"label_column": "kind"}, "its columns are 'file', 'label'"),
        (BASE_MANIFEST, {"group_by": "lable"}, "nearest are 'label'"),
        (
            format_manifest("file,sea,sea,tree", make_indicator_formatter("1", "0")),
            {},
            "two columns named 'sea'",
        ),
        (
            format_manifest("file,sea,sun", str, ["1,0", "2,1"] + ["0,1"] * 4),
            {},
            "'2' in the column 'sea'",
        ),
        (format_manifest("file,label,split", str, ["a,train", "b,tset"]), {}, "line 3: 'tset'"),
        (
            format_manifest("file,labels", ";".join),
            {"task": "classification"},
            "'img/1.png' has 2 labels",
        ),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_invalid_manifest_is_rejected_with_the_cause(
    write_dataset, read_dataset, text, options, expected_error
):
    with pytest.raises(InputError, match=expected_error):
        read_dataset(write_dataset({"a.csv": text}), **options)


def get_sample_splits(sample_list):
    return {sample.name: sample.split for sample in sample_list.samples}


def test_kaggle_test_directory_is_not_labeled_by_the_sample_submission(write_dataset, read_dataset):
    tables = {
        "train.csv": "id_code,diagnosis\n0,1\n1,0\n2,1\n",
        "test.csv": "id_code,age\n0,30\n1,40\n2,30\n",
        "sample_submission.csv": "id_code,diagnosis\n0,0\n1,0\n2,1\n",
    }
    sample_list = read_dataset(write_dataset(tables, {"train_images": 3, "test_images": 5}))
    assert get_sample_splits(sample_list) == {
        f"train_images/{index}.png": "train" for index in range(3)
    }
    assert list_sample_labels(sample_list) == [("1",), ("0",), ("1",)]
    assert any(
        note.startswith("5 images, such as 'test_images/0.png'") for note in sample_list.notes
    )


def test_each_split_may_have_a_separate_manifest(write_dataset, read_dataset):
    tables = {
        "train/_classes.csv": "filename, a, b\n0.png, 1, 0\n1.png, 1, 1\n",
        "valid/_classes.csv": "filename, b, c\n0.png, 0, 1\n1.png, 1, 0\n",
        "test/_classes.csv": "filename, a, b\n0.png, 0, 0\n1.png, 0, 0\n",
    }
    sample_list = read_dataset(write_dataset(tables, {"train": 2, "valid": 2, "test": 2}))
    assert [(sample.split, sample.labels) for sample in sample_list.samples] == [
        ("train", ("a",)),
        ("train", ("a", "b")),
        ("val", ("c",)),
        ("val", ("b",)),
    ]
    assert "The test split has no labels, and is not used." in sample_list.notes


@pytest.mark.parametrize(
    "text",
    [
        "file,label,Split\na/0.png,x,Training\na/1.png,y,\ntest/0.png,x,PublicTest\n",
        "file,label,data set\na/0.png,x,train\na/1.png,y,train\ntest/0.png,x,test\n",
        "file,label\na/0.png,x\na/1.png,y\ntest/0.png,x\n",
    ],
)
def test_split_comes_from_a_column_or_the_image_directory(write_dataset, read_dataset, text):
    sample_list = read_dataset(write_dataset({"metadata.csv": text}, {"a": 2, "test": 1}))
    assert get_sample_splits(sample_list) == {
        "a/0.png": "train",
        "a/1.png": "train",
        "test/0.png": "test",
    }


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("predictions.csv", "file,label\na/0.png,x\na/1.png,y\nb/0.png,x\nb/1.png,y\n"),
        ("run 3.csv", "file,label\na/0.png,x\na/1.png,y\nb/0.png,x\nb/1.png,y\n"),
        ("metadata.csv", "file,author\na/0.png,x\na/1.png,y\nb/0.png,x\nb/1.png,y\n"),
        ("labels.csv", "file,label\na/0.png,x\nb/1.png,y\n"),
        ("labels.csv", "id,label\n0,a\n1,b\n"),
        ("labels.csv", b"\xff\xfe\x00\x01"),
    ],
)
def test_unrelated_table_does_not_replace_class_directories(
    write_dataset, read_dataset, name, text
):
    assert read_dataset(write_dataset({name: text}, {"a": 2, "b": 2})).labels == ["a", "b"]


def test_table_that_repeats_the_train_directories_keeps_the_test_split(write_dataset, read_dataset):
    text = "file,label\ntrain/a/0.png,a\ntrain/b/0.png,b\n"
    sample_list = read_dataset(
        write_dataset({"train.csv": text}, {"train/a": 1, "train/b": 1, "test/b": 1})
    )
    assert get_sample_splits(sample_list)["test/b/0.png"] == "test"


def test_selected_manifest_overrides_class_directories(write_dataset, read_dataset):
    text = "file,kind\na/0.png,x\na/1.png,y\nb/0.png,x\n"
    root = write_dataset({"run 3.csv": text}, {"a": 2, "b": 2})
    assert read_dataset(root / "run 3.csv").labels == ["x", "y"]
    assert "'run 3.csv'. To take the labels from one" in read_dataset(root).notes[0]


def test_overlapping_manifests_and_ambiguous_file_names_are_rejected(write_dataset, read_dataset):
    root = write_dataset({"a.csv": BASE_MANIFEST, "b.csv": BASE_MANIFEST.replace("cat", "dog")})
    with pytest.raises(InputError, match=r"a\.csv and b\.csv label the same images"):
        read_dataset(root)
    write_dataset({"a.csv": BASE_MANIFEST.replace("img/", "")}, {"more": 1})
    with pytest.raises(InputError, match=r"line 2: '0.png' may be 'img/0.png' or 'more/0.png'"):
        read_dataset(root / "a.csv")


def test_manifest_matches_no_file_outside_the_dataset(
    write_dataset, write_images, read_dataset, tmp_path
):
    outside = write_images({".": 1}, tmp_path / "private") / "0.png"
    root = write_dataset({"a.csv": f"{BASE_MANIFEST}../private/0.png,cat\n{outside},cat\n"})
    for reference in (root, root / "a.csv", shutil.make_archive(str(tmp_path / "up"), "zip", root)):
        sample_list = read_dataset(reference)
        assert [entry.file for entry in sample_list.left_out] == ["../private/0.png", str(outside)]
        assert len(sample_list.samples) == 6


def test_the_digest_covers_labels_splits_and_groups(write_dataset):
    def compute_digest(text, **options):
        return find_dataset(
            str(write_dataset({"a.csv": text}, {"img": 0})), Limits(), **options
        ).digest

    write_dataset({})
    text = format_manifest("file,label,split,part", str, ["a,train,1", "b,train,2", "a,test,3"])
    texts = [text.replace(*change) for change in [("b,", "c,"), ("test", "val"), (",3", ",4")]]
    digests = [compute_digest(variant, group_by="part") for variant in (text, *texts)] + [
        compute_digest(text)
    ]
    assert len(set(digests)) == 5
    assert compute_digest(text.replace(",", ";")) == compute_digest(text)
