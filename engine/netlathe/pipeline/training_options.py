"""The papers' methods as options of a candidate: stretch and split, Volterra and DisturbLabel."""

from torch import nn

from netlathe.graph.network import Network
from netlathe.layers import VolterraConv2d
from netlathe.plan import Edit, Plan, Volterra
from netlathe.search.paper_planner import sweep_lambdas
from netlathe.search.state import BASELINE, SearchState
from netlathe.spec import JobSpec
from netlathe.surgery.apply import edit_structure

AUTO_DISTURB_RATE = 0.1


def add_training_options(spec: JobSpec, state: SearchState, plan: Plan, parent: Network) -> Plan:
    """Return the plan with the options that the job forces, or that helped in their trial."""
    training, edits = spec.training, plan.edits
    kept_options = {effect.option for effect in state.effects or () if effect.kept}
    is_forced = training.stretch_split is True and plan.parent == BASELINE
    is_inherited = "split" in state.get_model(plan.parent).operations
    is_kept = "stretch_split" in kept_options and not is_inherited
    if (is_forced or is_kept) and spec.strategy == "search":
        # These operations leave every remaining layer as the paper's rule knows it.
        removals = [edit for edit in edits if edit.op in ("narrow", "drop", "resize")]
        paper_edits = make_separation_edits(
            spec, state, edit_structure(parent, removals, {}).network
        )
        edits = (*removals, *paper_edits) if paper_edits else edits
    if training.volterra is True or spec.operations == ("volterra",) or "volterra" in kept_options:
        edits = (*edits, *make_volterra_edits(edit_structure(parent, edits, {}).network))
    rate = training.disturb_label
    if rate == "auto":
        rate = AUTO_DISTURB_RATE if "disturb_label" in kept_options else 0.0
    options = {"disturb_label": rate, "from_scratch": training.from_scratch}
    return plan.model_copy(
        update={"edits": edits, "recipe": plan.recipe.model_copy(update=options)}
    )


def make_volterra_edits(network: Network) -> tuple[Volterra, ...]:
    """Return the edit that gives the first convolution a quadratic term, unless it has one."""
    name, stem = next(
        (k, v) for k, v in network.weighted_layers.items() if isinstance(v, nn.Conv2d)
    )
    return () if isinstance(stem, VolterraConv2d) else (Volterra(layer=name),)


def make_separation_edits(spec: JobSpec, state: SearchState, folded: Network) -> tuple[Edit, ...]:
    """Return the paper's plan, at the lambda nearest its default that changes anything."""
    assert state.analysis is not None
    fenced = folded.match_layers(spec.fence)
    return next(
        iter(sweep_lambdas(folded, state.analysis.separation, spec.operations, 1, fenced)), ()
    )
