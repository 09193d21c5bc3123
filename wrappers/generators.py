"""Taking turns at the global random generators of Python, NumPy and torch.

A sampler draws from them while they are seeded for its epoch. Meanwhile no loader's thread may run
a user's function, which might draw from them too. There is no lock here, because a loader may be
closed by the garbage collector, on any thread and at any moment.
"""

import os
import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

#: The threads on which a sampler draws, and the loaders' threads that are in users' functions.
_sampling: set[int] = set()
_in_users_code: set[int] = set()
_PAUSE = 0.002
#: The seconds after which a sampler stops waiting for a function, which may be waiting for it.
_PATIENCE = 30


@contextmanager
def seeded(seed: int, others: Mapping[torch.Generator, int]) -> Iterator[None]:
    """Seed the global generators and these `others` for the moment, and then put all back."""
    thread, deadline = threading.get_ident(), time.monotonic() + _PATIENCE
    with ExitStack() as restore:
        if thread not in _sampling:
            restore.callback(_sampling.discard, thread)
            _sampling.add(thread)
        while _in_users_code - {thread} and time.monotonic() < deadline:
            time.sleep(_PAUSE)
        for generator, value in {torch.default_generator: seed, **others}.items():
            restore.callback(generator.set_state, generator.get_state())
            generator.manual_seed(value)
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        yield


@contextmanager
def users_code(waiting_thread: Callable[[], int | None]) -> Iterator[None]:
    """Wait until no sampler draws, unless its thread is waiting for this loader.

    That is so where a sampler reads another loader, as one that mines hard examples does.
    """
    thread = threading.get_ident()
    _in_users_code.add(thread)
    try:
        while _sampling and waiting_thread() not in _sampling:
            _in_users_code.discard(thread)
            time.sleep(_PAUSE)
            _in_users_code.add(thread)
        yield
    finally:
        _in_users_code.discard(thread)


os.register_at_fork(after_in_child=_in_users_code.clear)
os.register_at_fork(after_in_child=_sampling.clear)
