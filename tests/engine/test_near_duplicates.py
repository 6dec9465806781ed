import numpy as np
import pytest
from PIL import Image, ImageDraw

from netlathe.data import similarity_search
from netlathe.data.fingerprints import Fingerprints, compute_fingerprint
from netlathe.data.near_duplicates import cluster_near_duplicates
from netlathe.data.preprocessing import Preprocessing
from netlathe.data.samples import SampleList, SampleRecord
from tests.engine.split_tables import read_splits


def generate_texture(seed, size=120):
    """Return a random texture under the lighting and stripes that all of them share."""
    noise = np.random.default_rng(seed).integers(0, 60, (20, 20), dtype=np.uint8)
    texture = np.asarray(Image.fromarray(noise).resize((size, size), Image.Resampling.BICUBIC))
    columns = np.linspace(0, 1, size)
    return Image.fromarray((texture + 60 + 40 * columns + 10 * np.sin(40 * columns)).astype("u1"))


def save_image(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def cluster_images(images):
    fingerprints = Fingerprints(len(images))
    fingerprints.add_batch({row: compute_fingerprint(i, "PNG") for row, i in enumerate(images)})
    samples = [SampleRecord(None, "", "", ("ab"[row % 2],), "train") for row in range(len(images))]
    return np.array(cluster_near_duplicates(SampleList(samples), fingerprints).ids)


def test_reencoded_resized_and_reexposed_copies_share_a_split(load_dataset, tmp_path):
    for index in range(30):
        image, prefix = generate_texture(index), f"{tmp_path}/{'ab'[index % 2]}/{index}"
        save_image(image, tmp_path / f"{prefix}_original.png")
        image.save(f"{prefix}_jpeg.jpg", quality=40)
        image.resize((50, 40)).save(f"{prefix}_small.png")
        image.crop((2, 1, 119, 120)).point(lambda v: 0.5 * v).save(f"{prefix}_dark.jpg")
    dataset = load_dataset(tmp_path)
    splits = read_splits(dataset)
    assert len(splits) == 120
    assert len({(file.split("_")[0], split) for file, split in splits.items()}) == 30
    assert sum(map(sum, dataset.report.group_counts.values())) == 30
    other_preprocessing = Preprocessing(input_size=(1, 9, 20), crop_mode="center", crop_pct=0.5)
    assert read_splits(load_dataset(tmp_path, preprocessing=other_preprocessing)) == splits


def test_flipped_roboflow_copies_share_a_split(load_dataset, tmp_path):
    for label in range(2):
        for index in range(15):  # both classes use the same names for different photos
            for rotation_count in range(3):
                image = generate_texture(100 * label + index, 32).rotate(90 * rotation_count)
                save_image(image, tmp_path / f"{label}/{index}_jpg.rf.{rotation_count:032x}.jpg")
    dataset = load_dataset(tmp_path)
    assert len({(f.split(".rf.")[0], split) for f, split in read_splits(dataset).items()}) == 30
    assert sum(map(sum, dataset.report.group_counts.values())) == 30


def test_a_near_duplicate_of_a_given_test_image_is_not_trained_on(load_dataset, tmp_path):
    for index in range(18):
        directory = f"{('train', 'val', 'test')[index % 3]}/{'ab'[index % 2]}"
        save_image(generate_texture(index), tmp_path / directory / f"{index}.png")
    for split in ("train", "test"):
        generate_texture(2).resize((60, 60 + len(split))).save(tmp_path / split / "a/copy.jpg")
    report = load_dataset(tmp_path).report
    assert report.images == {"train": 6, "val": 6, "test": 7}
    assert [(entry.file, entry.reason) for entry in report.left_out] == [
        ("train/a/copy.jpg", "a near-duplicate of 'test/a/2.png' in the test split")
    ]


def test_a_copy_in_each_named_group_does_not_merge_the_groups(load_dataset, tmp_path):
    for index in range(20):
        for shot, seed in enumerate((index, 100 + index, 999)):
            save_image(generate_texture(seed, 32), tmp_path / f"{'aba'[shot]}/p{index}_{shot}.png")
    splits = read_splits(load_dataset(tmp_path, group_by=r"^(p\d+)_"))
    assert {split for file, split in splits.items() if file.endswith("_2.png")} == {"train"}
    assert sum(not file.endswith("_2.png") for file in splits) == 40


def test_shots_that_are_framed_differently_are_clustered():
    textures = [generate_texture(seed) for seed in range(8)]
    ids = cluster_images([t.crop((x, 0, x + 112, 112)) for t in textures for x in (0, 4)])
    assert (ids[::2] == ids[1::2]).all() and len(set(ids)) == 8


def test_twelve_bit_images_are_compared_at_full_depth():
    images = [np.asarray(generate_texture(seed), np.uint16) for seed in range(6)]
    ids = cluster_images([Image.fromarray(values) for values in (*images, 16 * images[0])])
    assert len(set(ids)) == 6 and ids[6] == ids[0]


def test_digits_are_not_chained(load_digits_dataset):
    report = load_digits_dataset().report
    assert report.group_counts == report.counts and sum(report.images.values()) == 1797


@pytest.mark.parametrize("kind", ["flat", "shapes", "textures"])
def test_different_images_that_look_alike_are_not_chained(kind):
    generator, images = np.random.default_rng(0), []
    for index in range(250):
        image = Image.fromarray(generator.integers(0, 60, (100, 100), dtype=np.uint8))
        left, top, size = *generator.integers(10, 50, 2), generator.integers(25, 40)
        ImageDraw.Draw(image).ellipse([left, top, left + size, top + size], fill=200)
        alternatives = {"flat": Image.new("L", (100, 100), index), "shapes": image}
        images.append(alternatives.get(kind) or generate_texture(index))
    assert len(set(cluster_images(images))) >= 230


def test_large_datasets_are_searched_with_a_bounded_number_of_comparisons(monkeypatch):
    bucket_sizes, compare_all_pairs = [], similarity_search._compare_all_pairs

    def record_size(fingerprints, rows, try_shifts):
        bucket_sizes.append(len(rows))
        return compare_all_pairs(fingerprints, rows, try_shifts)

    monkeypatch.setattr(similarity_search, "_compare_all_pairs", record_size)
    generator, fingerprints = np.random.default_rng(0), Fingerprints(20_000)
    fingerprints.details[:] = generator.integers(-80, 80, (20_000, 144))
    fingerprints.details[-200:] = fingerprints.details[:200] + generator.integers(
        -25, 25, (200, 144)
    )
    fingerprints.layouts[:], fingerprints.sizes[:] = 1, 100
    forest = similarity_search.build_similarity_forest(fingerprints, np.arange(20_000))
    assert abs(forest.row - forest.col)[forest.data > 0.65].tolist() == [19_800] * 200
    assert np.square(bucket_sizes).sum() < 20_000 * 16 * 512
