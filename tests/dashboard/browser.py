"""Chromium, a log of its pages' errors and requests, and helpers that operate a page."""

import csv
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-gpu",
    "--no-first-run",
]


@contextmanager
def launch_chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_ARGUMENTS
        )
        yield browser
        browser.close()


class BrowserLog:
    """Records the errors and the requests of a browser context."""

    def __init__(self, context):
        self.errors = []
        self.requests = []
        context.on("console", self._record_console_message)
        context.on("weberror", lambda event: self.errors.append(str(event.error)))
        context.on("request", lambda request: self.requests.append(request))

    def _record_console_message(self, message):
        if message.type == "error":
            self.errors.append(message.text)

    def list_external_urls(self, origin):
        allowed_prefixes = (f"{origin}/", "data:", "blob:", "file:")
        return [
            request.url for request in self.requests if not request.url.startswith(allowed_prefixes)
        ]

    @property
    def polls(self):
        return [request for request in self.requests if "x-panels" in request.headers]

    def expect_failed_request(self, cause):
        """Assert that a request failed with `cause`, and discard Chromium's log entries for it."""
        expected = [
            error for error in self.errors if error.startswith("Failed to load") and cause in error
        ]
        assert expected
        self.errors = [error for error in self.errors if error not in expected]


def click_and_wait_for_load(page, control):
    """Click `control` and wait for the next page's scripts, without which its buttons are inert."""
    with page.expect_event("load"):
        control.click()


def locate_frontier_points(page):
    return page.locator("#frontier .scatterlayer .point")


def click_point(page, point):
    """Click by coordinates, because Plotly's drag layer covers the points."""
    point.scroll_into_view_if_needed()
    box = point.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.wait_for_selector(".plot.clickable")
    page.mouse.down()
    page.mouse.up()


def download_file(page, control):
    with page.expect_download() as download:
        control.click()
    return download.value.path()


def export_table(page, table):
    path = download_file(page, page.get_by_label(f"Export {table} as CSV"))
    with path.open(encoding="utf-8-sig", newline="") as lines:
        return list(csv.DictReader(lines))
