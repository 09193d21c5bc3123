"""Helpers with which converters describe and read annotations."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from dali_pipes.converters.writing.images import decode
from dali_pipes.errors import SourceError
from dali_pipes.fields import Field


def read_mask(path: Path | str) -> np.ndarray:
    """The ids in a mask file: a palette image's indices, not its colours."""
    try:
        return np.asarray(decode(Path(path).read_bytes()))
    except (OSError, SourceError, SyntaxError) as error:
        raise SourceError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def objects_field(classes: Iterable[str], annotated: bool = True, /, **keys: Field) -> Field:
    """Boxes with labels, and these further values for each."""
    return Field("objects", tuple(classes), annotated, keys={"labels": integers(), **keys})


def integers(*shape: int) -> Field:
    return Field("array", dtype="int64", shape=shape)


def floats(*shape: int) -> Field:
    return Field("array", dtype="float32", shape=shape)
