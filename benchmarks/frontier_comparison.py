"""Read the Pareto frontiers that `benchmarks.frontier` has stored, print their ratios, plot them.

    python -m benchmarks.frontier_comparison [DIRECTORY]

Each method's frontier is selected on validation. Its test scores are interpolated over the log of
the cost, with the baseline as a point of every curve, and evaluated at each accuracy drop.
"""

import math
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from pydantic import TypeAdapter

from netlathe.export.runtime import describe_hardware, measure_latencies_ms
from netlathe.report import ModelReport, Report

ACCURACY_DROPS = (0.01, 0.02, 0.04)
# Each method's legend label and color. `peer` is the reference implementation.
METHOD_STYLES = {
    "peer": ("Torch-Pruning, 6 min", "#eb6834"),
    "netlathe": ("netlathe, 6 min", "#2a78d6"),
    "extended": ("netlathe, 3 min and an extension of 3", "#7b5ea7"),
    "quick": ("netlathe, 90 s", "#86b6ef"),
    "everything": ("netlathe with resize and int8, 6 min", "#1baf7a"),
}


class SeedResult(NamedTuple):
    """The baseline and each method's other models, for one case and seed."""

    baseline: ModelReport
    models_by_method: dict[str, list[ModelReport]]


def load_models(directory: Path) -> list[ModelReport]:
    """Return one method's models. For a netlathe job, the first is the baseline."""
    if (directory / "report.json").exists():
        return Report.model_validate_json((directory / "report.json").read_bytes()).models
    return TypeAdapter(list[ModelReport]).validate_json((directory / "models.json").read_bytes())


def select_best_half_size_model(models: list[ModelReport]) -> ModelReport:
    """Return the best model on validation that has at most half the parameters of the first."""
    small_models = [model for model in models if model.params <= models[0].params / 2]
    return max(small_models, key=lambda model: model.val_score)


def select_frontier(baseline: ModelReport, models: list[ModelReport], cost) -> list[ModelReport]:
    """Return the Pareto frontier on validation, cheapest first and ending in the baseline."""
    cheaper_models = [model for model in models if model.get_cost(cost) < baseline.get_cost(cost)]
    frontier: list[ModelReport] = []
    for model in sorted(cheaper_models, key=lambda model: model.get_cost(cost)):
        if not frontier or model.val_score > frontier[-1].val_score:
            frontier.append(model)
    return [*frontier, baseline]


def compute_gains(baseline: ModelReport, models: list[ModelReport], cost):
    """Return the baseline's cost divided by the frontier's at each drop, without extrapolation."""
    frontier = select_frontier(baseline, models, cost)
    log_costs = np.log([model.get_cost(cost) for model in frontier])
    scores = [model.test_score for model in frontier]
    gains = []
    for target_score in baseline.test_score - np.array(ACCURACY_DROPS):
        first_index = next(index for index, score in enumerate(scores) if score >= target_score)
        segment = slice(max(first_index - 1, 0), first_index + 1)
        log_cost = np.interp(target_score, scores[segment], log_costs[segment])
        gains.append(np.exp(log_costs[-1] - log_cost))
    return np.array(gains)


def load_seed_result(seed_directory: Path) -> SeedResult:
    """Load every method's models, and replace their latencies by one interleaved measurement."""
    models_by_method = {
        directory.name: [model for model in load_models(directory) if model.name != "baseline"]
        for directory in seed_directory.iterdir()
        if directory.is_dir() and any(directory.glob("*.json"))
    }
    baseline = load_models(seed_directory / "netlathe")[0]
    entries = [("netlathe", baseline)]
    for method, models in models_by_method.items():
        entries += [(method, model) for model in models]
    paths = [seed_directory / method / model.onnx for method, model in entries]
    for (_, model), latency_ms in zip(entries, measure_latencies_ms(paths, 100, 3), strict=True):
        model.latency_ms = latency_ms
    return SeedResult(baseline, models_by_method)


def compute_mean_gains(results: list[SeedResult], method, cost):
    """Return the geometric mean, over seeds, of a method's gain at each drop."""
    gains = [
        compute_gains(baseline, models_by_method[method], cost)
        for baseline, models_by_method in results
        if method in models_by_method
    ]
    return np.exp(np.log(gains).mean(0))


