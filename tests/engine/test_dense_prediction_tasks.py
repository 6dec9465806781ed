"""Segmentation and detection: warping of targets, metrics and training."""

from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import jaccard_score

import netlathe
from netlathe.data.preprocessing import Preprocessing
from netlathe.data.samples import IGNORE_INDEX
from netlathe.errors import InputError
from netlathe.export.bundle import Bundle, save_bundle
from netlathe.tasks import TASKS
from netlathe.tasks.metrics import Evaluator
from netlathe.training.augmentation import sample_transforms
from netlathe.training.baseline import initialize_baseline
from netlathe.training.batches import TrainingBatches
from netlathe.training.invariance import select_augmentations
from netlathe.warp import warp_images
from support.tiny_models import IMAGE_SIZE, create_tiny_job
from tests.shape_datasets import write_box_dataset, write_mask_dataset

SEGMENTATION = TASKS["segmentation"]
DETECTION = TASKS["detection"]
AUGMENTATIONS = ["mirror", "flip", "transpose", "shift", "zoom"]
WRITERS = {"segmentation": write_mask_dataset, "detection": write_box_dataset}


@pytest.mark.parametrize("image_size", [(48, 48), (40, 64)])
def test_masks_and_boxes_are_warped_with_their_images(image_size):
    height, width = image_size
    augmentations = [name for name in AUGMENTATIONS if name != "transpose" or height == width]
    transforms = sample_transforms(40, augmentations, image_size, torch.Generator().manual_seed(0))
    masks = torch.zeros(40, *image_size, dtype=torch.uint8)
    masks[:, 10:22, 14:34] = 1
    is_object = warp_images(masks[:, None].float(), transforms, padding_mode="zeros")[:, 0] > 0.5
    warped_masks = SEGMENTATION.warp_targets(masks, transforms, image_size)
    assert ((warped_masks == 1) != is_object).sum((1, 2)).max() <= 4  # corners
    assert set(warped_masks.unique().tolist()) == {0, 1, IGNORE_INDEX}

    boxes = torch.tensor([[14.0, 10, 34, 22, 1, 0], [0, 0, 0, 0, -1, 0]]).expand(40, -1, -1)
    warped_boxes = DETECTION.warp_targets(boxes, transforms, image_size)
    for mask, (box, padding) in zip(is_object, warped_boxes, strict=True):
        y, x = mask.nonzero().T
        expected = [x.min(), y.min(), x.max() + 1, y.max() + 1, 1]
        assert box[:5].tolist() == pytest.approx([*map(float, expected)], abs=0.6)
        assert padding[4] == -1


def test_box_warped_out_of_the_image_is_removed():
    transforms = torch.tensor([[[1.0, 0, 0.5], [0, 1, 0]]])  # 8 of 32 pixels to the left
    boxes = torch.tensor([[[0.0, 4, 9, 12, 0, 0], [4, 4, 16, 12, 0, 0]]])
    removed, clipped = DETECTION.warp_targets(boxes, transforms, (32, 32))[0].tolist()
    assert removed[4] == -1 and clipped == [0, 4, 8, 12, 0, 0]


def test_miou_matches_scikit_learn_and_excludes_ignored_pixels():
    torch.manual_seed(0)
    masks = torch.randint(3, (12, 8, 8)).to(torch.uint8)
    logits = torch.randn(12, 4, 8, 8) + 2 * torch.eye(4)[masks.long()].movedim(-1, 1)
    logits[:, 3] = -9
    masks[:, :2] = IGNORE_INDEX
    predictions = SEGMENTATION.collect_predictions([logits], masks).numpy()
    is_labeled = masks != IGNORE_INDEX
    expected = jaccard_score(masks[is_labeled], logits.argmax(1)[is_labeled], average=None)
    assert Evaluator(SEGMENTATION, "miou").compute_score(predictions) == pytest.approx(
        expected.mean()
    )
    assert SEGMENTATION.compute_class_metrics(predictions, 4, "miou").scores == pytest.approx(
        [*expected, None]
    )
    [gradient] = torch.autograd.grad(
        SEGMENTATION.compute_loss(logits.requires_grad_(), masks), logits
    )
    assert not gradient[:, :, :2].any() and gradient[:, :, 2:].all()


def test_map_ranks_boxes_by_score_and_skips_ignored_ones():
    a, b, c = [0.0, 0, 10, 10], [20.0, 20, 30, 30], [40.0, 40, 50, 50]
    targets = torch.tensor([[[*a, 0, 0], [*b, 0, 0], [*c, 0, 1]]])
    # A match of the ignored box, a true positive, a false positive, and a match at an IoU of 0.72.
    boxes = torch.tensor([[c, a, [60, 60, 70, 70], [20, 20, 30, 27.2]]])
    results = [boxes, torch.tensor([[0.95, 0.9, 0.6, 0.4]]), torch.zeros(1, 4)]
    predictions = DETECTION.collect_predictions(results, targets).numpy()
    # Average precision over 101 recall levels, up to an IoU of 0.72 and above it.
    low_iou_ap, high_iou_ap = (51 + 50 * 2 / 3) / 101, 51 / 101
    assert DETECTION.compute_score(predictions, "map50") == pytest.approx(low_iou_ap)
    assert DETECTION.compute_score(predictions, "map") == pytest.approx(
        (low_iou_ap + high_iou_ap) / 2
    )
    metrics = DETECTION.compute_class_metrics(predictions, 2, "map50")
    assert (metrics.recall, metrics.scores) == ([0.5, None], pytest.approx([low_iou_ap, None]))


