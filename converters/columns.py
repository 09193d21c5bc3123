"""Deciding the kind of a source's columns, from `fields=` and from their values."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from dali_pipes.errors import OptionError, SourceError, one_of, warn
from dali_pipes.fields import Field, Size, describe, kinds_given_as

#: The key under which a sample's targets hold the columns that are typed only once all are known.
RECORD = ":record"
#: How many samples are looked at to infer a source's fields.
LOOK_AHEAD = 200
#: For `ColumnType`: a column in which, as for labels, a missing whole number is -1.
WHOLE = "whole"
RESERVED = ("image", "index", "filename")
#: What the values of these kinds must be.
_NEEDS = {
    "array": "numbers of one shape",
    "frames": "a list with numbers of one shape for each frame",
    "label": "a class number",
}
_MASK_NAMES = re.compile(r"mask|seg|annot|label", re.IGNORECASE)


def checked_kinds(fields: object) -> dict[str, str]:
    """`convert`'s argument `fields`."""
    if fields is None:
        return {}
    if not isinstance(fields, Mapping) or not all(isinstance(name, str) for name in fields):
        raise OptionError(f"fields is {fields!r:.80}; use a dict such as {{'depth': 'dense'}}.")
    for name, kind in fields.items():
        allowed = kinds_given_as("value") + kinds_given_as("file")
        if name == "image":
            allowed = ["image", "dense", "bands"]
        one_of(f"fields[{name!r}]", kind, allowed)
        if name in RESERVED[1:]:
            raise OptionError(f"Every store has its own {name!r}; rename that column.")
    return {name: kind for name, kind in fields.items() if (name, kind) != ("image", "image")}


def free_names(names: Iterable[str], taken: Collection[str]) -> dict[str, str]:
    """Each column's name as a field: its own, with `_` added where that is taken."""
    free = {name: name for name in names}
    for name in free:
        if name in taken or name in RESERVED:
            new = f"{name}_"
            while new in taken or new in free.values():
                new += "_"
            free[name] = new
            warn(f"The store has its own {name!r}, so the column of that name is kept as {new!r}.")
    return free


def file_kind(name: str, value: Image.Image | np.ndarray, size: Size) -> str | None:
    """The kind of a picture or an array that covers an image of this size, unless in doubt."""
    values = np.asarray(value)
    is_picture = isinstance(value, Image.Image) or values.dtype == np.uint8
    if not _covers(values.shape, size, may_be_larger=is_picture):
        return None
    if values.ndim == 2 and values.dtype.kind != "f":
        if getattr(value, "mode", "") in ("P", "1") or _MASK_NAMES.search(name):
            return "mask"
        return None if values.dtype == np.uint8 else "dense"
    has_three_channels = 3 in values.shape[::2]  # first or last
    if values.dtype == np.uint8 and has_three_channels:
        return None if _MASK_NAMES.search(name) else "image"
    return "dense"


def _covers(shape: tuple[int, ...], size: Size, may_be_larger: bool) -> bool:
    """Whether an array has a value for each pixel. A picture may be a whole multiple larger."""
    if len(shape) <= 3 and size in (shape[:2], shape[-2:]):
        return True
    scale = shape[0] // size[0] if shape else 0
    return may_be_larger and shape == (size[0] * scale, size[1] * scale, 3)


class ColumnType:
    """Finds the one field that holds all of a column's values. `kind` is the user's word, if any.

    Numbers of one shape are an array, in which a missing value is NaN. Strings, and lists of them,
    are text. Anything else is kept as JSON text.
    """

    def __init__(self, name: str, kind: str | None = None) -> None:
        self.name, self._kind = name, kind
        #: Each sort of value met so far: "text", "texts", "other", or an array's shape.
        self._sorts: set[str | tuple[int, ...]] = set()
        self._dtypes: set[str] = set()
        self._largest = self._count = 0

    def observe(self, value: Any, where: str) -> None:
        if value is None:
            return
        self._count += 1
        sort: str | tuple[int, ...] = "text" if isinstance(value, str) else "other"
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            sort = "texts"
        elif (array := _numbers(value)) is not None:
            sort = array.shape
            if self._kind == "frames":  # videos differ in length
                sort = array.shape[1:] if array.ndim else "other"
            self._dtypes.add(array.dtype.kind)
            if array.dtype.kind == "i":
                self._largest = max(self._largest, int(np.abs(array).max(initial=0)))
        self._sorts.add(sort)
        fits = isinstance(sort, tuple) and len(self._sorts) == 1
        if self._kind == "label":
            fits = fits and not sort and "f" not in self._dtypes and value >= -1
        if self._kind in _NEEDS and not fits:
            raise SourceError(
                f"{where} has {describe(value)} as its {self.name!r}, but the kind "
                f"{self._kind} needs {_NEEDS[self._kind]}."
            )

    def field(self, length: int) -> Field:
        """For a source of this many samples."""
        sort = next(iter(self._sorts)) if len(self._sorts) == 1 else None
        if self._kind == "frames" and isinstance(sort, tuple):
            return Field("frames", dtype="float32" if "f" in self._dtypes else "int64", shape=sort)
        if self._kind is not None and self._kind not in (WHOLE, "array"):
            return Field(self._kind)
        if self._kind == "array" or isinstance(sort, tuple):
            shape = sort if isinstance(sort, tuple) else ()
            if "f" not in self._dtypes and self._kind == WHOLE:
                return Field("array", dtype="int64", shape=shape)
            if "f" not in self._dtypes and self._count == length:
                return Field("array", dtype="int64" if "i" in self._dtypes else "bool", shape=shape)
            if self._kind or "f" in self._dtypes or self._largest <= 2**24:  # ids are not rounded
                return Field("array", dtype="float32", shape=shape)
        return Field("texts" if sort == "texts" else "text")


def _numbers(value: object) -> np.ndarray | None:
    if not isinstance(value, int | float | list):
        return None
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    return array if array.dtype.kind in "bif" else None
