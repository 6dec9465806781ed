import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

from netlathe_service.clients.local import LocalClient
from netlathe_service.orchestration.backend import Backend
from netlathe_service.settings import Settings
from support.processes import wait_until
from tests.worker.step_runner import run_steps

PADDING_FILE_COUNT = 20_000  # unpacking them keeps the temporary directory in use for a second


def test_killed_step_leaves_no_copy_of_the_model(
    minimal_job, get_child, system_temporary_directory, tmp_path
):
    archive_path = shutil.make_archive(tmp_path / "model", "zip", minimal_job["model"])
    with zipfile.ZipFile(archive_path, "a") as archive:
        for index in range(PADDING_FILE_COUNT):
            archive.writestr(f"padding/{index}.txt", "")
    backend, child = Backend(Settings(home=tmp_path / "home")), get_child()
    client = LocalClient(backend)
    job_id = client.submit(**minimal_job | {"model": archive_path}).id

    def is_model_unpacked():
        directories = (system_temporary_directory, tmp_path)
        return any(any(directory.rglob("model.safetensors")) for directory in directories)

    with ThreadPoolExecutor() as executor:
        attempt = executor.submit(run_steps, backend, child, max_count=1)
        wait_until(is_model_unpacked, "the model to be unpacked", errors=[FileNotFoundError])
        client.cancel(job_id)
        child.kill()
        attempt.result()
    assert not is_model_unpacked()
