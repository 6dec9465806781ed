"""Segmentation masks: their layouts, encodings and class names."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from netlathe.data.formats.mask_class_map import VOC_NAMES, compute_voc_color
from netlathe.data.preprocessing import Preprocessing
from netlathe.data.resolution import find_dataset
from netlathe.data.samples import IGNORE_INDEX
from netlathe.errors import InputError
from netlathe.spec import Limits
from tests.shape_datasets import (
    SHAPE_IMAGE_SIZE,
    format_voc_xml,
    generate_shape_images,
    write_mask_dataset,
)

FULL_SIZE = Preprocessing().replace_image_size(SHAPE_IMAGE_SIZE)
SHAPE_SAMPLES = list(generate_shape_images(12))
BINARY_LABELS = ["background", "foreground"]
SHAPE_LABELS = ["background", "disc", "square"]
NUMBERED_LABELS = ["background", "1", "2"]
VOC_PALETTE = [compute_voc_color(value) for value in range(256)]
COLORS = [(0, 0, 0), (0, 0, 200), (200, 10, 0)]


def make_value_encoder(*values, mode=None, dtype=np.uint8):
    return lambda mask: Image.fromarray(np.array(values, dtype)[mask]).convert(mode)


def make_palette_encoder(colors, values=(0, 1, 2)):
    def encode_mask(mask):
        image = make_value_encoder(*values)(mask)
        image.putpalette(np.array(colors, np.uint8).tobytes())
        return image

    return encode_mask


def write_dataset(
    root,
    encode_mask=Image.fromarray,
    image_pattern="images/{}.png",
    mask_pattern="masks/{}.png",
    files=None,
):
    """Write each sample and `files`. In a pattern, {0} is the sample's index and {1} its split."""
    for index, (image, class_mask, _) in enumerate(SHAPE_SAMPLES):
        split = ("train", "train", "valid", "test")[index % 4]
        for pattern, content in ((image_pattern, image), (mask_pattern, encode_mask(class_mask))):
            path = root / pattern.format(index, split)
            path.parent.mkdir(parents=True, exist_ok=True)
            content.save(path)
    for name, text in (files or {}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())
    return root


def collect_decoded_masks(data):
    """Return the decoded masks by sample index, identifying each sample by its pixels."""
    index_by_pixels = {sample[0].tobytes(): index for index, sample in enumerate(SHAPE_SAMPLES)}
    masks = {}
    for split in map(data.get_split, ("train", "val", "test")):
        for index, mask in enumerate(split.get_targets(torch.arange(len(split)))):
            masks[index_by_pixels[split.get_pil_image(index).tobytes()]] = mask.numpy()
    return masks


def assert_classes(data, classes):
    masks = collect_decoded_masks(data)
    assert len(masks) == len(SHAPE_SAMPLES)
    for index, mask in masks.items():
        assert np.array_equal(mask, np.array(classes)[SHAPE_SAMPLES[index][1]])


def test_masks_provide_targets_and_the_classes_of_each_image(load_dataset, tmp_path):
    data = load_dataset(write_mask_dataset(tmp_path, 12), preprocessing=FULL_SIZE)
    assert (data.report.task, data.report.labels) == ("segmentation", SHAPE_LABELS)
    assert_classes(data, [0, 1, 2])
    train = data.get_split("train")
    targets = train.get_targets(torch.arange(len(train)))
    assert (targets.dtype, train.labels.dtype) == (torch.uint8, torch.float32)
    for row, mask in enumerate(targets):
        assert train.get_class_indices(row) == mask.unique().tolist()
    assert data.report.counts["train"] == train.labels.sum(0).tolist()
    assert len(set(train.sample_balanced_indices(4, seed=0).tolist())) == 4


