"""A job's time by category (training, planning, export and others), with a cold cache.

    python -m benchmarks.time_budget MODEL DATASET --image-size 96 [--minutes 5] [--out DIR]

Planning is every `plan` step, the class separation and any refit in a `candidate` step. Training
is the optimizer's runs; the teacher's passes and the trials of options are listed separately.
"""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import netlathe
from benchmarks.phase_timeline import PhaseTimeline

# The prefixes of each category's progress phases. The first match applies.
CATEGORIES = {
    "option trials": ("training a trial", "scoring a trial"),
    "training": ("training",),
    "teacher": ("recording", "caching"),
    "planning": ("planning", "ranking", "probing", "refitting", "measuring class"),
    "export": ("exporting", "quantizing"),
    "evaluation": ("scoring", "timing", "fitting the class"),
    "loading and the head": ("",),
}


def classify_phase(phase):
    return next(category for category, prefixes in CATEGORIES.items() if phase.startswith(prefixes))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("dataset")
    parser.add_argument("--image-size", type=int, required=True)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    timeline = PhaseTimeline()
    with TemporaryDirectory() as home:
        os.environ["NETLATHE_HOME"] = home
        report = netlathe.refine(
            args.model,
            args.dataset,
            out=args.out or Path(home, "result"),
            image_size=args.image_size,
            budget={"minutes": args.minutes},
            on_event=timeline.record_event,
        )
        timeline.end_phase()
    for phase, seconds in timeline.sum_seconds().items():
        print(f"{seconds:6.1f} s  {phase}")
    category_seconds = timeline.sum_seconds(classify_phase)
    print(f"\n{report.seconds:.0f} s, {len(report.candidates)} candidates")
    for category, seconds in category_seconds.most_common():
        print(f"| {category} | {seconds:.0f} s | {seconds / category_seconds.total():.1%} |")


if __name__ == "__main__":
    main()
