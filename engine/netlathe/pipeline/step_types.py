"""A job's steps, their typed results, and how each result changes the search state.

Imports no torch. The field names are keys of the service's stored rows.
"""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Discriminator, Tag, TypeAdapter

from netlathe.plan import Plan, Recipe
from netlathe.report import AnalysisReport, DataReport, Effect, ModelReport
from netlathe.search.state import BaselineInfo, RefitProbe, SearchRound, SearchState, Trial
from netlathe.spec import Metric

StepKind = Literal["prepare", "analyse", "options", "plan", "candidate", "export", "finalise"]
SamplerName = Literal["search", "separation", "plans", "int8"]
PARENT_INPUT = "parent"  # the result directory of the job that an extension continues


class Step(BaseModel):
    """One unit of a job that a worker runs."""

    name: str  # unique in its job, and safe as a directory name
    kind: StepKind
    needs: list[str] = []  # the finished steps whose output it reads
    needs_accelerator: bool = True  # if not, it can run beside a step that trains on the GPU
    seconds: float = 0.0  # its allowance
    plan: Plan | None = None  # candidate, export: the model to make
    sampler: SamplerName = "search"  # plan
    count: int = 0  # plan: how many plans to propose


class StepResult(BaseModel):
    """What every step returns. `run_step` fills in the time and the notes."""

    step: Step
    seconds: float = 0.0
    training_seconds: float = 0.0
    error: str | None = None  # only a step with a plan may fail and leave its job running
    notes: list[str] = []

    def update_state(self, state: SearchState) -> None:
        """Record this result in `state`."""
        state.seconds += self.seconds
        state.training_seconds += self.training_seconds
        state.notes += self.notes
        if self.error:
            self._update_trial(state, "failed")
            state.notes.append(f"{self.step.name} failed: {self.error}")

    def _update_trial(self, state: SearchState, status: Any) -> Trial:
        plan = self.step.plan
        assert plan is not None
        if all(trial.plan.name != plan.name for trial in state.trials):  # stored by release 0.1.0
            state.trials.append(Trial(plan=plan))
        trial = state.get_trial(plan.name)
        trial.status, trial.step_name = status, self.step.name
        return trial


class PrepareResult(StepResult):
    """The dataset and the baseline, with all that an extension inherits."""

    metric: Metric
    data: DataReport
    model: ModelReport
    baseline_info: BaselineInfo = BaselineInfo()
    inherited: SearchState | None = None

    def update_state(self, state: SearchState) -> None:
        if self.inherited:
            inherited = self.inherited.model_copy(deep=True)
            state.is_extension, state.analysis_cache_key = True, inherited.analysis_cache_key
            state.trials, state.probes = inherited.trials, inherited.probes
            state.effects = inherited.effects
        super().update_state(state)
        state.phase, state.baseline, state.baseline_info = "analyse", self.model, self.baseline_info


class AnalysisResult(StepResult):
    """Class separation, and the number of cached distillation targets."""

    analysis: AnalysisReport | None = None
    teacher_views: int = 0
    cache_key: str | None = None

    def update_state(self, state: SearchState) -> None:
        super().update_state(state)
        state.phase, state.analysis = "search", self.analysis
        state.teacher_views, state.analysis_cache_key = self.teacher_views, self.cache_key


class OptionsResult(StepResult):
    """The measured effect of each training option that was left at `auto`."""

    effects: list[Effect] = []

    def update_state(self, state: SearchState) -> None:
        super().update_state(state)
        state.effects = self.effects


class PlanResult(StepResult):
    """A round's proposals, and what was measured to choose them."""

    trials: list[Trial] = []
    probes: list[RefitProbe] = []
    sample_images: dict[str, int] = {}

    def update_state(self, state: SearchState) -> None:
        super().update_state(state)
        state.trials += [t.model_copy(update={"step_name": self.step.name}) for t in self.trials]
        state.probes += self.probes
        state.sample_images |= self.sample_images
        if self.step.sampler == "int8":
            state.phase = "finalise"
            return
        state.rounds.append(SearchRound(step_name=self.step.name, seconds=self.seconds))
        if self.step.sampler == "separation" or not self.trials:
            state.phase = "quantize"


class CandidateResult(StepResult):
    """A trained network, saved as a bundle."""

    recipe: Recipe = Recipe()

    def update_state(self, state: SearchState) -> None:
        super().update_state(state)
        trial = self._update_trial(state, "trained")
        trial.recipe, trial.training_seconds = self.recipe, self.training_seconds


class ExportResult(StepResult):
    """An exported model's figures, and the latencies of the models that were timed beside it."""

    model: ModelReport
    latencies_ms: dict[str, float] = {}
    test_seconds: float = 0.0

    def update_state(self, state: SearchState) -> None:
        super().update_state(state)
        trial = self._update_trial(state, "complete")
        trial.model = self.model
        trial.export_seconds, trial.test_seconds = self.seconds, self.test_seconds
        for trial in state.trials:
            if trial.model and (latency_ms := self.latencies_ms.get(trial.plan.name)):
                trial.model = trial.model.model_copy(update={"latency_ms": latency_ms})


class FinalResult(StepResult):
    """The job's result directory has been written."""

    def update_state(self, state: SearchState) -> None:
        super().update_state(state)
        state.phase = "done"


def _get_result_tag(result: StepResult | dict[str, Any]) -> str:
    fields = dict(result)
    return "failed" if fields.get("error") else dict(fields["step"])["kind"]


AnyStepResult = Annotated[
    Annotated[PrepareResult, Tag("prepare")]
    | Annotated[AnalysisResult, Tag("analyse")]
    | Annotated[OptionsResult, Tag("options")]
    | Annotated[PlanResult, Tag("plan")]
    | Annotated[CandidateResult, Tag("candidate")]
    | Annotated[ExportResult, Tag("export")]
    | Annotated[FinalResult, Tag("finalise")]
    | Annotated[StepResult, Tag("failed")],
    Discriminator(_get_result_tag),
]
STEP_RESULT_ADAPTER: TypeAdapter[StepResult] = TypeAdapter(AnyStepResult)


def build_search_state(results: Iterable[StepResult]) -> SearchState:
    """Return the state after these results, which are in the order of their steps' creation."""
    state = SearchState()
    for result in results:
        result.update_state(state)
    return state