TRANSPARENT, BLACK, WHITE = (255, 255, 255, 0), (0, 0, 0, 255), (255,) * 4
MASK_ENCODINGS = {
    "0/255": (make_value_encoder(0, 255, 255), None, BINARY_LABELS, [0, 1, 1]),
    "0/1": (make_value_encoder(0, 1, 1), None, BINARY_LABELS, [0, 1, 1]),
    "1-bit": (make_value_encoder(0, 255, 255, mode="1"), None, BINARY_LABELS, [0, 1, 1]),
    "16-bit": (
        make_value_encoder(0, 65535, 65535, dtype=np.uint16),
        None,
        BINARY_LABELS,
        [0, 1, 1],
    ),
    "rgb gray": (make_value_encoder(0, 1, 2, mode="RGB"), None, NUMBERED_LABELS, [0, 1, 2]),
    "rgba gray": (make_value_encoder(0, 255, 255, mode="RGBA"), None, BINARY_LABELS, [0, 1, 1]),
    "in the alpha": (
        make_value_encoder((0, 0, 0, 0), BLACK, BLACK),
        None,
        BINARY_LABELS,
        [0, 1, 1],
    ),
    "white on transparent": (
        make_value_encoder(TRANSPARENT, WHITE, WHITE),
        None,
        BINARY_LABELS,
        [0, 1, 1],
    ),
    "ignored": (make_value_encoder(0, 1, 255), "sky\nroad", ["sky", "road"], [0, 1, IGNORE_INDEX]),
    "palette": (make_palette_encoder(COLORS), None, NUMBERED_LABELS, [0, 1, 2]),
    "white first": (
        make_palette_encoder([(255,) * 3, (0,) * 3], (1, 0, 0)),
        None,
        BINARY_LABELS,
        [0, 1, 1],
    ),
    "palette per mask": (
        lambda mask: make_value_encoder(*COLORS)(mask).quantize(3),
        None,
        ["background", "#0000c8", "#c80a00"],
        [0, 1, 2],
    ),
    "one color": (
        make_value_encoder(*COLORS[:2], COLORS[1]),
        "cell",
        ["background", "cell"],
        [0, 1, 1],
    ),
    "voc colors": (
        make_value_encoder(VOC_PALETTE[0], VOC_PALETTE[1], VOC_PALETTE[255]),
        None,
        BINARY_LABELS,
        [0, 1, IGNORE_INDEX],
    ),
    "labelmap": (
        make_value_encoder(*COLORS),
        "# label:color_rgb\nbackground:0,0,0::\nsquare:200,10,0::\ndisc:0,0,200::",
        ["background", "square", "disc"],
        [0, 2, 1],
    ),
    "color first": (
        make_value_encoder(*COLORS),
        "0 0 0\tbackground\n0 0 200\tdisc\n200 10 0\tsquare",
        SHAPE_LABELS,
        [0, 1, 2],
    ),
    "windows": (
        make_value_encoder(0, 1, 2),
        "\ufeffbackground \r\ndisc\r\nsquare\r\n\r\n",
        SHAPE_LABELS,
        [0, 1, 2],
    ),
    "no background": (make_value_encoder(0, 1, 2), "disc\nsquare", SHAPE_LABELS, [0, 1, 2]),
    "from 1": (make_value_encoder(1, 2, 3), "\n".join(SHAPE_LABELS), SHAPE_LABELS, [0, 1, 2]),
    "evenly spaced": (
        make_value_encoder(0, 128, 255),
        "\n".join(SHAPE_LABELS),
        SHAPE_LABELS,
        [0, 1, 2],
    ),
    "numbered": (
        make_value_encoder(0, 26, 7),
        "26 disc\n7: square",
        ["background", "square", "disc"],
        [0, 2, 1],
    ),
}


@pytest.mark.parametrize(
    ("encode_mask", "names", "labels", "classes"), MASK_ENCODINGS.values(), ids=MASK_ENCODINGS
)
def test_every_mask_encoding_maps_to_its_classes(
    load_dataset, tmp_path, encode_mask, names, labels, classes
):
    root = write_dataset(tmp_path, encode_mask, files=names and {"classes.txt": names})
    data = load_dataset(root, preprocessing=FULL_SIZE)
    assert data.report.labels == labels
    assert_classes(data, classes)


