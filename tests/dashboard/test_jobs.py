"""The job list and a job's pages, in a browser."""

from playwright.sync_api import expect

from netlathe_service.schemas import BatchRequest, JobRequest
from netlathe_service.store import job_views, transitions, workers
from netlathe_service.store.keys import ADMIN
from tests.dashboard.browser import (
    click_and_wait_for_load,
    download_file,
    export_table,
    locate_frontier_points,
)
from tests.dashboard.replay import JobReplay


def build_request(name):
    return JobRequest(model="timm:resnet18", dataset="sample:digits", name=name)


def test_demo_job_starts_and_reports_that_no_worker_runs(page, backend):
    page.get_by_role("button", name="Run the demo job").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Demo: digits")
    expect(page.locator("#status")).to_contain_text("No running worker can take this job")
    workers.record_heartbeat(backend.db, "lathe-1", ["cpu"], ["cpu"], 600)
    expect(page.locator("#status")).to_contain_text("Position 1 in the queue")
    page.get_by_role("link", name="Workers").click()
    expect(page.locator("#workers tbody tr")).to_contain_text(["lathe-1"])


def test_job_is_cancelled_retried_and_deleted(page, backend, result_directory):
    job = JobReplay(backend, result_directory).run_until_models(2)
    job.run_until_claimed("candidate-c2")
    page.goto(f"/jobs/{job.id}")
    expect(page.locator(".activity")).to_contain_text("candidate-c2 training 40%")
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#state")).to_have_text("cancelled")
    assert job_views.get_job(backend.db, ADMIN, job.id).state == "cancelled"
    model_path = download_file(page, page.get_by_role("link", name="Download c1.onnx"))
    assert model_path.read_text() == "model.onnx of c1"

    page.get_by_role("button", name="Retry").click()
    expect(page.locator("#state")).to_have_text("queued")
    job.run_to_completion()
    expect(locate_frontier_points(page)).to_have_count(5)

    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete").click()
    expect(page.get_by_text("No jobs yet")).to_be_visible()


def test_failed_job_shows_its_error_and_links_to_a_prefilled_form(page, backend, result_directory):
    goal = {"max_accuracy_drop": 0.007, "min_recall": {"cat": 0.9}}
    job = JobReplay(
        backend,
        result_directory,
        name="first try",
        goal=goal,
        seed=3,
        training={"from_scratch": True},
    )
    page.goto(f"/jobs/{job.id}")
    transitions.fail_job(
        backend.db, job.claim_step()[0], "there is one class: give two", bad_input=True
    )
    expect(page.get_by_role("alert")).to_contain_text("There is one class: give two.")
    expect(page.locator("#state")).to_have_text("failed")
    page.get_by_role("link", name="correct it as a new job").click()
    expect(page.get_by_label("Name", exact=True)).to_have_value("first try")
    expect(page.get_by_label("Points of accuracy")).to_have_value("0.7")
    expect(page.get_by_label("Seed")).to_have_value("3")
    expect(page.get_by_label("Minimum recall")).to_have_value("cat=0.9")
    expect(page.locator(".notice")).to_contain_text("also set training.from_scratch, which")


def test_maximize_goal_with_a_latency_limit_is_described_and_plotted(
    page, backend, result_directory
):
    goal = {"maximize": "accuracy", "max_latency_ms": 1}
    job = JobReplay(backend, result_directory, goal=goal).run_until_models(2)
    page.goto(f"/jobs/{job.id}")
    expect(page.locator("#selection")).to_contain_text("the most accurate model, with at most 1 ms")
    expect(page.locator("#selection h2")).to_have_text("No model meets the goal yet.")
    job.run_until_models(3)
    expect(page.locator("#selection h2")).to_contain_text("c3 is ")
    expect(page.locator("#selection")).not_to_contain_text("allows")
    goal_labels = page.locator("#frontier .annotation-text", has_text="goal")
    expect(goal_labels).to_have_text(["goal: at most 1 ms"])


def test_job_list_filters_and_paginates_and_batch_is_cancelled(page, backend):
    jobs = [build_request(f"sweep {index}") for index in range(52)]
    backend.submit_request(ADMIN, BatchRequest(name="nightly", jobs=jobs))
    backend.submit_request(ADMIN, build_request("on its own"))
    page.goto("/")
    names = page.locator("#jobs tbody th a")
    expect(names).to_have_count(50)
    page.get_by_role("link", name="Older").click()
    expect(names).to_have_text(["sweep 2", "sweep 1", "sweep 0"])

    page.get_by_role("link", name="Batches").click()
    click_and_wait_for_load(page, page.get_by_role("link", name="nightly"))
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Cancel batch").click()
    expect(page.locator("#batch")).to_contain_text("52 cancelled")

    page.get_by_role("link", name="Jobs").click()
    page.get_by_role("link", name="Queued").click()
    expect(names).to_have_text(["on its own"])
    click_and_wait_for_load(page, page.get_by_role("link", name="Cancelled"))
    page.get_by_label("Search jobs").fill("sweep 50")
    with page.expect_event("load"):
        page.keyboard.press("Enter")
    expect(names).to_have_text(["sweep 50"])
    page.get_by_role("button", name="Retry").click()
    expect(page.get_by_text("No job matches")).to_be_visible()


def test_models_table_sorts_by_keyboard_and_exports(page, backend, result_directory):
    job = JobReplay(backend, result_directory).run_to_completion()
    page.goto(f"/jobs/{job.id}")
    page.get_by_role("button", name="Parameters").press("Enter")
    rows = export_table(page, "models")
    models = sorted(job.report.models, key=lambda model: model.params)
    assert [row["Model"] for row in rows] == [model.name for model in models]
    assert [float(row["Latency, ms"]) for row in rows] == [model.latency_ms for model in models]
    assert float(rows[0]["Interval from"]) == models[0].test_interval[0] < 0


def test_model_page_gains_test_scores_when_the_job_ends(page, backend, result_directory):
    job = JobReplay(backend, result_directory).run_until_models(2)
    page.goto(f"/jobs/{job.id}/models/c1")
    layers = {row["Layer"]: row for row in export_table(page, "c1-layers")}
    assert layers["blocks.12.conv"]["Change"] == "dropped"
    assert layers["head"]["Reason for pinning"] == "they are the network's output"
    job.run_to_completion()
    expect(page.locator("[data-figure=confusion] .heatmaplayer image")).to_be_visible()
    expect(page.locator(".gallery img").first).to_have_js_property("naturalWidth", 8)


def test_pages_fit_a_phone_and_keep_the_selected_theme(page, backend, result_directory):
    job = JobReplay(backend, result_directory, name="unbroken" * 20).run_to_completion()
    batch = backend.submit_request(ADMIN, BatchRequest(jobs=[build_request("waiting")]))
    page.set_viewport_size({"width": 360, "height": 700})
    page.get_by_label("Switch between light and dark").click()
    views = [f"/jobs/{job.id}{view}" for view in ("", "/analysis", "/data", "/models/c1")]
    for path in ["/", "/new", "/batches", f"/batches/{batch}", "/workers", *views]:
        page.goto(path)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
        expect(page.locator("html")).to_have_css("color-scheme", "dark")


def test_unknown_job_returns_an_error_page(page, browser_log):
    assert page.goto("/jobs/nothing").status == 404
    expect(page.locator("main")).to_contain_text("There is no job 'nothing'")
    browser_log.expect_failed_request("404")
