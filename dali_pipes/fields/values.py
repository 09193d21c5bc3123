"""The kinds that geometry leaves alone: labels, arrays and texts."""

import json
from functools import cached_property
from typing import Any

import numpy as np

from dali_pipes.errors import SourceError
from dali_pipes.fields.base import Batch, Canvas, EncodedSample, Kind, as_array, describe


class Array(Kind):
    """Numbers of one shape. With `classes`, each number is one class's flag or share."""

    default_name = "target"

    def write(self, value: Any, sample: EncodedSample) -> None:
        values, shape = np.asarray(value, self.field.dtype), self.field.shape
        if values.shape != shape:
            raise SourceError(f"its {self.name} has shape {values.shape}, the others {shape}")
        sample.fixed[self.name] = values

    def read(self, batch: Batch) -> Any:
        return batch.tensor(batch.source.read_column(self.name, batch.rows))

    def draw(self, value: Any, canvas: Canvas) -> None:
        if self.field.classes:
            flags = zip(self.field.classes, value.tolist(), strict=False)
            canvas.caption(", ".join(name for name, flag in flags if flag))
        else:
            canvas.caption(str(np.round(value.tolist(), 3)))


class Label(Array):
    """A class number, or -1 for none."""

    default_name, is_class = "label", True

    @cached_property
    def _labels(self) -> dict[str, int]:
        return {name: label for label, name in enumerate(self.field.classes)}

    def parse(self, value: Any) -> int:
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

    def write(self, value: Any, sample: EncodedSample) -> None:
        sample.fixed[self.name] = np.asarray(value, np.int64)

    def draw(self, value: Any, canvas: Canvas) -> None:
        if not value.ndim:
            return canvas.caption(self.class_name(value.item()))
        shares = value.tolist()  # after MixUp or CutMix: show the two largest
        top = sorted(range(len(shares)), key=shares.__getitem__)[:-3:-1]
        names = (f"{shares[i]:.0%} {self.class_name(i)}" for i in top if shares[i] >= 0.005)
        canvas.caption(", ".join(names))


class Texts(Kind):
    """A list of strings, such as captions. It is stored as JSON."""

    default_name, mixes = "captions", False

    def parse(self, value: Any) -> list[str]:
        return [value] if isinstance(value, str) else list(map(str, value))

    def write(self, value: Any, sample: EncodedSample) -> None:
        sample.ragged[self.name] = np.frombuffer(json.dumps(list(value)).encode(), np.uint8)

    def read(self, batch: Batch) -> Any:
        return [json.loads(batch.source.read_row(self.name, row).tobytes()) for row in batch.rows]

    def draw(self, value: Any, canvas: Canvas) -> None:
        for text in value[:1]:
            canvas.caption(text)


class Index(Kind):
    """Each sample's row number. Every store offers it, and none stores it."""

    mixes = False

    def read(self, batch: Batch) -> Any:
        return batch.tensor(batch.rows.copy())

    def draw(self, value: Any, canvas: Canvas) -> None:
        pass
