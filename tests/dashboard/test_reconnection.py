"""A page during a restart of the server."""

import signal

import pytest
from playwright.sync_api import expect

from support.processes import Api, find_free_port
from tests.dashboard.browser import locate_frontier_points
from tests.dashboard.replay import JobReplay


@pytest.fixture
def server(backend):
    """A server process. With a broker URL it runs no job, and polls never use the broker."""
    broker = f"redis://127.0.0.1:{find_free_port()}/0"
    with Api(backend.settings.home, NETLATHE_BROKER_URL=broker) as server:
        yield server


@pytest.fixture
def url(server):
    return server.url


def test_page_reports_an_unreachable_server_and_recovers(
    page, browser_log, server, backend, result_directory
):
    job = JobReplay(backend, result_directory).run_until_models(2)
    page.goto(f"/jobs/{job.id}")
    page.evaluate("window.neverReloaded = true")

    server.stop(signal.SIGKILL)
    expect(page.locator("#connection-error")).to_be_visible()
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#request-error")).to_contain_text("The server is unreachable")
    expect(locate_frontier_points(page)).to_have_count(2)

    job.run_to_completion()
    server.start()
    expect(page.locator("#state")).to_have_text("succeeded")
    expect(page.locator("#connection-error")).to_be_hidden()
    expect(locate_frontier_points(page)).to_have_count(5)
    expect(page.locator(".log p", has_text="candidate-c1 Finished")).to_have_count(1)
    assert page.evaluate("window.neverReloaded")
    browser_log.expect_failed_request("net::ERR_")
