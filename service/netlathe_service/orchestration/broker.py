"""Notify workers through Celery that steps are ready.

A message identifies no step: it only prompts a worker to claim the next one in SQL. A lost, late or
duplicate message is therefore harmless, and no result backend or late acknowledgment is needed.
"""

import logging
import os

TASK_NAME = "netlathe.run_ready_steps"
CPU_QUEUE, GPU_QUEUE = "cpu", "gpu"
# A notified worker runs steps until none is ready, so more messages than slots are useless.
MAX_MESSAGES = 64
REDIS_OPTIONS = {
    "socket_timeout": 5,
    "socket_connect_timeout": 2,
    "socket_keepalive": True,
    "global_keyprefix": "netlathe:",  # another program may also have a queue named `gpu`
}

logger = logging.getLogger(__name__)


class Broker:
    """The Celery application, on Redis or, if `url` is None, in memory."""

    def __init__(self, url: str | None) -> None:
        from celery import Celery

        # CELERY_ variables, set for another program, would override the configuration below.
        for name in [name for name in os.environ if name.startswith("CELERY_")]:
            del os.environ[name]
        self.celery = Celery("netlathe", set_as_current=False, fixups=[])
        use_tls = url is not None and url.startswith("rediss://")
        self.celery.conf.update(
            broker_url=url or "memory://localhost",
            broker_transport_options=REDIS_OPTIONS if url else {"polling_interval": 0.05},
            broker_use_ssl=use_tls and {"ssl_cert_reqs": "required"},  # kombu's default: no check
            broker_connection_retry_on_startup=True,
            broker_connection_max_retries=None,
            broker_channel_error_retry=True,
            task_ignore_result=True,
            task_default_queue=CPU_QUEUE,
            worker_enable_remote_control=False,
            # A busy worker must not prefetch messages that an idle worker could process.
            worker_disable_prefetch=url is not None,
            worker_prefetch_multiplier=0,
        )

    def notify_workers(self, queue: str, step_count: int = 1) -> None:
        """Send one message per ready step. A failure is only logged: the sweepers resend."""
        try:
            with self.celery.connection_for_write() as connection:
                connection.ensure_connection(max_retries=0)
                for _ in range(min(step_count, MAX_MESSAGES)):
                    self.celery.send_task(
                        TASK_NAME, queue=queue, connection=connection, retry=False
                    )
        except Exception as error:
            logger.warning("The broker cannot be reached: %s", error)

    def check_connection(self) -> None:
        """Raise an exception if the broker is unreachable."""
        with self.celery.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
