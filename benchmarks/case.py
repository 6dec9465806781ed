"""One model on one dataset, with a baseline that is trained once and stored for all comparisons."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors.torch import load_file, save_file

import netlathe
from netlathe.cache import hardlink_tree
from netlathe.context import StepContext
from netlathe.graph.network import Network
from netlathe.pipeline.artifacts import ArtifactStore
from netlathe.pipeline.evaluation import evaluate_model, export_network, predict_split
from netlathe.pipeline.runner import run_step, warm_up
from netlathe.pipeline.runtime import JobData, StepRuntime, select_device
from netlathe.pipeline.scheduler import schedule_first_step
from netlathe.pipeline.step_types import PrepareResult
from netlathe.progress import Deadline, ProgressReporter
from netlathe.report import ModelReport
from netlathe.search.budget import BASELINE_FRACTION
from netlathe.search.state import BASELINE, SearchState
from netlathe.spec import JobSpec
from netlathe.surgery.batch_norm import fold_norms
from netlathe.training.batches import TrainingBatches
from netlathe.training.distillation import (
    cache_teacher_outputs,
    count_views_to_cache,
    get_distillation_targets,
)

BASELINE_MINUTES = 2


class PreparedJob:
    """A job after its `prepare` step, in which to train and export as its later steps would."""

    def __init__(self, spec: JobSpec, directory: Path, cache_directory: Path):
        self.spec = spec
        self.directory = directory
        self.prepare_directory = directory / "prepare"
        self.output_directory = directory / "output"
        self.prepare_directory.mkdir()
        self.output_directory.mkdir()
        artifacts = ArtifactStore({}, self.prepare_directory)
        context = StepContext(cache_directory)
        result = run_step(spec, SearchState(), schedule_first_step(spec), artifacts, context)
        assert isinstance(result, PrepareResult)
        self.baseline = result.model
        self.augmentations = result.baseline_info.augmentations
        artifacts = ArtifactStore({"prepare": self.prepare_directory}, self.output_directory)
        self.reporter = ProgressReporter(StepContext(cache_directory=directory / "cache"))
        self.runtime = StepRuntime(artifacts, Deadline(0), self.reporter, select_device(spec))
        self.data = JobData(self.runtime, spec.metric)

    def load_baseline(self) -> Network:
        return self.runtime.artifacts.load_network(BASELINE, self.runtime.device)

    def export_model(self, name: str, network: Network) -> ModelReport:
        """Return the model's report, without its latency."""
        export_network(self.runtime, self.data, name, network)
        return evaluate_model(self.spec, self.runtime, self.data, name, network)[0]

    def score_validation(self, network: Network) -> float:
        return self.data.evaluator.compute_score(self.data.predict_validation(network))

    def score_test(self, onnx_path: Path) -> float:
        split = self.data.dataset.get_split("test")
        return self.data.evaluator.compute_score(predict_split(onnx_path, split, self.reporter))

    def make_distillation_batches(self, seconds: float, path: Path) -> TrainingBatches:
        """Return batches with teacher outputs, computed for `seconds` and cached in `path`."""
        batches = self.data.make_batches(self.augmentations)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            teacher, _ = fold_norms(self.load_baseline())
            max_views = count_views_to_cache(self.data.train)
            outputs = cache_teacher_outputs(
                teacher, batches, self.spec.seed, self.reporter, max_views, seconds
            )
            save_file(outputs, path)
        return replace(batches, distillation_targets=get_distillation_targets(load_file(path)))


@dataclass(frozen=True)
class BenchmarkCase:
    """A model, dataset and image size, and the directory that stores their results."""

    model: str
    dataset: str
    image_size: int
    results_directory: Path

    @staticmethod
    def add_arguments(parser):
        parser.add_argument("model")
        parser.add_argument("dataset")
        parser.add_argument("--image-size", type=int, required=True)
        parser.add_argument(
            "--keep", type=Path, default=Path("result-benchmarks"), help="the results directory"
        )

    @classmethod
    def create_from_arguments(cls, args) -> "BenchmarkCase":
        return cls(args.model, args.dataset, args.image_size, args.keep)

    @property
    def directory(self):
        model = re.split(r"[:/]", self.model)[-1].partition(".")[0]
        name = f"{model} on {Path(self.dataset).stem} at {self.image_size} px"
        return self.results_directory / name

    def get_baseline_directory(self):
        """Return the stored baseline's bundle, which a job uses without training it again."""
        if not (self.directory / BASELINE).exists():
            with self._prepare_job(self.model, BASELINE_MINUTES / BASELINE_FRACTION) as job:
                shutil.copytree(job.prepare_directory / BASELINE, self.directory / BASELINE)
        return self.directory / BASELINE

    def open_job(self, minutes, **fields) -> AbstractContextManager[PreparedJob]:
        """Return a context manager for a `PreparedJob` of the stored baseline."""
        return self._prepare_job(str(self.get_baseline_directory()), minutes, **fields)

    def run_job(self, output_directory, minutes, extra_minutes=0, **fields):
        """Run a job whose budget begins after the baseline, and optionally an extension of it."""
        with self.open_job(minutes, **fields) as job:
            cache_entries = job.directory / "library/cache/entries"
            hardlink_tree(self.directory / "prepared/entries", cache_entries)
            os.environ["NETLATHE_HOME"] = str(job.directory)
            first_directory = job.directory / "parent" if extra_minutes else output_directory
            report = netlathe.refine(out=first_directory, **job.spec.model_dump())
            if extra_minutes:
                print(f"before the extension: {report.seconds:.0f} s", flush=True)
                report = netlathe.extend(
                    first_directory, minutes=extra_minutes, out=output_directory
                )
        assert report.baseline.recipe is None, "the baseline was trained again"
        print(f"{output_directory.name}: {report.seconds:.0f} s", flush=True)
        return report

    @contextmanager
    def _prepare_job(self, model, minutes, **fields) -> Iterator[PreparedJob]:
        warm_up()
        fields |= {"dataset": self.dataset, "image_size": self.image_size}
        spec = JobSpec(model=model, budget={"minutes": minutes}, **fields)
        with TemporaryDirectory() as directory:
            yield PreparedJob(spec, Path(directory), self.directory / "prepared")