@pytest.mark.parametrize(
    ("image_pattern", "mask_pattern"),
    [
        ("set/{1}/images/{0}.png", "set/{1}/masks/{0}.png"),
        ("img_dir/{1}/{0}.png", "ann_dir/{1}/{0}.png"),
        ("{1}/{0}.png", "{1}_masks/{0}_mask.gif"),
        ("mask data/{1}/{0}.png", "mask data/{1}/{0}_mask.png"),
        ("{1}/Images/img_{0}.PNG", "{1}/GroundTruth/mask_{0}.tif"),
        ("{1}/case{0}/image.png", "{1}/case{0}/label.png"),
        ("images/{1}/{0}.bmp", "labels/{0}.bmp.png"),
    ],
)
def test_masks_and_splits_are_detected_in_common_layouts(
    load_dataset, tmp_path, image_pattern, mask_pattern
):
    table = {"train/_classes.csv": "Pixel Value, Class\n0, background\n1, disc\n2, square"}
    data = load_dataset(
        write_dataset(
            tmp_path, image_pattern=image_pattern, mask_pattern=mask_pattern, files=table
        ),
        preprocessing=FULL_SIZE,
    )
    assert (data.report.labels, data.report.images) == (
        SHAPE_LABELS,
        {"train": 6, "val": 3, "test": 3},
    )
    assert_classes(data, [0, 1, 2])


def test_voc_uses_its_class_names_and_lists_and_needs_a_task_with_boxes(load_dataset, tmp_path):
    lists = {
        "Segmentation/train": "0\n1\n2\n3\n4\n5",
        "Segmentation/val": "6\r\n7",
        "Main/val": "0",
    }
    files = {f"VOC/ImageSets/{name}.txt": text for name, text in lists.items()}
    files |= {
        f"VOC/Annotations/{index}.xml": format_voc_xml(sample[2])
        for index, sample in enumerate(SHAPE_SAMPLES)
    }
    image_pattern = "VOC/JPEGImages/{}.png"
    write_dataset(
        tmp_path, make_palette_encoder(VOC_PALETTE), image_pattern, "VOC/SegmentationObject/{}.png"
    )
    write_dataset(
        tmp_path,
        make_palette_encoder(VOC_PALETTE, (0, 15, 255)),
        image_pattern,
        "VOC/SegmentationClass/{}.png",
        files,
    )
    with pytest.raises(InputError, match="both masks and boxes: set task"):
        load_dataset(tmp_path)
    data = load_dataset(tmp_path, preprocessing=FULL_SIZE, task="segmentation")
    assert (data.report.labels, data.report.images["val"]) == (list(VOC_NAMES), 2)
    assert sorted(collect_decoded_masks(data)) == list(range(8))
    assert np.array_equal(
        collect_decoded_masks(data)[1], np.array([0, 15, IGNORE_INDEX])[SHAPE_SAMPLES[1][1]]
    )
    assert load_dataset(tmp_path, task="detection").report.labels == SHAPE_LABELS[1:]
    write_dataset(
        tmp_path, make_palette_encoder(VOC_PALETTE), image_pattern, "VOC/SegmentationClass/{}.png"
    )
    assert load_dataset(tmp_path, task="segmentation").report.labels == NUMBERED_LABELS


def test_ignore_index_selects_the_ignored_value(load_dataset, tmp_path):
    data = load_dataset(
        write_dataset(tmp_path, make_value_encoder(0, 255, 128)),
        preprocessing=FULL_SIZE,
        ignore_index=128,
    )
    assert_classes(data, [0, 1, IGNORE_INDEX])
    write_dataset(
        tmp_path, make_value_encoder(0, 1, 2), files={"classes.txt": "unlabelled\ndisc\nsquare"}
    )
    data = load_dataset(tmp_path, preprocessing=FULL_SIZE, ignore_index=0)
    assert data.report.labels == SHAPE_LABELS[1:]
    assert_classes(data, [IGNORE_INDEX, 0, 1])


