"""`analyse`: measure the baseline's class separation, and cache its outputs for distillation."""

import math
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from netlathe.cache import compute_cache_key, compute_file_digest
from netlathe.model_files import WEIGHTS_FILENAME
from netlathe.pipeline.artifacts import TEACHER_OUTPUTS
from netlathe.pipeline.runtime import JobData, StepRuntime
from netlathe.pipeline.sample_sizes import scale_sample
from netlathe.pipeline.step_types import AnalysisResult, Step
from netlathe.plan import MIN_SAMPLE_IMAGES
from netlathe.progress import Deadline
from netlathe.report import AnalysisReport
from netlathe.search.separation import measure_separation
from netlathe.search.state import BASELINE, SearchState
from netlathe.spec import JobSpec
from netlathe.surgery.batch_norm import fold_norms
from netlathe.training.distillation import cache_teacher_outputs, count_views_to_cache

ANALYSIS_JSON = "analysis.json"


def analyze_baseline(
    spec: JobSpec, state: SearchState, step: Step, runtime: StepRuntime
) -> AnalysisResult:
    """Write the distillation targets. An extension adds to its parent's, if those are cached."""
    artifacts, reporter, info = runtime.artifacts, runtime.reporter, state.baseline_info
    data, directory = JobData(runtime, spec.metric), artifacts.output_directory
    required_views, training_seconds = _get_required_views(spec, data), 0.0
    weights_digest = compute_file_digest(artifacts.get_path(BASELINE) / WEIGHTS_FILENAME)
    key = compute_cache_key(
        "analysis", info.cache_key, weights_digest, required_views, state.analysis_cache_key
    )
    if runtime.cache.fetch_entry(key, directory):
        reporter.log_message("Reused the analysis of an earlier job.")
    else:
        reporter.report_progress("measuring class separation")
        teacher = fold_norms(artifacts.load_network(BASELINE, runtime.device))[0]
        image_count = scale_sample(info.sample_images, max(1024, 8 * data.train.class_count))
        indices = data.train.sample_balanced_indices(image_count, spec.seed)
        analysis = measure_separation(teacher, data.train, indices)
        (directory / ANALYSIS_JSON).write_text(analysis.model_dump_json(), encoding="utf-8")

        seconds = max(runtime.deadline.remaining_seconds, step.seconds / 2)
        timer = Deadline(math.inf if required_views else seconds)
        max_views = required_views or count_views_to_cache(data.train, spec.training.max_epochs)
        batches = data.make_batches(info.augmentations)
        outputs = _fetch_parent_outputs(state, runtime)
        if not outputs or len(outputs["map"]) < max_views:
            outputs = cache_teacher_outputs(
                teacher, batches, spec.seed, reporter, max_views, timer.seconds, outputs
            )
        training_seconds = timer.elapsed_seconds
        artifacts.save_tensors(TEACHER_OUTPUTS, outputs)
        runtime.cache.store_entry(key, directory)
    with safe_open(directory / TEACHER_OUTPUTS, "pt") as file:
        view_count = file.get_slice("map").get_shape()[0]
    return AnalysisResult(
        step=step,
        analysis=AnalysisReport.model_validate_json((directory / ANALYSIS_JSON).read_bytes()),
        teacher_views=view_count,
        cache_key=key,
        training_seconds=training_seconds,
    )


def _get_required_views(spec: JobSpec, data: JobData) -> int | None:
    """Return the number of views to cache, or None if the step's allowance decides it."""
    recipe = spec.recipe
    if recipe is None or spec.training.teacher_views:
        return spec.training.teacher_views
    if recipe.uses_distillation and not spec.training.from_scratch:
        return count_views_to_cache(data.train, recipe.epochs or 1)
    return MIN_SAMPLE_IMAGES


def _fetch_parent_outputs(state: SearchState, runtime: StepRuntime) -> dict[str, Tensor] | None:
    with TemporaryDirectory() as directory:
        key = state.analysis_cache_key
        if key and runtime.cache.fetch_entry(key, Path(directory)):
            return {k: v.clone() for k, v in load_file(Path(directory, TEACHER_OUTPUTS)).items()}
    return None
