"""Images of over 8 bits per sample are scaled by one range per dataset, which is exported."""

import json
import struct
import zlib

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from timm.data import create_transform

import netlathe
from netlathe.data.intensity import fit_intensity_range
from netlathe.data.preprocessing import Preprocessing
from netlathe.data.samples import SampleRecord
from netlathe.export.bundle import Bundle, read_bundle, save_bundle
from netlathe.export.onnx_export import write_model
from netlathe.export.prediction import predict_images
from netlathe.image_io import load_rgb_image
from netlathe.importers.sources import create_source_from_module, load_source
from netlathe.spec import Limits
from support.tiny_models import IMAGE_SIZE, generate_smooth_images
from tests.engine.test_predict_script import run_script

MAX_PIXELS = 10**6
RAMP = np.linspace(0, 1, 256).reshape(16, 16)
RGB_RAMP = np.dstack([RAMP, RAMP.T, 1 - RAMP])


def write_png(path, values, orientation=1):
    """Write 16-bit (height, width, channels) values; Pillow writes only one channel."""
    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    exif = Image.Exif()
    exif[0x0112] = orientation
    chunks = [
        b"IHDR" + header,
        b"eXIf" + exif.tobytes()[6:],
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    ]
    encoded = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(encoded))


def write_tiff(path, values, dtype, compress=False):
    height, width, channels = values.shape
    order, data = dtype[0], values.astype(dtype).tobytes()
    data = zlib.compress(data) if compress else data
    tags = {256: width, 257: height, 258: 8 * int(dtype[2]), 259: 8 if compress else 1}
    tags |= {262: 2 if channels == 3 else 1, 273: 8 + 2 + 12 * 9 + 4, 277: channels}
    tags |= {279: len(data), 339: {"u": 1, "i": 2, "f": 3}[dtype[1]]}
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    entries = (struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    path.write_bytes(header + b"".join(entries) + bytes(4) + data)


def fit_range(directory, source_range=None):
    samples = [
        SampleRecord(directory, p.name, p.name, ("a",), "train")
        for p in sorted(directory.iterdir())
    ]
    preprocessing = Preprocessing(intensity_range=source_range)
    return fit_intensity_range(preprocessing, samples, MAX_PIXELS).intensity_range


def write_ramps(directory, low, high, dtype="<u2", count=1):
    for index in range(count):
        write_tiff(directory / f"{high}-{index}.tif", low + RAMP[..., None] * (high - low), dtype)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("<u2", 0, 1023),
        (">u2", 0, 4095),
        ("<u2", 29000, 31000),
        ("<i2", -1024, 3071),
        ("<i4", -5e6, 5e6),
        ("<u4", 0, 2**32 - 1),
        ("<f4", 0, 1e-6),
        ("<f4", -40, 900),
    ],
)
def test_grayscale_tiff_keeps_256_levels(tmp_path, dtype, low, high, compress):
    write_tiff(tmp_path / "a.tif", low + RAMP[..., None] * (high - low), dtype, compress)
    image = load_rgb_image(tmp_path / "a.tif", MAX_PIXELS, fit_range(tmp_path))
    np.testing.assert_allclose(np.asarray(image)[..., 0], RAMP * 255, atol=1)


@pytest.mark.parametrize("variant", ["png", "rotated", "alpha", "<u2", ">u2", "deflate"])
def test_12_bit_rgb_keeps_256_levels(tmp_path, variant):
    path, values, expected = tmp_path / "image", RGB_RAMP * 4095, RGB_RAMP * 255
    if variant == "png":
        write_png(path, values)
    elif variant == "rotated":
        write_png(path, np.rot90(values), orientation=6)
    elif variant == "alpha":
        write_png(path, np.dstack([values, 65535 * (RAMP < 0.9)]))
        expected[RAMP >= 0.9] = 255
    else:
        write_tiff(path, values, "<u2" if variant == "deflate" else variant, variant == "deflate")
    np.testing.assert_allclose(
        load_rgb_image(path, MAX_PIXELS, fit_range(tmp_path)), expected, atol=1
    )


def test_12_bit_grayscale_with_alpha_keeps_256_levels(tmp_path):
    write_png(tmp_path / "a.png", np.dstack([RAMP * 4095, np.full_like(RAMP, 65535)]))
    image = load_rgb_image(tmp_path / "a.png", MAX_PIXELS, fit_range(tmp_path))
    np.testing.assert_allclose(np.asarray(image)[..., 2], RAMP * 255, atol=1)


