"""A job's overhead (imports, input, export, timing), and the time until its first candidate.

    python -m benchmarks.job_overhead MODEL DATASET [--image-size 64] [--minutes 5] [--epochs N]

DATASET may be `synthetic:IMAGES,CLASSES`, for generated 32 px images. The job runs through the
library with cold caches. Linux only.
"""

import argparse
import os
import resource
from itertools import dropwhile, groupby
from pathlib import Path
from tempfile import TemporaryDirectory

import netlathe
from benchmarks.phase_timeline import PhaseTimeline, get_phase_verb
from netlathe.report import Report
from support.synthetic_datasets import write_pattern_dataset

SYNTHETIC_PREFIX = "synthetic:"
# The first words of each category's progress phases.
OVERHEAD_CATEGORIES = {
    "imports": ["importing"],
    "input": ["reading", "loading", "capturing", "decoding"],
    "export": ["exporting", "quantizing"],
    "timing": ["timing"],
}
COMPUTE_CATEGORIES = {
    "scoring": ["scoring"],
    "analysis": ["ranking", "measuring", "fitting", "choosing", "trying"],
    "search": ["planning", "probing", "refitting"],
    "training": ["training", "recording"],
}


def find_completion_time(timeline, model_name, final_phase):
    """Return the time at which the first `final_phase` after the model's export ends."""
    export_phase = f"exporting {model_name}"
    intervals = dropwhile(lambda interval: interval[0] != export_phase, timeline.list_intervals())
    for phase, phase_intervals in groupby(intervals, key=lambda interval: interval[0]):
        if phase == final_phase:
            return max(end_time for _, _, end_time in phase_intervals)
    raise LookupError(f"the job reported no phase {final_phase!r} after {export_phase!r}")


def print_results(report: Report, timeline: PhaseTimeline):
    verb_seconds = timeline.sum_seconds(get_phase_verb)
    total_seconds = verb_seconds.total()
    category_seconds = {
        category: sum(verb_seconds[verb] for verb in verbs)
        for category, verbs in (OVERHEAD_CATEGORIES | COMPUTE_CATEGORIES).items()
    }
    cells = (f"{category} {seconds:.1f}" for category, seconds in category_seconds.items())
    print(f"{total_seconds:.0f} s:", ", ".join(cells))
    overhead_seconds = sum(category_seconds[category] for category in OVERHEAD_CATEGORIES)
    print(f"imports, input, export and timing: {overhead_seconds / total_seconds:.1%}")

    # The baseline's latency measurement has no phase: it is part of "scoring baseline".
    baseline_time = find_completion_time(timeline, "baseline", "scoring baseline")
    candidate_time = min(
        find_completion_time(timeline, model.name, "timing the models")
        for model in report.candidates
        if not model.plan.quantizes
    )
    _, _, end_time = timeline.list_intervals()[-1]
    fraction = (candidate_time - baseline_time) / (end_time - baseline_time)
    print(f"first candidate: {fraction:.1%} of the time after the baseline")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")

    recommended = next(model for model in report.models if model.name == report.recommended)
    speedup = report.baseline.latency_ms / recommended.latency_ms
    print(
        f"{recommended.name}: {speedup:.1f}x faster, "
        f"{recommended.test_score:.1%} against {report.baseline.test_score:.1%}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("dataset")
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--epochs", type=int, default=300, help="the maximum for any model")
    args = parser.parse_args()
    with TemporaryDirectory() as home:
        os.environ["NETLATHE_HOME"] = home
        dataset = args.dataset
        if dataset.startswith(SYNTHETIC_PREFIX):
            image_count, class_count = map(int, dataset.removeprefix(SYNTHETIC_PREFIX).split(","))
            dataset = write_pattern_dataset(Path(home, "dataset"), image_count, class_count)
        timeline = PhaseTimeline()
        timeline.start_phase("importing")
        report = netlathe.refine(
            args.model,
            dataset,
            out=Path(home, "result"),
            image_size=args.image_size,
            budget={"minutes": args.minutes},
            training={"max_epochs": args.epochs},
            on_event=timeline.record_event,
        )
        timeline.end_phase()
    print_results(report, timeline)


if __name__ == "__main__":
    main()
