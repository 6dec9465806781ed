"""The `inspect` inference request, which describes a job's inputs without training."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from netlathe.context import StepContext
from netlathe.data.decoded_dataset import DatasetSplit
from netlathe.graph.summary import count_macs, count_params, describe_layers
from netlathe.pipeline.artifacts import ArtifactStore
from netlathe.pipeline.baseline_checks import needs_holdout
from netlathe.pipeline.examples import draw_ground_truth
from netlathe.pipeline.inputs.loading import load_inputs
from netlathe.pipeline.inputs.source_scoring import score_source
from netlathe.pipeline.runtime import StepRuntime, select_device
from netlathe.pipeline.sample_sizes import (
    choose_sample_images,
    count_head_images,
    measure_seconds_per_image,
)
from netlathe.progress import Deadline, ProgressReporter
from netlathe.report import Inspection, Sample
from netlathe.search.budget import BASELINE_FRACTION
from netlathe.spec import JobSpec
from netlathe.tasks import TASKS
from netlathe.training.source_evaluation import evaluate_source

SAMPLE_COUNT = 24


def inspect_job(spec: JobSpec, output_directory: Path, context: StepContext) -> Inspection:
    """Validate a job as `prepare` would, and describe its model and dataset.

    The decoded images stay in the cache for that step.
    """
    with TemporaryDirectory(dir=output_directory, ignore_cleanup_errors=True) as scratch_directory:
        artifacts = ArtifactStore({}, Path(scratch_directory))
        reporter = ProgressReporter(context)
        runtime = StepRuntime(artifacts, Deadline(0), reporter, select_device(spec))
        source = load_inputs(spec, runtime)
        data, network = source.data, source.network
        train = data.dataset.get_split("train")
        sample_indices = train.sample_balanced_indices(SAMPLE_COUNT, 0)
        score_fields: dict[str, Any] = {"source_score": None}
        seconds = BASELINE_FRACTION * spec.budget.minutes * 60 / 3
        sample_images = choose_sample_images(seconds, measure_seconds_per_image(network, train))
        image_count = count_head_images(sample_images, train.class_count)
        evaluation = evaluate_source(network, source.labels, data.dataset, image_count, reporter)
        if evaluation and evaluation.has_all_classes:
            score_fields = score_source(data, evaluation, source.exported_onnx, reporter)
        else:
            targets = train.get_targets(sample_indices)
            network = data.task.attach_missing_head(network, train.class_count, targets)
        labeled_indices = [
            index for index in sample_indices.tolist() if train.get_class_indices(index)
        ]
        labeled_indices.sort(key=lambda index: (train.get_class_indices(index), index))
        samples = [
            _save_sample(train, index, data.report.labels, output_directory)
            for index in labeled_indices
        ]
    return Inspection(
        data=data.report,
        metric=data.evaluator.metric,
        samples=samples,
        params=count_params(network),
        macs=count_macs(network),
        layers=describe_layers(network, network.match_layers(spec.fence)),
        preprocessing=data.dataset.preprocessing.model_dump(mode="json"),
        assumed=source.assumed,
        needs_holdout=needs_holdout(
            spec, data, bool(evaluation and evaluation.was_trained_on_dataset)
        ),
        notes=reporter.notes,
        **score_fields,
    )


def _save_sample(
    split: DatasetSplit, index: int, labels: list[str], output_directory: Path
) -> Sample:
    if TASKS[split.task].has_drawable_annotations:
        fields = dict(draw_ground_truth(split, index, labels, output_directory))
    else:
        fields = {"image": split.save_thumbnail(index, output_directory)}
    first_class, *other_classes = split.get_class_indices(index)
    return Sample(label=first_class, also=other_classes, **fields)
