"""Choosing the device, the rank, and the threads and decoders to use."""

import ctypes
import functools
import logging
import numbers
import os

import torch
import torch.distributed as dist
from nvidia.dali import backend

from dali_pipes import cores
from dali_pipes.errors import OptionError, whole_number


def named_device(device: str | int | torch.device) -> torch.device:
    """The CPU or a GPU, whether or not it exists."""
    if device == "auto":
        if torch.cuda.is_available():
            return torch.device("cuda")
        _say_fallback()
        return torch.device("cpu")
    try:
        chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        chosen = torch.device("meta")
    if chosen.type not in ("cpu", "cuda"):
        raise OptionError(f"device is {device!r}; use 'auto', 'cpu', 'cuda' or 'cuda:N'.")
    return chosen if chosen.type == "cuda" else torch.device("cpu")


def checked_device(device: str | int | torch.device) -> torch.device:
    """The CPU or a GPU that exists. A GPU's index may be left for `with_index` to choose."""
    chosen = named_device(device)
    if chosen.type == "cuda":
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if (chosen.index or 0) >= count:
            raise OptionError(
                f"device is {device!r}, but torch finds {count or 'no'} CUDA GPU"
                f"{'s' * (count > 1)}; check the driver and CUDA_VISIBLE_DEVICES, or use "
                "device='auto' or 'cpu'."
            )
    return chosen


def with_index(device: torch.device) -> torch.device:
    if device.type == "cpu" or device.index is not None:
        return device
    return torch.device("cuda", gpu_index(torch.cuda.current_device(), torch.cuda.device_count()))


def gpu_index(current: int, count: int) -> int:
    """The GPU that the program has selected, or else that of `LOCAL_RANK`.

    Launchers that show each process only its own GPU still count `LOCAL_RANK` up.
    """
    return current or int(os.environ.get("LOCAL_RANK", 0)) % count


def rank_and_world(rank: int | None, world_size: int | None) -> tuple[int, int]:
    joined = dist.is_available() and dist.is_initialized()
    if world_size is None:
        world_size = dist.get_world_size() if joined else 1
    if rank is None:
        rank = dist.get_rank() if joined and world_size != 1 else 0
    rank, world_size = whole_number("rank", rank, 0), whole_number("world_size", world_size)
    if rank >= world_size:
        raise OptionError(f"rank is {rank}, but world_size is {world_size}; ranks count from 0.")
    return rank, world_size


def checked_decoder_load(share: float | None) -> float | None:
    if share is not None and not (isinstance(share, numbers.Real) and 0 <= share <= 1):
        raise OptionError(f"hw_decoder_load is {share!r}; use a number from 0 to 1.")
    return share if share is None else float(share)


def default_threads(device: torch.device) -> int:
    """A GPU's decoder reserves 16 MiB of device memory and of pinned memory for each thread."""
    return min(own_cores(), 16) if device.type == "cuda" else own_cores()


def own_cores() -> int:
    """This process's share of the cores that it may use."""
    return cores.share_of_cores(*_world_and_gpus())


def local_ranks() -> int:
    """How many ranks run on this machine."""
    return cores.local_ranks(*_world_and_gpus())


def prepare_thread(device: torch.device) -> None:
    """The first call on every thread that makes batches.

    A new thread starts on GPU 0, where its first CUDA call would open a context of about half a
    gigabyte. And torch's OpenMP helpers would spin on the cores that DALI needs; OpenMP's own
    setting holds for the calling thread alone, unlike `torch.set_num_threads`.
    """
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.get_num_threads()  # torch sets its default at a thread's first call
    getattr(ctypes.CDLL(None), "omp_set_num_threads", lambda count: None)(1)


def release_memory(device: torch.device) -> None:
    """DALI keeps a closed pipeline's GPU memory in a pool, where torch cannot use it."""
    if device.type == "cuda":
        backend.ReleaseUnusedMemory()


def _world_and_gpus() -> tuple[int, int]:
    """Lightning sets `WORLD_SIZE` before its ranks join."""
    world_size = max(rank_and_world(None, None)[1], int(os.environ.get("WORLD_SIZE") or 1))
    return world_size, torch.cuda.device_count() if world_size > 1 else 0


@functools.cache
def _say_fallback() -> None:
    logging.getLogger("dali_pipes").warning(
        "dali-pipes found no CUDA GPU and runs on the CPU; device='cpu' silences this."
    )
