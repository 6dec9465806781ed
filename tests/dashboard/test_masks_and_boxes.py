"""Segmentation and detection through the HTTP API, on a server with an embedded worker."""

import io
import json
import shutil
from types import SimpleNamespace

import httpx
import numpy as np
import onnxruntime
import pytest
from PIL import Image
from playwright.sync_api import expect

from netlathe.report import Report
from netlathe_service.cli.reports import print_report
from netlathe_service.schemas import ACTIVE_STATES
from support.processes import ADMIN_KEY, Api, wait_until
from tests.dashboard.browser import download_file, export_table
from tests.shape_datasets import (
    SHAPE_IMAGE_SIZE,
    SHAPE_NAMES,
    generate_shape_images,
    write_box_dataset,
    write_mask_dataset,
)

SPLITS = {"train": range(70), "val": range(70, 85), "test": range(85, 100)}
SAMPLES = list(generate_shape_images(100))
TEST_SAMPLES = [SAMPLES[index] for index in SPLITS["test"]]
SQUARE = "<i>方形"  # the squares' label


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with Api(tmp_path_factory.mktemp("home")) as server:
        yield server.url


@pytest.fixture(scope="module")
def api(url):
    headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
    hooks = {"response": [httpx.Response.raise_for_status]}
    with httpx.Client(
        base_url=f"{url}/api/v1", headers=headers, event_hooks=hooks, timeout=120
    ) as api:
        yield api


def wait_for_success(api, collection, submission):
    def get_ended_view():
        view = api.get(f"{collection}/{submission.json()['id']}").json()
        return view["state"] not in ACTIVE_STATES and view

    view = wait_until(get_ended_view, timeout_seconds=600)
    assert view["state"] == "succeeded", view["error"]
    return view


@pytest.fixture(scope="module", params=["segmentation", "detection"])
def job(request, api, tmp_path_factory):
    from support.tiny_models import create_tiny_job

    directory = tmp_path_factory.mktemp("inputs")
    has_masks = request.param == "segmentation"
    fields = create_tiny_job(directory)
    write_dataset = write_mask_dataset if has_masks else write_box_dataset
    dataset_directory = write_dataset(directory / "set", 100)
    name = SQUARE if has_masks else SQUARE.replace("<", "&lt;")
    for file in [*dataset_directory.glob("classes.txt"), *dataset_directory.rglob("*.xml")]:
        file.write_text(file.read_text().replace("square", name), encoding="utf-8")
    for split, indices in SPLITS.items():
        (dataset_directory / f"{split}.txt").write_text("\n".join(map(str, indices)))
    for field, input_directory in (("model", directory / "tiny"), ("dataset", dataset_directory)):
        shutil.make_archive(input_directory, "zip", input_directory)
        upload = api.post("uploads", content=input_directory.with_suffix(".zip").read_bytes())
        fields[field] = upload.json()["reference"]
    fields |= {"image_size": SHAPE_IMAGE_SIZE, "operations": ["narrow"]}
    fields["budget"]["candidates"] = 1
    fields["training"]["max_epochs"] = 12
    path = f"jobs/{wait_for_success(api, 'jobs', api.post('jobs', json=fields))['id']}"
    report = Report.model_validate(api.get(f"{path}/report").json())
    assert report.data.task == request.param
    return SimpleNamespace(path=path, report=report, has_masks=has_masks)


def run_onnx_model(api, job, model, images):
    session = onnxruntime.InferenceSession(api.get(f"{job.path}/files/{model.onnx}").content)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["labels"]) == job.report.labels
    preprocessing = json.loads(metadata["preprocessing"])
    batch = (np.stack(images) / 255 - preprocessing["mean"]) / preprocessing["std"]
    return session.run(None, {"images": batch.transpose(0, 3, 1, 2).astype(np.float32)})


def compute_class_ious(logits):
    predicted, ground_truth = logits.argmax(1), np.stack([mask for _, mask, _ in TEST_SAMPLES])
    return [
        ((predicted == k) & (ground_truth == k)).sum()
        / ((predicted == k) | (ground_truth == k)).sum()
        for k in range(3)
    ]


def compute_box_iou(a, b):
    intersection = np.prod((np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0))
    return intersection / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - intersection)


def compute_average_precision(boxes, scores, labels, label, shape_name):
    """Return the 101-point AP at an IoU of 0.5. No two ground-truth boxes overlap."""
    unmatched_boxes = [
        [np.array(box) for name, *box in ground_truth if name == shape_name]
        for _, _, ground_truth in TEST_SAMPLES
    ]
    box_count = sum(map(len, unmatched_boxes))
    hits = []
    indices = zip(*np.nonzero((labels == label) & (scores > 0)), strict=True)
    for image_index, row in sorted(indices, key=lambda index: -scores[index]):
        remaining_boxes = [
            box
            for box in unmatched_boxes[image_index]
            if compute_box_iou(box, boxes[image_index, row]) < 0.5
        ]
        hits.append(len(remaining_boxes) < len(unmatched_boxes[image_index]))
        unmatched_boxes[image_index] = remaining_boxes
    recall, precision = np.cumsum(hits) / box_count, np.cumsum(hits) / np.arange(1, len(hits) + 1)
    return np.mean([precision[recall >= level].max(initial=0) for level in np.linspace(0, 1, 101)])


