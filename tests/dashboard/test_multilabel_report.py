"""A multi-label job with a pretrained comparison model and seeds, on the pages and in the CLI."""

import pytest
from playwright.sync_api import expect

from netlathe.report import Effect, Report, Spread
from netlathe_service.cli.reports import print_report
from netlathe_service.rendering.report_page import render_report
from tests.dashboard.browser import export_table
from tests.dashboard.replay import write_fake_result


@pytest.fixture
def multilabel_result(tmp_path):
    directory = write_fake_result(tmp_path / "result")
    (directory / "c1" / "model.pt2").touch()
    (directory / "c1" / "predict.py").write_text("# the script")
    report = Report.model_validate_json((directory / "report.json").read_bytes())
    report.metric, report.data.task, report.data.image_size = "map", "multilabel", (32, 48)
    report.data.images = {"train": 123, "val": 21, "test": 22}
    for index, model in enumerate(report.models):
        model.test_detail.confusion = []
        model.precision_at_k = {1: 0.9 - index / 100, 2: 0.5}
        model.peak_activation_bytes = 400_000 // (index + 1)
    report.candidates[1].stock = "timm:small"
    report.effects = [Effect(option="stretch_split", change=0.02, interval=(0.01, 0.03), kept=True)]
    scores = {"val_mean": 0.9, "val_std": 0.004, "test_mean": 0.8, "test_std": None}
    report.spreads = [Spread(plan="slim", models=["c3", "c4"], **scores)]
    return report, directory


def test_report_page_shows_multilabel_pretrained_and_seed_results(multilabel_result, page):
    report, directory = multilabel_result
    (directory / "report.html").write_text(render_report(report, directory), encoding="utf-8")
    page.goto((directory / "report.html").as_uri())
    expect(page.locator("#selection")).to_contain_text("Test mAP")
    expect(page.locator("#models")).to_contain_text("The stretch-and-split plan was tried")
    expect(page.locator("#spreads-table tbody")).to_contain_text("90.00% ± 0.40")
    pretrained_row = next(row for row in export_table(page, "models") if row["Model"] == "c2")
    assert (pretrained_row["Memory"], pretrained_row["Operations"][:10]) == ("133333", "timm:small")

    page.locator("#model-c1 a").click()
    expect(page.locator("#summary")).to_contain_text("200 kB2.0\N{MULTIPLICATION SIGN} less")
    assert export_table(page, "c1-precision")[0] == {
        "k": "1",
        "Precision": "0.89",
        "Change": "-0.01",
    }
    expect(page.locator("[data-figure=confusion]")).to_have_count(0)
    expected_files = ["predict.py", "model.pt2", "model.json", "model.safetensors"]
    expect(page.locator("#usage a")).to_have_text(expected_files)
    script_url = page.get_by_role("link", name="predict.py").get_attribute("href")
    assert (directory / script_url).read_text() == "# the script"

    page.get_by_role("link", name="Overview").click()
    page.locator("#model-c2 a").click()
    expect(page.locator("#summary")).to_contain_text("the pretrained model timm:small")
    expect(page.locator("#c2-layers-table .badge")).to_have_count(0)

    page.get_by_role("link", name="Data").click()
    expect(page.locator(".tile b")).to_have_text(["3", "123", "21", "22"])
    expect(page.locator(".tiles")).to_contain_text("32 high, 48 wide")


def test_cli_shows_multilabel_pretrained_and_seed_results(multilabel_result, capsys):
    print_report(multilabel_result[0])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "c2 is the pretrained model timm:small." in lines
    assert "c1 89.00% 50.00%" in lines
    assert "slim 2 90.00% ± 0.40 80.00%" in lines
    assert lines[1].endswith("400 kB")
