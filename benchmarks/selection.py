"""How often the recommended model misses its goal on test, and how much speedup it retains.

    python benchmarks/selection.py run MODEL DATASET --image-size PX [--minutes M] [--seed S]
    python benchmarks/selection.py summarize [--resamples N]

`run` runs a default job and stores every model's per-image validation and test predictions.
`summarize` evaluates each stored job on its original split, and on random resplits of its
validation and test images. The reference speedup is that of the fastest model within the allowed
drop on test.
"""

import argparse
import statistics
from collections import defaultdict
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from netlathe.context import StepContext
from netlathe.data.decoded_dataset import DecodedDataset
from netlathe.pipeline.artifacts import DATASET
from netlathe.pipeline.evaluation import predict_split
from netlathe.pipeline.local import run_steps
from netlathe.pipeline.runner import warm_up
from netlathe.progress import ProgressReporter
from netlathe.report import Report
from netlathe.search.frontier import SCORE_TOLERANCE, recommend_model
from netlathe.search.goal_status import assess_goal
from netlathe.spec import Goal, JobSpec
from netlathe.tasks import TASKS
from netlathe.tasks.metrics import Evaluator

GOAL = Goal()


def run_job(args):
    warm_up()
    fields = {"image_size": args.image_size, "seed": args.seed, "budget": {"minutes": args.minutes}}
    spec = JobSpec(model=args.model, dataset=args.dataset, **fields)
    with TemporaryDirectory() as scratch_directory:
        root = Path(scratch_directory)
        context = StepContext(cache_directory=root / "cache")
        run_steps(spec, root, context)
        report_text = (root / "finalise/report.json").read_text()
        data = DecodedDataset(root / "prepare" / DATASET, torch.device("cpu"))
        reporter = ProgressReporter(context)
        predictions = {
            f"{split}/{model.name}": predict_split(
                root / "finalise" / model.onnx, data.get_split(split), reporter
            )
            for model in Report.model_validate_json(report_text).models
            for split in ("val", "test")
        }
    args.keep.mkdir(parents=True, exist_ok=True)
    path = args.keep / f"{Path(args.dataset).stem}-{args.seed}.npz"
    np.savez_compressed(path, report=report_text, **predictions)


def concatenate_predictions(val_predictions, test_predictions):
    """Concatenate two splits. A detector's rows end in targets padded to different lengths."""
    row_count = max(val_predictions.shape[1], test_predictions.shape[1])
    parts = []
    for predictions in (val_predictions, test_predictions):
        padding = np.full(
            (len(predictions), row_count - predictions.shape[1], *predictions.shape[2:]), -1
        )
        parts.append(np.concatenate([predictions, padding.astype(predictions.dtype)], 1))
    return np.concatenate(parts)


def resample_models(report: Report, arrays, seed):
    """Return the report's models, scored on a random resplit of validation and test."""
    evaluator = Evaluator(TASKS[report.data.task], report.metric)
    val_count = report.data.images["val"]
    pooled = [
        concatenate_predictions(arrays[f"val/{model.name}"], arrays[f"test/{model.name}"])
        for model in report.models
    ]
    order = np.random.default_rng(seed).permutation(len(pooled[0]))
    models = []
    for model, predictions in zip(report.models, pooled, strict=True):
        scores = {}
        for split, rows in (("val", order[:val_count]), ("test", order[val_count:])):
            scores[f"{split}_score"] = evaluator.compute_score(predictions[rows])
            if model is not report.baseline:
                scores[f"{split}_interval"] = evaluator.compute_interval(
                    predictions[rows], pooled[0][rows]
                )
        models.append(model.model_copy(update=scores))
    return models


def select_fastest_passing(models, split):
    min_score = getattr(models[0], f"{split}_score") - GOAL.max_accuracy_drop - SCORE_TOLERANCE
    passing = [model for model in models if getattr(model, f"{split}_score") >= min_score]
    return min(passing, key=lambda model: model.latency_ms)


def format_outcomes(trials, select_model):
    """Return the count of not_met, and the geometric mean of the retained speedup."""
    not_met_count = 0
    retained_fractions = []
    for models, labels in trials:
        selected = select_model(models)
        not_met_count += assess_goal(selected, models[0], GOAL, labels)[0] == "not_met"
        reference = select_fastest_passing(models, "test")
        retained_fractions.append(reference.latency_ms / selected.latency_ms)
    return f"{not_met_count} | {statistics.geometric_mean(retained_fractions):.0%}"


def summarize_jobs(args):
    trials = defaultdict(list)
    original_trials = []
    for path in sorted(args.keep.glob("*.npz")):
        arrays = np.load(path)
        report = Report.model_validate_json(str(arrays["report"]))
        original_trials.append((report.models, report.labels))
        trials[Path(report.spec.dataset).stem] += [
            (resample_models(report, arrays, seed), report.labels) for seed in range(args.resamples)
        ]
    rows = trials | {
        "all resampled": [*chain(*trials.values())],
        "all original splits": original_trials,
    }
    print("| data | splits | not_met | retained | not_met, unpooled | retained, unpooled |")
    for name, row_trials in rows.items():
        pooled = format_outcomes(row_trials, lambda models: recommend_model(models, GOAL)[0])
        unpooled = format_outcomes(row_trials, lambda models: select_fastest_passing(models, "val"))
        print(f"| {name} | {len(row_trials)} | {pooled} | {unpooled} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    run_parser, summary_parser = commands.add_parser("run"), commands.add_parser("summarize")
    run_parser.add_argument("model")
    run_parser.add_argument("dataset")
    run_parser.add_argument("--image-size", type=int, required=True)
    run_parser.add_argument("--minutes", type=float, default=4)
    run_parser.add_argument("--seed", type=int, default=0)
    summary_parser.add_argument("--resamples", type=int, default=20)
    for command_parser, function in ((run_parser, run_job), (summary_parser, summarize_jobs)):
        command_parser.add_argument("--keep", type=Path, default=Path("result-selection"))
        command_parser.set_defaults(function=function)
    args = parser.parse_args()
    args.function(args)


if __name__ == "__main__":
    main()
