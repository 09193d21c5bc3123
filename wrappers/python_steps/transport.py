"""Messages between processes, with their arrays in shared memory.

Each message is an anonymous file in memory, whose descriptor goes through a socket. It has no name
in `/dev/shm`, so that folder's size is no limit, and Linux frees it with the last process that has
it. The receiver maps the file, and its arrays point into that map. Once they are all gone, the
sender may use the file for another message.
"""

import ctypes
import fcntl
import io
import itertools
import mmap
import os
import pickle
import socket
import struct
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
_MOST_KEPT_FILES = 8
#: Where a message's pickle starts, and where the message ends.
_HEADER = struct.Struct("QQ")


class Channel:
    """One end of a socket. One thread uses it."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        #: The descriptors of the files that earlier messages were sent in, oldest first.
        self._files: deque[int] = deque()

    def send(self, message: object) -> None:
        pieces, pickle_start = _serialized(message)
        length = sum(map(len, pieces))
        # The lock belongs to this opening of the file, and lasts while any process maps that.
        lent = os.open(f"/proc/self/fd/{self._free_file()}", os.O_RDWR)
        try:
            fcntl.flock(lent, fcntl.LOCK_SH)
            _write_all(lent, pieces)
            header = _HEADER.pack(pickle_start, length)
            socket.send_fds(self._connection, [header], [lent], socket.MSG_NOSIGNAL)
        finally:
            os.close(lent)

    def receive(self) -> Any:
        """The next message. Raises `EOFError` once the other process has gone."""
        header, descriptors, _, _ = socket.recv_fds(self._connection, _HEADER.size, 1)
        if not header:
            raise EOFError
        if not descriptors:
            raise OSError("A worker's message was lost, as too many files are open; see ulimit -n.")
        pickle_start, length = _HEADER.unpack(header)
        try:
            memory = _mapped(descriptors[0], length)
        finally:
            os.close(descriptors[0])
        pickled, spans = pickle.loads(memory[pickle_start:].data)
        return pickle.loads(pickled, buffers=[memory[start:stop] for start, stop in spans])

    def close(self) -> None:
        self._connection.close()
        while self._files:
            os.close(self._files.pop())

    def _free_file(self) -> int:
        """An old file if there is one, since new pages cost more than the copy into them."""
        for descriptor in self._files:
            if not _is_in_use(descriptor):
                return descriptor
        if len(self._files) == _MOST_KEPT_FILES:
            os.close(self._files.popleft())
        self._files.append(os.memfd_create("dali-pipes"))
        return self._files[-1]


def _is_in_use(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    return False


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """torch would copy a tensor into the pickle."""
        if type(value) is not torch.Tensor or value.dtype == torch.bfloat16 or value.is_sparse:
            return NotImplemented
        if value.ndim == 3 and not value.is_contiguous() and value.movedim(0, 2).is_contiguous():
            return torch.movedim, (value.movedim(0, 2), 2, 0)  # a view of H×W×C pixels
        return torch.from_numpy, (value.detach().contiguous().numpy(),)


def _serialized(message: object) -> tuple[list[memoryview], int]:
    """A file's pieces, which are the large arrays and then the pickle, and where that starts."""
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
    return pieces, end


def _write_all(descriptor: int, pieces: list[memoryview]) -> None:
    """In few calls, since each must win the GIL back from the training thread."""
    pending = deque(pieces)
    while pending:
        written = os.writev(descriptor, list(itertools.islice(pending, _MOST_PIECES)))
        while pending and written >= len(pending[0]):
            written -= len(pending.popleft())
        if written:
            pending[0] = pending[0][written:]


def _mapped(descriptor: int, length: int) -> np.ndarray:
    """A file's bytes, mapped while any view of them lives. Unlike `mmap`, it keeps no file open."""
    access = mmap.PROT_READ | mmap.PROT_WRITE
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