def make_blurring_encoder(*values):
    return lambda mask: make_value_encoder(*values)(mask).resize(
        (96, 96), Image.Resampling.BILINEAR
    )


@pytest.mark.parametrize(
    ("encode_mask", "suffix"),
    [(make_value_encoder(0, 255, 255), "jpg"), (make_blurring_encoder(0, 255, 255), "png")],
)
def test_blurred_binary_masks_are_thresholded_at_128(load_dataset, tmp_path, encode_mask, suffix):
    data = load_dataset(
        write_dataset(tmp_path, encode_mask, mask_pattern="masks/{}." + suffix),
        preprocessing=FULL_SIZE,
    )
    assert_classes(data, [0, 1, 1])
    assert "128 and up is foreground" in data.report.notes[1]


def make_instance_encoder(id_scale=1):
    """Return an encoder of instance masks: hundreds of 2 x 2 objects, one more in each mask."""
    counts = iter(range(200, 256))

    def encode_mask(_):
        ids = np.arange(256, dtype=np.uint16).reshape(16, 16)
        count = next(counts)
        ids = np.where((ids > 0) & (ids <= count), ids + (id_scale - 1) * count, 0)
        return Image.fromarray(ids.astype(np.uint16).repeat(2, 0).repeat(2, 1))

    return encode_mask


def test_instance_ids_are_merged_into_foreground(load_dataset, tmp_path):
    data = load_dataset(write_dataset(tmp_path, make_instance_encoder()), preprocessing=FULL_SIZE)
    assert (data.report.labels, collect_decoded_masks(data)[3].sum()) == (BINARY_LABELS, 203 * 4)


@pytest.mark.parametrize(
    ("dataset_arguments", "options", "expected_error"),
    [
        (
            {"encode_mask": make_value_encoder(0, 120, 255), "mask_pattern": "masks/{}.jpg"},
            {},
            "JPEG has blurred",
        ),
        (
            {"encode_mask": make_value_encoder(*COLORS), "mask_pattern": "masks/{}.jpg"},
            {},
            "JPEG has blurred",
        ),
        ({"encode_mask": make_blurring_encoder(0, 100, 200)}, {}, "masks are blurred.*nearest"),
        ({"encode_mask": make_blurring_encoder(*COLORS)}, {}, "masks are blurred.*#"),
        (
            {"encode_mask": make_instance_encoder(id_scale=10)},
            {},
            "above the limit of 255.*instance masks",
        ),
        (
            {"encode_mask": make_value_encoder(*COLORS), "files": {"labels.txt": "a\nb\nc"}},
            {},
            "color #c80a00",
        ),
        (
            {"encode_mask": make_value_encoder(0, 1, 9), "files": {"classes.txt": "a\nb"}},
            {},
            "ignore_index to 9",
        ),
        (
            {
                "encode_mask": lambda mask: make_value_encoder(0, *[(1, 255)[mask.max() - 1]] * 2)(
                    mask
                )
            },
            {},
            "are 0/1, and",
        ),
        ({"encode_mask": make_value_encoder(0, 0, 0)}, {}, "contain only '0'"),
        (
            {"encode_mask": lambda mask: Image.fromarray(mask[:20])},
            {},
            "32 x 32 px, but annotated as 32 x 20",
        ),
        ({}, {"task": "detection"}, "has no boxes"),
        ({}, {"task": "classification"}, "have masks and no class labels"),
        ({"mask_pattern": "masks/other{}.png"}, {"task": "segmentation"}, "has no masks"),
    ],
)
def test_ambiguous_masks_are_rejected_with_the_cause(
    load_dataset, tmp_path, dataset_arguments, options, expected_error
):
    with pytest.raises(InputError, match=expected_error):
        load_dataset(write_dataset(tmp_path, **dataset_arguments), **options)


