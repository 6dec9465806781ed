import pytest
from playwright.sync_api import expect

from netlathe_service.orchestration.backend import Backend
from netlathe_service.settings import Settings
from support.processes import ADMIN_KEY, serve_in_thread
from tests.dashboard.browser import BrowserLog, launch_chromium
from tests.dashboard.replay import write_fake_result
from tests.service.fixtures import clear_netlathe_variables, require_programs  # noqa: F401

TIMEOUT_MS = 120_000  # only stops a broken run from hanging


# Module scope, because Playwright's running event loop would break other tests.
@pytest.fixture(scope="module")
def browser():
    require_programs("chromium")
    expect.set_options(timeout=TIMEOUT_MS)
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def backend(tmp_path):
    backend = Backend(Settings(home=tmp_path / "home", api_key=ADMIN_KEY, max_upload_bytes=10**6))
    yield backend
    backend.db.close()


@pytest.fixture
def url(backend):
    """The URL of a real server without a worker. Tests complete its steps one at a time."""
    with serve_in_thread(backend) as url:
        yield url


@pytest.fixture(scope="session")
def result_directory(tmp_path_factory):
    return write_fake_result(tmp_path_factory.mktemp("result"))


@pytest.fixture
def context(browser, url):
    context = browser.new_context(base_url=url, viewport={"width": 1280, "height": 800})
    context.set_default_timeout(TIMEOUT_MS)
    yield context
    context.close()


@pytest.fixture
def browser_log(context, url):
    """Fails the test on a console error, or on a request to another origin."""
    browser_log = BrowserLog(context)
    yield browser_log
    assert browser_log.errors == []
    assert browser_log.list_external_urls(url) == []


@pytest.fixture
def page(context, browser_log):
    page = context.new_page()
    page.goto(f"/sign-in?key={ADMIN_KEY}")
    return page
