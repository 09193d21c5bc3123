"""The view that puts several data sources one after the other."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dali_pipes.errors import OptionError, listing
from dali_pipes.store.joining import joined_fields, joined_images
from dali_pipes.store.mapped import spans
from dali_pipes.store.objects import WINDOW
from dali_pipes.store.source import DataSource, Mixture
from dali_pipes.store.views import read_only
from dali_pipes.store.with_columns import default_among


class Concatenation:
    """A `DataSource` whose parts are other ones.

    Shard `s` of part `p` is its shard `s * len(parts) + p`.
    """

    def __init__(self, parts: Sequence[DataSource], weights: ArrayLike | None) -> None:
        self._parts, self._weights = parts, _checked(weights, len(parts))
        self._starts = np.cumsum([0, *map(len, parts)])
        self.title = f"the concatenation of {listing((part.title for part in parts), 3)}"
        if len({WINDOW in part.columns for part in parts}) > 1:
            raise OptionError("A view from per_object joins only others; call it after concat.")
        self.images = joined_images(parts)
        self.fields, self._changes, self.refused_targets = joined_fields(parts)
        self.default_target = default_among(parts[0].default_target, self.fields, self)
        self.aliases: dict[str, str] = {}
        for part in reversed(parts):  # so that the first part has the last word
            self.aliases |= part.aliases

    def __len__(self) -> int:
        return int(self._starts[-1])

    @cached_property
    def identity(self) -> str:
        contents = [part.identity for part in self._parts], self._weights
        return hashlib.sha256(repr(contents).encode()).hexdigest()[:16]

    @property
    def columns(self) -> dict[str, bool]:
        first, *others = (part.columns for part in self._parts)
        return {name: first[name] for name in first if all(name in other for other in others)}

    def mixture(self) -> Mixture | None:
        """A part that is itself a mixture shares its weight out among its own parts."""
        inner = [part.mixture() for part in self._parts]
        if self._weights is None and not any(inner):
            return None
        numbers: list[np.ndarray] = []
        weights: list[float] = []
        outer = self._weights or map(len, self._parts)
        for part, mixture, weight in zip(self._parts, inner, outer, strict=True):
            mixture = mixture or Mixture(np.zeros(len(part), np.uint16), np.ones(1))
            shares = mixture.weights * (
                np.bincount(mixture.parts, minlength=len(mixture.weights)) > 0
            )
            numbers.append(mixture.parts + len(weights))
            weights += (weight * shares / (shares.sum() or 1)).tolist()
        return Mixture(np.concatenate(numbers), np.array(weights))

    def check_unchanged(self, every_file: bool = False) -> None:
        for part in self._parts:
            part.check_unchanged(every_file)

    def filename(self, row: int, absolute: bool = False) -> str:
        number, row = self._locate(row)
        return self._parts[number].filename(row, absolute)

    def read_sizes(self, rows: np.ndarray | None = None) -> np.ndarray:
        return self._gathered(
            rows, lambda number, part_rows: self._parts[number].read_sizes(part_rows)
        )

    def read_original_sizes(self, rows: np.ndarray) -> np.ndarray:
        return self._gathered(
            rows, lambda number, part_rows: self._parts[number].read_original_sizes(part_rows)
        )

    def read_column(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        def read(number: int, part_rows: np.ndarray | None) -> np.ndarray:
            return self._adapted(number, name, self._parts[number].read_column(name, part_rows))

        return self._gathered(rows, read)

    def read_ragged(self, name: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        all_indices, values, lengths = [], [], []
        for number, indices, part_rows in self._by_part(rows):
            found, counts = self._parts[number].read_ragged(name, part_rows)
            all_indices.append(indices)
            values.append(self._adapted(number, name, found))
            lengths.append(counts)
        offsets = np.append(0, np.cumsum(np.concatenate(lengths)))
        order, counts = spans(offsets, np.argsort(np.concatenate(all_indices)))
        return np.concatenate(values)[order], counts

    def read_row(self, name: str, row: int) -> np.ndarray:
        number, row = self._locate(row)
        return self._adapted(number, name, self._parts[number].read_row(name, row))

    def read_lengths(self, name: str) -> np.ndarray:
        return np.concatenate([part.read_lengths(name) for part in self._parts])

    def read_bytes(self, places: np.ndarray) -> list[np.ndarray]:
        files = {
            number: iter(part.read_bytes(part_places))
            for number, part, part_places in self._owners(places)
        }
        return [next(files[number]) for number in (places[:, 0] % len(self._parts)).tolist()]

    def fetch_ahead(self, places: np.ndarray) -> object:
        return [part.fetch_ahead(part_places) for _, part, part_places in self._owners(places)]

    def read_files(self, stem: str, rows: np.ndarray) -> list[np.ndarray]:
        files: dict[int, np.ndarray] = {}
        for number, indices, part_rows in self._by_part(rows):
            part_files = self._parts[number].read_files(stem, part_rows)
            files.update(zip(indices.tolist(), part_files, strict=True))
        return [files[index] for index in range(len(rows))]

    def _owners(self, places: np.ndarray) -> Iterator[tuple[int, DataSource, np.ndarray]]:
        """Each part that has some of the places, with its number and its own form of them."""
        shards, numbers = np.divmod(places[:, 0], len(self._parts))
        part_places = np.column_stack([shards, places[:, 1:]])
        for number in np.unique(numbers).tolist():
            yield number, self._parts[number], part_places[numbers == number]

    def _locate(self, row: int) -> tuple[int, int]:
        number = int(np.searchsorted(self._starts, row, "right")) - 1
        return number, row - int(self._starts[number])

    def _by_part(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each part that has some of the rows, with their indices and its own numbers for them."""
        numbers = np.searchsorted(self._starts[1:], rows, "right")
        for number in np.flatnonzero(np.bincount(numbers)).tolist():
            indices = np.flatnonzero(numbers == number)
            yield number, indices, rows[indices] - self._starts[number]

    def _gathered(
        self, rows: np.ndarray | None, read: Callable[[int, Any], np.ndarray]
    ) -> np.ndarray:
        if rows is None:
            return read_only(np.concatenate([read(n, None) for n in range(len(self._parts))]))
        # The largest share is read straight into the result. Its row 0 stands in for the rest.
        (number, indices, part_rows), *others = sorted(
            self._by_part(rows), key=lambda part: -len(part[1])
        )
        filled = np.zeros(len(rows), np.int64)
        filled[indices] = part_rows
        whole = read(number, filled)
        for number, indices, part_rows in others:
            whole[indices] = read(number, part_rows)
        return whole

    def _adapted(self, number: int, name: str, values: np.ndarray) -> np.ndarray:
        """A part's values, with the whole's shard numbers, labels and types."""
        if name.endswith(".place"):
            return np.asarray(values * [len(self._parts), 1, 1] + [number, 0, 0])
        for change in self._changes[number].get(name, ()):
            values = change(values)
        return values


def _checked(weights: ArrayLike | None, count: int) -> list[float] | None:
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
