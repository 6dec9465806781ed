"""The per-layer differences between a candidate and the baseline."""

from dataclasses import dataclass
from math import sqrt

from netlathe.plan import Invert, Narrow
from netlathe.report import LayerReport, ModelReport
from netlathe_service.rendering.job_result import JobResult

MAX_BAR_SEGMENTS = 16


@dataclass(frozen=True)
class LayerChange:
    """One layer in the baseline (`before`) and in a candidate (`after`). One may be absent."""

    name: str
    before: LayerReport | None
    after: LayerReport | None
    changes: list[str]

    @property
    def layer(self) -> LayerReport:
        """The candidate's layer, or the baseline's if the candidate has removed it."""
        layer = self.after or self.before
        assert layer
        return layer

    @property
    def bar_heights(self) -> tuple[float, float]:
        """The heights of the `before` and `after` bars, proportional to their channel counts.

        Across layers the scale is the square root, so that the narrow first layers stay visible.
        """
        scale = sqrt((self.before or self.layer).out_channels)
        before, after = (layer.out_channels if layer else 0 for layer in (self.before, self.after))
        return before / scale, after / scale

    @property
    def segment_count(self) -> int:
        """The number of segments of the `after` bar: one per convolution group."""
        has_segments = self.after and self.after.kind != "depthwise"
        return min(self.layer.groups, MAX_BAR_SEGMENTS) if has_segments else 1


def _detect_shape_changes(before: LayerReport | None, after: LayerReport | None) -> list[str]:
    if before is None or after is None:
        return ["dropped" if before else "added"]
    conditions = {
        "pruned": after.out_channels < before.out_channels,
        "widened": after.out_channels > before.out_channels,
        "grouped": after.groups > before.groups and after.kind != "depthwise",
        "Volterra": after.kind == "volterra" and before.kind != "volterra",
    }
    return [change for change, applies in conditions.items() if applies]


def list_layer_changes(result: JobResult, model: ModelReport) -> list[LayerChange]:
    """Return one entry per layer in network order, with an added layer after its predecessor."""
    # A pretrained comparison model's layers are not the baseline's, even if their names match.
    reference = model if model.stock else result.baseline
    before = {layer.name: layer for layer in reference.layers}
    after = {layer.name: layer for layer in model.layers}
    names = list(before)
    insert_index = 0
    for name in after:
        if name not in before:
            names.insert(insert_index, name)
        insert_index = names.index(name) + 1

    edits = [edit for plan in result.list_ancestor_plans(model) for edit in plan.edits]
    inverted_names = {edit.layer for edit in edits if isinstance(edit, Invert)}
    kernel_pruned_names = {edit.layer for edit in edits if isinstance(edit, Narrow) and edit.window}
    rows = []
    for name in names:
        changes = _detect_shape_changes(before.get(name), after.get(name))
        # An inverted layer keeps its name, and gains `NAME:expand` and `NAME:depthwise`.
        if name in after and name.partition(":")[0] in inverted_names:
            changes = ["inverted", *(change for change in changes if change != "added")]
        if name in after and name in kernel_pruned_names and "pruned" not in changes:
            changes.append("pruned")
        rows.append(LayerChange(name, before.get(name), after.get(name), changes))
    return rows
