"""Run the GPU tests, a whole job and the training benchmark, and write their figures to a file.

    make test-gpu [GPU_OPTIONS="--data flowers --model resnet18/ --out gpu-results.json"]

DATA holds `train/CLASS/IMAGE`; the default is scikit-learn's digits, enlarged to JPEG files.
Only the engine's dependencies, pytest and pytest-timeout are needed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import netlathe
from benchmarks.phase_timeline import PhaseTimeline, get_phase_verb
from support.synthetic_datasets import write_digit_dataset

REPOSITORY_ROOT = Path(__file__).parent.parent
IMAGE_SIZE = 224


@contextmanager
def sample_gpu_utilization():
    """Yield a list that holds, on exit, the busy fraction of each 200 ms interval."""
    gpu_id = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=200"]
    process = subprocess.Popen(["nvidia-smi", f"--id={gpu_id}", *query], stdout=subprocess.PIPE)
    fractions = []
    try:
        yield fractions
    finally:
        process.terminate()
        fractions += [int(line) / 100 for line in process.communicate()[0].splitlines()]


def run_tests(args, scratch_directory):
    command = [sys.executable, "-m", "pytest", "-q", "tests/engine", "-k", "cuda"]
    process = subprocess.run(command, cwd=REPOSITORY_ROOT, stdout=subprocess.PIPE, text=True)
    print(process.stdout)
    return {"passed": process.returncode == 0, "summary": process.stdout.splitlines()[-1]}


def run_job(args, scratch_directory):
    """Run a default job, and return its models, GPU utilization and seconds by phase."""
    os.environ["NETLATHE_HOME"] = str(scratch_directory / "home")
    timeline = PhaseTimeline()
    timeline.start_phase("starting")
    with sample_gpu_utilization() as busy_fractions:
        report = netlathe.refine(
            args.model,
            args.data,
            out=scratch_directory / "result",
            on_event=timeline.record_event,
            image_size=IMAGE_SIZE,
            budget={"minutes": args.minutes},
            device="cuda",
        )
    timeline.end_phase()
    phase_seconds = timeline.sum_seconds(get_phase_verb)
    fields = {"name", "latency_ms", "val_score", "test_score", "training_seconds"}
    return {
        "seconds": round(report.seconds, 1),
        "gpu_busy_fraction": round(statistics.fmean(busy_fractions), 2),
        "phase_seconds": {phase: round(seconds, 1) for phase, seconds in phase_seconds.items()},
        "recommended": report.recommended,
        "goal_status": report.goal_status,
        "models": [model.model_dump(include=fields) for model in report.models],
    }


def run_training_benchmark(args, scratch_directory):
    rows_path = scratch_directory / "training.json"
    options = f"--device cuda --sizes {IMAGE_SIZE} --batch 128 --seconds 2 --rounds 1".split()
    script = REPOSITORY_ROOT / "benchmarks/training_throughput.py"
    subprocess.run([sys.executable, script, args.data, *options, "--out", rows_path], check=True)
    return json.loads(rows_path.read_text())


PARTS = {"tests": run_tests, "job": run_job, "training": run_training_benchmark}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="timm:resnet18.a1_in1k")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--minutes", type=float, default=2, help="the job's budget")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--out", type=Path, default=Path("gpu-results.json"))
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} detects no GPU: run this on a machine that has one.")

    results = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    with TemporaryDirectory() as scratch_directory:
        args.data = args.data or write_digit_dataset(Path(scratch_directory, "digits"))
        for part in args.parts:
            results[part] = PARTS[part](args, Path(scratch_directory))
            args.out.write_text(json.dumps(results, indent=1))
    print(json.dumps(results))
    if "tests" in results and not results["tests"]["passed"]:
        sys.exit("A GPU test failed: see pytest's output above.")


if __name__ == "__main__":
    main()
