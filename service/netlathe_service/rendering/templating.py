"""The Jinja environment, with the filters and globals that every template may use."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, pass_context
from jinja2.runtime import Context
from markupsafe import Markup

from netlathe import __version__
from netlathe_service import formatting
from netlathe_service.rendering import assets, comparison, plots
from netlathe_service.rendering.layer_changes import list_layer_changes
from netlathe_service.rendering.panels import PanelUpdate, ReplacedPanel
from netlathe_service.rendering.snippets import build_threshold_snippet
from netlathe_service.schemas import MAX_QUEUE_POSITION

_FILTERS = (
    formatting.describe_effect,
    formatting.describe_preprocessing,
    formatting.describe_scored_images,
    formatting.describe_unpredicted_classes,
    formatting.explain_goal_status,
    formatting.format_bytes,
    formatting.format_duration,
    formatting.format_image_size,
    formatting.format_interval,
    formatting.format_latency,
    formatting.format_mean_std,
    formatting.format_metric_name,
    formatting.format_percent,
    formatting.format_ratio,
    formatting.format_score_delta,
    formatting.format_sentence,
    formatting.format_si,
    formatting.format_significant,
    formatting.format_thresholds,
    formatting.get_class_metric,
    formatting.get_cost_terms,
    formatting.list_notes,
    formatting.pluralize,
    formatting.shorten_reference,
)

_environment = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)


def render_template(name: str, variables: Mapping[str, Any], **overrides: Any) -> str:
    """Return the HTML of the template `name`."""
    return _environment.get_template(name).render(variables, **overrides)


def render_panel_update(
    name: str, client_tag: str | None, variables: Mapping[str, Any]
) -> PanelUpdate | None:
    """Return the update for a page that has `client_tag`, or None if the panel is unchanged."""
    panel = variables["panels"].get(name, ReplacedPanel())
    return panel.get_update(client_tag, partial(render_template, f"panels/{name}.html", variables))


@pass_context
def _render_panel(context: Context, name: str) -> Markup:
    update = render_panel_update(name, None, context.get_all())
    assert update
    container = Markup('<div id="{0}" data-panel="{0}" data-tag="{1}">{2}</div>')
    return container.format(name, update.tag, Markup(update.html))


_environment.filters |= {function.__name__: function for function in _FILTERS}
_environment.filters["format_count"] = "{:,}".format
_environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
_environment.globals |= {
    "CLASS_COUNT_NOTE": formatting.CLASS_COUNT_NOTE,
    "HOLDOUT_NOTE": formatting.HOLDOUT_NOTE,
    "MAX_QUEUE_POSITION": MAX_QUEUE_POSITION,
    "MISSING_VALUE": formatting.MISSING_VALUE,
    "PLOTLY_FILENAME": assets.PLOTLY_FILENAME,
    "UNTRAINED_NOTE": formatting.UNTRAINED_NOTE,
    "assets": assets,
    "build_threshold_snippet": build_threshold_snippet,
    "comparison": comparison,
    "list_layer_changes": list_layer_changes,
    "plots": plots,
    "render_panel": _render_panel,
    "version": __version__,
}
