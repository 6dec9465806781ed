"""A fake worker that replays a finished report step by step, so that page tests need no torch."""

import random
import shutil

from PIL import Image

from netlathe import report as reports
from netlathe.context import CurvePoint, Message, Progress
from netlathe.pipeline.step_types import STEP_RESULT_ADAPTER
from netlathe.plan import Plan
from netlathe.search.frontier import is_on_frontier, recommend_model
from netlathe.search.state import Trial
from netlathe.spec import Goal, JobSpec
from netlathe_service.schemas import JobRequest
from netlathe_service.store import leases, transitions
from netlathe_service.store.keys import ADMIN
from support.processes import wait_until

CHANNEL_COUNTS = [32] * 5 + [64] * 5 + [128] * 5 + [256] * 5


def _build_layers(class_count, width_fraction=1.0):
    def build_layer(name, width, kind="conv", groups=1, pinned=None):
        sizes = {"in_channels": width, "out_channels": width, "params": width**2, "macs": width**3}
        return reports.LayerReport(
            name=name, kind=kind, groups=groups, kernel=3, pinned=pinned, **sizes
        )

    layers = [
        build_layer(f"blocks.{i}.conv", round(width * width_fraction))
        for i, width in enumerate(CHANNEL_COUNTS)
    ]
    if width_fraction < 1:
        layers[0] = build_layer("blocks.0.conv", 48, "volterra")
        layers[3] = build_layer("blocks.3.conv", 32)
        layers[16] = build_layer("blocks.16.conv", 256, groups=4)
        del layers[12:14]
    return [
        *layers,
        build_layer("head", class_count, "linear", pinned="they are the network's output"),
    ]


def _build_model(name, class_count, width_fraction, score, rng):
    error_counts = [rng.randrange(5) for _ in range(class_count)]
    mistakes = [
        reports.Mistake(image=f"_images/{i}.png", label=i, predicted=(i + 1) % class_count)
        for i in range(min(class_count, 12))
    ]
    detail = reports.TestDetail(
        recall=[1 - count / 20 for count in error_counts],
        precision=[1 - count / 20 for count in reversed(error_counts)],
        confusion=[(i, i, 20 - count) for i, count in enumerate(error_counts)]
        + [
            (i, (i + 1 + i % (class_count - 1)) % class_count, n)
            for i, n in enumerate(error_counts)
            if n
        ],
        mistakes=mistakes if width_fraction < 1 else [],
    )
    interval = (score - 0.9 - 0.008, score - 0.9 + 0.008) if width_fraction < 1 else None
    return reports.ModelReport(
        name=name,
        onnx=f"{name}/model.onnx",
        params=round(4e6 * width_fraction**2),
        macs=round(9e7 * width_fraction**2),
        file_bytes=round(16e6 * width_fraction**2),
        latency_ms=8 * width_fraction**1.5,
        val_score=score,
        test_score=score - 0.002,
        val_interval=interval,
        test_interval=interval,
        operations=["narrow", "split", "drop"] if width_fraction < 1 else [],
        plan=Plan(name=name, reason="A fake plan.") if width_fraction < 1 else None,
        layers=_build_layers(class_count, width_fraction),
        test_detail=detail,
    )


def write_fake_result(directory, labels=("cat", "dog", "eel"), candidates=4):
    """Write a result directory with fake metrics, whose model files contain only text."""
    rng = random.Random(0)
    class_count = len(labels)
    models = [_build_model("baseline", class_count, 1, 0.9, rng)]
    for index in range(1, candidates + 1):
        width_fraction = 0.8 * 0.15 ** (index / candidates)
        score = 0.9 - 0.0008 / width_fraction**2 + 0.006 - 0.012 * rng.random() ** 2
        models.append(_build_model(f"c{index}", class_count, width_fraction, score, rng))
    models = [m.model_copy(update={"on_frontier": is_on_frontier(m, models)}) for m in models]
    label_indices = range(min(class_count, 30))
    separation = [
        reports.LayerSeparation(
            layer=f"blocks.{i}.conv",
            convs=[f"blocks.{i}.conv"],
            p=(p := rng.random() * 0.9),
            q=0.9 - p,
            xi=0.5,
            stretch=1.25,
            split=2,
            correlation=[
                [1 if a == b else round(1 - i * (1 + a * b % 5) / 70, 2) for b in label_indices]
                for a in label_indices
            ],
        )
        for i in range(len(CHANNEL_COUNTS))
    ]
    selected, is_goal_met = recommend_model(models, Goal())
    report = reports.Report(
        netlathe_version="0",
        spec=JobSpec(
            model="timm:resnet18", dataset="sample:digits", budget={"candidates": candidates}
        ),
        metric="top1",
        labels=labels,
        recommended=selected.name,
        goal_met=is_goal_met,
        baseline=models[0],
        candidates=models[1:],
        hardware="no hardware",
        seconds=60,
        data=reports.DataReport(
            labels=labels,
            counts={
                "train": [rng.randrange(40, 200) for _ in labels],
                **dict.fromkeys(("val", "test"), [20] * class_count),
            },
            image_size=32,
            left_out=[reports.LeftOut(file=f"{labels[0]}/corrupt.png", reason="it is truncated")],
            notes=[f"The class {labels[0]} has few images."],
        ),
        analysis=reports.AnalysisReport(separation=separation, shown_labels=list(label_indices)),
        notes=[f"A note on {labels[0]}."],
    )
    (directory / "_images").mkdir(parents=True)
    for index in range(12):
        Image.new("RGB", (8, 8), (20 * index, 120, 160)).save(directory / f"_images/{index}.png")
    for model in models:
        (directory / model.name).mkdir()
        for file in ("model.onnx", "model.json", "model.safetensors"):
            (directory / model.name / file).write_text(f"{file} of {model.name}")
    (directory / "report.json").write_text(report.model_dump_json())
    return directory


