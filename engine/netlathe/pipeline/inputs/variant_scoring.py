"""Score a source model under variants of its preprocessing, on a sample of non-test images."""

from collections.abc import Iterator
from functools import cache

import numpy as np
import torch
from torch import Tensor

from netlathe.data.decoded_dataset import DatasetSplit
from netlathe.data.preprocessing import Preprocessing
from netlathe.errors import InputError
from netlathe.graph.capture import capture_network
from netlathe.graph.network import Network
from netlathe.pipeline.inputs.dataset_loading import DatasetLoader
from netlathe.pipeline.inputs.preprocessing_variants import Normalization, Variant
from netlathe.pipeline.runtime import JobData, StepRuntime
from netlathe.pipeline.sample_sizes import measure_seconds_per_image
from netlathe.pipeline.stock import Renormalize
from netlathe.tasks.head import (
    attach_linear_head,
    count_classes,
    extract_logits_network,
    fit_linear_probe,
)
from netlathe.tasks.metrics import Evaluator
from netlathe.tasks.task import OutputIndices
from netlathe.training.class_order import HeadMatch, compute_order_predictions, propose_orders
from netlathe.training.forward_pass import run_inference

SCREENING_SECONDS = 1.0  # a slower network is screened on half the images
MAX_SCREENING_IMAGES = 64
CONFIRMATION_FACTOR = 4  # confirmation images for each screening image
MIN_STD = 0.01


class VariantScorer:
    """Ranks variants on screening images, and predicts separate confirmation images.

    It uses the source's head if there is a `match`, and otherwise a linear probe.
    """

    def __init__(
        self,
        runtime: StepRuntime,
        dataset: DatasetLoader,
        network: Network,
        match: HeadMatch | None,
        assumed: Preprocessing,
    ) -> None:
        self._runtime = runtime
        self._dataset = dataset
        self._match = match
        self._assumed = assumed
        data = self._data = dataset.data
        self._network = network if match else attach_linear_head(network, len(data.report.labels))
        self.evaluator = Evaluator(data.task, data.task.balanced_metric)
        count = data.task.screening_image_count or _choose_screening_count(network, data.train)
        self._rows = _sample_rows(data, count * (1 + CONFIRMATION_FACTOR))
        screening_count = min(count, len(self._rows) // 2)
        indices = torch.arange(len(self._rows))
        self._screening_indices = indices[:screening_count]
        self._confirmation_indices = indices[screening_count:]
        self._get_sample = cache(self._decode_sample)
        self._get_network = cache(self._resize_network)
        self.screen_variant = cache(self._screen_variant)
        self.predict_confirmation = cache(self._predict_confirmation)
        self.split = self._get_sample(assumed)

    def compute_dataset_normalization(self) -> Normalization:
        """Return the channel means and standard deviations of the screening images."""
        pixels = self.split.get_pixels(self._screening_indices).flatten(0, 2).float() / 255
        std, mean = torch.std_mean(pixels, 0)
        means, stds = (x.double().round(decimals=3).tolist() for x in (mean, std.clamp(MIN_STD)))
        return tuple(means), tuple(stds)

    def is_runnable(self, variant: Variant) -> bool:
        """Return True if the network runs at the variant's image size."""
        return self._get_network(variant.preprocessing.input_size) is not None

    def _screen_variant(self, variant: Variant) -> tuple[float, list[OutputIndices]]:
        """Return the variant's screening score, and the class orders that it is confirmed in."""
        self._runtime.reporter.report_progress("trying preprocessing variants")
        if self._match is None:
            predictions = self._run_linear_probe(variant, *self._screening_indices.tensor_split(2))
            return self.evaluator.compute_score(predictions), []
        orders = list(self._match.known_orders)
        batches = self._iterate_outputs(variant, self._screening_indices)
        if self._match.is_permutation and self._data.task.screens_class_orders:
            logits = list(batches)
            orders = [*propose_orders(logits, self._match, self.split)]
            batches = iter(logits)
        order_predictions = compute_order_predictions(batches, orders, self._get_split(variant))
        scores = [self.evaluator.compute_score(predictions) for predictions in order_predictions]
        # A fitted order is scored on the images that chose it, so it counts only half.
        return (scores[0] + max(scores)) / 2, orders

    def _predict_confirmation(self, variant: Variant) -> np.ndarray:
        """Return the variant's predictions on the confirmation images."""
        if self._match is None:
            return self._run_linear_probe(
                variant, self._screening_indices, self._confirmation_indices
            )
        batches = self._iterate_outputs(variant, self._confirmation_indices)
        _, orders = self.screen_variant(variant)
        order_predictions = compute_order_predictions(batches, orders, self._get_split(variant))
        return max(order_predictions, key=self.evaluator.compute_score)

    def _run_linear_probe(
        self, variant: Variant, fit_indices: Tensor, score_indices: Tensor
    ) -> np.ndarray:
        task, split = self._data.task, self.split
        fit_features, features = (
            torch.cat(
                [features for features, _ in self._iterate_outputs(variant, indices, features=True)]
            )
            for indices in (fit_indices, score_indices)
        )
        labels = split.get_targets(fit_indices).to(split.device)
        weight, bias = fit_linear_probe(fit_features, labels, split.class_count, task)
        return task.collect_predictions(
            [features @ weight.T + bias], split.get_targets(score_indices)
        ).numpy()

    def _iterate_outputs(
        self, variant: Variant, indices: Tensor, features: bool = False
    ) -> Iterator[tuple[Tensor, Tensor]]:
        split = self._get_split(variant)
        network = self._get_network(variant.preprocessing.input_size)
        assert network is not None
        renormalize = Renormalize(self._assumed, variant.preprocessing).to(split.device)
        for batch_indices in split.partition_indices(indices):
            images = renormalize(split.get_images(batch_indices))
            outputs = run_inference(network, images.flip(1) if variant.is_bgr else images)
            yield outputs[1 if features else 0].nan_to_num(), split.get_targets(batch_indices)

    def _get_split(self, variant: Variant) -> DatasetSplit:
        normalization = {"mean": self._assumed.mean, "std": self._assumed.std}
        return self._get_sample(variant.preprocessing.model_copy(update=normalization))

    def _decode_sample(self, preprocessing: Preprocessing) -> DatasetSplit:
        return self._dataset.decode_rows(self._rows, preprocessing)

    def _resize_network(self, input_size: tuple[int, int, int]) -> Network | None:
        """Return None if the network does not run at that size."""
        network = self._network
        if input_size != network.input_shape:
            counts = [count_classes(network) or 0]
            try:
                network = extract_logits_network(
                    capture_network(network, input_size), self.split.task, counts
                )
            except InputError:
                return None
            # A size that is fixed in a reshape changes the batch size, and raises nothing.
            if (
                count_classes(network) not in counts
                or not network.tensor_specs[network.outputs[0]].is_batch_first
            ):
                return None
        return network.to(self._runtime.device)


def _choose_screening_count(network: Network, train: DatasetSplit) -> int:
    is_slow = MAX_SCREENING_IMAGES * measure_seconds_per_image(network, train) > SCREENING_SECONDS
    return MAX_SCREENING_IMAGES // 2 if is_slow else MAX_SCREENING_IMAGES


def _sample_rows(data: JobData, count: int) -> list[int]:
    """Return shuffled training rows, with validation rows only where those are too few."""
    rows: list[int] = []
    for name in ("train", "val"):
        indices = data.dataset.get_split(name).sample_balanced_indices(count - len(rows), 0)
        rows += [data.dataset.index.rows[name][i] for i in indices.tolist()]
    return np.random.default_rng(0).permutation(rows).tolist()
