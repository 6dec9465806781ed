"""Images per second of netlathe's training loop, against a standard PyTorch loop.

    python benchmarks/training_throughput.py DATA [--sizes 64 224] [--device cuda]

DATA holds `train/CLASS/IMAGE`. On the CPU the reference is an ImageFolder + DataLoader float32
loop, at the better of no workers and one per core. On a GPU it is timm's loader with its prefetcher
and one worker per core, AMP, channels-last and fused AdamW. Both loops flip and crop each image,
and use the same batch size. Each run is a separate process, and is timed after a warm-up. The runs
of the two loops are interleaved, and the median round is reported.
"""

import argparse
import json
import os
import statistics
import time
from multiprocessing import get_context, set_start_method
from pathlib import Path
from tempfile import TemporaryDirectory

import timm
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, RandomSampler
from torchvision import datasets, transforms

MODEL_NAMES = ("resnet18", "mobilenetv2_100")


def measure_throughput(train_batch, seconds, device):
    """Return steady-state images per second. `train_batch` returns its batch's size."""

    def measure_interval(interval_seconds):
        image_count = 0
        start_time = time.perf_counter()
        while time.perf_counter() - start_time < interval_seconds:
            image_count += train_batch()
        if device == "cuda":
            torch.cuda.synchronize()
        return image_count / (time.perf_counter() - start_time)

    for _ in range(4):
        train_batch()
    measure_interval(seconds / 4)  # also drains the loader's prefetched batches
    return measure_interval(seconds)


def run_reference_loop(model_name, image_size, args, worker_count):
    """Return the reference loop's images per second."""
    dataset = datasets.ImageFolder(args.data / "train")
    is_gpu = args.device == "cuda"
    model = timm.create_model(model_name, num_classes=len(dataset.classes)).to(args.device).train()
    if is_gpu:
        torch.backends.cudnn.benchmark = True
        model = model.to(memory_format=torch.channels_last)
        dataset.samples *= 200  # one long epoch, so that the workers never restart
        loader = timm.data.create_loader(
            dataset,
            image_size,
            args.batch,
            is_training=True,
            color_jitter=None,
            num_workers=worker_count,
            pin_memory=True,
        )
    else:
        dataset.transform = transforms.Compose(
            [
                transforms.RandomResizedCrop(image_size),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
            ]
        )
        sampler = RandomSampler(dataset, num_samples=10**6)
        loader = DataLoader(dataset, args.batch, sampler=sampler, num_workers=worker_count)
    batches = iter(loader)
    optimizer = torch.optim.AdamW(model.parameters(), fused=is_gpu or None)

    def train_batch():
        images, labels = next(batches)
        if is_gpu:
            images = images.contiguous(memory_format=torch.channels_last)
        with torch.autocast(args.device, torch.bfloat16, enabled=is_gpu):
            loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return len(labels)

    return measure_throughput(train_batch, args.seconds, args.device)


def run_netlathe(model_name, image_size, args):
    """Return images per second, the selected precision, and the seconds of setup."""
    # Late imports, so that the reference loop's processes do not load netlathe.
    from netlathe.data.decoded_dataset import DecodedDataset
    from netlathe.data.decoding import decode_dataset
    from netlathe.data.preprocessing import Preprocessing
    from netlathe.data.resolution import find_dataset
    from netlathe.graph.capture import capture_network
    from netlathe.pipeline.runner import warm_up
    from netlathe.plan import Recipe
    from netlathe.spec import Limits
    from netlathe.training.batches import TrainingBatches
    from netlathe.training.hyperparameters import tune_recipe
    from netlathe.training.objective import Objective
    from netlathe.training.train_step import TrainStep

    warm_up()
    with TemporaryDirectory() as scratch_directory:
        start_time = time.perf_counter()
        decoded_directory = Path(scratch_directory, "data")
        sample_list = find_dataset(str(args.data / "train"), Limits()).read(Path(scratch_directory))
        preprocessing = Preprocessing().replace_image_size(image_size)
        decode_dataset(sample_list, preprocessing, 0, Limits(), decoded_directory, lambda _: None)
        split = DecodedDataset(decoded_directory, torch.device(args.device)).get_split("train")
        split.cache_pixels_on_gpu()
        model = timm.create_model(model_name, num_classes=split.class_count)
        network = capture_network(model, (3, image_size, image_size))
        training_batches = TrainingBatches(split, ["mirror", "shift", "zoom"], is_balanced=False)
        objective = Objective(network.to(args.device), training_batches)
        recipe = tune_recipe(Recipe(batch_size=args.batch), objective, 600, 10**6)
        train_step = TrainStep(objective, recipe)
        batches = training_batches.iterate_batches(args.batch, seed=0)
        setup_seconds = time.perf_counter() - start_time

        def train_batch():
            train_step(next(batches), recipe.learning_rate)
            return args.batch

        throughput = measure_throughput(train_batch, args.seconds, args.device)
        return throughput, recipe.precision, setup_seconds


def _put_result(result_queue, function, args):
    set_start_method(None, force=True)  # a loader's workers use the platform's default method
    result_queue.put(function(*args))


def run_in_subprocess(function, *args):
    """Return `function(*args)`, computed in a new process."""
    context = get_context("spawn")
    result_queue = context.Queue()
    process = context.Process(target=_put_result, args=(result_queue, function, args))
    process.start()
    process.join()
    return result_queue.get(timeout=1)


def compare_throughput(model_name, image_size, args):
    """Return both loops' median images per second for one model and image size."""
    worker_counts = [os.cpu_count()] if args.device == "cuda" else [0, os.cpu_count()]
    reference_rates = {count: [] for count in worker_counts}
    results = []
    for _ in range(args.rounds):
        for count in worker_counts:
            rate = run_in_subprocess(run_reference_loop, model_name, image_size, args, count)
            reference_rates[count].append(rate)
        results.append(run_in_subprocess(run_netlathe, model_name, image_size, args))
    reference_rate = max(map(statistics.median, reference_rates.values()))
    rate, precision, setup_seconds = statistics.median_low(results)
    return {
        "model": model_name,
        "image_size": image_size,
        "peer_images_per_second": round(reference_rate),
        "images_per_second": round(rate),
        "ratio": round(rate / reference_rate, 2),
        "precision": precision,
        "setup_seconds": round(setup_seconds, 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[64])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, help="a JSON file for the rows")
    args = parser.parse_args()

    print(
        "| model | px | reference, images/s | netlathe, images/s | ratio | precision | setup, s |"
    )
    rows = []
    for image_size in args.sizes:
        for model_name in MODEL_NAMES:
            rows.append(compare_throughput(model_name, image_size, args))
            print("|", " | ".join(map(str, rows[-1].values())), "|", flush=True)
    print(f"geometric mean: {statistics.geometric_mean(row['ratio'] for row in rows):.2f}x")
    if args.out:
        args.out.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
