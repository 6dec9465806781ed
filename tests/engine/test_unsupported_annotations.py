"""Annotations without a reader stop the job. No directory name or other column replaces them."""

import io
import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from netlathe.data.formats import tables
from netlathe.data.resolution import find_dataset
from netlathe.errors import InputError
from netlathe.spec import Limits

IMAGES = [f"shard{shard}/{shard}{index}.png" for shard in range(2) for index in range(3)]
UNSUPPORTED = "has boxes or masks .* does not read yet"


def make_rows(header, row):
    rows = (
        row.replace("FILE", name).replace("CLASS", "ab"[index % 2])
        for index, name in enumerate(IMAGES)
    )
    return "\n".join([header, *rows]).lstrip()


def make_sidecars(suffix, content):
    return {name.replace(".png", suffix): content for name in IMAGES}


@pytest.fixture
def read_dataset(tmp_path, tmp_path_factory):
    """Write `files` beside two directories that resemble classes, and read the dataset."""

    def write_and_read(files, reference=".", **options):
        for name in IMAGES:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            Image.new("L", (4, 4)).save(tmp_path / name)
        for name, content in files.items():
            (tmp_path / name).write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )
        dataset = find_dataset(str(tmp_path / reference), Limits(), **options)
        return dataset.read(tmp_path_factory.mktemp("scratch"))

    return write_and_read


BOX_TABLES = {
    "_annotations.csv": make_rows(
        "filename,width,height,class,xmin,ymin,xmax,ymax", "FILE,4,4,CLASS,1,1,3,3"
    ),
    "export.csv": make_rows("image;label;x;y;w;h", "FILE;CLASS;0,1;0,1;0,5;0,5"),
    "train.csv": make_rows("image_id,bbox,source", 'FILE,"[1.0, 1.0, 2.0, 2.0]",CLASS'),
    "headerless.csv": make_rows("", "FILE,2,2,3,3,CLASS"),
    "rle.csv": make_rows("ImageId,ClassId,EncodedPixels", "FILE,CLASS,1 2 5 2"),
    "pairs.csv": make_rows("image,mask_path,category", "FILE,elsewhere/m.png,CLASS"),
    "studio.csv": make_rows("image,label", 'FILE,"[{""rectanglelabels"": [""CLASS""]}]"'),
    "metadata.jsonl": make_rows(
        "", '{"file_name": "FILE", "label": "CLASS", "objects": {"bbox": [[1, 1, 2, 2]]}}'
    ),
}


@pytest.mark.parametrize("name", BOX_TABLES)
def test_a_table_of_boxes_or_masks_is_not_read_as_classes(read_dataset, name):
    for options in ({}, {"task": "detection"}, {"reference": name, "task": "classification"}):
        with pytest.raises(InputError, match=f"{name} {UNSUPPORTED}"):
            read_dataset({name: BOX_TABLES[name]}, **options)


def test_label_column_selects_classes_from_a_table_of_boxes(read_dataset):
    files = {"_annotations.csv": BOX_TABLES["_annotations.csv"]}
    assert read_dataset(files, label_column="class").labels == ["a", "b"]


def test_label_columns_named_mask_and_box_are_not_geometry(read_dataset):
    text = make_rows("file,mask,box,polygon", "FILE,1,0,1")
    assert read_dataset({"labels.csv": text}).labels == ["mask", "box", "polygon"]


CVAT = '<annotations><image name="00.png"><box label="a" xtl="1" ytl="1"/></image></annotations>'
COCO = {"images": [{"id": 0, "file_name": "00.png"}], "categories": [{"id": 0, "name": "a"}]}
OTHER_FORMATS = {
    "CVAT XML": {"export.xml": CVAT},
    "LabelMe JSON": make_sidecars(".json", '{"shapes": [{"points": [[1, 1], [2, 2]]}]}'),
    "Label Studio": {"project-1.json": '[{"image": "/x-00.png", "rectanglelabels": ["a"]}]'},
    "VGG Image": {"via.json": '{"00.png1": {"regions": [{"shape_attributes": {}}]}}'},
    "JSON records": {
        "set.json": json.dumps(COCO | {"annotations": [{"segmentation": [[1, 1, 2, 2, 1, 3]]}]})
    },
    "rows of text": make_sidecars(".txt", "Car 0.00 0 -1.58 587.01 173.33 614.12 200.12"),
    "arrays": make_sidecars("_mask.npy", b"\x93NUMPY"),
    "is not COCO JSON": {"set.json": json.dumps(COCO)[:-9]},
    "labels.json seems to hold labels": {"labels.json": json.dumps(dict.fromkeys(IMAGES, "a"))},
    "00.json seems to hold labels": make_sidecars(".json", '{"label": "a"}'),
    "labels.xlsx seems to hold labels": {"labels.xlsx": b"PK"},
}