def test_image_without_objects_gives_a_background_gradient():
    outputs = torch.zeros(1, 5, 11, requires_grad=True)
    loss = DETECTION.compute_loss(outputs, torch.tensor([[[0.0, 0, 0, 0, -1, 0]]]))
    assert torch.autograd.grad(loss, outputs)[0][..., 8].sum() < 0


@pytest.mark.parametrize("name", WRITERS)
def test_resumed_batches_equal_uninterrupted_ones(name, load_dataset, tmp_path):
    batches = TrainingBatches(
        load_dataset(WRITERS[name](tmp_path, 40)).get_split("train"), AUGMENTATIONS, False
    )
    [expected] = islice(batches.iterate_batches(4, 0, 0.5), 3, 4)
    torch.testing.assert_close(next(batches.iterate_batches(4, 0, 0.5, start_step=3)), expected)
    assert not expected["labels"].equal(
        next(batches.iterate_batches(4, 0, 0.0, start_step=3))["labels"]
    )


def test_mirror_is_rejected_where_it_changes_a_mask_class(
    load_dataset, get_tiny_network, reporter, tmp_path
):
    rng = np.random.default_rng(0)
    for index in range(80):
        slant = index % 2
        y, x = np.mgrid[:IMAGE_SIZE, :IMAGE_SIZE]
        # Stripes of random widths, so that no two images are near-duplicates.
        profile = (np.arange(2 * IMAGE_SIZE) % 2).repeat(rng.integers(2, 5, 2 * IMAGE_SIZE))
        stripes = profile[y + (2 * slant - 1) * x + IMAGE_SIZE] * 180 + rng.integers(
            60, size=y.shape
        )
        for directory, pixels in (("images", stripes), ("masks", np.full(y.shape, slant))):
            (tmp_path / "dataset" / directory).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype("u1")).save(
                tmp_path / "dataset" / directory / f"{index}.png"
            )
    data = load_dataset(tmp_path / "dataset")
    network = initialize_baseline(get_tiny_network("grouped"), None, data, 64, reporter).network
    assert select_augmentations(network, data, 64) == ["transpose", "shift", "zoom"]


@pytest.mark.parametrize(("name", "min_score"), [("segmentation", 0.8), ("detection", 0.7)])
def test_job_learns_the_task_and_its_result_is_a_valid_source(
    name, min_score, tmp_path, device, load_dataset, reporter
):
    job = create_tiny_job(tmp_path) | {"dataset": str(WRITERS[name](tmp_path / "dataset", 100))}
    job |= {"image_size": 32, "device": device.type, "operations": ["narrow", "invert", "quantize"]}
    job["budget"]["candidates"] = 1
    job["training"]["max_epochs"] = 12
    report = netlathe.refine(out=tmp_path / "out", **job)
    baseline, pruned, *quantized = report.models
    assert report.data.task == name and report.metric == TASKS[name].metrics[0]
    assert baseline.test_score > min_score and pruned.macs < baseline.macs
    assert (
        pruned.test_interval[0] < pruned.test_score - baseline.test_score < pruned.test_interval[1]
    )
    for model in quantized:
        [parent] = (m for m in report.models if m.name == model.plan.parent)
        assert model.val_score == pytest.approx(parent.val_score, abs=0.05)
    assert quantized

    # The source has no class names, and its last two classes are swapped.
    order = [*range(len(report.labels))]
    trained = netlathe.load(tmp_path / "out/baseline")
    swapped = TASKS[name].remap_classes(trained, order[:-2] + order[:-3:-1])
    data = load_dataset(job["dataset"], preprocessing=Preprocessing().replace_image_size(32))
    initial = initialize_baseline(swapped, None, data, 64, reporter)
    images = next(data.get_split("val").iterate_batches())
    assert initial.is_trained and "another order" in reporter.notes[0]
    torch.testing.assert_close(initial.network(images), trained(images))


def test_detector_rejects_another_image_size(get_tiny_network, tmp_path):
    detector = DETECTION.replace_head(get_tiny_network("grouped"), 2, torch.zeros(0, 1, 6))
    save_bundle(
        Bundle(detector, [], Preprocessing().replace_image_size(IMAGE_SIZE), "detection"),
        tmp_path / "m",
    )
    with pytest.raises(InputError, match="anchors are for 16 px"):  # same feature map sizes
        netlathe.refine(
            tmp_path / "m",
            write_box_dataset(tmp_path / "dataset", 9),
            out=tmp_path / "out",
            image_size=15,
        )


def test_model_for_another_task_is_rejected(get_tiny_network, tmp_path):
    segmenter = SEGMENTATION.replace_head(get_tiny_network("grouped"), 10, torch.zeros(0))
    with pytest.raises(InputError, match="is for segmentation, and the dataset for classif"):
        netlathe.refine(segmenter, "sample:digits", out=tmp_path / "out")
