"""Trying a transfer again after a fault that may pass."""

import itertools
import random
import time
from collections.abc import Callable
from typing import TypeVar

from dali_pipes.errors import DaliPipesError, is_bug

_Result = TypeVar("_Result")
ATTEMPTS = 7
#: Pauses double from this many seconds, so that all attempts span about a quarter of a minute.
FIRST_PAUSE = 0.25
_jitter = random.SystemRandom()  # which leaves the user's seeded generator alone


def retried(
    action: Callable[[], _Result],
    refusal: Callable[[str], Exception],
    attempts: int | None = None,
) -> _Result:
    """The action's result. `refusal` makes the final error from a text of what happened.

    A missing file and this package's own errors are raised as they are.
    """
    for attempt in itertools.count(1):
        try:
            return action()
        except (DaliPipesError, FileNotFoundError):
            raise
        except Exception as error:  # each client library has errors of its own
            if is_bug(error):
                raise
            if attempt >= (attempts or ATTEMPTS) or isinstance(error, PermissionError):
                times = f" {attempt} times" * (attempt > 1)
                raise refusal(f"failed{times}: {str(error) or type(error).__name__}") from error
        time.sleep(FIRST_PAUSE * 2 ** (attempt - 1) * _jitter.uniform(0.75, 1.25))
    raise AssertionError
