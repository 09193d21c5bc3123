"""Helpers with which converters describe and read annotations."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dali_pipes.aliases import StrPath
from dali_pipes.converters import limits
from dali_pipes.converters.source import Span
from dali_pipes.converters.writing.pixels import decode
from dali_pipes.errors import SourceError
from dali_pipes.fields import Field, Size

_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}
_SIDE = re.compile(r"left|right|(?<![a-z])[lr](?![a-z])")


def read_mask(path: StrPath) -> np.ndarray:
    """The ids in a mask file: a palette image's indices, not its colours."""
    try:
        return np.asarray(decode(Span(str(path)).read()))
    except (OSError, SourceError, SyntaxError) as error:
        raise SourceError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def stated_size(height: Any, width: Any) -> Size | None:
    """An image's size from an annotation. Tools write 0, or nothing, where they do not know it."""
    try:
        size = round(float(height)), round(float(width))
    except (OverflowError, TypeError, ValueError):
        return None
    return size if min(size) > 0 and size[0] * size[1] <= limits.most_pixels() else None


def objects_field(classes: Iterable[str], annotated: bool = True, /, **keys: Field) -> Field:
    """Boxes with labels, and these further values for each."""
    return Field("objects", tuple(classes), annotated, keys={"labels": integers(), **keys})


def integers(*shape: int) -> Field:
    return Field("array", dtype="int64", shape=shape)


def floats(*shape: int) -> Field:
    return Field("array", dtype="float32", shape=shape)


def flip_order(names: Sequence[object]) -> tuple[int, ...]:
    """The order of keypoints with these names in a mirrored image. Empty if they do not tell."""
    words = [str(name).lower() for name in names]
    mirrored = [_SIDE.sub(lambda side: _OTHER_SIDE[side[0]], name) for name in words]
    if mirrored == words or sorted(mirrored) != sorted(set(words)):
        return ()
    return tuple(map(words.index, mirrored))
