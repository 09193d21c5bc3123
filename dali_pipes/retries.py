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
#: The most seconds that one transfer waits because of a server's `Retry-After`.
LONGEST_WAIT = 300
_jitter = random.SystemRandom()  # which leaves the user's seeded generator alone


def retried(
    action: Callable[[], _Result],
    refusal: Callable[[str], Exception],
    attempts: int | None = None,
) -> _Result:
    """The action's result. `refusal` makes the final error from a text of what happened.

    A missing file and this package's own errors are raised as they are.
    """
    waited = 0.0
    for attempt in itertools.count(1):
        try:
            return action()
        except (DaliPipesError, FileNotFoundError):
            raise
        except Exception as error:  # each client library has errors of its own
            if is_bug(error):
                raise
            cause, asked = str(error) or type(error).__name__, _retry_after(error)
            waited += asked
            if waited > LONGEST_WAIT:
                cause += f"; the server asks for more than {LONGEST_WAIT} s of waiting in all"
            if attempt >= (attempts or ATTEMPTS) or is_denial(error) or waited > LONGEST_WAIT:
                times = f" {attempt} times" if attempt > 1 else ""
                raise refusal(f"failed{times}: {cause}") from error
        time.sleep(asked + FIRST_PAUSE * 2 ** (attempt - 1) * _jitter.uniform(0.75, 1.25))
    raise AssertionError


def is_denial(error: BaseException) -> bool:
    """Whether access was refused. aiohttp has the HTTP status as `status`, and gcsfs as `code`."""
    status = getattr(error, "status", None) or getattr(error, "code", None)
    return isinstance(error, PermissionError) or status in (401, 403)


def _retry_after(error: Exception) -> float:
    """The seconds that the server has asked for, in an error of aiohttp or of requests."""
    from urllib3.exceptions import InvalidHeader
    from urllib3.util import Retry

    headers = getattr(getattr(error, "response", error), "headers", None) or {}
    try:
        return Retry().parse_retry_after(headers.get("Retry-After", "0"))
    except InvalidHeader:
        return 0
