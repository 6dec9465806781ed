"""The schema of `report.json`, and of inspections and predictions."""

from typing import Any, Literal

from pydantic import BaseModel

from netlathe.plan import Plan, Recipe
from netlathe.spec import Cost, JobSpec, Metric, TaskName

FORMAT_VERSION = 1
Option = Literal["disturb_label", "volterra", "stretch_split"]
SplitName = Literal["train", "val", "test"]
GoalStatus = Literal["met", "inconclusive", "not_met"]
Legend = list[tuple[str, str]]  # the names of what is drawn, each with its color as #rrggbb
Z_95 = 1.96


def get_standard_error(interval: tuple[float, float] | None) -> float:
    """Return the standard error behind a 95% interval, or 0 where there is none."""
    return (interval[1] - interval[0]) / (2 * Z_95) if interval else 0.0


class LeftOut(BaseModel):
    """A file that was skipped, and why."""

    file: str
    reason: str


class DataReport(BaseModel):
    """The dataset's classes, splits and skipped files."""

    labels: list[str]
    counts: dict[SplitName, list[int]]  # images of each label
    image_size: int | tuple[int, int]  # a square's size, or height and width
    task: TaskName = "classification"
    images: dict[SplitName, int] = {}  # with several labels an image, not the sum of `counts`
    # Independent samples of each label: a group, or a set of near-duplicates, counts once.
    group_counts: dict[SplitName, list[int]] = {}
    left_out: list[LeftOut] = []
    notes: list[str] = []


class LayerReport(BaseModel):
    """A convolution or linear layer. Names are the same in every model of a job."""

    name: str
    kind: Literal["conv", "depthwise", "volterra", "linear", "conv_transpose"]
    in_channels: int
    out_channels: int
    groups: int
    kernel: int
    params: int
    macs: int
    pinned: str | None = None  # why its output channels cannot change


class Mistake(BaseModel):
    """A test image that the baseline gets right and a candidate gets wrong."""

    image: str  # a thumbnail, relative to the result directory
    label: int
    predicted: int


class Drawing(BaseModel):
    """An image with a mask or boxes on it."""

    image: str  # relative to the result directory
    legend: Legend


class Example(BaseModel):
    """A test image with its annotations (`truth`) and the model's prediction (`given`)."""

    truth: Drawing
    given: Drawing


class TestDetail(BaseModel):
    """A model's per-class metrics and examples on the test split."""

    recall: list[float | None]  # by label; None where the test split has no such image
    precision: list[float | None]
    scores: list[float | None] = []  # with masks or boxes: each label's IoU, or average precision
    confusion: list[tuple[int, int, int]] = []  # (label, predicted, images), without the zeros
    mistakes: list[Mistake] = []
    examples: list[Example] = []  # with masks or boxes


class ModelReport(BaseModel):
    """One model. Until `finalise`, its latency is provisional and its test figures are absent."""

    name: str
    onnx: str  # relative to the result directory; the bundle lies beside it
    params: int
    macs: int
    file_bytes: int
    peak_activation_bytes: int | None = None  # at the target's batch size
    latency_ms: float
    val_score: float
    test_score: float | None = None
    # Validation recall and precision, of the labels that the goal sets a minimum for
    val_classes: dict[str, tuple[float | None, float | None]] = {}
    # 95% paired intervals of (this model's score - the baseline's)
    val_interval: tuple[float, float] | None = None
    test_interval: tuple[float, float] | None = None
    operations: list[str] = []
    on_frontier: bool = True
    plan: Plan | None = None
    recipe: Recipe | None = None  # as run, with every choice filled in
    training_seconds: float | None = None  # a candidate's own, without its parents'
    layers: list[LayerReport] = []
    test_detail: TestDetail | None = None
    precision_at_k: dict[int, float] = {}  # on the test split, with several labels an image
    stock: str | None = None  # the pretrained model that it comes from, if not the job's source
    # With a minimum recall: a label is predicted where its probability is at least this value.
    class_thresholds: dict[str, float] = {}

    def get_cost(self, cost: Cost) -> float:
        """Return the model's latency, parameter count or multiply-adds."""
        return {"latency": self.latency_ms, "params": self.params, "macs": self.macs}[cost]

    @property
    def is_untrained(self) -> bool:
        """Whether this candidate was edited and refitted, but ran no training step."""
        return (
            self.plan is not None and self.recipe is not None and not any(self.recipe.stages or ())
        )


