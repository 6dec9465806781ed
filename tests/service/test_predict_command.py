"""`netlathe predict` on a detector."""

import json
import subprocess

import pytest
from PIL import Image, ImageColor

from support.processes import NETLATHE_COMMAND
from tests.engine import test_predict_script
from tests.engine.test_predict_script import DETECTOR, LABELS, write_onnx_model

photo = test_predict_script.photo


def test_boxes_are_listed_and_drawn_and_labels_are_escaped(photo, tmp_path):
    write_onnx_model(tmp_path, "detection", DETECTOR)
    box = {"label": LABELS[1], "score": 0.75, "box": [40, 60, 200, 540]}

    def run_predict(*options):
        command = [*NETLATHE_COMMAND, "predict", tmp_path, photo.name, *options]
        return subprocess.check_output(command, cwd=tmp_path, encoding="utf-8")

    [prediction] = json.loads(run_predict("--json", "--min-score", "0.2"))
    assert prediction["boxes"] == [
        box,
        {"label": "dog", "score": 0.25, "box": [240, 300, 400, 600]},
    ]
    assert [name for name, _ in prediction["legend"]] == [f"#1 {LABELS[1]}", "dog"]
    overlay, color = (
        Image.open(tmp_path / prediction["drawn"]),
        ImageColor.getrgb(prediction["legend"][0][1]),
    )
    assert overlay.getpixel((41, 300)) == pytest.approx(color, abs=20)

    lines = [" ".join(line.split()) for line in run_predict().splitlines()]
    assert lines[1] == "a.b.png 猫 [red]\\x1b 75.0% 40 60 200 540"
    assert lines[-2].endswith("#1 猫 [red]\\x1b")
    assert lines[-1] == "Wrote predictions/a.b-2.drawn.jpg"
    assert "(no box)" in run_predict("--min-score", "0.9")
