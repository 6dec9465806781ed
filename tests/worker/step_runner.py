"""Run a backend's steps one at a time, in a real child process that tests share."""

import threading

import numpy as np
import torch
from PIL import Image
from torch import nn

from netlathe.data.preprocessing import Preprocessing
from netlathe.export.bundle import Bundle, save_bundle
from netlathe.graph.capture import capture_network
from netlathe_service.reporting.results import write_report_html
from netlathe_service.store import leases
from netlathe_worker.attempt import Attempt
from netlathe_worker.supervisor import WorkerContext
from support.tiny_models import build_conv_block

IMAGE_SIZE = 8


def write_color_images(directory, images_per_class=20):
    """Write noise images of two classes, which differ in their brightest channel."""
    random = np.random.default_rng(0)
    for channel, label in enumerate(("red", "green")):
        (directory / label).mkdir(parents=True)
        for index in range(images_per_class):
            pixels = random.integers(0, 128, (IMAGE_SIZE, IMAGE_SIZE, 3), dtype=np.uint8)
            pixels[..., channel] += 127
            Image.fromarray(pixels).save(directory / label / f"{index}.png")
    return directory


def write_minimal_job(directory):
    """Return the fields of a job with one candidate, whose model and dataset are in `directory`."""
    torch.manual_seed(0)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)
    module = nn.Sequential(build_conv_block(3, 8), build_conv_block(8, 8), *head).eval()
    network = capture_network(module, (3, IMAGE_SIZE, IMAGE_SIZE))
    bundle = Bundle(network, ["a", "b", "c"], Preprocessing().replace_image_size(IMAGE_SIZE))
    save_bundle(bundle, directory / "model")
    return {
        "model": str(directory / "model"),
        "dataset": str(write_color_images(directory / "images")),
        "image_size": IMAGE_SIZE,
        "training": {"max_epochs": 1, "disturb_label": 0.0, "volterra": False, "augmentation": []},
        "plans": [{"name": "int8", "edits": [{"op": "quantize"}]}],
    }


def run_steps(backend, child, max_count=30):
    queues = [backend.private_queue or "cpu"]
    context = WorkerContext(backend, queues, write_report_html, threading.Event())
    for _ in range(max_count):
        if not (lease := leases.claim_step(backend.db, "test-worker", queues, 60)):
            return
        Attempt(context, lease, child).run_step()


def read_files(directory):
    paths = filter(lambda path: path.is_file(), directory.rglob("*"))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
