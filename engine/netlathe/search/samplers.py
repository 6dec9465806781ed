"""Samplers propose plans from the search state. They read no file and no clock."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from netlathe.plan import Edit, Plan, Quantize
from netlathe.search.experiment import add_controls_and_stock_models
from netlathe.search.frontier import is_on_frontier, recommend_model
from netlathe.search.state import RefitProbe, SearchState, Trial
from netlathe.spec import Goal, JobSpec


class Sampler(ABC):
    """Proposes one round's plans. It works on its own copy of the state."""

    def __init__(self, spec: JobSpec, state: SearchState) -> None:
        self.spec = spec
        self.state = state.model_copy(update={"probes": list(state.probes)})

    @abstractmethod
    def propose_plans(self, count: int) -> list[Trial]:
        """Return up to `count` new trials, or none if the sampler is exhausted."""

    def list_probes(self, count: int) -> list[Trial]:
        """Return trials whose score after the refit could change the proposals."""
        return []

    def record_result(self, probe: RefitProbe) -> None:
        """Take in the result for one of `list_probes`. Trained results come with the state."""
        self.state.probes.append(probe)

    def make_candidate_name(self, offset: int) -> str:
        """Return the name of this round's proposal number `offset`."""
        taken_names = {trial.plan.name for trial in self.state.trials}
        names = (f"c{number}" for number in range(1, len(taken_names) + offset + 2))
        return [name for name in names if name not in taken_names][offset]


class UserPlanSampler(Sampler):
    """The job's own plans with their controls, each once its parent has been measured."""

    def propose_plans(self, count: int) -> list[Trial]:
        proposed_names = {trial.plan.name for trial in self.state.trials}
        model_names = {model.name for model in self.state.models}
        return [
            Trial(plan=plan)
            for plan in add_controls_and_stock_models(self.spec.plans, self.spec)
            if plan.name not in proposed_names and plan.parent in model_names
        ]


class SeparationSampler(Sampler):
    """The class-separation plans of Shankar et al. (CVPR 2016), all in one round."""

    def __init__(
        self, spec: JobSpec, state: SearchState, reasons: Mapping[tuple[Edit, ...], str]
    ) -> None:
        """`reasons` has the sweep over lambda: each set of edits, with its description."""
        super().__init__(spec, state)
        tried_edits = {trial.plan.edits for trial in state.trials}
        untried = {edits: reason for edits, reason in reasons.items() if edits not in tried_edits}
        self._reasons = untried or {(): "The baseline's architecture, with more training."}

    def propose_plans(self, count: int) -> list[Trial]:
        return [
            Trial(plan=Plan(name=self.make_candidate_name(index), edits=edits, reason=reason))
            for index, (edits, reason) in enumerate(list(self._reasons.items())[:count])
        ]


class QuantizationSampler(Sampler):
    """int8 copies of the model that would be recommended, and of the next slower ones."""

    def propose_plans(self, count: int) -> list[Trial]:
        quantized_names = {t.plan.parent for t in self.state.trials if t.plan.quantizes}
        models = [m for m in self.state.models if not (m.plan and m.plan.quantizes)]
        best = recommend_model(models, self.spec.goal or Goal())[0]
        others = [m for m in models if is_on_frontier(m, models) and m is not best]
        others.sort(
            key=lambda m: (m.latency_ms < best.latency_ms, abs(m.latency_ms - best.latency_ms))
        )
        names = [model.name for model in [best, *others][:count]]
        return [Trial(plan=_make_int8_plan(name)) for name in names if name not in quantized_names]


def _make_int8_plan(parent: str) -> Plan:
    name = f"{parent[:43]}-int8"  # a plan's name has at most 48 characters
    return Plan(name=name, parent=parent, edits=(Quantize(),), reason=f"{parent} in int8.")
