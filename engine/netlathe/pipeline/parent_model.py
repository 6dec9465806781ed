"""A trained model as the starting point of candidates: its statistics, and edits to it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import torch
from pydantic import TypeAdapter
from safetensors.torch import load_file

from netlathe.errors import InputError
from netlathe.graph.network import Network
from netlathe.latency.cost_model import CostModel
from netlathe.pipeline.runtime import JobData, StepRuntime
from netlathe.pipeline.sample_sizes import (
    choose_sample_images,
    measure_seconds_per_image,
    scale_sample,
)
from netlathe.plan import Edit, Resize
from netlathe.report import ModelReport
from netlathe.search.allocation import Allocation, Allocator
from netlathe.search.rewrites import predict_crop_losses, predict_rank_losses
from netlathe.spec import Cost, JobSpec
from netlathe.surgery.apply import apply_edits, edit_structure
from netlathe.surgery.batch_norm import fold_norms
from netlathe.surgery.channel_importance import ChannelOrder, order_channels
from netlathe.surgery.parent import ParentStatistics
from netlathe.surgery.resize import get_internal_image_size

MAX_ACTIVATION_ELEMENTS = 2**27  # in one tensor of a refit
RESIZE_FACTOR = 0.75  # a later round can take the same step again
_PATHS_ADAPTER = TypeAdapter(list[list[Allocation]])


class ParentModel:
    """Computes each statistic once, and saves the small ones for the job's later steps."""

    def __init__(
        self,
        spec: JobSpec,
        runtime: StepRuntime,
        data: JobData,
        model: ModelReport,
        sample_images: int | None,
    ) -> None:
        """With no `sample_images`, the step's allowance decides it."""
        self._spec, self._runtime, self._data, self._model = spec, runtime, data, model
        self.network = runtime.artifacts.load_network(model.name, runtime.device)
        self.sample_images = sample_images or choose_sample_images(
            runtime.deadline.seconds, measure_seconds_per_image(self.network, data.train)
        )

    @cached_property
    def folded_network(self) -> Network:
        """A copy of the network with each BatchNorm folded into its convolution."""
        return fold_norms(self.network)[0]

    @cached_property
    def statistics(self) -> ParentStatistics:
        """The activations that edits are refitted to."""
        specs = self.network.tensor_specs.values()
        largest = max(spec.element_count for spec in specs if spec.batch_axis is not None)
        max_elements = MAX_ACTIVATION_ELEMENTS >> self._runtime.reporter.context.oom_retry_count
        count = min(self.sample_images, max(max_elements // largest, 8))
        images = self._data.train.get_images(
            self._data.train.sample_balanced_indices(count, self._spec.seed)
        )
        return ParentStatistics(self.network, images, self._data.task)

    @cached_property
    def importance(self) -> ChannelOrder:
        """The ranking of the channels for pruning, from an earlier step if one has saved it."""
        artifacts, train = self._runtime.artifacts, self._data.train
        prefix = f"{self._model.name}.{self.sample_images}"
        names = [f"{prefix}.{part}.safetensors" for part in ("orders", "losses")]
        if not artifacts.find_path(names[0]):
            self._runtime.reporter.report_progress("ranking channels")
            indices = train.sample_balanced_indices(
                scale_sample(self.sample_images, 1536), self._spec.seed
            )
            network = self.folded_network  # before seeding: building it draws random numbers
            torch.manual_seed(self._spec.seed)
            importance = order_channels(
                network, train.iterate_batches(indices), self._data.task, len(indices)
            )
            artifacts.save_tensors(names[0], importance.orders)
            artifacts.save_tensors(names[1], importance.losses)
        return ChannelOrder(*(load_file(artifacts.get_path(name)) for name in names))

    def make_child(self, edits: Sequence[Edit], seed: int, refit: bool = True) -> Network:
        """Return an edited copy, refitted to this model's activations."""
        statistics, orders = self.statistics, self.importance.orders if edits else {}
        torch.manual_seed(seed)
        return apply_edits(statistics, edits, orders, refit)

    def get_paths(self, cost: Cost) -> list[list[Allocation]]:
        """Return the result of `trace_paths`, from an earlier step if one has it."""
        artifacts, name = self._runtime.artifacts, f"{self._model.name}.{cost}.paths.json"
        if not artifacts.find_path(name):
            content = _PATHS_ADAPTER.dump_json(self.trace_paths(cost))
            (artifacts.output_directory / name).write_bytes(content)
        return _PATHS_ADAPTER.validate_json(artifacts.get_path(name).read_bytes())

    def trace_paths(self, cost: Cost) -> list[list[Allocation]]:
        """Return ever cheaper allocations, at the model's resolution and at a lower one."""
        spec, runtime, losses = self._spec, self._runtime, self.importance.losses
        runtime.reporter.report_progress("planning")
        network, operations = self.statistics.network, spec.operations
        fenced = network.match_layers(spec.fence)
        cost_model = CostModel(network, cost, runtime.cache, self._model.latency_ms, spec.target)
        ranks = predict_rank_losses(self.statistics, fenced) if "invert" in operations else {}
        kernels = predict_crop_losses(self.statistics, fenced) if "narrow" in operations else {}
        starts: dict[tuple[Edit, ...], Network] = {(): network}
        size = round(get_internal_image_size(network) * RESIZE_FACTOR / 8) * 8
        if (
            "resize" in operations
            and cost != "params"
            and 16 <= size < get_internal_image_size(network)
        ):
            with suppress(InputError):  # its layers depend on the image size
                starts[Resize(size=size),] = edit_structure(
                    network, [Resize(size=size)], {}
                ).network
        paths = []
        for resize_edits, start in starts.items():
            allocator = Allocator(start, losses, cost_model, operations, fenced, ranks, kernels)
            cheaper = (
                allocation
                for allocation in allocator.trace_path()
                if allocation.cost_fraction < 0.999
            )
            paths.append([replace(a, edits=(*a.edits, *resize_edits)) for a in cheaper])
        return paths
