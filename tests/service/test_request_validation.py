import gzip
import hashlib
import json
import re
from base64 import b64encode

import httpx
import pytest

from netlathe.errors import InputError
from netlathe_service import Client
from netlathe_service.clients.local import LocalClient
from support.fake_worker import JOB, run_ready_steps
from support.processes import ADMIN_KEY, serve_in_thread
from tests.service.conftest import open_backend

CONTENT = b"0123456789"


@pytest.fixture(scope="module")
def live_server(tmp_path_factory):
    backend = open_backend(tmp_path_factory.mktemp("home"))
    with serve_in_thread(backend) as url:
        yield backend, url
    backend.db.close()


@pytest.fixture(scope="module")
def http(live_server):
    headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
    with httpx.Client(base_url=f"{live_server[1]}/api/v1", headers=headers) as client:
        yield client


@pytest.fixture(scope="module")
def prediction_path(live_server, http):
    job_id = http.post("jobs", json=JOB).json()["id"]
    run_ready_steps(live_server[0])
    return f"jobs/{job_id}/models/baseline/predictions"


def encode_digest(algorithm, content=CONTENT):
    return b64encode(hashlib.new(algorithm, content).digest()).decode()


def build_digest_headers(content):
    sha256, sha512, md5 = (encode_digest(name, content) for name in ("sha256", "sha512", "md5"))
    return [
        {"Content-Digest": f"sha-256=:{sha256}:"},
        {"Content-Digest": f"crc32c=:AAAAAA==:, sha-512=:{sha512}:"},
        {"Repr-Digest": f"sha-256=:{sha256}:"},
        {"Digest": f"SHA-256={sha256}"},
        {"Content-MD5": md5},
    ]


def get_rejected_fields(response):
    assert response.status_code == 422, (response.url, response.text)
    return [entry["field"] for entry in response.json()["error"]["fields"]]


def test_every_route_rejects_an_unknown_query_parameter(live_server, http):
    url = live_server[1]
    paths = http.get(f"{url}/openapi.json").json()["paths"]
    routes = [(method, re.sub(r"{\w+}", "x", path)) for path in paths for method in paths[path]]
    assert len(routes) > 30
    for method, path in routes:
        assert get_rejected_fields(http.request(method, f"{url}{path}?stat=failed")) == ["stat"]


@pytest.mark.parametrize(
    "path, field",
    [
        ("batches?owner=ada", "owner"),
        ("jobs?owner=ada&owner=bob", "owner"),
        ("jobs?limit=1&limit=2", "limit"),
        ("jobs?batch=", "batch"),
        ("jobs?state[]=failed", "state[]"),
    ],
)
def test_filters_that_would_be_ignored_are_rejected(http, path, field):
    assert get_rejected_fields(http.get(path)) == [field]


def test_state_may_repeat(http):
    assert http.get("jobs?state=failed&state=cancelled&limit=5").json()["items"] == []


def test_clients_reject_unknown_and_empty_filters(live_server):
    with Client(live_server[1], ADMIN_KEY) as http_client:
        for client in (http_client, LocalClient(live_server[0])):
            for filters in ({"stat": "failed"}, {"batch": ""}, {"state": ""}):
                with pytest.raises(InputError):
                    list(client.jobs(**filters))


def test_every_json_request_object_forbids_unknown_fields(live_server, http):
    document = http.get(f"{live_server[1]}/openapi.json").json()
    schemas, visited = document["components"]["schemas"], set()
    pending = [op.get("requestBody") for item in document["paths"].values() for op in item.values()]
    while pending:
        names = set(re.findall(r'schemas/([\w-]+)"', json.dumps(pending.pop()))) - visited
        visited |= names
        pending += [schemas[name] for name in names]
    objects = {name for name in visited if "properties" in schemas[name]}
    assert len(objects) > 10
    assert {n for n in objects if schemas[n].get("additionalProperties") is not False} == set()


def test_ignored_body_content_is_rejected(http):
    headers = {"Content-Type": "application/json"}
    body = '{"owner": "ada", "admin": false, "admin": true}'
    assert get_rejected_fields(http.post("keys", content=body, headers=headers)) == ["admin"]
    form = {"files": {"file": CONTENT}, "data": {"name": "x"}}
    assert get_rejected_fields(http.post("uploads", **form)) == ["name"]
    cancel_path = f"jobs/{http.post('jobs', json=JOB).json()['id']}/cancel"
    assert http.post(cancel_path, json={"only_if": "queued"}).status_code == 422
    assert http.post(cancel_path, json={}).json()["state"] == "cancelled"
    http.delete(cancel_path.removesuffix("/cancel"))


@pytest.mark.parametrize(
    "headers",
    [
        {"Content-Range": "bytes 10-19/20"},
        {"Content-Range": "bytes 0-9/20"},
        {"Upload-Offset": "10"},
        {"Content-Encoding": "gzip"},
        {"Content-Digest": "crc32c=:AAAAAA==:"},
        {"Content-Digest": "sha-256=:not base64:"},
        *build_digest_headers(b"other content"),
    ],
)
def test_partial_encoded_or_corrupt_files_are_not_stored(http, prediction_path, headers):
    [header] = headers
    content = gzip.compress(CONTENT) if header == "Content-Encoding" else b"rejected content"
    for path in ("uploads", prediction_path):
        for options in (
            {"content": content, "headers": headers},
            {"files": {"file": content}, "headers": headers},
            {"files": {"file": ("a.zip", content, "application/zip", headers)}},
        ):
            response = http.post(path, **options)
            assert response.status_code == 422 and header in response.json()["error"]["message"]
    assert http.get(f"uploads/{hashlib.sha256(content).hexdigest()}").status_code == 404


@pytest.mark.parametrize("headers", build_digest_headers(CONTENT))
def test_matching_digests_are_accepted(http, headers):
    for options in (
        {"content": iter([CONTENT[:4], CONTENT[4:]]), "headers": headers},
        {"files": {"file": ("a.zip", CONTENT, "application/zip", headers)}},
    ):
        assert http.post("uploads", **options).json()["id"] == hashlib.sha256(CONTENT).hexdigest()


def test_a_digest_covers_the_whole_form_or_json_body(http):
    for path, options in (
        ("uploads", {"files": {"file": CONTENT}}),
        ("keys", {"json": {"owner": "a"}}),
    ):
        for is_correct, status in ((False, 422), (True, 201)):
            request = http.build_request("POST", path, **options)
            request.headers.update(build_digest_headers(request.read() if is_correct else b"")[0])
            assert http.send(request).status_code == status
