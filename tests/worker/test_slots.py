import pytest

from netlathe.errors import InputError
from netlathe_worker.process import build_child_environment
from netlathe_worker.slots import Slot, list_visible_gpus, partition_slots

CORES = list(range(8))


def test_cpu_slots_share_no_core():
    assert partition_slots(CORES, 4, [], None) == [Slot(tuple(CORES), 4)]
    assert partition_slots(CORES, 4, [], 2) == [Slot((0, 2, 4, 6), 2), Slot((1, 3, 5, 7), 2)]


def test_each_gpu_is_one_slot(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2, 3")
    slots = partition_slots(CORES, 8, list_visible_gpus(), None)
    assert [build_child_environment(slot)["CUDA_VISIBLE_DEVICES"] for slot in slots] == ["2", "3"]


@pytest.mark.parametrize("gpus, count", [([], 9), (["0"], 2)])
def test_slot_count_above_the_hardware_is_rejected(gpus, count):
    with pytest.raises(InputError, match="--slots"):
        partition_slots(CORES, 8, gpus, count)
