"""The view that replaces, adds and leaves out columns."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from dali_pipes.errors import OptionError, listing
from dali_pipes.fields import Field, Text, as_array, describe, kind_of
from dali_pipes.store.manifest import LABEL
from dali_pipes.store.mapped import spans
from dali_pipes.store.source import DataSource, kind_in
from dali_pipes.store.views import View, read_only


class WithColumns(View):
    """Its identity is its parent's: the rows are the same, so a checkpoint still fits them."""

    def __init__(self, parent: DataSource, columns: Mapping[str, object]) -> None:
        super().__init__(parent)
        self.fields = dict(parent.fields)
        self._fixed: dict[str, tuple[np.ndarray, str]] = {}
        #: Each text column's bytes, and where its rows start.
        self._ragged: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        for name, values in columns.items():
            name = name if name in parent.fields else parent.aliases.get(name, name)
            if name in (parent.images.field, "index", "filename"):
                raise OptionError(f"with_columns cannot change {name!r}; choose another name.")
            if values is None:
                self.fields.pop(kind_in(parent, name).name, None)
            else:
                self._add(name, self._array(name, values))
        self.default_target = default_among(parent.default_target, self.fields, self)

    @property
    def columns(self) -> dict[str, bool]:
        fields = self._parent.fields
        gone = {kind_of(name, fields[name]).stem for name in fields.keys() - self.fields.keys()}
        replaced = {*gone, *self._fixed, *self._ragged}
        kept = {
            name: is_ragged
            for name, is_ragged in self._parent.columns.items()
            if name.partition(".")[0] not in replaced
        }
        return kept | dict.fromkeys(self._fixed, False) | dict.fromkeys(self._ragged, True)

    def read_column(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        if name not in self._fixed:
            return super().read_column(name, rows)
        values, dtype = self._fixed[name]
        if rows is None:
            return read_only(values.astype(dtype, copy=False))
        return values[rows].astype(dtype, copy=False)

    def read_ragged(self, name: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if name not in self._ragged:
            return super().read_ragged(name, rows)
        values, offsets = self._ragged[name]
        indices, lengths = spans(offsets, rows)
        return values[indices], lengths

    def _array(self, name: str, given: object) -> np.ndarray:
        """A copy, unless it is a read-only memory map, as of cached logits."""
        try:
            if isinstance(given, np.memmap) and not given.flags.writeable:
                values = np.asarray(given)
            elif isinstance(given, list | tuple) and any(isinstance(v, str) for v in given):
                values = np.array(given, object)  # a plain array pads all to the longest
            else:
                values = as_array(given)
        except (TypeError, ValueError, RuntimeError) as error:
            raise OptionError(
                f"The column {name!r} is not an array of one shape: {error}"
            ) from None
        if values.shape[:1] != (len(self),):
            count = f"has {len(values):,} values" if values.ndim else "is a single value"
            raise OptionError(
                f"The column {name!r} {count}, but {self._parent.title} has {len(self):,} samples."
            )
        return values

    def _add(self, name: str, values: np.ndarray) -> None:
        old = self.fields.get(name) or Field("label" if name == LABEL else "array")
        if values.dtype.kind in "OUT":
            if values.ndim == 1 and all(isinstance(value, str) for value in values):
                if not kind_of(name, old).is_class:
                    return self._add_text(name, values)
                old, values = _labels_of(values, old)
            else:
                odd = next((v for v in values if not isinstance(v, str)), values[0])
                raise OptionError(
                    f"The column {name!r} holds {describe(odd)}; give numbers only, or a string "
                    "for each row."
                )
        if values.dtype.kind not in "biuf":
            raise OptionError(f"The column {name!r} holds {values.dtype}; give numbers or strings.")
        dtype: Any = {"b": "bool", "f": "float32"}.get(values.dtype.kind, "int64")
        if kind_of(name, old).is_class and values.ndim == 1 and dtype != "float32":
            self._check_labels(name, values, old)
            field, dtype = Field("label", old.classes), "int64"
        else:  # soft labels keep the names of their classes
            classes = old.classes if values.shape[1:] == (len(old.classes),) else ()
            field = Field("array", classes, dtype=dtype, shape=values.shape[1:])
        self.fields[name], self._fixed[kind_of(name, field).stem] = field, (values, dtype)

    def _add_text(self, name: str, values: np.ndarray) -> None:
        kind = Text(name, Field("text"))
        rows = list(map(kind.encode, values))
        offsets = np.cumsum([0, *map(len, rows)])
        self.fields[name] = kind.field
        self._ragged[kind.stem] = np.frombuffer(b"".join(rows), np.uint8), offsets

    def _check_labels(self, name: str, labels: np.ndarray, field: Field) -> None:
        wrong = np.flatnonzero((labels < -1) | (labels >= (len(field.classes) or np.inf)))
        if wrong.size:
            raise OptionError(
                f"The column {name!r} gives row {wrong[0]:,} the label {labels[wrong[0]]}, but "
                f"{self._parent.title} has {len(field.classes):,} classes "
                f"({listing(field.classes, 4)}); to add classes, give the labels as names."
            )


def default_among(wanted: list[str], fields: Mapping[str, Field], view: DataSource) -> list[str]:
    """The default targets that are still there, or else the first field that is."""
    others = [name for name in fields if name != view.images.field]
    if not others:
        raise OptionError(f"{view.title} would have no target: {listing(wanted)} is left out.")
    return [name for name in wanted if name in fields] or others[:1]


def _labels_of(names: np.ndarray, field: Field) -> tuple[Field, np.ndarray]:
    """Labels for class names. New classes come after the known ones, sorted."""
    classes = (*field.classes, *sorted(set(names.tolist()) - set(field.classes)))
    labels = {name: label for label, name in reversed(list(enumerate(classes)))}
    found = np.fromiter(map(labels.__getitem__, names), np.int64, len(names))
    return msgspec.structs.replace(field, classes=classes), found
