"""Panels: the parts of a page that are updated by polling.

Each is a template under `panels/`, with a tag that identifies its content, like an ETag. A poll
sends the page's tags, and the response contains only the panels whose tags have changed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, NamedTuple, Protocol

from netlathe_service.schemas import Feed

Renderer = Callable[..., str]  # renders the panel's template, with extra variables as keywords


class PanelUpdate(NamedTuple):
    """A panel's new tag, and the HTML that replaces or extends its content."""

    tag: str
    html: str
    append: bool = False


class Panel(Protocol):
    """The update strategy of a panel."""

    def get_update(self, client_tag: str | None, render: Renderer) -> PanelUpdate | None:
        """Return the update for a page that has `client_tag`, or None if it is up to date."""


Panels = Mapping[str, Panel]


def _hash_text(text: str) -> str:
    return blake2b(text.encode(), digest_size=6).hexdigest()


@dataclass(frozen=True)
class ReplacedPanel:
    """A panel that is sent whole. With a `version`, it is rendered only when that changes."""

    version: str | None = None

    def get_update(self, client_tag: str | None, render: Renderer) -> PanelUpdate | None:
        if self.version is not None:
            tag = _hash_text(self.version)
            return None if client_tag == tag else PanelUpdate(tag, render())
        html = render()
        tag = _hash_text(html)
        return None if client_tag == tag else PanelUpdate(tag, html)


@dataclass(frozen=True)
class AppendOnlyPanel:
    """A panel that only gains items. Its tag is the ID of its last item."""

    list_items_after: Callable[[int], Sequence[Any]]

    def get_update(self, client_tag: str | None, render: Renderer) -> PanelUpdate | None:
        cursor = 0
        if client_tag and client_tag.isdecimal() and len(client_tag) < 18:  # fits in 64 bits
            cursor = int(client_tag)
        if items := self.list_items_after(cursor):
            return PanelUpdate(str(items[-1].id), render(items=items), append=True)
        return PanelUpdate("0", "") if client_tag is None else None


def read_all_items(read_feed: Callable[[int], Feed[Any]], cursor: int = 0) -> list[Any]:
    """Return all the items of a paginated feed after `cursor`."""
    items = []
    while True:
        feed = read_feed(cursor)
        items += feed.items
        cursor = feed.cursor
        if not feed.more:
            return items
