"""How often the recommended model meets a minimum recall on test, over differently seeded splits.

python benchmarks/min_recall.py MODEL DATASET LABEL --image-size PX [--minutes M] [--splits N]
"""

import argparse
from tempfile import TemporaryDirectory

import netlathe
from netlathe.errors import InputError
from netlathe.tasks.thresholds import describe_small_samples, get_sample_counts


def run_job(args, seed):
    """Return the table cells of one job."""
    with TemporaryDirectory() as output_directory:
        report = netlathe.refine(
            args.model,
            args.dataset,
            out=output_directory,
            image_size=args.image_size,
            seed=seed,
            goal={"min_recall": {args.label: args.min_recall}},
            budget={"minutes": args.minutes, "candidates": 1},
        )
    model = next(model for model in report.models if model.name == report.recommended)
    class_metrics = model.test_detail
    class_index = report.labels.index(args.label)
    has_warning = bool(describe_small_samples(report.data, report.spec.goal))
    return (
        f"{get_sample_counts(report.data, args.label)} | {has_warning} | {model.name} "
        f"| {model.class_thresholds[args.label]:.3f} | {class_metrics.recall[class_index]:.3f} "
        f"| {class_metrics.precision[class_index] or 0:.3f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("model", "dataset", "label"):
        parser.add_argument(name)
    parser.add_argument("--image-size", type=int, required=True)
    parser.add_argument("--min-recall", type=float, default=0.9)
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--splits", type=int, default=10)
    args = parser.parse_args()

    print("| seed | independent val, test | warned | model | threshold | test recall | precision |")
    for seed in range(args.splits):
        try:
            print(f"| {seed} | {run_job(args, seed)} |", flush=True)
        except InputError as error:
            print(f"| {seed} | stopped: {error} |", flush=True)


if __name__ == "__main__":
    main()
