from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dali_pipes.wrappers.runtime import devices, transfer
from tests.helpers import epoch


class Copies(TorchDispatchMode):
    """Keeps what is copied to another device."""

    def __init__(self):
        super().__init__()
        self.sources = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._to_copy.default:
            self.sources.append(args[0])
        return function(*args, **kwargs or {})


def test_ragged_targets_take_one_copy_a_key(scenes):
    ((_, (objects, masks)),) = epoch(scenes, target_keys=["masks"])
    with Copies() as copies:
        moved, moved_masks = transfer.to_device((objects, masks), torch.device("meta"))
    keys = ["boxes", "labels", "masks"]
    assert len(copies.sources) == len(keys) + 1
    for key, source in zip(keys, copies.sources, strict=False):
        assert torch.equal(source, torch.cat([one[key].flatten() for one in objects]))
        assert [(one[key].shape, one[key].dtype, one[key].is_meta) for one in moved] == [
            (one[key].shape, one[key].dtype, True) for one in objects
        ]
    assert [one["image_id"] for one in moved] == [one["image_id"] for one in objects]
    assert [mask.shape for mask in moved_masks] == [mask.shape for mask in masks]


def test_each_tensor_gets_its_own_part_of_the_copy():
    tensors = [torch.arange(6).view(2, 3).T, torch.zeros(0, 4, dtype=int), torch.tensor(7)]
    torch.testing.assert_close(list(transfer._together(tensors, torch.device("cpu"))), tensors)


@pytest.mark.parametrize(("cores", "threads"), [(96, (96, 16)), (6, (6, 6))])
def test_a_gpu_gets_at_most_16_threads(monkeypatch, cores, threads):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(cores)))
    monkeypatch.setattr("os.cpu_count", lambda: cores)
    assert tuple(devices.default_threads(torch.device(d)) for d in ("cpu", "cuda")) == threads


def test_a_thread_selects_its_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", (selected := []).append)
    with ThreadPoolExecutor(1) as thread:
        list(thread.map(devices.prepare_thread, map(torch.device, ("cpu", "cuda:3"))))
    assert selected == [torch.device("cuda:3")]