class LayerSeparation(BaseModel):
    """The stretch-and-split paper's figures for one layer."""

    layer: str
    convs: list[str] = []  # all that share these figures: the layer, or its block
    p: float  # the fraction of class pairs that moved apart
    q: float  # the fraction that moved together
    xi: float  # the mean of p over later layers
    stretch: float  # the paper's factors at its default lambda
    split: int
    correlation: list[list[float]]  # between the labels in `AnalysisReport.shown_labels`


class AnalysisReport(BaseModel):
    """The baseline's class separation, by layer."""

    separation: list[LayerSeparation]
    shown_labels: list[int]  # all of them, unless there are too many to draw


class Effect(BaseModel):
    """What an `auto` option did to the validation score, against a control with the same recipe."""

    option: Option
    change: float
    interval: tuple[float, float]
    kept: bool


class Spread(BaseModel):
    """One plan's scores over its seeds. A deviation needs two or more."""

    plan: str
    models: list[str]
    val_mean: float
    val_std: float | None
    test_mean: float
    test_std: float | None


class Sample(BaseModel):
    """A training image that an inspection shows."""

    image: str  # a thumbnail, relative to the inspection's directory
    label: int
    also: list[int] = []  # its further labels
    legend: Legend = []  # of the mask or boxes that are drawn on it


class Inspection(BaseModel):
    """A job's model and dataset as they were read, without any training."""

    data: DataReport
    metric: Metric
    samples: list[Sample]
    params: int
    macs: int
    layers: list[LayerReport]
    preprocessing: dict[str, Any] = {}  # the arguments of `timm.data.create_transform`
    assumed: list[str] = []  # those of them that neither the source nor the job gave
    source_score: float | None  # on validation images, if it has an output for each class
    scored_split: Literal["val", "all"] = "val"  # "all" for a dataset that came as one part
    scored_image_count: int = 0  # the images that source_score was computed on
    available_image_count: int = 0  # larger than scored_image_count if those are a random sample
    needs_holdout: bool = False  # the job needs holdout_dataset or assume_no_train_overlap
    notes: list[str] = []  # about the model: its head, class order and preprocessing


class Detected(BaseModel):
    """One predicted box."""

    label: str
    score: float
    box: tuple[float, float, float, float]  # x1, y1, x2, y2 in pixels of the upright image


class Prediction(BaseModel):
    """A model's output for one image: `labels`, `shares` or `boxes`, by the model's task."""

    image: str  # the file's name
    # With their probabilities: the predicted labels first, then the likeliest of the others
    labels: list[tuple[str, float]] | None = None
    predicted: list[str] | None = None  # beside `labels`, with the model's class_thresholds applied
    shares: list[tuple[str, float]] | None = None  # of the pixels, the largest first
    boxes: list[Detected] | None = None  # the best first
    drawn: str | None = None  # the name of a file with the mask or boxes on the image
    mask: str | None = None  # that of a PNG whose values are indices into the model's labels
    legend: Legend | None = None


class Report(BaseModel):
    """A finished job's models, measurements and recommendation."""

    format_version: int = FORMAT_VERSION
    netlathe_version: str
    spec: JobSpec
    metric: Metric
    labels: list[str]
    recommended: str
    goal_met: bool  # false only where goal_status is not_met
    goal_status: GoalStatus | None = None  # absent from the reports of release 0.1.0
    goal_explanation: str | None = None  # why goal_status is inconclusive or not_met
    unpredicted_classes: list[str] = []  # those that the baseline never predicts on validation
    baseline: ModelReport
    candidates: list[ModelReport]
    hardware: str  # what every latency was measured on, and how
    seconds: float
    data: DataReport
    analysis: AnalysisReport
    teacher_views: int = 0
    sample_images: int | None = None  # the sample size of the baseline's statistics
    effects: list[Effect] = []
    spreads: list[Spread] = []  # in a job with a control
    notes: list[str] = []

    @property
    def models(self) -> list[ModelReport]:
        """The baseline, followed by the candidates."""
        return [self.baseline, *self.candidates]

    def repeat(self) -> JobSpec:
        """Return the job with its timed choices fixed. On a CPU it gives the same models."""
        fixed = {
            "baseline": self.baseline.recipe or Recipe(),
            "teacher_views": self.teacher_views,
            "sample_images": self.sample_images,
        }
        plans = [
            m.plan.model_copy(update={"recipe": m.recipe or Recipe()})
            for m in self.candidates
            if m.plan
        ]
        training = self.spec.training.model_copy(update=fixed)
        cleared = {"plans": tuple(plans), "compare_with": (), "recipe": None, "seeds": 1}
        return self.spec.model_copy(update={"training": training, **cleared})
