"""What each operation, the refit, DisturbLabel and the paper's planner add to one candidate.

    python -m benchmarks.ablation MODEL DATASET --image-size 64 [--cost 0.2] [--seconds 12]

Every row is planned for the same predicted latency, except the paper's, whose rule determines its
cost. All rows are trained for the same time.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

from benchmarks.case import BenchmarkCase, PreparedJob
from netlathe.export.quantization import quantize_onnx
from netlathe.export.runtime import measure_latencies_ms
from netlathe.pipeline.parent_model import ParentModel
from netlathe.plan import MAX_SAMPLE_IMAGES, Edit, Recipe, Volterra
from netlathe.search.paper_planner import sweep_lambdas
from netlathe.search.separation import measure_separation
from netlathe.surgery.apply import edit_structure
from netlathe.training.loop import TrainingRun, train_network

SEARCH_OPERATIONS = ("stretch", "narrow", "split", "drop", "invert")


def load_parent(job: PreparedJob, operations=SEARCH_OPERATIONS) -> ParentModel:
    spec = job.spec.model_copy(update={"operations": operations})
    return ParentModel(spec, job.runtime, job.data, job.baseline, MAX_SAMPLE_IMAGES)


def generate_plans(
    job: PreparedJob, cost_fraction
) -> Iterator[tuple[str, tuple[Edit, ...], Recipe]]:
    """Yield each row's name, edits and recipe."""
    folded_network = load_parent(job).folded_network

    def plan_edits(*operations):
        path = load_parent(job, operations).trace_paths("latency")[-1]
        nearest = min(path, key=lambda point: abs(math.log(point.cost_fraction / cost_fraction)))
        return nearest.edits

    search_edits = plan_edits(*SEARCH_OPERATIONS)
    yield "the search", search_edits, Recipe()
    for excluded in SEARCH_OPERATIONS:
        edits = plan_edits(*(name for name in SEARCH_OPERATIONS if name != excluded))
        yield f"without {excluded}", edits, Recipe()
    yield "narrow alone", plan_edits("narrow"), Recipe()
    yield "narrow alone, without the refit", plan_edits("narrow"), Recipe(refit=False)
    yield "with resize", plan_edits(*SEARCH_OPERATIONS, "resize"), Recipe()
    stem = next(iter(edit_structure(folded_network, search_edits, {}).network.weighted_layers))
    yield "with volterra", (*search_edits, Volterra(layer=stem)), Recipe()
    yield "with DisturbLabel at 0.1", search_edits, Recipe(disturb_label=0.1)
    indices = job.data.train.sample_balanced_indices(1024, 0)
    separation = measure_separation(folded_network, job.data.train, indices).separation
    for edits, reason in sweep_lambdas(folded_network, separation, ("stretch", "split"), 1).items():
        yield reason, edits, Recipe()


def quantize_model(job: PreparedJob, float_path: Path) -> Path:
    """Write the int8 version of an ONNX file, and return its path."""
    split = job.data.train
    int8_path = job.output_directory / "int8.onnx"
    index_batches = split.sample_balanced_indices(128, 0).split(16)
    batches = (split.get_images(indices).contiguous().cpu().numpy() for indices in index_batches)
    quantize_onnx(float_path, batches, int8_path)
    return int8_path


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    BenchmarkCase.add_arguments(parser)
    parser.add_argument("--cost", type=float, default=0.2, help="fraction of baseline latency")
    parser.add_argument("--seconds", type=float, default=12)
    args = parser.parse_args()
    with BenchmarkCase.create_from_arguments(args).open_job(6) as job:
        teacher_path = job.output_directory / "teacher_outputs.safetensors"
        batches = job.make_distillation_batches(args.seconds, teacher_path)
        parent = load_parent(job)
        rows = {"baseline": (job.baseline, job.prepare_directory / job.baseline.onnx)}
        row_names_by_plan = {}
        for name, edits, recipe in generate_plans(job, args.cost):
            if (edits, recipe) in row_names_by_plan:
                print(f"{name}: the same plan as {row_names_by_plan[edits, recipe]}")
                continue
            row_names_by_plan[edits, recipe] = name
            network = parent.make_child(edits, 0, recipe.refit)
            run = TrainingRun(name, args.seconds, max_epochs=300, seed=0)
            train_network(network, batches, recipe, run, job.reporter)
            model = job.export_model(f"row-{len(rows)}", network)
            rows[name] = model, job.output_directory / model.onnx
        model, onnx_path = rows["the search"]
        rows["with quantize"] = model, quantize_model(job, onnx_path)

        latencies_ms = measure_latencies_ms([path for _, path in rows.values()], 100, 3)
        print("| Candidate | Test | Latency, ms | Parameters |")
        for (name, (model, path)), latency_ms in zip(rows.items(), latencies_ms, strict=True):
            print(f"| {name} | {job.score_test(path):.1%} | {latency_ms:.3f} | {model.params:,} |")


if __name__ == "__main__":
    main()