def test_images_without_a_usable_mask_are_reported(load_dataset, tmp_path):
    root = write_mask_dataset(tmp_path, 12)
    (root / "masks/0.png").rename(root / "masks/lost.png")
    (root / "masks/1.png").write_bytes(b"")
    Image.new("L", (SHAPE_IMAGE_SIZE, SHAPE_IMAGE_SIZE), 255).save(root / "masks/2.png")
    Image.fromarray(SHAPE_SAMPLES[3][1].repeat(2, 0).repeat(2, 1)).save(root / "masks/3.png")
    data = load_dataset(root, preprocessing=FULL_SIZE)
    assert [entry.file for entry in data.report.left_out] == ["images/1.png", "images/2.png"]
    assert np.array_equal(collect_decoded_masks(data)[3], SHAPE_SAMPLES[3][1])
    for note in ("0.png', have no mask", "lost.png', belong to no", "3.png', were annotated at"):
        assert note in " ".join(data.report.notes)


@pytest.mark.parametrize("size", [(10, 12), (47, 80)])
def test_mask_stays_aligned_with_its_image_at_any_size(load_dataset, tmp_path, size):
    root = write_dataset(tmp_path, make_value_encoder(0, 255, 255))
    shutil.copytree(root / "masks", root / "images", dirs_exist_ok=True)
    nearest = Preprocessing(interpolation="nearest").replace_image_size(size)
    train = load_dataset(root, preprocessing=nearest).get_split("train")
    indices = torch.arange(len(train))
    assert torch.equal(train.get_targets(indices) * 255, train.get_pixels(indices)[..., 0])


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_unrotated_mask_follows_the_exif_orientation_of_its_image(
    load_dataset, tmp_path, orientation
):
    exif = Image.Exif()
    exif[0x0112] = orientation
    root = write_dataset(tmp_path, lambda mask: make_value_encoder(0, 255, 255)(mask[:24]))
    for mask in (root / "masks").iterdir():
        with Image.open(mask) as image:
            image.save(root / "images" / mask.name, exif=exif)
    train = load_dataset(
        root, preprocessing=Preprocessing().replace_image_size((32, 24))
    ).get_split("train")
    indices = torch.arange(len(train))
    assert torch.equal(train.get_targets(indices) * 255, train.get_pixels(indices)[..., 0])


@pytest.mark.parametrize(
    "classes", [("images", "masks"), ("bottles", "labels"), ("face", "face_mask")]
)
def test_classes_may_be_named_masks(load_dataset, write_images, classes):
    report = load_dataset(write_images(dict.fromkeys(classes, 5))).report
    assert (report.task, report.labels) == ("classification", list(classes))


def test_table_with_masks_provides_groups_or_classes(load_dataset, tmp_path):
    rows = "".join(f"images/{index}.png,{index // 2}\n" for index in range(12))
    root = write_dataset(tmp_path, files={"metadata.csv": f"file,patient\n{rows}"})
    data = load_dataset(root, group_by="patient", preprocessing=FULL_SIZE)
    test = data.get_split("test")
    test_indices = {
        index
        for index, sample in enumerate(SHAPE_SAMPLES)
        for row in range(len(test))
        if test.get_pil_image(row) == sample[0]
    }
    assert (data.report.task, test_indices) == (
        "segmentation",
        {index ^ 1 for index in test_indices},
    )
    rows = "".join(f"images/{index}.png,{'ab'[index % 2]}\n" for index in range(12))
    (root / "metadata.csv").write_text(f"file,label\n{rows}")
    report = load_dataset(root).report
    assert report.labels == ["a", "b"]
    assert "The images also have masks: to use those, set task to segmentation." in report.notes


def test_the_digest_covers_masks_names_and_the_ignored_value(tmp_path):
    def compute_digest(**options):
        return find_dataset(str(tmp_path), Limits(), **options).digest

    write_mask_dataset(tmp_path, 6)
    digests = [compute_digest(), compute_digest(), compute_digest(ignore_index=2)]
    shutil.copy(tmp_path / "masks/0.png", tmp_path / "masks/1.png")
    digests.append(compute_digest())
    (tmp_path / "classes.txt").write_text("a\nb\nc")
    assert len({*digests, compute_digest()}) == 4 and digests[0] == digests[1]
