"""Surviving a file that is cut while it is mapped.

Reading a mapped page that its file no longer has raises SIGBUS, which kills the process without a
word, and may do so on any of DALI's threads. Copying each sample with `read` would avoid that, but
would halve the rate at which one thread can feed a GPU. So a handler puts zeros in the map's place
and marks it as cut, and the loader raises before any batch that was made from them is delivered.
"""

import atexit
import ctypes
import mmap
import os
import signal
import weakref
from typing import Any

_MAP_FIXED, _SA_SIGINFO = 0x10, 4
#: Unlike with `CDLL`, calls keep the GIL, which a busy training thread is slow to give back.
LIBC = ctypes.PyDLL(None, use_errno=True)
LIBC.mmap.restype = ctypes.c_ssize_t
LIBC.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
LIBC.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
LIBC.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

#: The length of each guarded map by its address, and the addresses of those that were cut.
_lengths: dict[int, int] = {}
cut: set[int] = set()


class _SignalInfo(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("number", "errno", "code")),
        ("address", ctypes.c_size_t),
    )


class _Action(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_ulong * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


_previous = _Action()


def guarded_map(descriptor: int, length: int) -> Any:
    """A file's bytes, mapped while the result lives. Unlike `mmap`, it keeps no file open."""
    address = LIBC.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    _lengths[address] = length
    memory = (ctypes.c_uint8 * length).from_address(address)
    weakref.finalize(memory, _unmap, address).atexit = False
    install()
    return memory


def install() -> None:
    """Put the handler in front of any other, such as one that `faulthandler` has set since."""
    ours, current = ctypes.cast(_handle, ctypes.c_void_p).value, _Action()
    LIBC.sigaction(signal.SIGBUS, None, ctypes.byref(current))
    if current.handler != ours:
        action = _Action(ours, flags=_SA_SIGINFO)
        LIBC.sigaction(signal.SIGBUS, ctypes.byref(action), ctypes.byref(_previous))


def _unmap(address: int) -> None:
    cut.discard(address)
    LIBC.munmap(address, _lengths.pop(address))


@ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_SignalInfo), ctypes.c_void_p)
def _handle(number: int, info: Any, context: int) -> None:
    """When it returns, the instruction that failed runs again."""
    is_fault = info.contents.code > 0  # and not a signal that some process sent
    for address, length in _lengths.copy().items():
        if is_fault and 0 <= info.contents.address - address < length:
            cut.add(address)
            zeros = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
            if LIBC.mmap(address, length, mmap.PROT_READ, zeros, -1, 0) == address:
                return
    _pass_on()
    if not is_fault:
        LIBC.kill(os.getpid(), number)


@atexit.register
def _pass_on() -> None:
    """Give SIGBUS back to the earlier handler, and after that to the default one.

    An earlier handler may itself pass the signal on to this one, which must not go round for ever.
    """
    global _previous
    previous, _previous = _previous, _Action()
    LIBC.sigaction(signal.SIGBUS, ctypes.byref(previous), None)
