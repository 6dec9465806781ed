"""`export`: write a trained or quantized model's files, and measure it on the CPU."""

from netlathe.cache import hardlink_tree
from netlathe.errors import CandidateError
from netlathe.export.quantization import quantize_onnx
from netlathe.model_files import ONNX_FILENAME
from netlathe.pipeline.artifacts import TRAINED_BUNDLE
from netlathe.pipeline.evaluation import evaluate_model, export_network, time_models
from netlathe.pipeline.runtime import JobData, StepRuntime
from netlathe.pipeline.step_types import ExportResult, Step
from netlathe.plan import Plan
from netlathe.search.state import BASELINE, SearchState
from netlathe.spec import JobSpec

MIN_INT8_SCORE_FRACTION = 0.85  # of its parent's score


def export_candidate(
    spec: JobSpec, state: SearchState, step: Step, runtime: StepRuntime
) -> ExportResult:
    """Return the model's figures, with new latencies for the models among the step's inputs."""
    plan, data, artifacts = step.plan, JobData(runtime, spec.metric), runtime.artifacts
    assert plan is not None
    parent, trial = state.get_model(plan.parent), state.get_trial(plan.name)
    if plan.quantizes:
        network = artifacts.load_network(plan.parent, runtime.device)
        _quantize_parent(spec, runtime, data, plan)
    else:
        network = artifacts.load_network(TRAINED_BUNDLE.format(plan.name), runtime.device)
        export_network(runtime, data, plan.name, network)
    model, test_seconds = evaluate_model(spec, runtime, data, plan.name, network)
    # Being the fastest would keep a collapsed int8 model on the frontier.
    is_collapsed = model.val_score < MIN_INT8_SCORE_FRACTION * parent.val_score
    if plan.quantizes and is_collapsed and not spec.plans:
        raise CandidateError(
            f"in int8, its score falls from {parent.val_score:.1%} to {model.val_score:.1%}"
        )

    names = [other.name for other in state.models if artifacts.find_path(other.name)]
    latencies = time_models(spec, runtime, [*names, plan.name])
    # On the scale of the baseline's recorded latency: this may be another or a busier machine.
    scale = state.get_model(BASELINE).latency_ms / latencies.pop(BASELINE)
    model.latency_ms = scale * latencies.pop(plan.name)
    model.plan, model.recipe, model.training_seconds = plan, trial.recipe, trial.training_seconds
    model.operations = list(dict.fromkeys([*parent.operations, *(edit.op for edit in plan.edits)]))
    model.stock = plan.stock or parent.stock
    return ExportResult(
        step=step,
        model=model,
        latencies_ms={name: scale * latency_ms for name, latency_ms in latencies.items()},
        test_seconds=test_seconds,
    )


def _quantize_parent(spec: JobSpec, runtime: StepRuntime, data: JobData, plan: Plan) -> None:
    """Only the ONNX file is int8. The bundle beside it is the parent's, which can be trained."""
    runtime.reporter.report_progress(f"quantizing {plan.parent}")
    source = runtime.artifacts.get_path(plan.parent)
    directory = runtime.artifacts.output_directory / plan.name
    hardlink_tree(source, directory, exclude=ONNX_FILENAME)
    calibration_indices = data.train.sample_balanced_indices(128, spec.seed).split(16)
    batches = (
        data.train.get_images(part).contiguous().cpu().numpy() for part in calibration_indices
    )
    quantize_onnx(source / ONNX_FILENAME, batches, directory / ONNX_FILENAME)
