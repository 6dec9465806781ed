import numpy as np
import pytest
import torch
from PIL import Image

from netlathe.context import StepContext
from netlathe.data.decoded_dataset import DecodedDataset
from netlathe.data.decoding import decode_dataset
from netlathe.data.holdout import align_holdout
from netlathe.data.preprocessing import Preprocessing
from netlathe.data.resolution import find_dataset
from netlathe.graph.capture import capture_network
from netlathe.progress import ProgressReporter
from netlathe.spec import Limits
from support.tiny_models import IMAGE_SIZE, TOPOLOGIES, build_tiny_module

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session", params=TOPOLOGIES)
def topology(request):
    return request.param


@pytest.fixture(scope="session")
def get_tiny_network():
    """A function that returns a new copy of a tiny network. Each topology is captured once."""
    networks = {}

    def copy_network(topology):
        if topology not in networks:
            networks[topology] = capture_network(
                build_tiny_module(topology), (3, IMAGE_SIZE, IMAGE_SIZE)
            )
        return networks[topology].copy()

    return copy_network


@pytest.fixture(scope="session")
def load_dataset(tmp_path_factory):
    """A function that reads, splits and decodes a dataset reference."""

    def load_decoded_dataset(
        reference, device="cpu", seed=0, limits=None, preprocessing=None, holdout=None, **options
    ):
        directory = tmp_path_factory.mktemp("dataset") / "data"
        limits = limits or Limits()

        def read_samples(reference):
            resolved_dataset = find_dataset(str(reference), limits, **options)
            return resolved_dataset.read(tmp_path_factory.mktemp("unpacked"))

        samples = read_samples(reference)
        holdout = holdout and align_holdout(samples, read_samples(holdout))
        preprocessing = preprocessing or Preprocessing().replace_image_size(IMAGE_SIZE)
        decode_dataset(samples, preprocessing, seed, limits, directory, lambda _: None, holdout)
        return DecodedDataset(directory, torch.device(device))

    return load_decoded_dataset


@pytest.fixture(scope="session")
def load_digits_dataset(load_dataset):
    """A function that returns `sample:digits`, which is loaded once for each device."""
    datasets = {}

    def get_dataset(device="cpu"):
        if str(device) not in datasets:
            datasets[str(device)] = load_dataset("sample:digits", device)
        return datasets[str(device)]

    return get_dataset


@pytest.fixture
def write_images(tmp_path):
    """A function that writes `{directory: count}` distinct random images, and returns `root`."""
    rng = np.random.default_rng(0)

    def write_random_images(counts, root=tmp_path / "images"):
        for directory, count in counts.items():
            (root / directory).mkdir(parents=True, exist_ok=True)
            for index in range(count):
                pixels = rng.integers(0, 256, (IMAGE_SIZE, IMAGE_SIZE, 3), dtype=np.uint8)
                Image.fromarray(pixels).save(root / directory / f"{index}.png")
        return root

    return write_random_images


@pytest.fixture
def reporter(tmp_path):
    return ProgressReporter(StepContext(cache_directory=tmp_path / "cache"))


@pytest.fixture(autouse=True)
def isolated_home(tmp_path, monkeypatch):
    monkeypatch.setenv("NETLATHE_HOME", str(tmp_path / "home"))
