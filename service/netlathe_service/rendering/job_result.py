"""A job's result so far, in one form for a running job and for a final report."""

from dataclasses import dataclass
from functools import cached_property

from netlathe.plan import Plan
from netlathe.report import AnalysisReport, DataReport, ModelReport, Report
from netlathe.search.frontier import recommend_model
from netlathe.spec import Goal, JobSpec, Metric
from netlathe_service.formatting import format_metric_name

ROLES = ("baseline", "recommended", "nearest", "frontier", "dominated")


@dataclass(frozen=True)
class JobResult:
    """The models, dataset summary and analysis that the templates render."""

    spec: JobSpec
    models: list[ModelReport]  # the baseline first
    metric: Metric | None
    data: DataReport | None
    analysis: AnalysisReport | None
    report: Report | None = None  # None until the job has succeeded

    @classmethod
    def from_report(cls, report: Report) -> "JobResult":
        """Return the result of a job that has succeeded."""
        return cls(report.spec, report.models, report.metric, report.data, report.analysis, report)

    @property
    def baseline(self) -> ModelReport:
        """The baseline's report. `models` must not be empty."""
        return self.models[0]

    @property
    def labels(self) -> list[str]:
        """The class names; empty until the dataset has been read."""
        return self.data.labels if self.data else []

    @property
    def goal(self) -> Goal:
        """The job's goal, or the default goal if it sets none."""
        return self.spec.goal or Goal()

    @property
    def metric_name(self) -> str:
        """The display name of the job's metric."""
        return format_metric_name(self.metric or "top1")

    @property
    def latency_name(self) -> str:
        """The display name of the latency, with the batch size if that is not 1."""
        target = self.spec.target
        name = "Estimated latency" if target.costs else "Latency"
        return name if target.batch == 1 else f"{name} of {target.batch} images"

    @cached_property
    def models_by_name(self) -> dict[str, ModelReport]:
        """Each model's report, by the model's name."""
        return {model.name: model for model in self.models}

    @cached_property
    def _selection(self) -> tuple[ModelReport, bool]:
        if self.report:
            return self.models_by_name[self.report.recommended], self.report.goal_met
        return recommend_model(self.models, self.goal)

    @property
    def selected_model(self) -> ModelReport:
        """The recommended model, or the nearest one if the goal is not met."""
        return self._selection[0]

    @property
    def is_goal_met(self) -> bool:
        """Whether the selected model counts as meeting the goal."""
        return self._selection[1]

    @property
    def sorted_models(self) -> list[ModelReport]:
        """The models by role, and within a role by descending cost."""
        cost = self.goal.minimize
        return sorted(
            self.models,
            key=lambda model: (ROLES.index(self.get_role(model)), -model.get_cost(cost)),
        )

    def get_role(self, model: ModelReport) -> str:
        """Return the model's entry of `ROLES`."""
        if model is self.baseline:
            return "baseline"
        if model is self.selected_model:
            return "recommended" if self.is_goal_met else "nearest"
        return "frontier" if model.on_frontier else "dominated"

    def list_ancestor_plans(self, model: ModelReport) -> list[Plan]:
        """Return the plans that lead from the baseline to `model`, in the order applied."""
        if model.plan is None:
            return []
        parent = self.models_by_name.get(model.plan.parent, self.baseline)
        return [*self.list_ancestor_plans(parent), model.plan]
