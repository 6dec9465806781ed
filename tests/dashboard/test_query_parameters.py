"""A page rejects a query parameter that it would otherwise ignore."""

import httpx

from netlathe_service.schemas import JobRequest
from netlathe_service.store.keys import ADMIN
from support.processes import ADMIN_KEY


def test_mistyped_filter_lists_no_job(backend, url):
    backend.submit_request(
        ADMIN, JobRequest(model="timm:resnet18", dataset="sample:digits", name="mine")
    )
    headers = {"Authorization": f"Bearer {ADMIN_KEY}", "Accept": "text/html"}
    with httpx.Client(base_url=url, headers=headers) as client:
        assert "mine" in client.get("/?state=queued&search=").text  # as the search form sends it
        for path, expected in (
            ("/?stat=failed", "stat: unknown query parameter; this page accepts state, search"),
            ("/?state=failed&state=queued", "state: the query parameter is repeated"),
            ("/batches?owner=ada", "owner: unknown query parameter"),
            ("/new?lik=1", "this page accepts like"),
        ):
            response = client.get(path)
            assert response.is_client_error and "mine" not in response.text
            assert expected in response.text
