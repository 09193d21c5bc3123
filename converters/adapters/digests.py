"""Telling whether a dataset has given the same item again, without keeping the item."""

import hashlib
from collections.abc import Iterator, Mapping
from numbers import Number

import numpy as np
from PIL import Image

from dali_pipes.fields import as_array


def digest(value: object) -> bytes:
    """Of pixels, numbers and text, in any containers. Other objects count only by their type."""
    found = hashlib.sha1(usedforsecurity=False)
    for piece in _pieces(value):
        found.update(piece)
    return found.digest()


def _pieces(value: object) -> Iterator[bytes]:
    if isinstance(value, Mapping):
        value = sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, list | tuple):
        for item in value:
            yield from _pieces(item)
    elif isinstance(value, bytes):
        yield value
    elif isinstance(value, str | Number):
        yield ascii(value).encode()
    elif isinstance(value, np.ndarray | Image.Image) or hasattr(value, "detach"):
        try:
            array = as_array(value)
        except (OSError, RuntimeError, TypeError):  # its sample is skipped in its turn
            return
        if array.dtype == object:
            yield from _pieces(array.tolist())
        else:
            yield from _pieces((array.shape, array.tobytes()))
    else:
        yield type(value).__name__.encode()
