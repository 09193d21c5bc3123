"""Surviving a file that is cut while it is mapped.

Reading a mapped page that its file no longer has raises SIGBUS, which kills the process without a
word, and may do so on any of DALI's threads. Copying each sample with `read` would avoid that, but
would halve the rate at which one thread can feed a GPU. So a handler puts zeros in the map's place
and marks it as cut, and the loader raises before any batch that was made from them is delivered.

A signal's handler belongs to the whole process. This one is therefore installed only within
`handled`, and never if the variable `DALI_PIPES_HANDLE_SIGBUS` is 0.
"""

import atexit
import ctypes
import mmap
import os
import signal
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

VARIABLE = "DALI_PIPES_HANDLE_SIGBUS"
_MAP_FIXED = 0x10
_SA_SIGINFO = 4
#: Unlike with `CDLL`, calls keep the GIL, which a busy training thread is slow to give back.
LIBC = ctypes.PyDLL(None, use_errno=True)
LIBC.mmap.restype = ctypes.c_ssize_t
LIBC.mmap.argtypes = [
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_long,
]
LIBC.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
LIBC.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

#: The length of each guarded map by its address, and the addresses of those that were cut.
_lengths: dict[int, int] = {}
cut: set[int] = set()
#: One item for each `handled` block that is open, on any thread.
_readers: set[object] = set()


class _SignalInfo(ctypes.Structure):
    """The start of Linux's `siginfo_t`. Python's own handlers are not told the address."""

    _fields_ = (
        ("number", ctypes.c_int),
        ("errno", ctypes.c_int),
        ("code", ctypes.c_int),
        ("address", ctypes.c_size_t),
    )


class _Action(ctypes.Structure):
    """glibc's `struct sigaction`. All zeros mean the signal's default action."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_ulong * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


_previous = _Action()


def guarded_map(descriptor: int, length: int) -> "ctypes.Array[ctypes.c_uint8]":
    """A file's bytes, mapped while the result lives. Unlike `mmap`, it keeps no file open."""
    address = LIBC.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    _lengths[address] = length
    memory = (ctypes.c_uint8 * length).from_address(address)
    weakref.finalize(memory, _unmap, address).atexit = False
    return memory


@contextmanager
def handled() -> Iterator[None]:
    """Around reading maps. The earlier handler is put back when the last such block ends."""
    if os.environ.get(VARIABLE) == "0":
        yield
        return
    reader = object()
    try:
        _readers.add(reader)
        renew()
        yield
    finally:
        _readers.discard(reader)
        if not _readers:
            _uninstall()
            renew()  # there is no lock, so another thread may have begun meanwhile


def renew() -> None:
    """While the handler is needed, put it in front of any other, such as `faulthandler`'s."""
    global _previous
    if not _readers:
        return
    current = _current_action()
    if current.handler != _HANDLER_ADDRESS:
        _previous = current
        _set_action(_Action(_HANDLER_ADDRESS, flags=_SA_SIGINFO))


def _uninstall() -> None:
    if _current_action().handler == _HANDLER_ADDRESS:
        _set_action(_previous)


def _current_action() -> _Action:
    action = _Action()
    LIBC.sigaction(signal.SIGBUS, None, ctypes.byref(action))
    return action


def _set_action(action: _Action) -> None:
    LIBC.sigaction(signal.SIGBUS, ctypes.byref(action), None)


def _unmap(address: int) -> None:
    cut.discard(address)
    LIBC.munmap(address, _lengths.pop(address))


@ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_SignalInfo), ctypes.c_void_p)
def _handle(number: int, info: "ctypes._Pointer[_SignalInfo]", context: int) -> None:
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


def _pass_on() -> None:
    """Give SIGBUS back to the earlier handler, and after that to the default one.

    An earlier handler may itself pass the signal on to this one, which must not go round for ever.
    """
    global _previous
    previous, _previous = _previous, _Action()
    _set_action(previous)


def _end_all() -> None:
    """For a forked child, which has none of the reading threads, and for Python's exit."""
    _readers.clear()
    _uninstall()


_HANDLER_ADDRESS = ctypes.cast(_handle, ctypes.c_void_p).value
atexit.register(_end_all)
os.register_at_fork(after_in_child=_end_all)
