"""The kinds that geometry leaves alone: labels, arrays and texts."""

import itertools
import json
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dali_pipes.aliases import Tensor
from dali_pipes.errors import SourceError
from dali_pipes.fields import doubts
from dali_pipes.fields.base import (
    Batch,
    Canvas,
    ColumnReader,
    EncodedSample,
    Kind,
    Renumbering,
    as_array,
    describe,
    renumbered,
)

_ROWS_AT_ONCE = 4096


class Array(Kind):
    """Numbers of one shape. With `classes`, each number is one class's flag or share."""

    default_name, can_mix = "target", True

    def parse_cell(self, value: object) -> object:
        """A missing number is NaN, or -1 among whole ones."""
        if value is None:
            return np.full(self.field.shape, np.nan if self.field.dtype == "float32" else -1)
        return value

    def write(self, value: ArrayLike, sample: EncodedSample) -> None:
        with np.errstate(over="ignore"):
            values, shape = np.asarray(value, self.field.dtype), self.field.shape
        if values.shape != shape:
            raise SourceError(f"its {self.name} has shape {values.shape}, the others {shape}")
        if values.dtype.kind != "f" and (values != np.asarray(value)).any():
            raise SourceError(f"its {self.name} has fractions, but the first sample's is whole")
        sample.fixed[self.stem] = values
        sample.remarks += doubts.of_floats(self.name, value, values)

    def column(self, source: ColumnReader, rows: np.ndarray) -> np.ndarray:
        return source.read_column(self.stem, rows)

    def renumbering(self, labels: np.ndarray, count: int) -> Renumbering:
        return {self.stem: partial(_spread, labels, count)}

    def read(self, batch: Batch) -> Tensor:
        return batch.tensor(self.column(batch.source, batch.rows))

    def draw(self, value: Tensor, canvas: Canvas) -> None:
        if self.field.classes:
            flags = zip(self.field.classes, value.tolist(), strict=False)
            canvas.caption(", ".join(name for name, flag in flags if flag))
        else:
            values = np.array2string(as_array(value), precision=3, threshold=6)
            canvas.caption(f"{self.name} {values}")


class Label(Array):
    """A class number, or -1 for none."""

    default_name, is_class = "label", True

    @cached_property
    def _labels(self) -> dict[str, int]:
        return {name: label for label, name in enumerate(self.field.classes)}

    def parse(self, value: object) -> int:
        if value is None:
            return -1
        if isinstance(value, str):
            if value not in self._labels:
                raise SourceError(
                    f"its target {value!r} is not among the classes; pass classes=[...] with "
                    "every name in label order, or give captions as a list"
                )
            return self._labels[value]
        number = as_array(value)
        if number.size != 1 or number.dtype.kind not in "biu" or number.item() < -1:
            raise SourceError(f"its target is {describe(value)}, not a label like the others")
        return int(number.item())

    def write(self, value: ArrayLike, sample: EncodedSample) -> None:
        sample.fixed[self.stem] = np.asarray(value, np.int64)

    def renumbering(self, labels: np.ndarray, count: int) -> Renumbering:
        return {self.stem: partial(renumbered, labels)}

    def draw(self, value: Tensor, canvas: Canvas) -> None:
        if not value.ndim:
            return canvas.caption(self.class_name(int(value)))
        shares = value.tolist()  # after MixUp or CutMix: show the two largest
        top = np.argsort(shares, kind="stable")[::-1][:2].tolist()
        names = (f"{shares[i]:.0%} {self.class_name(i)}" for i in top if shares[i] >= 0.005)
        canvas.caption(", ".join(names))


class Text(Kind):
    """A string, stored as UTF-8. A batch is a list."""

    default_name, version = "text", 2

    def parse(self, value: Any) -> Any:
        return "" if value is None else str(value)

    def parse_cell(self, value: object) -> object:
        if isinstance(value, bool | list | dict):
            return json.dumps(value, ensure_ascii=False, default=str)
        return self.parse(value)

    def encode(self, value: Any) -> bytes:
        return str(value).encode(errors="surrogatepass")

    def decode(self, data: bytes) -> Any:
        return data.decode(errors="surrogatepass")

    def write(self, value: object, sample: EncodedSample) -> None:
        sample.ragged[self.stem] = np.frombuffer(self.encode(value), np.uint8)

    def column(self, source: ColumnReader, rows: np.ndarray) -> np.ndarray:
        values = np.empty(len(rows), object)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            joined, lengths = source.read_ragged(self.stem, rows[start : start + _ROWS_AT_ONCE])
            data, ends = joined.tobytes(), [0, *np.cumsum(lengths).tolist()]
            for index, (first, end) in enumerate(itertools.pairwise(ends), start):
                values[index] = self.decode(data[first:end])
        return values

    def read(self, batch: Batch) -> list[Any]:
        return self.column(batch.source, batch.rows).tolist()

    def draw(self, value: Any, canvas: Canvas) -> None:
        canvas.caption(value)


class Texts(Text):
    """A list of strings, such as captions. It is stored as JSON."""

    default_name, version, is_metadata = "captions", 1, True
    given_as = None

    def parse(self, value: Any) -> list[str]:
        return [value] if isinstance(value, str) else list(map(str, value))

    def parse_cell(self, value: object) -> object:
        return [] if value is None else value

    def encode(self, value: Any) -> bytes:
        return json.dumps(list(value)).encode()

    def decode(self, data: bytes) -> Any:
        return json.loads(data)

    def draw(self, value: Any, canvas: Canvas) -> None:
        for text in value[:1]:
            canvas.caption(text)


def _spread(labels: np.ndarray, count: int, flags: np.ndarray) -> np.ndarray:
    """Move each class's flag to its new index. The classes of other stores get 0."""
    spread = np.zeros((*flags.shape[:-1], count), flags.dtype)
    spread[..., labels] = flags
    return spread
