"""DisturbLabel's experiment with 600 training images, on Fashion-MNIST (Xiao, Rasul and Vollgraf).

    python benchmarks/disturb_label.py /usr/share/datasets/fashion-mnist

Debian's dataset-fashion-mnist installs the files there. The training loop is standard PyTorch.
"""

import gzip
import statistics
import sys
from pathlib import Path

import torch
from torch import nn

from netlathe.layers import DisturbLabelLoss

IMAGE_COUNT = 600
BATCH_SIZE = 100
EPOCH_COUNT = 80
SEED_COUNT = 5
DISTURB_RATES = (0, 0.1, 0.2)


def read_idx_file(path, header_bytes):
    content = gzip.decompress(path.read_bytes())
    return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header_bytes)


def load_split(directory, split_name):
    """Return the normalized images and the labels."""
    pixels = read_idx_file(directory / f"{split_name}-images-idx3-ubyte.gz", 16)
    labels = read_idx_file(directory / f"{split_name}-labels-idx1-ubyte.gz", 8)
    return (pixels.view(-1, 1, 28, 28) / 255 - 0.286) / 0.353, labels.long()


def build_lenet():
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(32, 64, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 10)),
    ).to(memory_format=torch.channels_last)


def measure_test_error(train_split, test_split, disturb_rate, seed):
    """Return the error in percent. `seed` fixes the images, initial weights and batch order."""
    train_images, train_labels = train_split
    test_images, test_labels = test_split
    torch.manual_seed(seed)
    subset_indices = torch.randperm(len(train_images))[:IMAGE_COUNT]
    index_batches = []
    for _ in range(EPOCH_COUNT):
        index_batches += subset_indices[torch.randperm(IMAGE_COUNT)].split(BATCH_SIZE)
    model = build_lenet()
    criterion = DisturbLabelLoss(disturb_rate)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9, weight_decay=5e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(index_batches))
    for indices in index_batches:
        optimizer.zero_grad()
        criterion(model(train_images[indices]), train_labels[indices]).backward()
        optimizer.step()
        scheduler.step()
    with torch.no_grad():
        predictions = torch.cat([model(images).argmax(1) for images in test_images.split(200)])
    return 100 * (predictions != test_labels).float().mean().item()


def format_mean_and_stdev(values):
    return f"{statistics.mean(values):.2f} ± {statistics.stdev(values):.2f}"


def main(dataset_directory):
    splits = load_split(dataset_directory, "train"), load_split(dataset_directory, "t10k")
    errors_by_rate = {
        rate: [measure_test_error(*splits, rate, seed) for seed in range(SEED_COUNT)]
        for rate in DISTURB_RATES
    }
    print("| Rate | Test error, % | Change, paired by seed |")
    for rate, errors in errors_by_rate.items():
        pairs = zip(errors, errors_by_rate[0], strict=True)
        changes = [error - control_error for error, control_error in pairs]
        print(f"| {rate} | {format_mean_and_stdev(errors)} | {format_mean_and_stdev(changes)} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
