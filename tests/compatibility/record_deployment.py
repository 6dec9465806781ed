"""Run jobs on synthetic images, and record what is stored and served.

generate_fixture.py runs this against release 0.1.0, so every import here is that release's.
"""

import json  # noqa: I001
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np
import torch
from PIL import Image
from torch import nn

import netlathe
from netlathe.data.preprocessing import Preprocessing
from netlathe.graph.capture import capture
from netlathe.models.bundle import Bundle, save_bundle
from netlathe_service import Client
from netlathe_service.backend import Backend
from netlathe_service.cli.servers import make_worker
from netlathe_service.dashboard import assets
from netlathe_service.settings import Settings
from netlathe_service.store import workers
from tests.service.processes import KEY, Postgres, find_program, serving
from tests.tiny import Wired, unit

IMAGE_SIZE = 8
LABELS = ["red", "grün", "blue"]
EDITS = {
    "pruned": [{"op": "narrow", "layer": "stem.0", "channels": 4}],
    "grouped": [{"op": "split", "layer": "branch.0", "groups": 2}],
    "inverted": [{"op": "invert", "layer": "branch.0", "expansion": 1}],
    "quadratic": [{"op": "volterra", "layer": "stem.0"}],
    "int8": [{"op": "quantize"}],
}
JOB_FIELDS = {
    "image_size": IMAGE_SIZE,
    "budget": {"minutes": 5},
    "goal": {"max_accuracy_drop": 0.05, "min_recall": {"red": 0.5}},
    "training": {"max_epochs": 2, "disturb_label": 0.0, "volterra": False, "stretch_split": False},
    "plans": [{"name": name, "edits": edits} for name, edits in EDITS.items()],
}


def forward_residual(module, images):
    features = module.stem(images)
    return module.head((features + module.branch(features)).mean((2, 3)))


def write_inputs(directory):
    random = np.random.default_rng(0)
    for channel, label in enumerate(LABELS):
        class_directory = directory / "images" / label
        class_directory.mkdir(parents=True)
        for index in range(20):
            pixels = random.integers(0, 128, (IMAGE_SIZE, IMAGE_SIZE, 3), dtype=np.uint8)
            pixels[..., channel] += 64
            Image.fromarray(pixels).save(class_directory / f"{index}.png")
    torch.manual_seed(0)
    layers = {"stem": unit(3, 8), "branch": unit(8, 8), "head": nn.Linear(8, 2)}
    network = capture(Wired(forward_residual, **layers).eval(), (3, IMAGE_SIZE, IMAGE_SIZE))
    bundle = Bundle(network, ["a", "b"], Preprocessing().at_size(IMAGE_SIZE))
    save_bundle(bundle, directory / "model")


def run_steps(worker, max_count=100):
    for _ in range(max_count):
        if not worker._run_next_step(worker.slots[0]):
            return


def run_jobs(client, http, worker, input_directory):
    """Leave a job in every state. Return the first request, and the ids by role."""
    request = JOB_FIELDS | {
        "model": client.upload(input_directory / "model"),
        "dataset": client.upload(input_directory / "images"),
    }
    short_request = request | {"plans": request["plans"][:1]}
    request |= {"name": "Größe <8>", "priority": 3}
    ids = {"succeeded": client.submit(**request, idempotency_key="first-job").id}
    invalid_request = short_request | {"dataset": request["model"]}
    batch = client.submit_batch([invalid_request], "nightly", idempotency_key="first-batch")
    ids |= {"batch": batch.id, "failed": batch.jobs[0]}
    run_steps(worker)
    ids["inspection"] = http.post("inspections", json=short_request).json()["id"]
    image = (input_directory / "images/red/0.png").read_bytes()
    route = f"jobs/{ids['succeeded']}/models/baseline/predictions"
    ids["prediction"] = http.post(route, files={"file": image}).json()["id"]
    run_steps(worker)
    ids["cancelled"] = client.submit(**short_request).id
    run_steps(worker, max_count=3)
    client.cancel(ids["cancelled"])
    ids["queued"] = client.submit(**short_request).id
    for state in ("succeeded", "failed", "cancelled", "queued"):
        assert client.job(ids[state]).state == state, client.job(ids[state])
    return request, ids


def record_responses(http, ids):
    routes = ["jobs", "uploads", "batches", f"jobs/{ids['succeeded']}/report"]
    routes += [f"errands/{ids[kind]}" for kind in ("inspection", "prediction")]
    for state in ("succeeded", "failed", "cancelled", "queued"):
        parts = ("", "/steps", "/events", "/curves", "/findings", "/models")
        routes += [f"jobs/{ids[state]}{part}" for part in parts]
    return {route: http.get(route).raise_for_status().json() for route in routes}


def record_bundle_outputs(result_directory):
    images = torch.randn(2, 3, IMAGE_SIZE, IMAGE_SIZE, generator=torch.Generator().manual_seed(0))
    names = ["baseline", *EDITS]
    logits = {name: netlathe.load(result_directory / name)(images).tolist() for name in names}
    return {"images": images.tolist(), "logits": logits}


def record_deployment(directory, input_directory, database_url=None):
    home = directory / "home"
    backend = Backend(Settings(home=home, database_url=database_url, api_key=KEY))
    worker = make_worker(backend, 1)
    worker.name = "worker-0"  # by default, this host's name
    with serving(backend) as url, Client(url, KEY) as admin_client:
        api_key, revoked_key = admin_client.create_key("ada"), admin_client.create_key("bob")
        admin_client.revoke_key(revoked_key.id)
        headers = {"Authorization": f"Bearer {api_key.key}"}
        with httpx.Client(base_url=f"{url}/api/v1", headers=headers) as http:
            request, ids = run_jobs(Client(url, api_key.key), http, worker, input_directory)
            responses = record_responses(http, ids)
    worker._child(worker.slots[0]).kill()
    workers.beat(backend.db, worker.name, ["cpu"], ["cpu"], 0)
    backend.db.close()

    [page] = home.glob("storage/jobs/*/finalise/1/report.html")
    # Plotly's script alone is several times the size of everything else.
    page.write_bytes(page.read_bytes().replace(assets.files()[assets.PLOTLY], b"/* plotly.js */"))
    expected = {
        "api_key": api_key.key,
        "revoked_key": revoked_key.key,
        "request": request,
        "ids": ids,
        "responses": responses,
        "bundle_outputs": record_bundle_outputs(page.parent),
    }
    (directory / "expected.json").write_text(json.dumps(expected))


def main(output_directory):
    assert Path(netlathe.__file__).is_relative_to(Path.cwd()), "run generate_fixture.py instead"
    with TemporaryDirectory() as input_directory, Postgres() as postgres:
        write_inputs(Path(input_directory))
        record_deployment(output_directory / "sqlite", Path(input_directory))
        url = postgres.new_database()
        record_deployment(output_directory / "postgres", Path(input_directory), url)
        dump_path = output_directory / "postgres/dump.sql"
        subprocess.run([find_program("pg_dump"), "--no-owner", "-f", dump_path, url], check=True)
    shutil.rmtree(output_directory / "postgres/home/cache")  # a worker's, and so not in a backup


if __name__ == "__main__":
    main(Path(sys.argv[1]))
