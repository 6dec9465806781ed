"""Signing in, the session cookie and its protection against CSRF."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from playwright.sync_api import expect

from netlathe_service.schemas import KeyRequest
from netlathe_service.store import job_views, keys
from netlathe_service.store.keys import ADMIN
from support.processes import ADMIN_KEY
from tests.dashboard.replay import JobReplay

HTML_HEADERS = {"Accept": "text/html"}


@pytest.fixture
def other_site(tmp_path):
    """Another port of the same host: browsers send even a SameSite cookie from there."""
    (tmp_path / "site").mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture
def http_client(url):
    with httpx.Client(base_url=url) as client:
        yield client


def sign_in(http_client, key, **fields):
    same_origin_headers = {"Sec-Fetch-Site": "same-origin"}
    return http_client.post("/sign-in", data={"key": key, **fields}, headers=same_origin_headers)


def test_sign_in_redirects_to_the_requested_page_and_revocation_ends_the_session(
    context, browser_log, backend
):
    new_key = keys.create_key(backend.db, KeyRequest(owner="ada"))
    page = context.new_page()
    page.goto("/workers")
    page.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.locator("#key-error")).to_contain_text("The key is unknown")
    page.get_by_label("API key").fill(new_key.key)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("Workers")
    assert page.evaluate("document.cookie") == ""

    keys.revoke_key(backend.db, new_key.id)
    expect(page.get_by_role("heading", level=1)).to_have_text("Sign in")
    browser_log.expect_failed_request("401")


def test_sign_in_link_removes_the_key_from_the_url_and_sign_out_clears_it(page, url):
    assert page.url == f"{url}/"
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Sign in")
    assert page.context.cookies() == []


def test_cross_origin_page_cannot_use_the_session_cookie(
    context, url, other_site, backend, result_directory
):
    job, page = JobReplay(backend, result_directory).run_until_models(1), context.new_page()
    other_key = keys.create_key(backend.db, KeyRequest(owner="stranger")).key
    page.goto(f"/sign-in?key={ADMIN_KEY}")

    def click_from_other_site(markup):
        page.goto(other_site)
        page.set_content(markup)
        with page.expect_response(lambda response: response.url.startswith(url)) as response_info:
            page.get_by_text("go").click()
        assert ADMIN_KEY in response_info.value.request.all_headers()["cookie"]
        return response_info.value.status

    for path in (f"/api/v1/jobs/{job.id}/cancel", "/api/v1/uploads", "/sign-out", "/sign-in"):
        fields = f"<input name=key value={other_key}><button>go</button>"
        assert (
            click_from_other_site(f'<form method=post action="{url}{path}">{fields}</form>') == 403
        )
    iframe_markup = f'<iframe name=f></iframe><a target=f href="{url}/jobs/{job.id}">go</a>'
    assert click_from_other_site(iframe_markup) == 403
    assert click_from_other_site(f'<a href="{url}/sign-in?key={other_key}">go</a>') == 200
    expect(page.get_by_text("Continue only if it is yours")).to_be_visible()

    assert click_from_other_site(f'<a href="{url}/jobs/{job.id}">go</a>') == 200
    assert [cookie["value"] for cookie in context.cookies()] == [ADMIN_KEY]
    assert job_views.get_job(backend.db, ADMIN, job.id).state == "running"


def test_post_without_fetch_metadata_needs_the_same_origin_header(
    http_client, url, backend, result_directory
):
    cancel_url = f"/api/v1/jobs/{JobReplay(backend, result_directory).id}/cancel"
    sign_in(http_client, ADMIN_KEY)
    for headers in ({}, {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"}):
        assert http_client.post(cancel_url, headers=headers).status_code == 403
    assert http_client.post(cancel_url, headers={"Origin": url}).status_code == 200


def test_sign_in_never_redirects_to_another_site(http_client):
    for external_url in ("//other.test", "/\\other.test", "https://other.test", "/\t/other.test"):
        assert sign_in(http_client, ADMIN_KEY, next=external_url).headers["location"] == "/"


def test_pages_require_a_key_and_show_only_the_owners_jobs(http_client, backend, result_directory):
    job = JobReplay(backend, result_directory, name="not hers").run_to_completion()
    job_paths = [f"/jobs/{job.id}{view}" for view in ("", "/analysis", "/data", "/models/c1")]
    job_paths.append(f"/new?like={job.id}")
    for path in ["/", "/new", "/batches", "/workers", *job_paths]:
        assert (
            http_client.get(path, headers=HTML_HEADERS).headers["location"].startswith("/sign-in")
        )
    sign_in(http_client, keys.create_key(backend.db, KeyRequest(owner="ada")).key)
    assert "not hers" not in http_client.get("/").text
    assert {http_client.get(path, headers=HTML_HEADERS).status_code for path in job_paths} == {404}
