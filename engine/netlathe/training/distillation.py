"""Knowledge distillation: cache a teacher's logits and features once, for all of a job's students.

The teacher sees exactly the augmented view that a student will, mixup included, as in Beyer et al.,
"Knowledge distillation: a good teacher is patient and consistent" (CVPR 2022). `objective` adds the
distillation losses on these cached outputs.
"""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from netlathe.data.decoded_dataset import DatasetSplit
from netlathe.devices import has_bfloat16
from netlathe.graph.network import Network
from netlathe.progress import Deadline, ProgressReporter
from netlathe.tasks import TASKS
from netlathe.training.batches import TrainingBatches, Views
from netlathe.training.forward_pass import run_inference

MIXUP_PROBABILITY = 0.5  # from the second epoch on
MIN_PCA_ROWS = 1024  # feature vectors from which the principal components are computed
MAX_CACHED_EPOCHS = 32
MAX_CACHED_VALUES = 2**28

# Views with the teacher's outputs, and under BASIS_KEY the principal components of its features.
TeacherCache = dict[str, Tensor]
BASIS_KEY = "basis"


def count_views_to_cache(split: DatasetSplit, epochs: float = MAX_CACHED_EPOCHS) -> int:
    """Return the number of views to cache for `epochs` of training, within the size limit."""
    task = TASKS[split.task]
    feature_value_count = task.teacher_feature_count * task.feature_position_count
    values_per_view = feature_value_count + task.count_cached_values(split.class_count)
    epoch_count = min(math.ceil(epochs), MAX_CACHED_EPOCHS)
    return min(epoch_count * len(split), MAX_CACHED_VALUES // values_per_view)


def cache_teacher_outputs(
    teacher: Network,
    batches: TrainingBatches,
    seed: int,
    reporter: ProgressReporter,
    max_view_count: int,
    seconds: float = math.inf,
    existing_cache: TeacherCache | None = None,
) -> TeacherCache:
    """Return the teacher's outputs on up to `max_view_count` views, computed within `seconds`.

    An `existing_cache` from the same `seed` is extended.
    """
    split, task = batches.split, batches.task
    logits = [existing_cache["logits"].to(split.device)] if existing_cache else []
    features = [existing_cache["features"].to(split.device)] if existing_cache else []
    basis = existing_cache[BASIS_KEY].to(split.device) if existing_cache else None
    view_count = sum(map(len, logits))
    deadline = Deadline(seconds)
    epoch_views: list[Views] = []

    def iterate_uncached_batches(cached_count: int) -> Iterator[Views]:
        generator = torch.Generator().manual_seed(seed)
        for epoch in itertools.count():
            mixup_probability = None
            if task.supports_mixup:
                mixup_probability = MIXUP_PROBABILITY if epoch else 0.0
            epoch_views.append(batches.sample_views(generator, mixup_probability))
            first_row = max(cached_count - epoch * len(split), 0)
            if first_row < len(split):
                uncached = {key: tensor[first_row:] for key, tensor in epoch_views[-1].items()}
                yield from batches.load_batches(uncached, split.inference_batch_size)

    for batch in iterate_uncached_batches(view_count):
        images = batches.prepare_inputs(batch)
        outputs, batch_features = run_inference(teacher, images, has_bfloat16(split.device))
        logits.append(task.compress_outputs(outputs))
        features.append(batch_features if basis is None else batch_features @ basis)
        view_count += len(outputs)
        is_complete = view_count >= max_view_count
        row_count = view_count * batch_features.shape[1:-1].numel()
        if basis is None and (row_count >= MIN_PCA_ROWS or is_complete):
            unprojected = torch.cat(features)
            basis = _compute_pca_basis(unprojected.flatten(0, -2), task.teacher_feature_count)
            features = [unprojected @ basis]
        time_fraction = deadline.elapsed_seconds / max(seconds, 1e-3)
        progress = max(view_count / max_view_count, time_fraction)
        reporter.report_progress("recording the teacher's outputs", progress)
        if basis is not None and (is_complete or time_fraction > 1):
            break
    assert basis is not None
    views = {key: torch.cat([epoch[key] for epoch in epoch_views]) for key in epoch_views[0]}
    views |= {"logits": torch.cat(logits).cpu(), "features": torch.cat(features).cpu()}
    view_count = min(view_count, max_view_count)
    cache = {key: tensor[:view_count].clone() for key, tensor in views.items()}
    return cache | {BASIS_KEY: basis.cpu()}


def _compute_pca_basis(rows: Tensor, component_count: int) -> Tensor:
    """Return (features, components), in the stored layout so that a resume gives equal values."""
    components = torch.linalg.svd(rows - rows.mean(0), full_matrices=False)[2]
    return components[:component_count].T.contiguous()


def get_distillation_targets(cache: TeacherCache, max_view_count: int | None = None) -> Views:
    """Return the first views of `cache`, with features centered and scaled to unit RMS."""
    views = {key: tensor[:max_view_count] for key, tensor in cache.items() if key != BASIS_KEY}
    features = views["features"] - views["features"].flatten(0, -2).mean(0)
    return views | {"features": features / (features.square().mean().sqrt() + 1e-12)}
