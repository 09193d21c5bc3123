"""Writing `.npy` columns a few rows at a time, so that memory does not grow with a dataset."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy


class ColumnState(NamedTuple):
    """A column's type, the shape and number of its rows, and where in its file they end."""

    dtype: str
    row: tuple[int, ...]
    rows: int = 0
    end: int = 0


class Column:
    def __init__(self, path: Path, files: ExitStack, state: ColumnState) -> None:
        self.path, self.dtype = path, np.dtype(state.dtype)
        self.row, self.rows = state.row, state.rows
        self._file = files.enter_context(path.open("r+b" if state.end else "wb"))
        if state.end:
            self._file.truncate(self._file.seek(state.end))
        else:
            self._write_header()

    def state(self) -> ColumnState:
        self._file.flush()
        return ColumnState(self.dtype.str, self.row, self.rows, self._file.tell())

    def extend(self, rows: np.ndarray) -> None:
        values = np.ascontiguousarray(rows, self.dtype)
        if values.shape[1:] != self.row:
            raise ValueError(f"{self.path.name} takes rows of {self.row}, not {values.shape[1:]}")
        self._file.write(values.data if values.size else b"")
        self.rows += len(values)

    def mapped(self) -> np.ndarray:
        """The rows so far, of a column that is flat and not empty."""
        start = self.state().end - self.rows * self.dtype.itemsize
        return np.asarray(np.memmap(self.path, self.dtype, "r", start, self.rows))

    def finish(self) -> None:
        self._file.seek(0)
        self._write_header()
        self._file.close()

    def _write_header(self) -> None:
        # NumPy pads the header so that the first axis can grow without moving the data.
        shape = (self.rows, *self.row)
        header = {"descr": npy.dtype_to_descr(self.dtype), "fortran_order": False, "shape": shape}
        npy.write_array_header_1_0(self._file, header)


class Columns:
    """A store's columns by name. Each takes its type and row shape from its first rows."""

    def __init__(self, folder: Path, files: ExitStack) -> None:
        self._folder, self._files = folder, files
        self._columns: dict[str, Column] = {}

    def states(self) -> dict[str, ColumnState]:
        return {name: column.state() for name, column in self._columns.items()}

    def reopen(self, states: dict[str, ColumnState]) -> None:
        """Go on from these states, and drop whatever was written after them."""
        for name, state in states.items():
            self._columns[name] = Column(self._folder / f"{name}.npy", self._files, state)

    def row_of(self, name: str) -> tuple[int, ...] | None:
        return self._columns[name].row if name in self._columns else None

    def extend(self, name: str, rows: np.ndarray) -> None:
        if name not in self._columns:
            path = self._folder / f"{name}.npy"
            self._columns[name] = Column(
                path, self._files, ColumnState(rows.dtype.str, rows.shape[1:])
            )
        self._columns[name].extend(rows)

    def extend_ragged(self, name: str, values: np.ndarray, lengths: list[int]) -> None:
        """Append rows of these lengths, whose values come joined."""
        if f"{name}.offsets" not in self._columns:
            self.extend(f"{name}.offsets", np.zeros(1, np.int64))
        self.extend(f"{name}.values", values)
        start = self._columns[f"{name}.values"].rows - len(values)
        self.extend(f"{name}.offsets", start + np.cumsum(lengths, dtype=np.int64))

    def add_row(self, fixed: Mapping[str, np.ndarray], ragged: Mapping[str, np.ndarray]) -> None:
        for name, value in fixed.items():
            self.extend(name, value[None])
        for name, values in ragged.items():
            self.extend_ragged(name, values, [len(values)])

    def rows_of(self, name: str) -> Iterator[bytes]:
        """Read back the rows that a ragged column of bytes has so far."""
        values = self._columns[f"{name}.values"].mapped()
        offsets = self._columns[f"{name}.offsets"].mapped()
        return (values[start:stop].tobytes() for start, stop in itertools.pairwise(offsets))

    def extend_bytes(self, name: str, rows: list[bytes]) -> None:
        self.extend_ragged(name, np.frombuffer(b"".join(rows), np.uint8), list(map(len, rows)))

    def discard(self, name: str) -> None:
        if column := self._columns.pop(name, None):
            column.finish()
            column.path.unlink()

    def finish(self) -> None:
        for column in self._columns.values():
            column.finish()
