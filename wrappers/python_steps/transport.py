"""Messages between processes, with their arrays in shared memory.

Each message is an anonymous file in memory, whose descriptor goes through a socket. It has no name
in `/dev/shm`, so that folder's size is no limit, and Linux frees it with the last process that has
it. The receiver maps the file, and its arrays point into that map.
"""

import ctypes
import io
import itertools
import mmap
import os
import pickle
import socket
import weakref
from collections import deque
from typing import Any

import numpy as np
import torch

from dali_pipes.store.bus_errors import LIBC

#: Smaller arrays are copied, so that a label which the user keeps does not keep a whole map.
_LEAST_SHARED_BYTES = 16_384
_ALIGNMENT = 64
#: Linux's limit for one call of `writev`.
_MOST_PIECES = 1024


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """torch would copy a tensor into the pickle."""
        if type(value) is torch.Tensor and value.dtype != torch.bfloat16 and not value.is_sparse:
            return torch.from_numpy, (value.detach().numpy(),)
        return NotImplemented


def send(connection: socket.socket, message: object) -> None:
    pieces: list[memoryview] = []
    spans: list[tuple[int, int]] = []
    end = 0

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        nonlocal end
        data = buffer.raw()
        if len(data) < _LEAST_SHARED_BYTES:
            return True
        padding = memoryview(bytes(-len(data) % _ALIGNMENT))
        pieces.extend([data, padding])
        spans.append((end, end + len(data)))
        end += len(data) + len(padding)
        return False

    pickled = io.BytesIO()
    _Pickler(pickled, 5, buffer_callback=stays_in_pickle).dump(message)
    pieces.append(memoryview(pickle.dumps((pickled.getvalue(), spans))))
    descriptor = os.memfd_create("dali-pipes")
    try:
        _write_all(descriptor, pieces)
        socket.send_fds(connection, [end.to_bytes(8, "little")], [descriptor], socket.MSG_NOSIGNAL)
    finally:
        os.close(descriptor)


def receive(connection: socket.socket) -> Any:
    """The next message. Raises `EOFError` once the other process has gone."""
    end, descriptors, _, _ = socket.recv_fds(connection, 8, 1)
    if not end:
        raise EOFError
    if not descriptors:
        raise OSError("A worker's message was lost, since too many files are open; see ulimit -n.")
    try:
        memory = _mapped(descriptors[0])
    finally:
        os.close(descriptors[0])
    pickled, spans = pickle.loads(memory[int.from_bytes(end, "little") :].data)
    return pickle.loads(pickled, buffers=[memory[start:stop] for start, stop in spans])


def _write_all(descriptor: int, pieces: list[memoryview]) -> None:
    """In few calls, since each must win the GIL back from the training thread."""
    pending = deque(pieces)
    while pending:
        written = os.writev(descriptor, list(itertools.islice(pending, _MOST_PIECES)))
        while pending and written >= len(pending[0]):
            written -= len(pending.popleft())
        if written:
            pending[0] = pending[0][written:]


def _mapped(descriptor: int) -> np.ndarray:
    """A file's bytes, mapped while any view of them lives. Unlike `mmap`, it keeps no file open."""
    length, access = os.fstat(descriptor).st_size, mmap.PROT_READ | mmap.PROT_WRITE
    address = LIBC.mmap(None, length, access, mmap.MAP_SHARED, descriptor, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = np.asarray(_Region(address, length))
    weakref.finalize(memory.base, LIBC.munmap, address, length).atexit = False
    return memory


class _Region:
    """Bytes at an address, as NumPy takes them. ctypes would make a class for each length."""

    def __init__(self, address: int, length: int) -> None:
        self.__array_interface__ = {"data": (address, False), "shape": (length,), "typestr": "|u1"}
