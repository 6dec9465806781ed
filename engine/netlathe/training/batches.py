"""Training batches: augmented views of the images, with targets and distillation targets."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from netlathe.data.decoded_dataset import DatasetSplit
from netlathe.plan import Augmentation
from netlathe.tasks import TASKS
from netlathe.tasks.task import Task
from netlathe.training.augmentation import sample_transforms
from netlathe.warp import warp_images

# A view is one augmented training image. These tensors have one row per view:
#   images (1 or 2)     the index of the image, or of the two images of a mixup
#   share               the mixup weight of the second image
#   map (2, 3)          the affine transform, which is applied after the mixup
#   logits, features    the teacher's outputs on exactly this view
# The teacher cache is stored under these keys. A batch has `pixels` and `labels` for `images`.
Views = dict[str, Tensor]


@dataclass(frozen=True)
class TrainingBatches:
    """A seeded, resumable source of training batches from one split."""

    split: DatasetSplit
    augmentations: Sequence[Augmentation]
    is_balanced: bool  # every class is sampled equally often
    distillation_targets: Views | None = (
        None  # for distillation: the cached views that replace random ones
    )

    @property
    def task(self) -> Task:
        """The task of the split."""
        return TASKS[self.split.task]

    @property
    def view_count(self) -> int:
        """The number of views in one pass over the data."""
        return (
            len(self.distillation_targets["images"])
            if self.distillation_targets
            else len(self.split)
        )

    def sample_views(
        self, generator: torch.Generator, mixup_probability: float | None = None
    ) -> Views:
        """Return one epoch of random views, with no mixup keys if `mixup_probability` is None."""
        labels, image_count = self.split.labels, len(self.split)

        def sample_indices() -> Tensor:
            if not self.is_balanced:
                return torch.randperm(image_count, generator=generator)
            weights = 1 / labels.bincount()[labels]
            return torch.multinomial(weights, image_count, replacement=True, generator=generator)

        views = {
            "map": sample_transforms(
                image_count, self.augmentations, self.split.input_shape[1:], generator
            )
        }
        if mixup_probability is None:
            return views | {"images": sample_indices()[:, None]}
        mixup_weights, uniform = torch.rand(2, image_count, generator=generator)
        pairs = torch.stack([sample_indices(), sample_indices()], 1)
        return views | {"images": pairs, "share": mixup_weights / 2 * (uniform < mixup_probability)}

    def iterate_batches(
        self, batch_size: int, seed: int, disturb_rate: float = 0.0, start_step: int = 0
    ) -> Iterator[Views]:
        """Yield full batches indefinitely, beginning with the batch of `start_step`."""
        steps_per_pass = self.view_count // batch_size
        for pass_index in itertools.count(start_step // steps_per_pass):
            generator = torch.Generator().manual_seed(seed * 1_000_003 + pass_index)
            views = self.distillation_targets or self.sample_views(generator)
            order = torch.randperm(len(views["images"]), generator=generator)
            skipped_steps = max(start_step - pass_index * steps_per_pass, 0)
            order = order[skipped_steps * batch_size : steps_per_pass * batch_size]
            yield from self._load_labeled_batches(views, order, batch_size, disturb_rate, generator)

    def _load_labeled_batches(
        self,
        views: Views,
        order: Tensor,
        batch_size: int,
        disturb_rate: float,
        generator: torch.Generator,
    ) -> Iterator[Views]:
        task, split = self.task, self.split

        def load_targets(indices: Tensor) -> Tensor:
            targets = split.get_targets(indices.flatten()).unflatten(0, indices.shape)
            if not disturb_rate:
                return targets
            return task.disturb_targets(
                targets, split.labels, split.class_count, disturb_rate, generator
            )

        if not task.loads_targets_per_batch:
            views = views | {"labels": load_targets(views["images"])}
            yield from self.load_batches(_select_views(views, order), batch_size)
            return
        for rows in order.split(batch_size):
            [batch] = self.load_batches(_select_views(views, rows), batch_size)
            # Seeded by the batch, so that a resumed run disturbs the same labels.
            generator.manual_seed(int(rows[0]) * len(split) + int(rows[-1]))
            targets = load_targets(views["images"][rows])[:, 0].to(split.device)
            targets = task.warp_targets(targets, batch["map"], split.input_shape[1:])
            yield batch | {"labels": targets[:, None]}

    def load_batches(self, views: Views, batch_size: int) -> Iterator[Views]:
        """Yield `views` in order, on the device, with `pixels` loaded for their `images`."""
        split = self.split
        chunks = {
            key: tensor.to(split.device).split(batch_size)
            for key, tensor in views.items()
            if key != "images"
        }
        image_indices = views["images"].to(split.index_device)
        for step, indices in enumerate(image_indices.split(batch_size)):
            yield {"pixels": split.get_pixels(indices.T)} | {
                key: chunks[key][step] for key in chunks
            }

    def prepare_inputs(self, batch: Views) -> Tensor:
        """Return the network's input for `batch`, after mixup, normalization and the warp."""
        pixels = batch["pixels"][0]
        if "share" in batch:
            mixup_weights = batch["share"].view(-1, 1, 1, 1)
            pixels = pixels.float().lerp_(batch["pixels"][1].float(), mixup_weights)
        images = self.split.normalize_pixels(pixels)
        if not self.augmentations:
            return images
        return warp_images(images, batch["map"], padding_mode=self.task.padding_mode)


def _select_views(views: Views, rows: Tensor) -> Views:
    return {key: tensor[rows] for key, tensor in views.items()}
