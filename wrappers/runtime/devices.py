"""Choosing the device, the rank, and the threads and decoders to use."""

import ctypes
import functools
import logging
import os
from collections.abc import Collection

import torch
import torch.distributed as dist
from nvidia.dali import backend

from dali_pipes import cores, cuda_libraries
from dali_pipes.errors import OptionError, whole_number


def named_device(device: str | int | torch.device) -> torch.device:
    """The CPU or a GPU, whether or not it exists."""
    if device == "auto":
        if torch.cuda.is_available():
            return torch.device("cuda")
        _say_fallback()
        return torch.device("cpu")
    refusal = OptionError(f"device is {device!r}; use 'auto', 'cpu', 'cuda' or 'cuda:N'.")
    try:
        chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        raise refusal from None
    if chosen.type not in ("cpu", "cuda"):
        raise refusal
    return chosen if chosen.type == "cuda" else torch.device("cpu")


def checked_device(device: str | int | torch.device) -> torch.device:
    """The CPU or a GPU that exists. A GPU's index may be left for `with_index` to choose."""
    chosen = named_device(device)
    if chosen.type == "cuda":
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if (chosen.index or 0) >= count:
            found = f"{count} CUDA GPUs" if count > 1 else f"{count or 'no'} CUDA GPU"
            raise OptionError(
                f"device is {device!r}, but torch finds {found}; check the driver and "
                "CUDA_VISIBLE_DEVICES, or use device='auto' or 'cpu'."
            )
    return chosen


def with_index(device: torch.device) -> torch.device:
    if device.type == "cpu" or device.index is not None:
        return device
    count = torch.cuda.device_count()
    # torch has no public way to ask which GPUs a program has selected or used.
    in_use = [gpu for gpu in range(count) if torch._C._cuda_hasPrimaryContext(gpu)]  # noqa: SLF001
    return torch.device("cuda", gpu_index(torch.cuda.current_device(), count, in_use))


def gpu_index(current: int, count: int, in_use: Collection[int] = ()) -> int:
    """The GPU that the program has selected, or else that of `LOCAL_RANK`.

    GPU 0 is also current where none was selected. It counts as selected if the program uses it,
    and not its local rank's. Launchers that show each process only its own GPU still count
    `LOCAL_RANK` up.
    """
    if current:
        return current
    of_rank = int(os.environ.get("LOCAL_RANK", 0)) % count
    return 0 if 0 in in_use and of_rank not in in_use else of_rank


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


def need_npp() -> None:
    """DALI looks for this library only when the first batch needs it."""
    for library, files in cuda_libraries.missing_files().items():
        if library.name == "NPP" and files:
            raise OptionError(
                f"On a GPU, ElasticTransform needs NVIDIA's NPP, but {files[0]} is missing; "
                f"pip install {library.package}."
            )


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
    if set_threads := getattr(ctypes.CDLL(None), "omp_set_num_threads", None):
        set_threads(1)


def new_stream(device: torch.device) -> torch.cuda.Stream | None:
    """A stream on which a thread's GPU work does not queue up behind training."""
    return torch.cuda.Stream(device) if device.type == "cuda" else None


def use_stream(stream: torch.cuda.Stream | None) -> None:
    """Put all of this thread's GPU work on the stream, with DALI's copies of what it is fed."""
    if stream is not None:
        torch.cuda.set_stream(stream)


def finish_stream(device: torch.device) -> None:
    """Wait for this thread's GPU work."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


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
