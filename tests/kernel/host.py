"""Building `kernel.cu` for the host, and launching it there with the arguments that a GPU gets."""

import ctypes
import functools
import struct
import subprocess
import tempfile
from pathlib import Path

from dali_pipes.graph.programs import launches

KERNEL = Path(launches.__file__).with_name("kernel.cu")


def build(source, out, *flags, kernel=KERNEL):
    command = ["g++", "-std=c++17", "-pthread", "-ffp-contract=off", f'-DKERNEL="{kernel}"']
    subprocess.run([*command, *flags, Path(__file__).with_name(source), "-o", out], check=True)
    return out


@functools.cache
def library():
    with tempfile.TemporaryDirectory() as folder:
        return ctypes.CDLL(build("host.cpp", f"{folder}/host.so", "-O2", "-shared", "-fPIC"))


def launcher(device, threads=2):
    """In place of `kernel.launcher`. The kernel takes any number of threads, and few are quick."""
    return lambda launch: library().launch(ctypes.byref(launch), launch.blocks, threads)


def recording(batch):
    """A `kernel.PackedBatch` as `replay.cpp` reads it."""
    parts = [struct.pack("Q", len(batch.tensors))]
    for tensor in batch.tensors:
        parts += [struct.pack("2Q", tensor.data_ptr(), tensor.nbytes), tensor.numpy().tobytes()]
    parts.append(struct.pack("Q", len(batch.launches)))
    for launch in batch.launches:
        parts += [struct.pack("Q", launch.blocks), bytes(launch)]
    return b"".join([*parts, struct.pack("Q", batch.output.data_ptr())])
