"""The decoded dataset. Its images are memory-mapped, so it may be larger than memory."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from pydantic import BaseModel
from torch import Tensor

from netlathe.data.annotation_kind import AnnotationKind, get_annotation_kind
from netlathe.data.preprocessing import Preprocessing
from netlathe.data.target_files import TARGET_FILE_CLASSES
from netlathe.output.layout import IMAGE_DIRECTORY
from netlathe.report import DataReport, SplitName

PIXELS_FILENAME = "pixels.u8"  # (images, height, width, channels)
INDEX_FILENAME = "index.json"
INFERENCE_BATCH_PIXELS = {"cpu": 128 * 64**2, "cuda": 128 * 224**2}
MIN_INFERENCE_BATCH_SIZE, MAX_INFERENCE_BATCH_SIZE = 4, 512
THUMBNAIL_SIZE = 96
MAX_GPU_MEMORY_FRACTION = 0.25  # of the free memory, for one split's cached images


class DatasetIndex(BaseModel):
    """The content of `index.json`: each split's rows in the pixel file, and their labels."""

    report: DataReport
    preprocessing: Preprocessing
    rows: dict[SplitName, list[int]]
    targets: dict[SplitName, list[int | list[int]]]  # each image's class index, or all of them
    evaluates_on_train_images: bool = False  # validation or test was split from the train split
    is_single_split: bool = False  # the dataset came as one part, with no holdout dataset


class DecodedDataset:
    """The files that `decode_dataset` wrote to `directory`.

    Each out-of-memory retry halves `inference_batch_size`, the batch size outside training.
    """

    def __init__(self, directory: Path, device: torch.device, oom_retry_count: int = 0) -> None:
        self.index = DatasetIndex.model_validate_json((directory / INDEX_FILENAME).read_bytes())
        self.report = self.index.report
        self.preprocessing = self.index.preprocessing
        self.annotation_kind = get_annotation_kind(self.report.task)
        self.device = device
        channels, height, width = self.preprocessing.input_size
        batch_size = INFERENCE_BATCH_PIXELS[device.type] // (height * width)
        batch_size = min(batch_size, MAX_INFERENCE_BATCH_SIZE) >> oom_retry_count
        self.inference_batch_size = max(batch_size, MIN_INFERENCE_BATCH_SIZE)
        pixels = np.memmap(directory / PIXELS_FILENAME, np.uint8, "r")
        self.pixels = pixels.reshape(-1, height, width, channels)
        file_class = TARGET_FILE_CLASSES.get(self.annotation_kind)
        self.target_file = file_class(directory, (height, width)) if file_class else None

    def get_split(self, *names: SplitName) -> "DatasetSplit":
        """Return the rows of one split, or of several in the order given."""
        return DatasetSplit(self, *names)