def test_reported_scores_match_the_downloaded_models(api, job):
    report = job.report
    assert report.candidates and report.baseline.test_score > 0.5
    for model in report.models:
        results = run_onnx_model(api, job, model, [image for image, _, _ in TEST_SAMPLES])
        if job.has_masks:
            scores = compute_class_ious(*results)
        else:
            shape_names = [{SQUARE: "square"}.get(label, label) for label in report.labels]
            assert sorted(shape_names) == SHAPE_NAMES
            scores = [
                compute_average_precision(*results, label, name)
                for label, name in enumerate(shape_names)
            ]
        assert model.test_detail.scores == pytest.approx(scores, abs=0.01)
        assert model.test_score == pytest.approx(np.mean(scores), abs=0.01)


def test_prediction_matches_the_downloaded_model_and_has_an_overlay(api, job):
    image = TEST_SAMPLES[0][0]
    file = io.BytesIO()
    image.save(file, "PNG")
    submission = api.post(f"{job.path}/models/baseline/predictions", content=file.getvalue())
    inference_request = wait_for_success(api, "errands", submission)
    prediction = inference_request["prediction"]
    labels = job.report.labels

    def fetch_image(field):
        return Image.open(
            io.BytesIO(
                api.get(f"errands/{inference_request['id']}/files/{prediction[field]}").content
            )
        )

    results = [result[0] for result in run_onnx_model(api, job, job.report.baseline, [image])]
    assert fetch_image("drawn").size == (384, 384)
    if job.has_masks:
        mask = np.asarray(fetch_image("mask"))
        assert (mask == results[0].argmax(0)).mean() > 0.99  # except for ties
        assert dict(prediction["shares"]) == {
            labels[k]: (mask == k).mean() for k in np.unique(mask)
        }
    else:
        boxes, scores, label_indices = (result[results[1] > 0.5] for result in results)
        assert [box["label"] for box in prediction["boxes"]] == [
            labels[index] for index in label_indices
        ]
        assert [box["score"] for box in prediction["boxes"]] == pytest.approx(scores, abs=1e-4)
        corners = [value for box in prediction["boxes"] for value in box["box"]]
        assert corners == pytest.approx(boxes.ravel(), abs=0.06)


def test_cli_prints_per_class_scores(job, capsys):
    print_report(job.report)
    lines = capsys.readouterr().out.splitlines()
    score = job.report.baseline.test_detail.scores[job.report.labels.index(SQUARE)]
    assert [SQUARE, f"{score:.2%}"] in [line.split()[:2] for line in lines]
    assert any(f"baseline test {'IoU' if job.has_masks else 'AP50'}" in line for line in lines)


def test_pages_show_masks_and_boxes(job, page, tmp_path):
    model, column = job.report.candidates[0], "IoU" if job.has_masks else "AP50"

    def assert_candidate_page():
        expect(page.locator("#summary")).to_contain_text(f"Test m{column}")
        expect(page.locator("#examples figcaption")).to_have_text(["ground truth", model.name] * 4)
        for image in page.locator("#examples img").all():
            expect(image).to_have_js_property("naturalWidth", 384)
        expect(page.locator("#examples .legend")).to_contain_text(SQUARE)
        rows = export_table(page, f"{model.name}-classes")
        assert [float(row[column]) for row in rows] == model.test_detail.scores
        expect(page.locator("main i, [data-figure=confusion]")).to_have_count(0)

    page.goto(f"/{job.path}/models/{model.name}")
    assert_candidate_page()
    TEST_SAMPLES[0][0].resize((600, 400)).save(tmp_path / "wide.png")
    page.get_by_label("Choose an image").set_input_files(tmp_path / "wide.png")
    expect(page.locator(".inference-result img")).to_have_js_property("naturalWidth", 600)
    download_file(page, page.get_by_role("link", name="Report")).rename(tmp_path / "report.html")

    page.goto(f"/new?like={job.path.partition('/')[2]}")
    expect(page.locator("#inspection .legend")).to_contain_text(SQUARE)
    expect(page.locator("#inspection img").first).to_have_js_property("naturalWidth", 384)

    page.goto(f"{(tmp_path / 'report.html').as_uri()}#/models/{model.name}")
    assert_candidate_page()
