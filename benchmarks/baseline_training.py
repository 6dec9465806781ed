"""The baseline in a quarter of the time, against ten epochs of a standard fine-tuning loop.

    python -m benchmarks.baseline_training MODEL DATA --image-size 64

MODEL is a timm name, and DATA holds `train`, `val` and `test` directories of classes. The reference
loop uses ImageFolder, random crops and flips, AdamW and a cosine schedule, at the best of three
learning rates on validation; only that run's training is timed. netlathe's time also includes
loading and capturing the model, decoding all splits, fitting the head and tuning the recipe.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import timm
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from netlathe.context import StepContext
from netlathe.pipeline.artifacts import ArtifactStore
from netlathe.pipeline.inputs.loading import load_inputs
from netlathe.pipeline.runner import warm_up
from netlathe.pipeline.runtime import StepRuntime, select_device
from netlathe.pipeline.sample_sizes import (
    choose_sample_images,
    count_head_images,
    measure_seconds_per_image,
    scale_sample,
)
from netlathe.plan import Recipe
from netlathe.progress import Deadline, ProgressReporter
from netlathe.search.budget import BASELINE_FRACTION
from netlathe.spec import JobSpec
from netlathe.training.baseline import initialize_baseline
from netlathe.training.batches import TrainingBatches
from netlathe.training.forward_pass import predict_split
from netlathe.training.invariance import select_augmentations
from netlathe.training.loop import TrainingRun, train_network

EPOCH_COUNT = 10
BATCH_SIZE = 64
LEARNING_RATES = (1e-3, 3e-3, 1e-2)


class RunResult(NamedTuple):
    """The scores and duration of one training run. Results compare by `val_score` first."""

    val_score: float
    test_score: float
    seconds: float


def run_reference_loop(args, learning_rate):
    torch.manual_seed(0)
    image_size = args.image_size
    normalization = [
        transforms.ToTensor(),
        transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
    ]
    augmentations = [
        transforms.RandomResizedCrop(image_size, (0.5, 1)),
        transforms.RandomHorizontalFlip(),
    ]

    def create_loader(split_name, image_transforms, **options):
        transform = transforms.Compose([*image_transforms, *normalization])
        dataset = datasets.ImageFolder(args.data / split_name, transform)
        return DataLoader(dataset, BATCH_SIZE, **options)

    train_loader = create_loader("train", augmentations, shuffle=True, drop_last=True)
    class_count = len(train_loader.dataset.classes)
    model = timm.create_model(args.model, pretrained=True, num_classes=class_count)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate)
    step_count = EPOCH_COUNT * len(train_loader)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    start_time = time.monotonic()
    for _ in range(EPOCH_COUNT):
        for images, labels in train_loader:
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()
            scheduler.step()
    seconds = time.monotonic() - start_time
    model.eval()

    @torch.no_grad()
    def compute_accuracy(split_name):
        loader = create_loader(split_name, [transforms.Resize((image_size, image_size))])
        is_correct = [model(images).argmax(1) == labels for images, labels in loader]
        return torch.cat(is_correct).float().mean().item()

    return RunResult(compute_accuracy("val"), compute_accuracy("test"), seconds)


def run_netlathe(args, seconds):
    """Train the baseline as the `prepare` step does, without the export."""
    spec = JobSpec(
        model=f"timm:{args.model}",
        dataset=str(args.data),
        image_size=args.image_size,
        budget={"minutes": seconds / 60 / BASELINE_FRACTION},
    )
    with TemporaryDirectory() as output_directory, TemporaryDirectory() as cache_directory:
        reporter = ProgressReporter(StepContext(cache_directory=Path(cache_directory)))
        artifacts = ArtifactStore({}, Path(output_directory))
        deadline = Deadline(seconds)
        inputs = load_inputs(spec, StepRuntime(artifacts, deadline, reporter, select_device(spec)))
        source, data = inputs.network, inputs.data
        seconds_per_image = measure_seconds_per_image(source, data.train)
        sample_images = choose_sample_images(seconds / 3, seconds_per_image)
        head_images = count_head_images(sample_images, data.train.class_count)
        network = initialize_baseline(source, None, data.dataset, head_images, reporter).network
        image_count = scale_sample(sample_images, 600)
        augmentations = select_augmentations(network, data.dataset, image_count)
        run = TrainingRun("baseline", deadline.remaining_seconds, data.task.max_baseline_epochs, 0)
        batches = TrainingBatches(data.train, augmentations, is_balanced=False)
        train_network(network, batches, Recipe(), run, reporter)
        elapsed_seconds = deadline.elapsed_seconds

        def score_split(split_name):
            predictions = predict_split(network, data.dataset.get_split(split_name))
            return data.evaluator.compute_score(predictions.numpy())

        return RunResult(score_split("val"), score_split("test"), elapsed_seconds)


def print_row(name, result):
    scores = f"{result.val_score:.1%} | {result.test_score:.1%}"
    print(f"| {name} | {scores} | {result.seconds:.0f} s |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--image-size", type=int, required=True)
    args = parser.parse_args()
    reference_results = []
    for learning_rate in LEARNING_RATES:
        reference_results.append(run_reference_loop(args, learning_rate))
        print_row(f"reference, at {learning_rate:g}", reference_results[-1])
    warm_up()
    print_row("netlathe", run_netlathe(args, max(reference_results).seconds / 4))


if __name__ == "__main__":
    main()
