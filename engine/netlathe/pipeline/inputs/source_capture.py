"""Capture a source model at an image size that suits it, and check that the job can use it."""

import math
from dataclasses import dataclass, replace

import torch
from torch import nn

from netlathe.data.decoding import DatasetInfo
from netlathe.data.preprocessing import Preprocessing
from netlathe.errors import InputError
from netlathe.graph.capture import capture_network
from netlathe.graph.network import Network
from netlathe.graph.weighted import get_adapter
from netlathe.importers.sources import Source
from netlathe.progress import ProgressReporter
from netlathe.spec import JobSpec, Limits
from netlathe.surgery.apply import check_plans, check_refinable
from netlathe.tasks import TASKS
from netlathe.tasks.head import check_head_supported, extract_logits_network
from netlathe.training.class_order import has_named_classes, match_head

MIN_DEFAULT_SIZE = 64  # most CNNs have a total stride of 32
MAX_DEFAULT_SIZE = 1024


@dataclass(frozen=True)
class CapturedSource:
    """A source's graph at one preprocessing."""

    unedited: Network  # with all of its outputs, for verification
    network: Network  # ends in the logits
    preprocessing: Preprocessing


def capture_source(
    spec: JobSpec, source: Source, info: DatasetInfo, reporter: ProgressReporter
) -> CapturedSource:
    """Return the source's validated graph, at the first image size at which it runs."""
    reporter.report_progress("capturing the model")
    preprocessing = source.preprocessing
    in_channels = (m.in_channels for m in source.module.modules() if isinstance(m, nn.Conv2d))
    if next((channels for channels in in_channels if channels in (1, 3)), None) == 1:
        preprocessing = preprocessing.convert_to_grayscale()
    errors = []
    for resized in dict.fromkeys(
        map(preprocessing.replace_image_size, _list_image_sizes(spec, source, info))
    ):
        try:
            captured = capture_logits(source, info, resized)
            break
        except InputError as error:
            errors.append(error)
    else:
        raise errors[0]
    check_network(spec, captured.network, info, reporter.context.limits)
    # Only a trained head needs the crop that it was trained with.
    keeps_crop = TASKS[info.task].allows_cropping and match_head(
        captured.network, source.labels, info.labels, info.task
    )
    preprocessing = resized if keeps_crop else resized.disable_crop()
    return replace(captured, preprocessing=preprocessing.apply_overrides(spec.preprocessing))


def capture_logits(
    source: Source, info: DatasetInfo, preprocessing: Preprocessing
) -> CapturedSource:
    """Return the source's graph at the input size of `preprocessing`."""
    unedited = capture_network(source.module, preprocessing.input_size)
    network = extract_logits_network(unedited, info.task, _list_class_counts(source, info))
    return CapturedSource(unedited, network, preprocessing)


def _list_class_counts(source: Source, info: DatasetInfo) -> list[int]:
    """Return the numbers of outputs by which the source's head is recognized."""
    counts = [len(info.labels)]
    if len(info.labels) == 2:
        counts.append(1)
    if source.labels:
        counts.append(len(source.labels))
    return counts


def check_network(spec: JobSpec, network: Network, info: DatasetInfo, limits: Limits) -> None:
    """Raise InputError if the task, preprocessing or plans of `spec` do not fit `network`."""
    task = TASKS[info.task]
    check_head_supported(network, info.task)
    crop = spec.preprocessing
    requests_crop = crop.crop_pct not in (None, 1) or crop.crop_mode not in (None, "squash")
    if requests_crop and not task.allows_cropping:
        raise InputError(
            f"for {info.task}, the whole image is scaled to image_size: leave out "
            "preprocessing.crop_pct and crop_mode"
        )
    # Plans and `fence` name the layers of the baseline, with its new head.
    baseline = task.attach_missing_head(network, len(info.labels), torch.zeros(0, 1, 6))
    check_refinable(baseline, spec.operations, spec.fence)
    check_plans(baseline, spec.plans, limits.model_params)


def _list_image_sizes(
    spec: JobSpec, source: Source, info: DatasetInfo
) -> list[int | tuple[int, int]]:
    """Return the image sizes to try, in order of preference.

    By default, a source that may have a head for the dataset keeps its size, and any other gets
    at most the images' size. The later sizes are for a model that runs at one size only.
    """
    preprocessing = source.preprocessing
    if source.task in TASKS and TASKS[source.task].has_fixed_input_size:
        size = preprocessing.image_size
        if spec.image_size and preprocessing.replace_image_size(spec.image_size).image_size != size:
            raise InputError(f"the detector's anchors are for {size} px: leave out image_size")
        return [size]
    if spec.image_size:
        return [spec.image_size]
    native_size = preprocessing.input_size[1:]
    sizes: list[int | tuple[int, int]] = [native_size]
    if not _may_have_trained_head(source, info):
        max_size = TASKS[info.task].default_image_size or max(native_size)
        rounded_size = math.ceil(max(info.typical_size) / 32) * 32
        sizes.insert(0, min(max_size, max(rounded_size, MIN_DEFAULT_SIZE)))
    if max(info.typical_size) <= MAX_DEFAULT_SIZE:
        sizes.append(info.typical_size)
    return sizes


def _may_have_trained_head(source: Source, info: DatasetInfo) -> bool:
    """Return True if the source, before capture, seems to have a head for the dataset's classes."""
    module = source.module
    layers: list[nn.Module] = [
        layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d)
    ]
    heads = layers[-1:]
    if isinstance(module, Network):
        heads = [module.weighted_layers[name] for name in module.heads]
    if source.labels:
        has_classes = len(source.labels) == len(info.labels) or has_named_classes(
            source.labels, info.labels
        )
    else:
        class_counts = _list_class_counts(source, info)
        has_classes = any(get_adapter(head).output_channels in class_counts for head in heads)
    has_stated_size = "input_size" in source.preprocessing.model_fields_set
    return has_classes and TASKS[info.task].may_have_head(source.task, heads, has_stated_size)
