"""Panel updates by polling."""

import re

import httpx
from playwright.sync_api import expect

from support.processes import ADMIN_KEY
from tests.dashboard.replay import JobReplay

GET_AXIS_RANGES = """() => {
    const { xaxis, yaxis } = document.querySelector("#frontier .plot")._fullLayout;
    return [xaxis.range, yaxis.range];
}"""
# Headless Chromium cannot hide a tab, so this sets the same property and sends the same event.
SET_HIDDEN = """hidden => {
    Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
}"""


def count_polls_in_one_minute(page, browser_log):
    """Advance the page's fake clock by a minute, and return the number of polls."""
    initial_count = len(browser_log.polls)
    for _ in range(6):
        page.clock.run_for(10_000)
        page.evaluate("fetch('/healthz')")  # any poll was sent before this completes
    return len(browser_log.polls) - initial_count


def test_poll_returns_only_changed_panels(backend, url, result_directory):
    job = JobReplay(backend, result_directory).run_until_models(2)
    with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {ADMIN_KEY}"}) as client:
        page = client.get(f"/jobs/{job.id}").text
        tags = dict(re.findall(r'data-panel="(\w+)" data-tag="(\w+)"', page))

        def poll_panels():
            header = ",".join(map(":".join, tags.items()))
            response = client.get(f"/jobs/{job.id}", headers={"X-Panels": header}).json()
            tags.update({name: update["tag"] for name, update in response["panels"].items()})
            return response["panels"]

        assert poll_panels() == {}
        job.run_until_models(1)
        updates = poll_panels()
        assert "candidate-c2" in updates["events"]["html"]
        assert "candidate-c1" not in updates["events"]["html"]
        assert set(re.findall(r'"(\w+)",\d', updates["curves"]["html"])) == {"c2"}
        assert poll_panels() == {}
        job.claim_step()
        assert poll_panels().keys() == {"status", "events"}


def test_update_preserves_zoom_scroll_focus_and_sorting(page, backend, result_directory):
    job = JobReplay(backend, result_directory).run_until_models(4)
    page.set_viewport_size({"width": 1280, "height": 700})
    page.goto(f"/jobs/{job.id}")
    page.get_by_role("radio", name="Parameters").check()
    page.get_by_role("button", name="Latency, ms").click()
    plot = page.locator("#frontier .plot")
    plot.scroll_into_view_if_needed()
    initial_ranges, box = page.evaluate(GET_AXIS_RANGES), plot.bounding_box()
    page.mouse.move(box["x"] + 300, box["y"] + 60)
    page.mouse.down()
    page.mouse.move(box["x"] + 800, box["y"] + 250, steps=4)
    page.mouse.up()
    page.wait_for_function(
        f"initial_ranges => String(({GET_AXIS_RANGES})()) != String(initial_ranges)",
        arg=initial_ranges,
    )
    zoomed_ranges = page.evaluate(GET_AXIS_RANGES)
    link = page.locator("#model-c1").get_by_role("link")
    link.focus()
    page.locator(".log").evaluate("log => log.scrollTop = 5")
    top = page.locator("#frontier").bounding_box()["y"]

    job.run_until_models(1)
    expect(page.locator("#models tbody th")).to_have_text(["c4", "c3", "c2", "c1", "baseline"])
    assert plot.evaluate("plot => plot.data.slice(1).flatMap(trace => trace.x).length") == 5
    assert page.evaluate(GET_AXIS_RANGES) == zoomed_ranges
    assert page.locator("#frontier").bounding_box()["y"] == top
    assert page.locator(".log").evaluate("log => log.scrollTop") == 5
    expect(link).to_be_focused()
    expect(page.get_by_role("radio", name="Parameters")).to_be_checked()


def test_polling_stops_while_hidden_and_after_the_job_ends(
    page, browser_log, backend, result_directory
):
    job = JobReplay(backend, result_directory).run_until_models(1)
    page.clock.install()
    page.goto(f"/jobs/{job.id}")
    assert count_polls_in_one_minute(page, browser_log) > 0

    page.evaluate(SET_HIDDEN, True)
    job.run_to_completion()
    count_polls_in_one_minute(page, browser_log)  # one poll may have been in flight
    assert count_polls_in_one_minute(page, browser_log) == 0

    page.evaluate(SET_HIDDEN, False)
    expect(page.locator("#state")).to_have_text("succeeded")
    expect(page.locator(".log")).to_contain_text("The job has succeeded")
    assert count_polls_in_one_minute(page, browser_log) == 0


def test_search_input_survives_a_list_update(page, backend, result_directory):
    job = JobReplay(backend, result_directory)
    page.goto("/")
    page.get_by_label("Search jobs").press_sequentially("dig")
    job.run_to_completion()
    expect(page.locator("#jobs tbody")).to_contain_text("succeeded")
    page.keyboard.type("its")
    expect(page.get_by_label("Search jobs")).to_have_value("digits")
