"""What all of this package's worker processes have in common."""

import ctypes
import os
import signal

_SET_PARENT_DEATH_SIGNAL = 1


def die_with_parent(parent: int) -> None:
    """Have Linux kill this process when the thread that started it ends, also by `kill -9`."""
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != parent:  # it has ended while this process was starting
        os.kill(os.getpid(), signal.SIGKILL)