@pytest.mark.parametrize("expected_error", OTHER_FORMATS)
def test_directories_do_not_replace_unreadable_annotations(read_dataset, expected_error):
    with pytest.raises(InputError, match=expected_error):
        read_dataset(OTHER_FORMATS[expected_error])
    assert read_dataset({}, task="classification").labels == ["shard0", "shard1"]


def test_non_annotation_files_do_not_change_the_classes(read_dataset):
    files = make_sidecars(".txt", "A photo from 2024") | {
        "labels.json": json.dumps({name: name.partition("/")[0] for name in IMAGES}),
        "predictions.json": '[{"image": "00.png", "bbox": [1, 1, 2, 2]}]',
        "metadata.json": '[{"image": "00.png", "coordinates": [48.1, 11.5]}]',
        "labels.npy": b"\x93NUMPY",
    }
    assert read_dataset(files).labels == ["shard0", "shard1"]


@pytest.mark.parametrize("name", ["metadata.csv", "data.csv", "rows.jsonl"])
def test_oversized_manifest_is_not_skipped(read_dataset, tmp_path, name):
    (tmp_path / name).write_text(make_rows("file,label", "FILE,CLASS"))
    os.truncate(tmp_path / name, tables.MAX_TABLE_BYTES + 1)
    for options in ({}, {"task": "classification"}):
        with pytest.raises(InputError, match=f"{name} exceeds the manifest limit"):
            read_dataset({}, **options)


def test_label_file_is_read_or_rejected_but_not_skipped(read_dataset):
    text = make_rows("file,kind", "FILE,CLASS")
    assert read_dataset({"labels.csv": text}).labels == ["a", "b"]
    with pytest.raises(InputError, match=r"labels\.csv is not UTF-8"):
        read_dataset({"labels.csv": text.encode("utf-16")})
    with pytest.raises(InputError, match="unclear which column"):
        read_dataset({"labels.csv": make_rows("file,kind,size", "FILE,CLASS,CLASS")})


def encode_parquet(**columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file)
    return file.getvalue()


@pytest.mark.parametrize(
    "columns",
    [
        {"objects": {"bbox": [[1.0, 1.0, 2.0, 2.0]], "category": [0]}},
        {"things": [{"xmin": 1, "ymin": 1, "xmax": 2, "ymax": 2}]},
        {"bboxes": [[1, 1, 2, 2]]},
        {"x": 1, "y": 1, "w": 2, "h": 2},
        {"label": {"bytes": b"png"}},
        {"gt": b"png"},
        {"labels": [[0, 1], [1, 1]]},
        {"info": '{"bbox": [1, 1, 2, 2]}'},
    ],
    ids=str,
)
def test_parquet_with_boxes_or_masks_is_not_read_as_classes(read_dataset, columns):
    repeated = {name: [value] * 4 for name, value in columns.items()}
    content = encode_parquet(image=[{"bytes": b"png"}] * 4, kind=list("abab"), **repeated)
    with pytest.raises(InputError, match=UNSUPPORTED):
        read_dataset({"set.parquet": content}, "set.parquet")
    assert read_dataset({}, "set.parquet", label_column="kind").labels == ["a", "b"]


def test_a_parquet_manifest_is_not_skipped(read_dataset):
    content = encode_parquet(file_name=IMAGES, label=list("ababab"))
    with pytest.raises(InputError, match=r"metadata\.parquet seems to hold labels"):
        read_dataset({"metadata.parquet": content})
    content = encode_parquet(file_name=IMAGES, bbox=[[1, 1, 2, 2]] * 6)
    with pytest.raises(InputError, match=UNSUPPORTED):
        read_dataset({"metadata.parquet": content})