class DatasetSplit:
    """The images and targets of one split, addressed by indices from 0 to its length.

    `labels` is int64 (images,) with one label per image, else float32 multi-hot (images, classes).
    With masks or boxes, those are the classes that appear in each image.
    """

    def __init__(self, dataset: DecodedDataset, *names: SplitName) -> None:
        self.task = dataset.report.task
        self.annotation_kind = dataset.annotation_kind
        self.class_count = len(dataset.report.labels)
        self.device = dataset.device
        self.input_shape = dataset.preprocessing.input_size
        self.inference_batch_size = dataset.inference_batch_size
        self._pixels = dataset.pixels
        self._gpu_pixels: Tensor | None = None
        self._rows = np.concatenate([dataset.index.rows[name] for name in names])
        target_file = dataset.target_file
        self._read_targets = target_file.create_reader(self._rows) if target_file else None

        class_indices = [target for name in names for target in dataset.index.targets[name]]
        if self.annotation_kind is AnnotationKind.LABEL:
            self.labels = torch.tensor(class_indices)
        else:
            multi_hot = np.zeros((len(class_indices), self.class_count), np.float32)
            for row, image_classes in zip(multi_hot, class_indices, strict=True):
                row[image_classes] = 1
            self.labels = torch.from_numpy(multi_hot)

        mean = torch.tensor(dataset.preprocessing.mean, device=self.device)[:, None, None]
        std = torch.tensor(dataset.preprocessing.std, device=self.device)[:, None, None]
        self._scale, self._shift = 1 / (255 * std), -mean / std

    def __len__(self) -> int:
        return len(self._rows)

    def cache_pixels_on_gpu(self) -> None:
        """Copy all pixels to the GPU, if the device is one and they fit."""
        size_bytes = len(self) * self._pixels[0].nbytes
        if self.device.type != "cuda" or self._gpu_pixels is not None:
            return
        if size_bytes < MAX_GPU_MEMORY_FRACTION * torch.cuda.mem_get_info(self.device)[0]:
            batches = torch.arange(len(self)).split(1024)
            self._gpu_pixels = torch.cat([self.get_pixels(indices) for indices in batches])

    @property
    def index_device(self) -> torch.device:
        """The device on which indices must be for `get_pixels` to need no synchronization."""
        return torch.device("cpu") if self._gpu_pixels is None else self.device

    def get_pixels(self, indices: Tensor) -> Tensor:
        """Return uint8 (*indices.shape, height, width, channels) on the device."""
        if self._gpu_pixels is not None:
            return self._gpu_pixels[indices]
        return torch.from_numpy(self._pixels[self._rows[indices.numpy()]]).to(self.device)

    def get_targets(self, indices: Tensor) -> Tensor:
        """Return the ground truth of these images on the CPU: `labels`, masks or boxes.

        Masks are uint8 (images, height, width), with 255 for an ignored pixel. Boxes are float32
        (images, the split's maximum box count, 6): x1, y1, x2, y2 in input pixels, the class index
        or -1 in padding, and 1 where the box is to be ignored.
        """
        indices = indices.cpu()
        if self._read_targets is None:
            return self.labels[indices]
        return torch.from_numpy(self._read_targets(indices.numpy()))

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        """Return a model's input: float32 NCHW, channels last in memory."""
        return torch.addcmul(self._shift, pixels.permute(0, 3, 1, 2).float(), self._scale)

    def get_images(self, indices: Tensor) -> Tensor:
        """Return these images as a model's input."""
        return self.normalize_pixels(self.get_pixels(indices))

    def partition_indices(self, indices: Tensor | None = None) -> tuple[Tensor, ...]:
        """Divide `indices` (default: all) into even batches of at most `inference_batch_size`."""
        indices = torch.arange(len(self)) if indices is None else indices
        return indices.tensor_split(math.ceil(len(indices) / self.inference_batch_size))

    def iterate_batches(self, indices: Tensor | None = None) -> Iterator[Tensor]:
        """Yield a model's input for each batch of `partition_indices`."""
        return map(self.get_images, self.partition_indices(indices))

    def get_pil_image(self, index: int) -> Image.Image:
        """Return one image after resizing and before normalization."""
        pixels = np.array(self._pixels[self._rows[index]])
        return Image.fromarray(pixels[..., 0] if self.input_shape[0] == 1 else pixels)

    def save_thumbnail(self, index: int, output_directory: Path) -> str:
        """Write one image's thumbnail, and return its path relative to `output_directory`."""
        relative_path = f"{IMAGE_DIRECTORY}/{self._rows[index]}.png"
        (output_directory / IMAGE_DIRECTORY).mkdir(exist_ok=True)
        image = self.get_pil_image(index)
        image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
        image.save(output_directory / relative_path)
        return relative_path

    def get_class_indices(self, index: int) -> list[int]:
        """Return the class indices of one image."""
        labels = self.labels[index]
        return labels.nonzero().flatten().tolist() if labels.dim() else [int(labels)]

    def sample_uniform_indices(self, count: int) -> Tensor:
        """Return up to `count` random indices, with the split's class frequencies."""
        return torch.randperm(len(self), generator=torch.Generator().manual_seed(0))[:count]

    def sample_balanced_indices(self, count: int, seed: int) -> Tensor:
        """Return up to `count` distinct indices, shuffled, as class-balanced as possible."""
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))
        if self.annotation_kind is AnnotationKind.LABEL:
            positions, labels = torch.arange(len(self)), self.labels[order]
        else:
            multi_hot = self.labels.bool()[order]
            is_unlabeled = ~multi_hot.any(1, keepdim=True)  # counts as one more class
            positions, labels = torch.cat([multi_hot, is_unlabeled], 1).nonzero().unbind(1)
        labels, class_order = labels.sort(stable=True)
        class_ranks = torch.arange(len(labels)) - torch.searchsorted(labels, labels)
        # An image's rank is the lowest that it has within any of its classes.
        image_ranks = order.scatter_reduce(
            0, positions[class_order], class_ranks, "amin", include_self=False
        )
        return order[image_ranks.argsort(stable=True)[:count].sort().values]
