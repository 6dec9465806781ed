"""End to end, on `netlathe serve` with its embedded worker and real training."""

import io
import json
import re
import subprocess
import sys
from zipfile import ZipFile

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from sklearn.datasets import load_digits

from support.processes import Api
from tests.dashboard.browser import (
    click_and_wait_for_load,
    click_point,
    download_file,
    locate_frontier_points,
)

LABELS = ["<script>", "=1+1", "two"]


@pytest.fixture
def url(tmp_path):
    with Api(tmp_path / "home") as server:
        yield server.url


def encode_png(pixels):
    file = io.BytesIO()
    Image.fromarray((pixels * 15).astype(np.uint8)).resize((16, 16)).save(file, "PNG")
    return file.getvalue()


@pytest.fixture
def inputs(tmp_path):
    """A zipped model, a zip of digits 0 to 2 with one corrupt file, and some of its images."""
    from support.tiny_models import create_tiny_job

    digits = load_digits(n_class=len(LABELS))
    with ZipFile(tmp_path / "digits.zip", "w") as archive:
        for index, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
            archive.writestr(f"{LABELS[label]}/{index}.png", encode_png(pixels))
        archive.writestr("two/corrupt.png", "not an image")
    (tmp_path / "image.png").write_bytes(encode_png(digits.images[1]))
    for index in range(60):
        file = tmp_path / f"digit-{index}-{digits.target[index]}.png"
        file.write_bytes(encode_png(digits.images[index]))
    create_tiny_job(tmp_path)
    with ZipFile(tmp_path / "tiny.zip", "w") as archive:
        for file in (tmp_path / "tiny").iterdir():
            archive.write(file, file.name)
    return tmp_path


def test_uploaded_zip_gives_a_downloadable_model_that_runs(page, inputs):
    click_and_wait_for_load(page, page.get_by_role("link", name="New job"))
    page.get_by_label("Upload a model").set_input_files(inputs / "tiny.zip")
    inspection = page.locator("#inspection")
    page.get_by_label("Upload a dataset").set_input_files(inputs / "image.png")
    expect(inspection.locator(".notice.error")).to_be_visible()
    page.get_by_label("Upload a dataset").set_input_files(inputs / "digits.zip")
    expect(inspection.locator("#classes-table tbody th")).to_have_text(LABELS)
    expect(inspection.locator("#skipped-files-table")).to_contain_text("two/corrupt.png")
    expect(inspection.locator("img").first).to_have_js_property("naturalWidth", 16)

    page.get_by_label("Candidates").fill("2")
    page.get_by_text("More options", exact=True).click()
    page.get_by_label("Maximum epochs").fill("10")  # so that training does not depend on timing
    page.get_by_label("DisturbLabel rate").fill("0")
    page.get_by_label("Volterra convolution").select_option("off")
    click_and_wait_for_load(page, page.get_by_role("button", name="Start job"))
    expect(page.get_by_role("heading", level=1)).to_have_text("tiny.zip on digits.zip")
    page.evaluate("window.neverReloaded = true")
    expect(page.locator("#state")).to_have_text(re.compile("succeeded|failed"))
    expect(page.locator("#state")).to_have_text("succeeded")
    model_count = page.locator("#models tbody tr").count()
    expect(locate_frontier_points(page)).to_have_count(model_count)
    assert model_count >= 3 and page.evaluate("window.neverReloaded")
    expect(page.locator("[data-figure=curves] .legendtext")).to_contain_text(["baseline", "c1"])

    click_point(page, locate_frontier_points(page).last)
    page.wait_for_url(re.compile(r"/models/[\w-]+$"))
    name = page.url.rpartition("/")[2]
    page.get_by_label("Choose an image").set_input_files(inputs / "image.png")
    top_label = page.locator(".top-predictions span").first.inner_text()
    page.get_by_label("Choose an image").set_input_files(inputs / "tiny.zip")
    expect(page.locator("#try-image .notice.error")).to_contain_text("give a JPEG, PNG")

    download_file(page, page.get_by_role("link", name="Download")).rename(inputs / f"{name}.onnx")
    download_file(page, page.get_by_role("link", name="predict.py")).rename(inputs / "predict.py")
    command = [sys.executable, *page.locator("#run-model").inner_text().split()[1:]]
    image_paths = sorted(inputs.glob("digit-*.png"))
    lines = subprocess.check_output([*command, *image_paths], cwd=inputs).splitlines()
    first_label, *predicted_labels = (
        label for line in lines for label in json.loads(line)["labels"]
    )
    assert first_label == top_label
    # Timings decide which model this is, so no single image's label is certain.
    expected_labels = [LABELS[int(file.stem[-1])] for file in image_paths]
    assert np.mean(np.array(predicted_labels) == expected_labels) > 0.7