def print_gains(results_by_case: dict[str, list[SeedResult]], cost):
    print(f"\n| {cost} | seeds | {' | '.join(METHOD_STYLES)} |")
    ratios_by_method = defaultdict(list)
    for case_name, results in results_by_case.items():
        cells = []
        for method in METHOD_STYLES:
            if not any(method in result.models_by_method for result in results):
                cells.append("not run")
                continue
            gains = compute_mean_gains(results, method, cost)
            ratio = geometric_mean(gains / compute_mean_gains(results, "peer", cost))
            ratios_by_method[method].append(ratio)
            cells.append(f"{', '.join(f'{gain:.1f}' for gain in gains)}: {ratio:.2f}x")
        print(f"| {case_name} | {len(results)} | {' | '.join(cells)} |")
    mean_cells = (
        f"{geometric_mean(ratios_by_method[method]):.2f}x" if method in ratios_by_method else ""
        for method in METHOD_STYLES
    )
    print(f"| mean | | {' | '.join(mean_cells)} |")


def print_controls(results_by_case: dict[str, list[SeedResult]]):
    print("\n| test score | baseline | trained as long | best of half the size | its size |")
    for case_name, results in results_by_case.items():
        for baseline, models_by_method in results:
            if "control" not in models_by_method:
                continue
            small_model = select_best_half_size_model([baseline, *models_by_method["netlathe"]])
            models = (baseline, *models_by_method["control"], small_model)
            cells = (f"{model.test_score:.1%} |" for model in models)
            print(f"| {case_name} |", *cells, f"{small_model.params / baseline.params:.0%} |")


def plot_frontiers(results_by_case: dict[str, list[SeedResult]], path: Path):
    case_count = len(results_by_case)
    column_count = 2 if case_count == 4 else min(case_count, 3)
    row_count = math.ceil(case_count / column_count)
    figure = Figure((4.4 * column_count, 3.4 * row_count + 0.4), dpi=110, layout="constrained")
    axes = list(figure.subplots(row_count, column_count, squeeze=False).flat)
    lines_by_label = {}
    for ax, (case_name, results) in zip(axes, results_by_case.items(), strict=False):
        for baseline, models_by_method in results:
            for method, (label, color) in METHOD_STYLES.items():
                if method not in models_by_method:
                    continue
                frontier = select_frontier(baseline, models_by_method[method], "latency")
                latencies = [model.latency_ms for model in frontier]
                scores = [100 * model.test_score for model in frontier]
                [lines_by_label[label]] = ax.plot(latencies, scores, "o-", color=color, ms=4)
            baseline_score = 100 * baseline.test_score
            [lines_by_label["baseline"]] = ax.plot(baseline.latency_ms, baseline_score, "ks")
        for drop in ACCURACY_DROPS:
            ax.axhline(baseline_score - 100 * drop, color="#bbbbbb", linewidth=0.7, linestyle=":")
        ax.set(title=case_name, xscale="log", xlabel="latency, ms", ylabel="test score, %")
        ax.set_ylim(baseline_score - 8, baseline_score + 2)
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        ax.xaxis.set_major_formatter("{x:g}")
        ax.minorticks_off()
        ax.spines[["top", "right"]].set_visible(False)
    for ax in axes[case_count:]:
        ax.set_axis_off()
    figure.legend(
        lines_by_label.values(), lines_by_label, loc="outside lower center", ncols=4, frameon=False
    )
    figure.savefig(path)


def compare_frontiers(results_directory: Path):
    """Print the tables, and write `frontier.png`, for every seed that both tools have run."""
    results_by_case = defaultdict(list)
    for directory in sorted(results_directory.glob("*/seed-*")):
        if (directory / "netlathe/report.json").exists() and (directory / "peer").exists():
            results_by_case[directory.parent.name].append(load_seed_result(directory))
    if not results_by_case:
        return
    print(describe_hardware())
    print(
        f"Gains over the baseline at drops of {ACCURACY_DROPS}, and mean ratio to Torch-Pruning's"
    )
    for cost in ("latency", "params"):
        print_gains(results_by_case, cost)
    print_controls(results_by_case)
    plot_frontiers(results_by_case, results_directory / "frontier.png")


if __name__ == "__main__":
    compare_frontiers(Path(sys.argv[1] if len(sys.argv) > 1 else "result-benchmarks"))
