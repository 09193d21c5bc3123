"""The base of views on one data source, and the view that selects rows."""

import hashlib
from collections.abc import Iterable
from functools import cached_property
from typing import Any, TypeAlias

import msgspec
import numpy as np

from dali_pipes.errors import OptionError
from dali_pipes.store.manifest import Images
from dali_pipes.store.source import DataSource, Mixture

#: Row numbers or a mask, as a user gives them: an array, a tensor, a range or any iterable.
Rows: TypeAlias = Iterable[int] | np.ndarray


class View:
    """A `DataSource` that passes everything on to its parent, with the rows of `_in_parent`."""

    def __init__(self, parent: DataSource) -> None:
        self._parent = parent
        self.title: str = f"a view of {parent.title.removeprefix('a view of ')}"
        self.fields, self.default_target = parent.fields, parent.default_target
        self.refused_targets, self.aliases = parent.refused_targets, parent.aliases

    def __len__(self) -> int:
        return len(self._parent)

    @property
    def images(self) -> Images:
        return self._parent.images

    @property
    def identity(self) -> str:
        return self._parent.identity

    @property
    def columns(self) -> dict[str, bool]:
        return self._parent.columns

    def mixture(self) -> Mixture | None:
        return self._parent.mixture()

    def check_unchanged(self, every_file: bool = False) -> None:
        self._parent.check_unchanged(every_file)

    def filename(self, row: int, absolute: bool = False) -> str:
        return self._parent.filename(self._in_parent(row), absolute)

    def read_sizes(self, rows: np.ndarray | None = None) -> np.ndarray:
        sizes = self._parent.read_sizes(self._in_parent(rows))
        return read_only(sizes) if rows is None else sizes

    def read_original_sizes(self, rows: np.ndarray) -> np.ndarray:
        return self._parent.read_original_sizes(self._in_parent(rows))

    def read_column(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        values = self._parent.read_column(name, self._in_parent(rows))
        return read_only(values) if rows is None else values

    def read_ragged(self, name: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._parent.read_ragged(name, self._in_parent(rows))

    def read_row(self, name: str, row: int) -> np.ndarray:
        return self._parent.read_row(name, self._in_parent(row))

    def read_lengths(self, name: str) -> np.ndarray:
        return self._parent.read_lengths(name)

    def read_bytes(self, places: np.ndarray) -> list[np.ndarray]:
        return self._parent.read_bytes(places)

    def fetch_ahead(self, places: np.ndarray) -> object:
        return self._parent.fetch_ahead(places)

    def read_files(self, stem: str, rows: np.ndarray) -> list[np.ndarray]:
        return self._parent.read_files(stem, self._in_parent(rows))

    def _in_parent(self, rows: Any) -> Any:
        """The parent's numbers for one row, for several, or with None for all."""
        return rows


class Selection(View):
    """Some rows of its parent, given by their numbers or by a mask."""

    def __init__(self, parent: DataSource, rows: Rows | slice) -> None:
        super().__init__(parent)
        if isinstance(rows, slice):
            rows = range(len(parent))[rows]
        rows = _as_rows("select", rows)
        if rows.dtype == bool and rows.shape != (len(parent),):
            raise OptionError(
                f"The mask has shape {rows.shape}, but {parent.title} has {len(parent):,} samples."
            )
        has_a_number_for_each_row = rows.dtype.kind in "iu" and rows.shape == (len(parent),)
        if has_a_number_for_each_row and len(rows) > 2 and rows.max() <= 1:
            raise OptionError(
                "select was given a 0 or 1 for each row, which would mean the rows 0 and 1; for a "
                "mask, pass mask.astype(bool)."
            )
        is_mask = rows.dtype == bool
        self._rows = np.flatnonzero(rows) if is_mask else checked_rows("select", rows, len(parent))
        if not self._rows.size:
            raise OptionError(f"select was given no sample of {parent.title}.")

    @classmethod
    def of_rows(cls, parent: DataSource, rows: np.ndarray) -> "Selection":
        """For row numbers that no user has typed, and that are never meant as a mask."""
        selection = cls(parent, rows[:1])
        selection._rows = rows.astype(np.int64)
        return selection

    def __len__(self) -> int:
        return len(self._rows)

    @cached_property
    def images(self) -> Images:
        if self._parent.images.size:
            return self._parent.images
        heights, widths = self.read_sizes().T
        return msgspec.structs.replace(
            self._parent.images,
            smallest=(int(heights.min()), int(widths.min())),
            largest=(int(heights.max()), int(widths.max())),
        )

    @cached_property
    def identity(self) -> str:
        digest = hashlib.sha256(self._parent.identity.encode())
        digest.update(self._rows.data)
        return digest.hexdigest()[:16]

    def mixture(self) -> Mixture | None:
        whole = self._parent.mixture()
        return None if whole is None else Mixture(whole.parts[self._rows], whole.weights)

    def read_lengths(self, name: str) -> np.ndarray:
        return np.asarray(self._parent.read_lengths(name)[self._rows])

    def _in_parent(self, rows: Any) -> Any:
        return self._rows if rows is None else self._rows[rows]


def checked_rows(name: str, values: Rows, store_length: int) -> np.ndarray:
    """A copy of a user's row numbers, as a flat int64 array."""
    rows = _as_rows(name, values)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        hint = "; for a mask, use np.flatnonzero(mask)" if rows.dtype == bool else ""
        raise OptionError(
            f"{name} must give single row numbers, not {rows.dtype} of shape {rows.shape}{hint}."
        )
    outside = rows[(rows < 0) | (rows >= store_length)]
    if outside.size:
        raise OptionError(
            f"{name} gives the row {outside[0]:,}, but the store has {store_length:,} samples."
        )
    return rows.astype(np.int64)


def read_only(values: np.ndarray) -> np.ndarray:
    values.flags.writeable = False
    return values


def _as_rows(name: str, values: Rows) -> np.ndarray:
    if isinstance(values, range):
        return np.arange(values.start, values.stop, values.step)
    try:
        return np.asarray(values if hasattr(values, "__array__") else list(values))
    except (TypeError, ValueError):
        raise OptionError(f"{name} must give single row numbers, not {values!r:.80}.") from None
