"""Load a job's model and dataset, and raise any error in either before training starts."""

from dataclasses import dataclass
from difflib import get_close_matches

import torch

from netlathe.context import Message
from netlathe.errors import InputError
from netlathe.graph.network import Network
from netlathe.graph.verification import verify_on_images
from netlathe.importers.sources import (
    Source,
    create_source_from_module,
    list_assumed_settings,
    load_source,
)
from netlathe.pipeline.inputs.dataset_loading import DatasetLoader, open_dataset
from netlathe.pipeline.inputs.preprocessing_search import search_preprocessing
from netlathe.pipeline.inputs.preprocessing_variants import Variant, reverse_input_channels
from netlathe.pipeline.inputs.source_capture import (
    CapturedSource,
    capture_logits,
    capture_source,
    check_network,
)
from netlathe.pipeline.runtime import JobData, StepRuntime
from netlathe.spec import Goal, JobSpec
from netlathe.tasks import TASKS
from netlathe.tasks.thresholds import describe_small_samples
from netlathe.training.class_order import match_head


@dataclass(frozen=True)
class JobInputs:
    """A job's captured source model and decoded dataset."""

    data: JobData
    network: Network  # the source, on the step's device
    labels: list[str] | None  # the source's class names
    data_key: str  # the cache key of the decoded dataset
    train_digest: str
    assumed: list[str]  # the preprocessing settings that were neither stated nor detected
    exported_onnx: bytes | None  # the source's ONNX file, if netlathe exported it


def load_inputs(spec: JobSpec, runtime: StepRuntime) -> JobInputs:
    """Capture the source, and decode the dataset into the step's output directory."""
    reporter, context = runtime.reporter, runtime.reporter.context
    with open_dataset(spec, runtime) as dataset:
        reporter.report_progress("loading the model")
        if context.module is None:
            source = load_source(spec.model, spec.arch, context.limits)
        else:
            source = create_source_from_module(context.module)
        info = dataset.info
        check_goal_labels(spec.goal or Goal(), info.labels)
        captured = capture_source(spec, source, info, reporter)
        network, preprocessing = captured.network, captured.preprocessing
        data_key = dataset.decode_images(preprocessing)
        train = dataset.data.train
        verify_on_images(captured.unedited, train.get_pixels(train.sample_balanced_indices(2, 0)))
        assumed = list_assumed_settings(source, spec.preprocessing, bool(spec.image_size))
        variant = _find_preprocessing(spec, runtime, dataset, source, captured, assumed)
        if variant.preprocessing != preprocessing:
            data_key = dataset.decode_images(variant.preprocessing)
            initial, selected = preprocessing.model_dump(), variant.preprocessing.model_dump()
            assumed = [name for name in assumed if selected[name] == initial[name]]
    for warning in describe_small_samples(dataset.data.report, spec.goal or Goal()):
        context.emit(Message(text=warning, level="warning"))
        reporter.add_note(warning)
    if variant.preprocessing.input_size != network.input_shape:
        network = capture_logits(source, info, variant.preprocessing).network
        check_network(spec, network, info, context.limits)
    if variant.is_bgr:
        network = reverse_input_channels(network)
    network = network.to(runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return JobInputs(
        dataset.data,
        network,
        source.labels,
        data_key,
        dataset.train_digest,
        assumed,
        source.exported_onnx,
    )


def _find_preprocessing(
    spec: JobSpec,
    runtime: StepRuntime,
    dataset: DatasetLoader,
    source: Source,
    captured: CapturedSource,
    assumed: list[str],
) -> Variant:
    info = dataset.info
    settings = set(assumed) - TASKS[info.task].fixed_preprocessing
    if "mean" not in source.preprocessing.model_fields_set:
        settings.add("channel_order")
    match = match_head(captured.network, source.labels, info.labels, info.task)
    if match and not match.known_fraction:
        match = None
    result = search_preprocessing(
        spec, runtime, dataset, captured.network, match, captured.preprocessing, settings
    )
    if result.note:
        runtime.reporter.log_message(result.note)
        runtime.reporter.add_note(result.note)
    return result.variant


def check_goal_labels(goal: Goal, labels: list[str]) -> None:
    """Raise InputError if `goal` sets a minimum recall or precision for an unknown class."""
    for label in goal.constrained_labels:
        if label not in labels:
            nearest = ", ".join(map(repr, get_close_matches(label, labels, cutoff=0)))
            raise InputError(
                f"the goal names {label!r}, which is no class: the nearest are {nearest}"
            )
