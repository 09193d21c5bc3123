"""The errors and warnings that users can cause, and the checks that raise them."""

import inspect
import math
import operator
import os
import traceback
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from numbers import Real
from types import FrameType
from typing import Any, TypeVar

_T = TypeVar("_T")

#: What a mistake in a program raises, such as a call that does not fit a library's version.
BUGS = (AssertionError, AttributeError, ImportError, NameError, TypeError)
#: On damaged bytes, these packages raise any type of error.
_PARSERS = ("PIL", "numpy", "pycocotools", "scipy")
#: The opening words of the warning that a GPU path has failed, by which checks find it in a log.
STEP_DOWN = "The loader steps down"


class DaliPipesError(Exception):
    """The base of every error that bad input or a bad store causes."""

    def __str__(self) -> str:
        return "\n".join(map(plain, super().__str__().split("\n")))


class OptionError(DaliPipesError, ValueError):
    """An argument has a value that cannot be used."""


class SourceError(DaliPipesError):
    """The files or the object to convert are missing or broken."""


class StoreError(DaliPipesError):
    """A store is missing, damaged, too new, or in the way."""


class DaliPipesWarning(UserWarning):
    """Something worked, but perhaps not as the user expects."""


def is_bug(error: BaseException) -> bool:
    """Whether the program is at fault, so that a caught error must not be blamed on a file."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    module = frames[-1].f_globals.get("__name__", "") if frames else ""
    in_parser = module.partition(".")[0] in _PARSERS
    return isinstance(error, BUGS) and not in_parser


def plain(value: object) -> str:
    """Escape control characters, so that a user's text cannot control the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def warn(message: str) -> None:
    """Warn from the first caller outside this package."""
    frame: FrameType | None = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith("dali_pipes."):
        frame, level = frame.f_back, level + 1
    warnings.warn(plain(message), DaliPipesWarning, stacklevel=level)


def ignore_pillow_warnings() -> None:
    """They are about metadata, and about sizes that are within this package's own limit."""
    warnings.filterwarnings("ignore", module=r"PIL\.")


@contextmanager
def without_pillow_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        ignore_pillow_warnings()
        yield


def listing(items: Iterable[object], most: int = 8) -> str:
    """Join items for a message, and count those past the first few."""
    names = [os.fspath(item) if isinstance(item, os.PathLike) else str(item) for item in items]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def positive_number(name: str, value: object) -> float | None:
    """An optional argument, such as a rate."""
    if value is None:
        return None
    if isinstance(value, bool) or not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise OptionError(f"{name} is {value!r}; use a positive number.")
    return float(value)


def one_of(name: str, value: _T, choices: Collection[object]) -> _T:
    if not any(value == choice for choice in choices):
        raise OptionError(f"{name} is {value!r}; use one of {listing(map(repr, choices), 40)}.")
    return value


def whole_number(name: str, value: Any, least: int | None = 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise OptionError(f"{name} is {value!r}; use a whole number.") from None
    if least is not None and number < least:
        raise OptionError(f"{name} is {number}; it must be at least {least}.")
    return number
