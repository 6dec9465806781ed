"""No feature requires more than the lowest declared versions, which `make test-lowest` installs."""

import subprocess
import sys
from types import SimpleNamespace

from netlathe.graph import capture
from support.tiny_models import IMAGE_SIZE, build_tiny_module

NO_AVIF_SCRIPT = """
import sys
sys.modules["PIL.AvifImagePlugin"] = None
from pathlib import Path
from netlathe.image_io import IMAGE_READ_ERRORS, load_rgb_image
try:
    load_rgb_image(Path(sys.argv[1]), 100)
except IMAGE_READ_ERRORS as error:
    print(error)
"""


def test_capture_needs_no_stack_trace_setting(monkeypatch):
    """torch 2.10 and 2.11 lack `do_not_emit_stack_traces`."""
    monkeypatch.setattr(capture, "fx_config", SimpleNamespace())
    assert (
        "stem.0"
        in capture.capture_network(
            build_tiny_module("grouped"), (3, IMAGE_SIZE, IMAGE_SIZE)
        ).weighted_layers
    )


def test_unreadable_image_is_reported_without_an_avif_plugin(tmp_path):
    """Pillow 11.0 has no AVIF plugin."""
    (tmp_path / "a.png").write_text("not an image")
    command = [sys.executable, "-c", NO_AVIF_SCRIPT, tmp_path / "a.png"]
    assert "cannot identify image file" in subprocess.check_output(command, text=True)
