"""The view that puts several data sources one after the other."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from dali_pipes.errors import OptionError, listing
from dali_pipes.store.joining import joined_fields, joined_images
from dali_pipes.store.mapped import spans
from dali_pipes.store.source import DataSource, Mixture
from dali_pipes.store.views import read_only
from dali_pipes.store.with_columns import default_among


class Concatenation:
    """A `DataSource`. Shard `s` of part `p` is its shard `s * len(parts) + p`."""

    def __init__(self, parts: Sequence[DataSource], weights: Any) -> None:
        self._parts, self._weights = parts, _checked(weights, len(parts))
        self._starts = np.cumsum([0, *map(len, parts)])
        self.title = f"the concatenation of {listing((part.title for part in parts), 3)}"
        self.images = joined_images(parts)
        self.fields, self._changes, self.refused_targets = joined_fields(parts)
        self.default_target = default_among(parts[0].default_target, self.fields, self)
        self.aliases = {name: to for part in parts[::-1] for name, to in part.aliases.items()}

    def __len__(self) -> int:
        return int(self._starts[-1])

    @cached_property
    def identity(self) -> str:
        contents = [part.identity for part in self._parts], self._weights
        return hashlib.sha256(repr(contents).encode()).hexdigest()[:16]

    def mixture(self) -> Mixture | None:
        """A part that is itself a mixture shares its weight out among its own parts."""
        inner = [part.mixture() for part in self._parts]
        if self._weights is None and not any(inner):
            return None
        numbers: list[np.ndarray] = []
        weights: list[float] = []
        outer = self._weights or map(len, self._parts)
        for part, own, weight in zip(self._parts, inner, outer, strict=True):
            own = own or Mixture(np.zeros(len(part), np.uint16), np.ones(1))
            shares = own.weights * (np.bincount(own.parts, minlength=len(own.weights)) > 0)
            numbers.append(own.parts + len(weights))
            weights += (weight * shares / (shares.sum() or 1)).tolist()
        return Mixture(np.concatenate(numbers), np.array(weights))

    def check_unchanged(self, every_file: bool = False) -> None:
        for part in self._parts:
            part.check_unchanged(every_file)

    def filename(self, row: int, absolute: bool = False) -> str:
        number, row = self._locate(row)
        return self._parts[number].filename(row, absolute)

    def read_sizes(self, rows: np.ndarray | None = None) -> np.ndarray:
        return self._gathered(rows, lambda number, own: self._parts[number].read_sizes(own))

    def read_original_sizes(self, rows: np.ndarray) -> np.ndarray:
        return self._gathered(rows, lambda n, own: self._parts[n].read_original_sizes(own))

    def read_column(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        def read(number: int, own: np.ndarray | None) -> np.ndarray:
            return self._adapted(number, name, self._parts[number].read_column(name, own))

        return self._gathered(rows, read)

    def read_ragged(self, name: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        places, values, lengths = [], [], []
        for number, at, own in self._by_part(rows):
            found, counts = self._parts[number].read_ragged(name, own)
            places.append(at)
            values.append(self._adapted(number, name, found))
            lengths.append(counts)
        offsets = np.append(0, np.cumsum(np.concatenate(lengths)))
        order, counts = spans(offsets, np.argsort(np.concatenate(places)))
        return np.concatenate(values)[order], counts

    def read_row(self, name: str, row: int) -> np.ndarray:
        number, row = self._locate(row)
        return self._adapted(number, name, self._parts[number].read_row(name, row))

    def read_lengths(self, name: str) -> np.ndarray:
        return np.concatenate([part.read_lengths(name) for part in self._parts])

    def read_bytes(self, places: np.ndarray) -> list[np.ndarray]:
        files = {number: iter(part.read_bytes(own)) for number, part, own in self._owners(places)}
        return [next(files[number]) for number in (places[:, 0] % len(self._parts)).tolist()]

    def fetch_ahead(self, places: np.ndarray) -> object:
        return [part.fetch_ahead(own) for _, part, own in self._owners(places)]

    def read_files(self, stem: str, rows: np.ndarray) -> list[np.ndarray]:
        files: list[Any] = [None] * len(rows)
        for number, at, own in self._by_part(rows):
            for place, file in zip(at, self._parts[number].read_files(stem, own), strict=True):
                files[place] = file
        return files

    def _owners(self, places: np.ndarray) -> Iterator[tuple[int, DataSource, np.ndarray]]:
        """Each part that has some of the places, with its number and its own form of them."""
        shards, numbers = np.divmod(places[:, 0], len(self._parts))
        own = np.column_stack([shards, places[:, 1:]])
        for number in np.unique(numbers).tolist():
            yield number, self._parts[number], own[numbers == number]

    def _locate(self, row: int) -> tuple[int, int]:
        number = int(np.searchsorted(self._starts, row, "right")) - 1
        return number, row - int(self._starts[number])

    def _by_part(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each part that has some of the rows, with their places and its own numbers for them."""
        numbers = np.searchsorted(self._starts[1:], rows, "right")
        for number in np.flatnonzero(np.bincount(numbers)).tolist():
            at = np.flatnonzero(numbers == number)
            yield number, at, rows[at] - self._starts[number]

    def _gathered(
        self, rows: np.ndarray | None, read: Callable[[int, Any], np.ndarray]
    ) -> np.ndarray:
        if rows is None:
            return read_only(np.concatenate([read(n, None) for n in range(len(self._parts))]))
        # The largest share is read straight into place, with its row 0 in the others' places.
        (number, at, own), *others = sorted(self._by_part(rows), key=lambda part: -len(part[1]))
        filled = np.zeros(len(rows), np.int64)
        filled[at] = own
        whole = read(number, filled)
        for number, at, own in others:
            whole[at] = read(number, own)
        return whole

    def _adapted(self, number: int, name: str, values: np.ndarray) -> np.ndarray:
        """A part's values, with the whole's shard numbers, labels and types."""
        if name.endswith(".place"):
            return np.asarray(values * [len(self._parts), 1, 1] + [number, 0, 0])
        for change in self._changes[number].get(name, ()):
            values = change(values)
        return values


def _checked(weights: Any, count: int) -> list[float] | None:
    if weights is None:
        return None
    try:
        shares = np.asarray(weights, float)
    except (TypeError, ValueError):
        shares = np.zeros(0)
    if shares.shape != (count,) or not (shares.min() >= 0 and 0 < shares.sum() < np.inf):
        raise OptionError(
            f"weights is {weights!r:.80}, but there are {count} stores; give each a number that "
            "is not negative, and at least one above 0."
        )
    return list((shares / shares.sum()).tolist())
