"""Everything that a job has proposed, measured and spent. Plain data; imports no torch."""

from typing import Literal

from pydantic import BaseModel

from netlathe.plan import Augmentation, Edit, Plan, Recipe
from netlathe.report import AnalysisReport, Effect, ModelReport
from netlathe.spec import Cost

BASELINE = "baseline"


class BaselineInfo(BaseModel):
    """What `prepare` learned about the baseline, besides its scores."""

    cache_key: str = ""  # covers all that the baseline depends on
    train_digest: str = ""  # of the training images and their order
    augmentations: list[Augmentation] = []
    sample_images: int = 0  # the sample size of its statistics
    seconds_per_image: float = 0.0  # of a forward pass
    fine_tuning_gain: float = 0.0  # in validation score, over the linear probe
    export_seconds: float = 0.0
    test_seconds: float = 0.0  # estimated, to score it on the test split


class RefitProbe(BaseModel):
    """The validation score that edits lose after the refit, with no training."""

    parent: str
    edits: tuple[Edit, ...]
    cost: Cost
    cost_fraction: float  # predicted, of the parent's cost
    drop: float  # from the parent's score, on the same images
    standard_error: float


class Trial(BaseModel):
    """One proposed plan, with what was predicted for it and what it then measured."""

    plan: Plan
    base_model: str = "source"  # or the reference of the pretrained model that it descends from
    cost_fraction: float | None = None  # predicted, of the parent's cost
    predicted_score: float | None = None
    predicted_score_std: float | None = None
    predicted_latency_ms: float | None = None
    status: Literal["proposed", "trained", "complete", "failed"] = "proposed"
    is_inherited: bool = False  # from the job that this one extends
    step_name: str = ""  # the last step that worked on it, whose output has its files
    recipe: Recipe | None = None  # as run
    training_seconds: float | None = None
    export_seconds: float | None = None
    test_seconds: float = 0.0  # estimated, to score it on the test split
    model: ModelReport | None = None


class SearchRound(BaseModel):
    """One finished `plan` step."""

    step_name: str
    seconds: float


class SearchState(BaseModel):
    """A job's progress. It is rebuilt from the step results, and saved with the job's result."""

    phase: Literal["prepare", "analyse", "search", "quantize", "finalise", "done"] = "prepare"
    is_extension: bool = False
    baseline: ModelReport | None = None
    baseline_info: BaselineInfo = BaselineInfo()
    analysis: AnalysisReport | None = None
    analysis_cache_key: str | None = None
    teacher_views: int = 0
    trials: list[Trial] = []
    probes: list[RefitProbe] = []
    rounds: list[SearchRound] = []
    sample_images: dict[str, int] = {}  # by parent: the sample size of its statistics
    effects: list[Effect] | None = None  # None until the `auto` options have been tried
    notes: list[str] = []
    seconds: float = 0.0  # the sum of this job's step times
    training_seconds: float = 0.0  # of those, in optimizer steps and teacher passes

    @property
    def models(self) -> list[ModelReport]:
        """The measured models, the baseline first."""
        models = [self.baseline, *(trial.model for trial in self.trials)]
        return [model for model in models if model]

    @property
    def training_trials(self) -> list[Trial]:
        """The trials that count toward this job's number of candidates."""
        return [t for t in self.trials if not (t.is_inherited or t.plan.quantizes)]

    def get_model(self, name: str) -> ModelReport:
        """Return the measured model with this name."""
        return next(model for model in self.models if model.name == name)

    def get_trial(self, name: str) -> Trial:
        """Return the trial whose plan has this name."""
        return next(trial for trial in self.trials if trial.plan.name == name)
