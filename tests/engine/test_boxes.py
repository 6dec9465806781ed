"""Bounding boxes in Pascal VOC, COCO and YOLO formats."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from netlathe.data.formats import coco
from netlathe.data.preprocessing import Preprocessing
from netlathe.data.resolution import find_dataset
from netlathe.errors import InputError
from netlathe.spec import Limits
from tests.shape_datasets import (
    SHAPE_IMAGE_SIZE,
    SHAPE_NAMES,
    format_voc_xml,
    generate_shape_images,
    write_box_dataset,
)

FULL_SIZE = Preprocessing().replace_image_size(SHAPE_IMAGE_SIZE)
SHAPE_SAMPLES = list(generate_shape_images(12))
SPLITS = {"train": range(6), "valid": range(6, 9), "test": range(9, 12)}


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Image.Image):
        content.save(path)
    else:
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())


def write_split_files(root, image_pattern, annotation_pattern=None, format_boxes=None):
    """Write each sample. In a pattern, {0} is its index (per split, if it has the split {1})."""
    for split, indices in SPLITS.items():
        for index_in_split, index in enumerate(indices):
            image, _, boxes = SHAPE_SAMPLES[index]
            name = index_in_split if "{1}" in image_pattern else index
            write_file(root / image_pattern.format(name, split), image)
            if annotation_pattern:
                write_file(root / annotation_pattern.format(name, split), format_boxes(boxes))


def format_yolo_labels(boxes, as_polygons=False):
    def format_row(label, x1, y1, x2, y2):
        box = ((x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1)
        cells = (x1, y1, x2, y1 + 2, x1 + 3, y2) if as_polygons else box
        return " ".join(
            map(str, [SHAPE_NAMES.index(label), *(cell / SHAPE_IMAGE_SIZE for cell in cells)])
        )

    return "".join(f"{format_row(*box)}\n" for box in boxes)


def build_coco_document(indices, first_index=0):
    ids = {"disc": 3, "square": 17}
    categories = [
        {"id": category_id, "name": name, "supercategory": "shapes"}
        for name, category_id in ids.items()
    ]
    return {
        "categories": [*categories[::-1], {"id": 0, "name": "shapes", "supercategory": "none"}],
        "images": [
            {
                "id": index,
                "file_name": f"{index - first_index}.png",
                "width": SHAPE_IMAGE_SIZE,
                "height": SHAPE_IMAGE_SIZE,
            }
            for index in indices
        ],
        "annotations": [
            {"image_id": index, "category_id": ids[label], "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for index in indices
            for label, x1, y1, x2, y2 in SHAPE_SAMPLES[index][2]
        ],
    }


def write_voc_with_lists(root):
    write_box_dataset(root, 12)
    lists = {"trainval": range(9), "val": SPLITS["valid"], "test": SPLITS["test"]}
    for name, indices in (lists | {"disc_test": range(12)}).items():
        write_file(
            root / f"ImageSets/Main/{name}.txt", "".join(f"{index}\r\n" for index in indices)
        )


def write_zero_based_voc(root):
    def format_boxes(boxes):
        shifted = [(label, x1 - 1.0, y1 - 1.0, x2, y2) for label, x1, y1, x2, y2 in boxes]
        return "\ufeff" + format_voc_xml(shifted, (0, 0)).replace("\n", "\r\n")

    write_split_files(root, "{1}/{0}.png", "{1}/{0}.xml", format_boxes)


def write_coco_in_annotations(root):
    write_split_files(root, "{1}2017/{0}.png")
    for split, indices in SPLITS.items():
        write_file(
            root / f"annotations/instances_{split}2017.json",
            build_coco_document(indices, indices[0]),
        )
    write_file(root / "annotations/person_keypoints_train2017.json", build_coco_document(range(2)))


def write_coco_per_split(root):
    write_split_files(root, "{1}/{0}.png")
    for split, indices in SPLITS.items():
        text = "\ufeff" + json.dumps(build_coco_document(indices, indices[0]))
        write_file(root / split / "_annotations.coco.json", text)


def write_single_coco_file(root):
    document = build_coco_document(range(12))
    for split, indices in SPLITS.items():
        for index in indices:
            write_file(root / f"images/{split}/{index}.png", SHAPE_SAMPLES[index][0])
            document["images"][index]["file_name"] = f"C:\\photos\\images\\{split}\\{index}.png"
    write_file(root / "result.json", document)


def write_yolo_boxes(root):
    write_split_files(root, "images/{1}/{0}.png", "labels/{1}/{0}.txt", format_yolo_labels)
    write_file(root / "data.yaml", "train: images/train\nnames:\n  1: square\n  0: disc\n")


def write_yolo_polygons(root):
    def format_boxes(boxes):
        return "\ufeff" + format_yolo_labels(boxes, as_polygons=True).replace("\n", " \r\n\r\n")

    write_split_files(root, "{1}/images/{0}.png", "{1}/labels/{0}.txt", format_boxes)
    write_file(root / "data.yaml", "nc: 2\nnames: ['disc', 'square']\n")


def write_darknet(root):
    write_split_files(root, "obj/test{0}.png", "obj/test{0}.txt", format_yolo_labels)
    write_file(root / "obj.names", "disc\nsquare\n")
    for split, indices in SPLITS.items():
        write_file(
            root / f"{split}.txt", "".join(f"data/obj/test{index}.png\n" for index in indices)
        )


def collect_decoded_boxes(split):
    """Return the decoded boxes by sample index, identifying each sample by its pixels."""
    index_by_pixels = {sample[0].tobytes(): index for index, sample in enumerate(SHAPE_SAMPLES)}
    return {
        index_by_pixels[split.get_pil_image(index).tobytes()]: rows[rows[:, 4] >= 0].tolist()
        for index, rows in enumerate(split.get_targets(torch.arange(len(split))))
    }


@pytest.mark.parametrize(
    "write_dataset",
    [
        *(
            write_voc_with_lists,
            write_zero_based_voc,
            write_coco_in_annotations,
            write_coco_per_split,
            write_single_coco_file,
        ),
        *(write_yolo_boxes, write_yolo_polygons, write_darknet),
    ],
)
def test_every_format_yields_the_same_boxes_and_splits(load_dataset, tmp_path, write_dataset):
    write_dataset(tmp_path / "my training set")
    data = load_dataset(tmp_path, preprocessing=FULL_SIZE)
    assert (data.report.task, data.report.labels, data.report.left_out) == (
        "detection",
        SHAPE_NAMES,
        [],
    )
    for name, indices in zip(("train", "val", "test"), SPLITS.values(), strict=True):
        assert collect_decoded_boxes(data.get_split(name)) == {
            index: [
                [*corners, SHAPE_NAMES.index(label), 0]
                for label, *corners in SHAPE_SAMPLES[index][2]
            ]
            for index in indices
        }


def test_boxes_are_scaled_clipped_padded_and_reported(load_dataset, tmp_path):
    write_voc_with_lists(tmp_path)
    invalid_boxes = [("disc", 20, 4, 40, 12), ("disc", 8, 8, 9, 20), ("square", 40, 40, 50, 50)]
    write_file(
        tmp_path / "Annotations/9.xml", format_voc_xml([*invalid_boxes, ("square", 2, 2, 6, 8, 1)])
    )
    write_file(tmp_path / "Annotations/10.xml", format_voc_xml([]))
    write_file(
        tmp_path / "Annotations/11.xml", format_voc_xml([("square", 8, 8, 16, 24)], (64, 64))
    )
    write_file(tmp_path / "Annotations/0.xml", "<annotation><object>")
    (tmp_path / "Annotations/1.xml").unlink()
    archive = shutil.make_archive(str(tmp_path), "zip", tmp_path)
    data = load_dataset(archive, preprocessing=Preprocessing().replace_image_size((16, 64)))
    test = data.get_split("test")
    padding = [0, 0, 0, 0, -1, 0]
    assert test.get_targets(torch.tensor([2, 0, 1])).tolist() == [
        [[40, 2, 64, 6, 0, 0], [4, 1, 12, 4, 1, 1]],
        [padding, padding],
        [[8, 2, 16, 6, 1, 0], padding],
    ]
    assert test.labels.tolist() == [[0, 0], [0, 1], [1, 0]]
    assert [entry.file for entry in data.report.left_out] == ["0.png"]
    for note in (
        "2 boxes with no area in their image, such as one in '9.png'",
        "1 boxes, such as one in '9.png', reach past",
        "1 boxes, such as one in '9.png', are marked difficult",
        "'10.png', show no object",
        "'1.png', have no annotation",
    ):
        assert note in " ".join(data.report.notes)


def test_yolo_keeps_background_images_but_drops_a_split_without_boxes(load_dataset, tmp_path):
    write_yolo_boxes(tmp_path)
    write_file(tmp_path / "data.yaml", "names: [no, 7]")
    write_file(tmp_path / "labels/valid/0.txt", "")
    (tmp_path / "labels/valid/1.txt").unlink()
    for file in (tmp_path / "labels/test").iterdir():
        write_file(file, "")
    write_file(tmp_path / "runs/plot.png", Image.new("RGB", (9, 9)))
    data = load_dataset(tmp_path, preprocessing=FULL_SIZE)
    assert (data.report.labels, sum(data.report.images.values())) == (["no", "7"], 9)
    assert {
        index: len(rows) > 0 for index, rows in collect_decoded_boxes(data.get_split("val")).items()
    } == {
        6: False,
        7: False,
        8: True,
    }
    assert "The test split has no boxes, and is not used." in data.report.notes


def test_yolo_reads_custom_split_directories_from_data_yaml(load_dataset, tmp_path):
    write_yolo_boxes(tmp_path)
    for parent in ("images", "labels"):
        (tmp_path / parent / "test").rename(tmp_path / parent / "night")
    write_file(tmp_path / "data.yaml", "test: ./images/night\nnames: [disc, square]")
    assert sorted(
        collect_decoded_boxes(load_dataset(tmp_path, preprocessing=FULL_SIZE).get_split("test"))
    ) == [9, 10, 11]


def test_coco_ignores_crowds_and_matches_only_images_of_the_same_split(load_dataset, tmp_path):
    write_coco_per_split(root := tmp_path / "set")
    write_file(tmp_path / "outside.png", SHAPE_SAMPLES[0][0])
    valid = build_coco_document([6, 7, 8, 10], first_index=6)  # there is a 4.png in train only
    valid["annotations"][0]["iscrowd"] = 1
    valid["images"].append({"id": "x", "file_name": "../../outside.png"})
    write_file(root / "valid/_annotations.coco.json", valid)
    write_file(
        root / "test/_annotations.coco.json", build_coco_document([9], 9) | {"annotations": []}
    )
    data = load_dataset(root, preprocessing=FULL_SIZE)
    assert [entry.file for entry in data.report.left_out] == ["4.png", "../../outside.png"]
    held_out = collect_decoded_boxes(data.get_split("val")) | collect_decoded_boxes(
        data.get_split("test")
    )
    assert held_out[6][0][5] == 1
    assert {6, 7, 8} <= set(held_out) and 9 not in held_out


def test_single_class_is_accepted_and_a_duplicate_is_removed_from_train(load_dataset, tmp_path):
    write_split_files(
        tmp_path,
        "{1}/{0}.png",
        "{1}/{0}.xml",
        lambda boxes: format_voc_xml([("cell", *boxes[0][1:])]),
    )
    for suffix in ("png", "xml"):
        shutil.copy(tmp_path / f"test/0.{suffix}", tmp_path / f"train/leak.{suffix}")
    report = load_dataset(tmp_path).report
    assert (report.labels, [entry.file for entry in report.left_out]) == (
        ["cell"],
        ["train/leak.png"],
    )


@pytest.mark.parametrize("is_upright", [False, True])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_annotated_image_size_determines_box_orientation(
    load_dataset, tmp_path, orientation, is_upright
):
    write_voc_with_lists(tmp_path)
    exif = Image.Exif()
    stored = Image.new("RGB", (48, 32))
    exif[0x0112] = orientation
    stored.paste("white", (4, 2, 14, 9))
    stored.save(tmp_path / "JPEGImages/10.png", exif=exif)
    rotated = stored.transpose(Image.Transpose({5: 5, 6: 4, 7: 6, 8: 2}[orientation]))
    annotated_image = rotated if is_upright else stored
    write_file(
        tmp_path / "Annotations/10.xml",
        format_voc_xml([("disc", *annotated_image.getbbox())], annotated_image.size),
    )
    test = load_dataset(
        tmp_path, preprocessing=Preprocessing().replace_image_size((48, 32))
    ).get_split("test")
    corners = test.get_targets(torch.tensor([0]))[0, 0, :4]
    assert np.allclose(corners, test.get_pil_image(0).getbbox())


def build_modified_coco(**fields):
    document = build_coco_document(range(6))
    for record in document["annotations"]:
        record.update(fields)
    return document


COCO_TRAIN_FILE = "train/_annotations.coco.json"
ERROR_CASES = {
    "declares XML entities": (
        write_voc_with_lists,
        {"Annotations/0.xml": '<!DOCTYPE a [<!ENTITY b "c">]><annotation>&b;</annotation>'},
    ),
    "5,001 boxes, above the limit of 5,000": (
        write_voc_with_lists,
        {"Annotations/0.xml": format_voc_xml([("disc", 1, 1, 9, 9)] * 5001)},
    ),
    "2,003 classes, above the limit of 2,000": (
        write_voc_with_lists,
        {"Annotations/0.xml": format_voc_xml([(f"c{index}", 1, 1, 9, 9) for index in range(2001)])},
    ),
    "'Disc' and 'disc'": (
        write_voc_with_lists,
        {"Annotations/0.xml": format_voc_xml([("Disc", 1, 1, 9, 9)])},
    ),
    "not COCO JSON": (
        write_coco_per_split,
        {COCO_TRAIN_FILE: json.dumps(build_modified_coco())[:-9]},
    ),
    r"annotations\.0\.bbox": (
        write_coco_per_split,
        {COCO_TRAIN_FILE: build_modified_coco(bbox=[1, 2, 3])},
    ),
    "the category '5'": (
        write_coco_per_split,
        {COCO_TRAIN_FILE: build_modified_coco(category_id=5)},
    ),
    "no area or reach past": (
        write_coco_per_split,
        {
            COCO_TRAIN_FILE: build_modified_coco(bbox=[0.1, 0.1, 0.5, 0.5]),
            "test/_annotations.coco.json": {},
        },
    ),
    "listed images are missing": (
        write_coco_per_split,
        {COCO_TRAIN_FILE: build_coco_document(range(12))},
    ),
    "annotate the same images": (write_coco_per_split, {"train/old.json": build_modified_coco()}),
    "class 1 is not among the 1 named": (write_yolo_boxes, {"data.yaml": "names: [disc]"}),
    "is not YAML": (write_yolo_boxes, {"data.yaml": "names: [disc"}),
    "list different classes": (write_yolo_boxes, {"old.yaml": "names: [square, disc]"}),
}


@pytest.mark.parametrize("expected_error", ERROR_CASES)
def test_invalid_boxes_are_rejected_with_the_cause(load_dataset, tmp_path, expected_error):
    write_dataset, files = ERROR_CASES[expected_error]
    write_dataset(tmp_path)
    for name, content in files.items():
        write_file(tmp_path / name, content)
    with pytest.raises(InputError, match=expected_error):
        load_dataset(tmp_path)


def test_oversized_json_is_rejected(load_dataset, tmp_path):
    write_coco_per_split(tmp_path)
    os.truncate(tmp_path / COCO_TRAIN_FILE, coco.MAX_JSON_BYTES + 1)
    with pytest.raises(InputError, match="exceeds the limit of 536,870,912 bytes"):
        load_dataset(tmp_path)


def test_task_without_matching_annotations_is_rejected(load_dataset, write_images, tmp_path):
    boxes = write_box_dataset(tmp_path / "boxes", 8)
    classes = write_images({"a": 4, "b": 4})
    for reference, options, expected_error in [
        (boxes, {"task": "segmentation"}, "has no masks"),
        (boxes, {"task": "multilabel"}, "set task to detection"),
        (boxes, {"ignore_index": 0}, "ignore_index=0 applies only to masks"),
        (classes, {"task": "detection"}, "has no boxes"),
        ("sample:digits", {"task": "segmentation"}, "has no masks"),
    ]:
        with pytest.raises(InputError, match=expected_error):
            load_dataset(reference, **options)


@pytest.mark.parametrize("has_manifest", [False, True])
def test_isolated_annotation_files_do_not_change_the_classes(
    load_dataset, write_images, has_manifest
):
    root = write_images({"images": 10} if has_manifest else {"labels": 5, "cans": 5})
    directory = root / ("images" if has_manifest else "cans")
    if has_manifest:
        write_file(
            root / "data.csv",
            "file,kind\n" + "".join(f"{index}.png,{'ab'[index % 2]}\n" for index in range(10)),
        )
    before = load_dataset(root).report
    write_file(directory / "0.xml", format_voc_xml(SHAPE_SAMPLES[0][2]))
    write_file(directory / "1.txt", format_yolo_labels(SHAPE_SAMPLES[0][2]))
    write_file(directory / "some.json", build_coco_document(range(2)))
    write_file(root / "broken.json", '{"images": [')
    assert load_dataset(root).report == before


def test_class_directories_with_box_files_support_both_tasks(load_dataset, write_images):
    root = write_images({"a": 5, "b": 5})
    for image in list(root.glob("*/*.png")):
        write_file(image.with_suffix(".xml"), format_voc_xml([("thing", 1, 1, 9, 9)], (0, 0)))
    report = load_dataset(root).report
    assert (report.labels, "set task to detection" in report.notes[0]) == (["a", "b"], True)
    assert load_dataset(root, task="detection").report.labels == ["thing"]


def test_the_digest_covers_boxes_and_lists(tmp_path):
    write_voc_with_lists(tmp_path)
    digests = {find_dataset(str(tmp_path), Limits()).digest}
    for name, content in {
        "Annotations/0.xml": format_voc_xml([]),
        "ImageSets/Main/val.txt": "1",
    }.items():
        write_file(tmp_path / name, content)
        digests.add(find_dataset(str(tmp_path), Limits()).digest)
    assert len(digests) == 3
