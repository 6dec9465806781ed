"""Users' text is escaped in pages, plots, CSV files and report.html."""

import pytest
from playwright.sync_api import expect

from tests.dashboard.browser import (
    click_and_wait_for_load,
    click_point,
    download_file,
    export_table,
    locate_frontier_points,
)
from tests.dashboard.replay import JobReplay, write_fake_result

SCRIPT = "</script><script>console.error('ran')</script><img src=x>"
# Short enough not to be elided on an axis. Plotly would interpret some as tags or templates.
LABELS = ["<script>", "=1+1", '<a href="/">x', "<b>y</b>&amp;", "%{z}", "01", "1", '猫, "é"']


@pytest.fixture(scope="module")
def result_directory(tmp_path_factory):
    return write_fake_result(tmp_path_factory.mktemp("result"), [SCRIPT, *LABELS])


def assert_candidate_page(page):
    expect(page.locator("#c1-classes-table tbody th")).to_have_text([SCRIPT, *LABELS])
    ticks = page.locator("[data-figure=confusion] .ytick text")
    expect(ticks).to_have_text([f"{SCRIPT[:11]}…{SCRIPT[-4:]}", *LABELS])
    expect(page.locator(".plot a, .plot tspan[style], main img[src=x]")).to_have_count(0)
    classes = [row["Class"] for row in export_table(page, "c1-classes")]
    assert classes == [SCRIPT, "<script>", "'=1+1", *LABELS[2:]]

    cells = page.locator("[data-figure=confusion] .heatmaplayer image")
    cells.scroll_into_view_if_needed()
    box = cells.bounding_box()
    page.mouse.move(box["x"] + box["width"] * 3.5 / 9, box["y"] + box["height"] * 5.5 / 9)
    expect(page.locator(".hovertext")).to_contain_text('%{z} predicted as <a href="/">x')


def test_served_pages_escape_user_text(page, backend, result_directory):
    job = JobReplay(backend, result_directory, name=SCRIPT).run_until_models(1)
    page.goto(f"/jobs/{job.id}")
    job.run_to_completion()  # so that they also arrive by polling
    expect(page.locator("#selection")).to_contain_text(f"A note on {SCRIPT}")
    expect(page.locator(".log")).to_contain_text(f"Working on {SCRIPT}")
    expect(page.get_by_role("heading", level=1)).to_have_text(SCRIPT)
    assert page.title() == f"{SCRIPT} · netlathe"

    page.goto(f"/jobs/{job.id}/models/c1")
    assert_candidate_page(page)
    page.get_by_role("link", name="Analysis").click()
    expect(page.locator("[data-figure=correlation] .xtick text")).to_contain_text(LABELS)
    click_and_wait_for_load(page, page.get_by_role("link", name="Data"))
    assert export_table(page, "skipped-files")[0]["File"] == f"{SCRIPT}/corrupt.png"

    JobReplay(backend, result_directory, name="=1+1")
    page.goto("/")
    assert [row["Job"] for row in export_table(page, "jobs")] == ["'=1+1", SCRIPT]
    page.goto(f"/new?like={job.id}")
    expect(page.get_by_label("Name", exact=True)).to_have_value(SCRIPT)


def test_report_html_matches_the_served_pages_offline(
    page, browser_log, backend, result_directory, tmp_path
):
    job = JobReplay(backend, result_directory, name=SCRIPT).run_to_completion()
    page.goto(f"/jobs/{job.id}")
    served_texts = [page.locator(selector).inner_text() for selector in ("#selection", "#models")]
    file = tmp_path / "report.html"
    download_file(page, page.get_by_role("link", name="Report")).rename(file)

    page.context.set_offline(True)
    browser_log.requests.clear()
    page.goto(file.as_uri())
    expect(locate_frontier_points(page)).to_have_count(5)
    assert [
        page.locator(selector).inner_text() for selector in ("#selection", "#models")
    ] == served_texts
    expect(page.locator(".log")).to_contain_text(f"Working on {SCRIPT}")
    expect(page.locator("[data-figure=curves] .legendtext")).to_have_count(5)

    click_point(page, locate_frontier_points(page).last)
    expect(page.locator("#summary h2")).to_contain_text(f"{job.report.recommended} is ")
    page.go_back()
    page.locator("#model-c1 a").click()
    assert_candidate_page(page)
    expect(page.get_by_role("link", name="Download")).to_have_attribute("href", "c1/model.onnx")
    expect(page.locator(".gallery img").first).to_have_js_property("naturalWidth", 8)
    page.get_by_role("link", name="Analysis").click()
    expect(page.locator("[data-figure=separation] .bars .point")).to_have_count(40)
    assert not [request.url for request in browser_log.requests if request.url.startswith("http")]