def complete_inference_request(backend, **outputs):
    """Claim the next inference request, store `outputs` as its result, and return its spec."""
    lease = wait_until(lambda: leases.claim_step(backend.db, "replay", ["cpu"], 600), "a request")
    spec = leases.start_attempt(backend.db, lease).spec
    fields = {name: value.model_dump(mode="json") for name, value in outputs.items()}
    transitions.complete_inference_request(backend.db, lease, fields)
    return spec


def build_inspection(**fields):
    data = reports.DataReport(labels=["a", "b"], counts={"train": [8, 8]}, image_size=8)
    sizes = {"params": 10, "macs": 10, "layers": []}
    return reports.Inspection(
        data=data, metric="top1", samples=[], source_score=0.95, **sizes, **fields
    )


class JobReplay:
    """Submits a job, unless `job_id` is set, and completes its steps from `directory`'s report."""

    def __init__(self, backend, directory, job_id=None, **fields):
        self.backend = backend
        self.directory = directory
        self.ended = False
        self.report = reports.Report.model_validate_json((directory / "report.json").read_bytes())
        self.plans = [model.plan for model in self.report.candidates]
        self.id = job_id or backend.submit_request(
            ADMIN, JobRequest(**dict(self.report.spec) | fields)
        )

    def claim_step(self):
        """Claim the next ready step, and return its lease and its definition."""
        lease = leases.claim_step(self.backend.db, "replay", ["cpu"], 600)
        assert lease.job == self.id
        step = leases.start_attempt(self.backend.db, lease).step
        leases.renew_lease(
            self.backend.db, lease, 600, 1, [Progress(phase="training", fraction=0.4)]
        )
        return lease, step

    def run_until_claimed(self, step_name):
        """Complete steps until the one named `step_name` is claimed. That one stays running."""
        lease, step = self.claim_step()
        while step.name != step_name:
            self._complete_step(lease, step)
            lease, step = self.claim_step()

    def _complete_step(self, lease, step):
        report = self.report
        fields = {}
        name = step.plan.name if step.plan else "baseline"
        events = [Message(text=f"Working on {report.labels[0]}")]
        if step.kind == "analyse":
            fields["analysis"] = report.analysis
        elif step.kind == "plan":
            fields["trials"] = [Trial(plan=plan) for plan in self.plans[: step.count]]
            self.plans = self.plans[step.count :]
        elif step.kind == "finalise":
            shutil.copytree(
                self.directory, self.backend.storage.get_local_path(lease.output_prefix)
            )
            self.ended = True
        model = next(model for model in report.models if model.name == name)
        if step.kind in ("prepare", "export"):
            untested = dict.fromkeys(("test_score", "test_interval", "test_detail"))
            fields["model"] = model.model_copy(update=untested)
            if step.kind == "prepare":
                fields |= {"data": report.data, "metric": report.metric}
            shutil.copytree(
                self.directory / name,
                self.backend.storage.get_local_path(lease.output_prefix) / name,
            )
        if step.kind in ("prepare", "candidate"):
            final_loss = 1 / model.latency_ms**0.2
            events += [
                CurvePoint(model=name, epoch=epoch, loss=final_loss + 2 / epoch, learning_rate=0.1)
                for epoch in range(1, 9)
            ]
        result = STEP_RESULT_ADAPTER.validate_python({"step": step, "seconds": 1, **fields})
        leases.renew_lease(self.backend.db, lease, 600, 1, events)
        transitions.complete_step(self.backend.db, lease, result, report if self.ended else None)

    def run_until_models(self, count):
        """Complete steps until `count` more models have been measured."""
        while count:
            lease, step = self.claim_step()
            self._complete_step(lease, step)
            if step.kind in ("prepare", "export"):
                count -= 1
        return self

    def run_to_completion(self):
        """Complete all remaining steps."""
        while not self.ended:
            self._complete_step(*self.claim_step())
        return self
