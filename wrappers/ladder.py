"""The paths by which a GPU loader can make its batches, and stepping down from one that fails."""

import gc
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dali_pipes.errors import (
    STEP_DOWN,
    DaliPipesError,
    DaliPipesWarning,
    OptionError,
    StoreError,
    one_of,
    warn,
)
from dali_pipes.graph.pipeline import CompiledPipeline
from dali_pipes.wrappers.config import Hardware

VARIABLE = "DALI_PIPES_GPU_PATH"
#: From the fastest to the safest, each with what it costs beyond the one before.
PATHS = {
    "kernel": "",
    "operators": "DALI's operators do the kernel's work, and heavy recipes need hundreds of them",
    "whole-images": "whole images are decoded in place of crops, which takes more time and memory",
    "cpu": "the CPU decodes and transforms, and each batch is uploaded, so the cores set the pace",
}
#: As torch, CUDA's runtime and driver, and DALI's allocator word them.
_OUT_OF_MEMORY = re.compile(
    r"out.of.memory|ErrorMemoryAllocation|CUDA allocation failed|allocate \d+ bytes on device", re.I
)
_RUINED_CONTEXT = re.compile(
    r"illegal.?(memory|address|instruction)|misaligned.?address|launch.?fail(ed|ure)"
    r"|device-side assert|ERROR_ASSERT",
    re.I,
)


class GpuFault(Exception):
    """A path raised, or failed its check. The loader handles it, so no user sees one."""

    def __init__(self, error: Exception) -> None:
        super().__init__(" ".join(str(error).split()) or type(error).__name__)
        self.error = error


class OutOfGpuMemoryError(DaliPipesError, torch.OutOfMemoryError):
    """The GPU has no room for a batch.

    It is a `torch.OutOfMemoryError` with torch's opening words, so batch size finders know it.
    """


def first_path() -> str:
    """The highest path that a new loader may take."""
    return one_of(VARIABLE, os.environ.get(VARIABLE) or "kernel", PATHS)


def path_taken(hardware: Hardware, pipeline: CompiledPipeline) -> str:
    """Which of `PATHS` makes the batches. Only heavy recipes need the kernel."""
    if not hardware.on_gpu:
        return "cpu"
    if hardware.gpu_path == "kernel" and not pipeline.kernel_stages:
        return "operators"
    return hardware.gpu_path


def is_out_of_memory(error: BaseException) -> bool:
    return bool(_OUT_OF_MEMORY.search(str(error)))


@contextmanager
def gpu_work(hardware: Hardware) -> Iterator[None]:
    """Around work for which a lower path may be the cure. Bad data and options are not."""
    try:
        yield
    except (OptionError, StoreError, DaliPipesWarning):
        raise
    except Exception as error:
        if not hardware.on_gpu:
            raise
        raise GpuFault(error) from error


def ruined_context(
    hardware: Hardware, pipeline: CompiledPipeline, error: BaseException
) -> DaliPipesError | None:
    """The error to raise in place of one after which this process cannot use the GPU.

    It is logged at once too, because DALI may abort the process when it is closed.
    """
    is_users = isinstance(error, OptionError | StoreError)  # whose text quotes any file's name
    if is_users or not (hardware.on_gpu and _RUINED_CONTEXT.search(str(error))):
        return None
    message = (
        "A CUDA error has left this process unable to use the GPU. The loader met it on its path "
        f"{path_taken(hardware, pipeline)!r}, but any earlier kernel may be the cause."
    )
    if lower := lower_path(hardware, pipeline):
        message += f" If the loader caused it, restart with {VARIABLE}={lower}."
    logging.getLogger("dali_pipes").error(message)
    explained = DaliPipesError(f"{message}\n{error}")
    explained.__cause__ = error
    return explained


def step_down_warning(failed: str, path: str, cause: str) -> str:
    return (
        f"{STEP_DOWN} from the GPU path {failed!r} to {path!r}. The cause: {cause:.500}. The "
        f"cost: {PATHS[path]}. No sample is lost. {VARIABLE}={path} starts there, and "
        "`dali-pipes doctor` looks for a cure."
    )


def free_torchs_cache() -> None:
    """DALI cannot use the blocks that torch keeps for later, so it may run out while they idle."""
    warn(
        "The loader ran out of GPU memory, so it empties torch's cache and makes the batch again. "
        "If this is frequent, lower batch_size or prefetch."
    )
    gc.collect()  # the failed batch's tensors hang on the error's traceback
    torch.cuda.empty_cache()


def out_of_memory(cause: str) -> OutOfGpuMemoryError:
    """The error for a batch that has run out of memory twice."""
    return OutOfGpuMemoryError(
        "CUDA out of memory. The loader cannot make a batch, even with torch's cache emptied. "
        "Lower batch_size, prefetch or num_threads, convert with short_side, or decode on the CPU "
        f"with {VARIABLE}=cpu.\n{cause}"
    )


def lower_path(hardware: Hardware, pipeline: CompiledPipeline) -> str | None:
    """The next one down that differs from the one that runs, or None below the lowest."""
    path = path_taken(hardware, pipeline)
    if path == "kernel":
        return "operators"
    if path == "cpu":
        return None
    decodes_regions = pipeline.region or any(raster.region for raster in pipeline.rasters.values())
    return "whole-images" if decodes_regions else "cpu"