def test_range_ignores_8_bit_and_unreadable_files_and_one_image_on_another_scale(tmp_path):
    Image.new("L", (4, 4), 200).save(tmp_path / "8-bit.png")
    (tmp_path / "unreadable.png").write_text("not an image")
    assert fit_range(tmp_path) is None
    write_ramps(tmp_path, 100, 900, count=60)
    write_ramps(tmp_path, 0, 65535)
    assert fit_range(tmp_path) == (0, 1023)
    assert load_rgb_image(tmp_path / "8-bit.png", 100, (0, 1023)).getpixel((0, 0)) == (200,) * 3


def test_range_ignores_nan_infinity_and_a_no_data_value(tmp_path):
    values = RAMP[..., None] * 10 - 5
    values[1, :4, 0] = np.nan, np.inf, -np.inf, -9999
    write_tiff(tmp_path / "a.tif", values, "<f4")
    write_tiff(tmp_path / "empty.tif", values * np.nan, "<f4")
    assert fit_range(tmp_path) == (-5, 5)
    pixels = np.asarray(load_rgb_image(tmp_path / "a.tif", MAX_PIXELS, (-5, 5)))
    assert pixels[1, :5, 0].tolist() == [0, 255, 0, 0, 20]


@pytest.mark.parametrize(
    ("source_range", "expected"),
    [((0, 4095), (0, 4095)), ((0, 1), (0, 1023)), ((0, 65535), (0, 1023)), ((0, 511), (0, 1023))],
)
def test_source_range_is_reused_unless_it_would_lose_the_images(tmp_path, source_range, expected):
    write_ramps(tmp_path, 50, 1000)
    assert fit_range(tmp_path, source_range) == expected


def test_range_is_exported_applied_by_predict_and_restored_from_a_result(
    get_tiny_network, tmp_path
):
    preprocessing = Preprocessing(intensity_range=(0, 1023)).replace_image_size(IMAGE_SIZE)
    write_model(
        Bundle(get_tiny_network("grouped"), [*"abcdefg"], preprocessing),
        generate_smooth_images(2),
        tmp_path,
    )
    model_path = tmp_path / "model.onnx"
    metadata = {entry.key: entry.value for entry in onnx.load(model_path).metadata_props}
    assert json.loads(metadata["intensity_range"]) == [0, 1023]
    create_transform(**json.loads(metadata["preprocessing"]))

    paths, pixels = [tmp_path / "10-bit.png", tmp_path / "8-bit.png"], np.rint(RGB_RAMP * 255)
    write_png(paths[0], np.rint(pixels * 1023 / 255))
    Image.fromarray(pixels.astype(np.uint8)).save(paths[1])
    actual, expected = predict_images(model_path, paths, Limits())
    assert actual.labels == expected.labels
    actual, expected = run_script(tmp_path / "predict.py", *paths)
    assert actual["labels"] == expected["labels"]

    sources = [load_source(str(path), None, Limits()) for path in (tmp_path, model_path)]
    for source in [*sources, create_source_from_module(netlathe.load(tmp_path))]:
        assert source.preprocessing == preprocessing


def test_format_1_bundle_loads_without_a_range(get_tiny_network, tmp_path):
    save_bundle(
        Bundle(
            get_tiny_network("plain"), [*"abcdefg"], Preprocessing().replace_image_size(IMAGE_SIZE)
        ),
        tmp_path,
    )
    bundle_json = json.loads((tmp_path / "model.json").read_text()) | {"format_version": 1}
    assert "intensity_range" not in bundle_json["preprocessing"]
    (tmp_path / "model.json").write_text(json.dumps(bundle_json))
    assert read_bundle(tmp_path).preprocessing.intensity_range is None


def test_decoded_dataset_keeps_the_contrast_of_10_bit_images(tmp_path, load_dataset):
    generator = np.random.default_rng(0)
    for label, index in np.ndindex(2, 12):
        values = generator.integers(0, 400, (IMAGE_SIZE, IMAGE_SIZE, 3)) + 600 * label
        (tmp_path / str(label)).mkdir(exist_ok=True)
        write_png(tmp_path / str(label) / f"{index}.png", values)
    data = load_dataset(tmp_path)
    train = data.get_split("train")
    means = train.get_pixels(torch.arange(len(train))).float().mean((1, 2, 3))
    assert data.preprocessing.intensity_range == (0, 1023)
    np.testing.assert_allclose(means, (200 + 600 * train.labels) * 255 / 1023, atol=5)
