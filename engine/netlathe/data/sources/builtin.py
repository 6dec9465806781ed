"""Built-in datasets: `sample:digits`, and torchvision's classification datasets."""

import inspect
from collections.abc import Callable
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from PIL import Image

from netlathe.data.formats.base import make_missing_annotations_error
from netlathe.data.groups import apply_group_by
from netlathe.data.samples import (
    DatasetOptions,
    ResolvedDataset,
    SampleList,
    SampleRecord,
    check_image_count,
)
from netlathe.errors import InputError
from netlathe.references import parse_dataset_reference
from netlathe.report import SplitName
from netlathe.spec import Limits

# For each split, the keyword arguments of the torchvision class.
SplitArguments = dict[SplitName, dict[str, Any]]

_BY_TRAIN_FLAG: SplitArguments = {"train": {"train": True}, "test": {"train": False}}
_TRAIN_TEST: SplitArguments = {"train": {"split": "train"}, "test": {"split": "test"}}
_TRAIN_VAL_TEST: SplitArguments = {
    "train": {"split": "train"},
    "val": {"split": "val"},
    "test": {"split": "test"},
}
TORCHVISION_DATASETS: dict[str, SplitArguments] = {
    "CIFAR10": _BY_TRAIN_FLAG,
    "CIFAR100": _BY_TRAIN_FLAG,
    "MNIST": _BY_TRAIN_FLAG,
    "FashionMNIST": _BY_TRAIN_FLAG,
    "KMNIST": _BY_TRAIN_FLAG,
    "USPS": _BY_TRAIN_FLAG,
    "SVHN": _TRAIN_TEST,
    "STL10": _TRAIN_TEST,
    "GTSRB": _TRAIN_TEST,
    "Food101": _TRAIN_TEST,
    "DTD": _TRAIN_VAL_TEST,
    "Flowers102": _TRAIN_VAL_TEST,
    "FGVCAircraft": _TRAIN_VAL_TEST,
    "Country211": {**_TRAIN_VAL_TEST, "val": {"split": "valid"}},
    "OxfordIIITPet": {**_TRAIN_TEST, "train": {"split": "trainval"}},
    "Imagenette": {**_TRAIN_TEST, "test": {"split": "val"}},
    "EuroSAT": {"train": {}},
}


def locate_sample_dataset(reference: str, options: DatasetOptions) -> ResolvedDataset:
    """Return the samples of `sample:digits`, the only sample dataset."""
    if parse_dataset_reference(reference).name != "digits":
        raise InputError(f"{reference!r} is not a sample dataset: use sample:digits")
    return _build_dataset(reference, _read_digits, options)


def locate_torchvision_dataset(reference: str, options: DatasetOptions) -> ResolvedDataset:
    """Return the samples of `torchvision:NAME`. Case, hyphens and underscores are ignored."""
    class_names = {name.lower(): name for name in TORCHVISION_DATASETS}
    key = parse_dataset_reference(reference).name.lower().replace("-", "").replace("_", "")
    if key not in class_names:
        matches = get_close_matches(key, class_names, cutoff=0)
        suggestions = ", ".join(f"torchvision:{name}" for name in matches)
        raise InputError(
            f"{reference!r} is not a supported dataset: the closest matches are {suggestions}"
        )
    class_name = class_names[key]
    read_samples = partial(_read_torchvision_dataset, class_name, options.limits)
    return _build_dataset(class_name, read_samples, options)


def _build_dataset(
    digest: str, read_samples: Callable[[Path], SampleList], options: DatasetOptions
) -> ResolvedDataset:
    if options.spatial_kind:
        raise make_missing_annotations_error(options.spatial_kind)

    def read_grouped_samples(scratch_directory: Path) -> SampleList:
        return apply_group_by(read_samples(scratch_directory), options.group_by, [])

    return ResolvedDataset(digest, read_grouped_samples)


def _read_digits(scratch_directory: Path) -> SampleList:
    """Return the 1,797 UCI handwritten digits (Alpaydin and Kaynak) that scikit-learn includes."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    samples = []
    for index in digits.target.argsort(kind="stable"):
        file = f"{index:04}.png"
        label = str(digits.target[index])
        pixels = np.rint(digits.images[index] * 255 / 16).astype(np.uint8)
        Image.fromarray(pixels).save(scratch_directory / file)
        samples.append(SampleRecord(scratch_directory, file, f"{label}/{file}", (label,), "train"))
    return SampleList(samples)


def _read_torchvision_dataset(
    class_name: str, limits: Limits, scratch_directory: Path
) -> SampleList:
    samples: list[SampleRecord] = []
    labels: list[str] = []
    for split, arguments in TORCHVISION_DATASETS[class_name].items():
        dataset = _load_torchvision_dataset(class_name, arguments)
        check_image_count(len(samples) + len(dataset), limits)
        # Imagenette has a tuple of synonyms for each class.
        classes = getattr(dataset, "classes", [])
        labels = [entry if isinstance(entry, str) else entry[0] for entry in classes]
        for index in range(len(dataset)):
            image, class_index = dataset[index]
            if isinstance(image, Path):
                file = str(image)
                display_name = f"{split}/{image.name}"
            else:
                file = f"{len(samples)}.png"
                display_name = f"{split}/{index}"
                image.save(scratch_directory / file, compress_level=1)
            label = labels[class_index] if labels else str(class_index)
            samples.append(SampleRecord(scratch_directory, file, display_name, (label,), split))
    labels = labels or sorted({sample.labels[0] for sample in samples}, key=int)
    return SampleList(samples, declared_labels=labels)


def _load_torchvision_dataset(class_name: str, arguments: dict[str, Any]) -> Any:
    import torch.hub
    from torchvision import datasets

    dataset_class = getattr(datasets, class_name)
    root = Path(torch.hub.get_dir()).resolve().parent / "datasets"
    if "loader" in inspect.signature(dataset_class).parameters:  # read its files without a copy
        arguments = arguments | {"loader": Path}
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f"{class_name}.lock"):
            return dataset_class(root, download=True, **arguments)
    except (OSError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"cannot download torchvision's {class_name} ({cause}): check the connection, or put "
            "its files under TORCH_HOME/datasets in torchvision's layout"
        ) from error
