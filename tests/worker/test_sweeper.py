from netlathe_service.orchestration.backend import Backend
from netlathe_service.schemas import BatchRequest
from netlathe_service.settings import Settings
from netlathe_service.store import workers
from netlathe_service.store.keys import ADMIN
from netlathe_worker.sweeper import Sweeper
from support.fake_worker import JOB, claim_step


def test_message_count_is_limited_to_idle_slots(tmp_path):
    backend = Backend(Settings(home=tmp_path), private_queue="backlog")
    backend.submit_request(ADMIN, BatchRequest(jobs=[JOB] * 20))
    sweeper = Sweeper(backend, ["backlog"])
    connection = backend.broker.celery.connection()
    connection.default_channel.queue_purge("backlog")
    workers.record_heartbeat(backend.db, "backlog-worker", ["backlog"], ["0", "1", "2", "3"], 60)
    workers.record_heartbeat(backend.db, "cpu-worker", ["cpu"], ["0"], 60)
    claim_step(backend, worker="backlog-worker", queues=["backlog"])
    sweeper.notify_idle_slots()  # one slot is busy, and one is the caller
    assert connection.default_channel.queue_purge("backlog") == 2
    sweeper.run_sweep(idle_slot_count=0)
    assert connection.default_channel.queue_purge("backlog") == 0
