from netlathe_service.cli.servers import make_worker
from netlathe_service.orchestration.backend import Backend
from netlathe_service.schemas import JobRequest
from netlathe_service.settings import Settings
from netlathe_service.store import leases
from netlathe_service.store.keys import ADMIN
from netlathe_worker import workspace
from support.fake_worker import claim_step
from support.processes import wait_until


def test_unread_reply_of_dead_child_is_discarded(tmp_path):
    backend = Backend(Settings(home=tmp_path), private_queue="private")
    backend.submit_request(ADMIN, JobRequest(model="missing", dataset="missing"))
    lease = claim_step(backend, queues=["private"])
    worker = make_worker(backend, 1)
    [slot] = worker.slots
    first_child = worker._get_live_child(slot)
    first_child.send_line(
        workspace.stage_request(
            backend, lease, leases.start_attempt(backend.db, lease)
        ).model_dump_json()
    )
    wait_until(lambda: not first_child._replies.empty(), "a reply")
    first_child.kill()
    second_child = worker._get_live_child(slot)
    second_child.kill()
    assert second_child is not first_child and second_child.receive_reply(0) is None
