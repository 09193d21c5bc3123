"""Compiling `kernel.cu` with NVRTC, and launching it, through NVIDIA's `cuda.bindings`.

NVRTC is the compiler library that comes with every CUDA build of torch.
"""

import ctypes
import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from cuda.bindings import driver, nvrtc

from dali_pipes.cache import cache_folder
from dali_pipes.graph.programs.launches import THREADS, Launch

SOURCE = Path(__file__).with_name("kernel.cu")
_OPTIONS = ("--std=c++17", "--fmad=false")
_DIGEST_BYTES = hashlib.sha256().digest_size


class CudaKernel:
    """The kernel, loaded into the calling thread's current CUDA context."""

    def __init__(self, architecture: str) -> None:
        module = _checked(driver.cuModuleLoadData(cached_binary(architecture)))
        self._function = _checked(driver.cuModuleGetFunction(module, b"run_programs"))

    def __call__(self, launch: Launch, stream: int) -> None:
        """Queue one launch. The driver copies the argument before it returns."""
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(launch))
        grid, block, shared_bytes = (launch.blocks, 1, 1), (THREADS, 1, 1), 0
        result = driver.cuLaunchKernel(
            self._function,
            *grid,
            *block,
            shared_bytes,
            driver.CUstream(stream),
            ctypes.addressof(arguments),
            0,
        )
        _checked(result)


def cached_binary(architecture: str) -> bytes:
    """The machine code for an architecture such as `sm_90`, compiled at its first use.

    The driver trusts a binary to be whole, so a cached one starts with its checksum.
    """
    recipe = repr((SOURCE.read_bytes(), _OPTIONS, nvrtc.nvrtcVersion()[1:])).encode()
    name = f"{architecture}-{hashlib.sha256(recipe).hexdigest()[:16]}.cubin"
    path = cache_folder() / "kernels" / name
    with suppress(OSError):
        content = path.read_bytes()
        digest, binary = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if hashlib.sha256(binary).digest() == digest:
            return binary
    binary = compiled(architecture)
    with suppress(OSError):  # without a cache, each process compiles for itself
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(hashlib.sha256(binary).digest() + binary)
        partial.replace(path)
    return binary


def compiled(architecture: str) -> bytes:
    """Compile the kernel now."""
    program = _checked(nvrtc.nvrtcCreateProgram(SOURCE.read_bytes(), b"kernel.cu", 0, [], []))
    try:
        options = [option.encode() for option in (f"--gpu-architecture={architecture}", *_OPTIONS)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            cause = log.rstrip(b"\0").decode(errors="replace").strip()
            raise RuntimeError(f"NVRTC cannot compile for {architecture} ({status.name}): {cause}")
        binary = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, binary))
        return bytes(binary)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(result: tuple[Any, ...]) -> Any:
    """Each call of the bindings gives a status, and then its value if it has one."""
    status = result[0]
    if status.value != 0:
        raise RuntimeError(f"CUDA reports {status.name}")
    return result[-1]
