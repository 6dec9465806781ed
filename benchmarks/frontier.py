"""netlathe's Pareto frontier against Torch-Pruning's, from the same baseline and time budget.

    python -m benchmarks.frontier MODEL DATASET --image-size 64 [--seeds 0 1] [--methods ...]

Each method's models are stored, and a method that has results is not run again. The comparison of
all stored cases follows. The method `peer` is Torch-Pruning.
"""

import argparse
import json
import shutil

from pydantic import TypeAdapter

from benchmarks.case import BenchmarkCase, PreparedJob
from benchmarks.frontier_comparison import (
    ACCURACY_DROPS,
    compare_frontiers,
    load_models,
    select_best_half_size_model,
)
from benchmarks.torch_pruning_search import PruningSettings, TorchPruningSearch
from netlathe.plan import Recipe
from netlathe.report import ModelReport
from netlathe.training.loop import TrainingRun, train_network

BUDGET_MINUTES = 6
SHORT_BUDGET_MINUTES = 1.5
TUNING_SECONDS = 10
TEACHER_SECONDS = 27  # at least as long as netlathe's teacher runs
OPERATIONS = ["stretch", "narrow", "split", "drop", "invert", "volterra"]


def load_distillation_batches(job: PreparedJob, output_directory):
    """Return batches whose teacher outputs are cached once per case, for all seeds."""
    path = output_directory.parent.with_name("teacher_outputs.safetensors")
    return job.make_distillation_batches(TEACHER_SECONDS, path)


def save_models(job: PreparedJob, models, output_directory):
    for model in models:
        model.test_score = job.score_test(job.output_directory / model.onnx)
    content = TypeAdapter(list[ModelReport]).dump_json(models)
    (job.output_directory / "models.json").write_bytes(content)
    shutil.copytree(job.output_directory, output_directory)


def run_torch_pruning(case: BenchmarkCase, seed, output_directory):
    """Run Torch-Pruning. The teacher's time counts against its budget at every seed."""
    with case.open_job(BUDGET_MINUTES, seed=seed) as job:
        batches = load_distillation_batches(job, output_directory)
        search = TorchPruningSearch(job, batches, BUDGET_MINUTES * 60 - TEACHER_SECONDS)
        settings_path = case.directory / "peer-settings.json"
        if not settings_path.exists():
            settings_path.write_text(json.dumps(vars(search.tune_settings(TUNING_SECONDS))))
        settings = PruningSettings(**json.loads(settings_path.read_text()))
        save_models(job, search.search_frontier(settings, ACCURACY_DROPS), output_directory)


def run_control(case: BenchmarkCase, seed, output_directory):
    """Train the baseline as a candidate is trained, for as long as the best small model was."""
    models = {model.name: model for model in load_models(output_directory.with_name("netlathe"))}
    model = select_best_half_size_model(list(models.values()))
    seconds = 0.0
    while model.plan:
        seconds += model.training_seconds
        model = models[model.plan.parent]
    with case.open_job(BUDGET_MINUTES, seed=seed) as job:
        network = job.load_baseline()
        batches = load_distillation_batches(job, output_directory)
        run = TrainingRun("control", seconds, job.spec.training.max_epochs, seed)
        train_network(network, batches, Recipe(), run, job.reporter)
        save_models(job, [job.export_model("control", network)], output_directory)


def make_job_method(minutes, **fields):
    return lambda case, seed, directory: case.run_job(directory, minutes, seed=seed, **fields)


METHODS = {
    "peer": run_torch_pruning,
    "netlathe": make_job_method(BUDGET_MINUTES, operations=OPERATIONS),
    "extended": make_job_method(
        BUDGET_MINUTES / 2, extra_minutes=BUDGET_MINUTES / 2, operations=OPERATIONS
    ),
    "quick": make_job_method(SHORT_BUDGET_MINUTES, operations=OPERATIONS),
    "control": run_control,
    "everything": make_job_method(BUDGET_MINUTES),  # with resize and quantize
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    BenchmarkCase.add_arguments(parser)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    args = parser.parse_args()
    case = BenchmarkCase.create_from_arguments(args)
    for seed in args.seeds:
        for name, run_method in METHODS.items():
            directory = case.directory / f"seed-{seed}" / name
            if name in args.methods and not (directory.is_dir() and any(directory.iterdir())):
                run_method(case, seed, directory)
    compare_frontiers(args.keep)


if __name__ == "__main__":
    main()
