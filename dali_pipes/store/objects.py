"""The views that choose among a store's objects, relabel them, or put others in their place."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import msgspec
import numpy as np

from dali_pipes.errors import OptionError, SourceError, listing, positive_number, warn
from dali_pipes.fields import EncodedSample, Field, Objects, as_array, describe
from dali_pipes.fields.base import renumbered
from dali_pipes.fields.derived import OBJECTS
from dali_pipes.fields.regions import flat_table
from dali_pipes.store.manifest import LABEL
from dali_pipes.store.mapped import spans
from dali_pipes.store.source import DataSource
from dali_pipes.store.views import Selection, View

#: Where each sample is one object: the column of its (top, left, height, width) in its image.
WINDOW = "image.window"
BOXES, LABELS = f"{OBJECTS}.boxes", f"{OBJECTS}.labels"
ClassMap = Mapping[str, int] | Sequence[str] | str


class _ObjectsView(View):
    """A view whose rows have these `counts` of objects, and some columns of its own."""

    def __init__(self, parent: DataSource, field: Field, counts: np.ndarray) -> None:
        super().__init__(parent)
        self.fields = {**parent.fields, OBJECTS: field}
        self._offsets = np.append(0, counts.cumsum())
        self._of_objects = {BOXES, *(f"{OBJECTS}.{key}" for key in field.keys)}
        #: By column, a value for each of all objects.
        self._given: dict[str, np.ndarray] = {}

    def read_ragged(self, name: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if name not in self._given:
            return super().read_ragged(name, rows)
        indices, counts = spans(self._offsets, rows)
        return self._given[name][indices], counts

    def read_row(self, name: str, row: int) -> np.ndarray:
        if name not in self._of_objects:
            return super().read_row(name, row)
        return self.read_ragged(name, np.array([row]))[0]

    def read_lengths(self, name: str) -> np.ndarray:
        return np.diff(self._offsets) if name in self._of_objects else super().read_lengths(name)


class SomeObjects(_ObjectsView):
    """`ranks` tells, for one row after the other, which of its parent's objects it keeps."""

    def __init__(self, parent: DataSource, ranks: np.ndarray, counts: np.ndarray) -> None:
        super().__init__(parent, parent.fields[OBJECTS], counts)
        self._ranks = ranks
        self._tables = {masks.table_column for masks in objects_in(parent).mask_keys}

    def read_ragged(self, name: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if name in self._tables:
            tables = [self.read_row(name, row) for row in rows.tolist()]
            return np.concatenate(tables), np.array([len(table) for table in tables])
        if name not in self._of_objects:
            return super().read_ragged(name, rows)
        values, all_counts = self._parent.read_ragged(name, rows)
        indices, counts = spans(self._offsets, rows)
        firsts = all_counts.cumsum() - all_counts
        return values[firsts.repeat(counts) + self._ranks[indices]], counts

    def read_row(self, name: str, row: int) -> np.ndarray:
        if name not in self._tables:
            return super().read_row(name, row)
        count = len(self._parent.read_row(BOXES, row))
        table = flat_table(self._parent.read_row(name, row)).reshape(count, -1 if count else 1)
        return table[self._ranks[self._offsets[row] : self._offsets[row + 1]]].ravel()


class Relabelled(View):
    """The label `i` becomes `labels[i]`, among these classes."""

    def __init__(self, parent: DataSource, labels: np.ndarray, classes: tuple[str, ...]) -> None:
        super().__init__(parent)
        field = msgspec.structs.replace(parent.fields[OBJECTS], classes=classes)
        self.fields, self._labels = {**parent.fields, OBJECTS: field}, labels

    def read_ragged(self, name: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, counts = super().read_ragged(name, rows)
        return renumbered(self._labels, values) if name == LABELS else values, counts

    def read_row(self, name: str, row: int) -> np.ndarray:
        values = super().read_row(name, row)
        return renumbered(self._labels, values) if name == LABELS else values


class OtherObjects(_ObjectsView):
    """A user's objects, with a dict for each row."""

    def __init__(self, parent: DataSource, samples: Sequence[Mapping[str, Any]]) -> None:
        kind = Objects(OBJECTS, _field_for(samples, parent.fields.get(OBJECTS)))
        written = [_written(kind, parent, row, objects) for row, objects in enumerate(samples)]
        super().__init__(parent, kind.field, np.array([len(one[BOXES]) for one in written]))
        self._given = {name: np.concatenate([one[name] for one in written]) for name in written[0]}
        self._had_objects = f"{OBJECTS}.image_id" in parent.columns
        if not self._had_objects:
            self.default_target = [OBJECTS]

    @property
    def columns(self) -> dict[str, bool]:
        others = self._parent.columns.items()
        kept = {name: is_ragged for name, is_ragged in others if name.partition(".")[0] != OBJECTS}
        of_images = {f"{OBJECTS}.image_id": False, f"{OBJECTS}.original_size": False}
        return kept | of_images | dict.fromkeys(self._given, True)

    def read_column(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        if self._had_objects or not name.startswith(f"{OBJECTS}."):
            return super().read_column(name, rows)
        rows = np.arange(len(self)) if rows is None else rows
        is_id = name == f"{OBJECTS}.image_id"
        return np.full(len(rows), -1) if is_id else self.read_original_sizes(rows)


class PerObject(View):
    """Each of the parent's rows has one object. This adds its window, and its label as a field."""

    def __init__(self, parent: DataSource, padding: float, aspect: float | None) -> None:
        super().__init__(parent)
        rows = np.arange(len(parent))
        boxes = parent.read_ragged(BOXES, rows)[0].reshape(-1, 2, 2)[..., ::-1].astype(float)
        sizes = (boxes[:, 1] - boxes[:, 0]) * padding
        if aspect:
            sizes = np.maximum(sizes, sizes[:, ::-1] * [1 / aspect, aspect])
        sizes = np.rint(sizes).clip(1)
        # A window must have a pixel of its image.
        corners = np.rint(boxes.mean(1) - sizes / 2).clip(1 - sizes, parent.read_sizes() - 1)
        self._fixed = {WINDOW: np.hstack([corners, sizes]).astype(np.int64)}
        if LABEL not in parent.fields:
            self.fields = {**parent.fields, LABEL: Field("label", parent.fields[OBJECTS].classes)}
            self._fixed[LABEL] = parent.read_ragged(LABELS, rows)[0]

    @property
    def columns(self) -> dict[str, bool]:
        return self._parent.columns | dict.fromkeys(self._fixed, False)

    def read_column(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        if name not in self._fixed:
            return super().read_column(name, rows)
        return self._fixed[name][np.arange(len(self)) if rows is None else rows]


def objects_in(source: DataSource) -> Objects:
    field = source.fields.get(OBJECTS)
    if field is None or field.kind != "objects" or not field.annotated:
        raise OptionError(f"{source.title} has no annotated objects.")
    return Objects(OBJECTS, field)


def with_objects(
    source: DataSource, objects: Iterable[Any] | None, class_map: ClassMap | None, drop_empty: bool
) -> DataSource:
    if objects is not None:
        samples = list(objects)
        if len(samples) != len(source):
            raise OptionError(
                f"objects has {len(samples):,} values, but {source.title} has "
                f"{len(source):,} samples."
            )
        are_dicts = all(isinstance(sample, Mapping) for sample in samples)
        source = OtherObjects(source, samples) if are_dicts else _flagged(source, samples)
    if class_map is not None:
        source = _with_classes(source, class_map)
    objects_in(source)
    return Selection(source, source.read_lengths(BOXES) > 0) if drop_empty else source


def per_object(source: DataSource, padding: float, aspect: float | None) -> DataSource:
    objects_in(source)
    if WINDOW in source.columns:
        raise OptionError(f"{source.title} has a sample for each object already.")
    rows, ranks = _rows_and_ranks(source.read_lengths(BOXES))
    singles = SomeObjects(Selection.of_rows(source, rows), ranks, np.ones(len(rows), np.int64))
    padding = positive_number("padding", padding) or 1
    return PerObject(singles, padding, positive_number("aspect", aspect))


def _rows_and_ranks(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each of all objects: its row, and its number within that."""
    rows = np.arange(len(counts)).repeat(counts)
    return rows, np.arange(len(rows)) - (counts.cumsum() - counts)[rows]


def _keeping(source: DataSource, is_kept: np.ndarray) -> DataSource:
    rows, ranks = _rows_and_ranks(source.read_lengths(BOXES))
    return SomeObjects(source, ranks[is_kept], np.bincount(rows[is_kept], minlength=len(source)))


def _flagged(source: DataSource, samples: Sequence[object]) -> DataSource:
    objects_in(source)
    flags = list(map(as_array, samples))
    for row, (values, count) in enumerate(zip(flags, source.read_lengths(BOXES), strict=True)):
        if values.shape != (count,) or (count and values.dtype != bool):
            raise OptionError(
                f"objects has {describe(samples[row])} for {source.filename(row)}; give each row a "
                f"dict with boxes and labels, or a boolean for each of its {count} objects."
            )
    return _keeping(source, np.concatenate(flags).astype(bool))


def _with_classes(source: DataSource, class_map: ClassMap) -> DataSource:
    names = objects_in(source).field.classes
    old = source.read_ragged(LABELS, np.arange(len(source)))[0]
    names += tuple(map(str, range(len(names), old.max(initial=-1) + 1)))
    new_labels = _checked_map(class_map, names, source.title)
    labels = np.array([new_labels.get(name, -1) for name in names])
    first_names = {label: name for name, label in reversed(new_labels.items())}
    classes = tuple(first_names.get(label, str(label)) for label in range(max(first_names) + 1))
    is_kept = renumbered(labels, old) >= 0
    return Relabelled(source if is_kept.all() else _keeping(source, is_kept), labels, classes)


def _checked_map(class_map: ClassMap, names: Sequence[str], title: str) -> dict[str, int]:
    if class_map == "contiguous":  # a number that no class has is its own name
        class_map = [name for label, name in enumerate(names) if name != str(label)] or names
    if isinstance(class_map, str) or not len(class_map):
        raise OptionError(
            f"class_map is {class_map!r}; use a dict from names to labels, a list of names, or "
            "'contiguous'."
        )
    if not isinstance(class_map, Mapping):
        class_map = {name: label for label, name in enumerate(dict.fromkeys(class_map))}
    if unknown := [name for name in class_map if name not in names]:
        raise OptionError(
            f"class_map names {listing(map(repr, unknown))}, but {title} has {listing(names)}."
        )
    if not all(isinstance(label, Integral) and label >= 0 for label in class_map.values()):
        raise OptionError("class_map must give whole labels from 0; leave a class out to drop it.")
    return {name: int(label) for name, label in class_map.items()}


def _field_for(samples: Sequence[Mapping[str, Any]], old: Field | None) -> Field:
    """A key that the store has keeps its kind. Any other is taken for plain numbers."""
    example = next((one for one in samples if len(one.get("boxes", ()))), samples[0])
    old_keys = old.keys if old else {}
    keys = {"labels": Field("array", dtype="int64")}
    for key in example.keys() - {"boxes", "labels", "image_id", "original_size"}:
        if key == "masks" or (key in old_keys and old_keys[key].kind == "planes"):
            raise OptionError(
                f"with_objects cannot take {key}, since masks are stored as files. Convert these "
                "samples, or keep some of the store's own objects by a boolean for each."
            )
        values = as_array(example[key])
        kind = {"keypoints": "points", "corners": "corners"}.get(key, "array")
        is_whole = kind == "array" and values.dtype.kind != "f"
        guess = Field(kind, dtype="int64" if is_whole else "float32", shape=values.shape[1:])
        keys[key] = old_keys.get(key, guess)
    if lost := [key for key, field in old_keys.items() if field.kind == "planes"]:
        warn(
            f"The new objects have no {listing(lost)}. A boolean for each object would keep those."
        )
    return Field("objects", old.classes if old else (), keys=dict(sorted(keys.items())))


def _written(
    kind: Objects, source: DataSource, row: int, objects: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    """One row's ragged columns."""
    height, width = source.read_sizes(np.array([row]))[0].tolist()
    sample = EncodedSample((height, width), (height, width))
    try:
        if not {"boxes", "labels"} <= objects.keys():
            raise SourceError("they need the keys 'boxes' and 'labels'")
        kind.write(kind.parse(objects), sample)
    except (SourceError, ValueError) as error:
        raise OptionError(
            f"The objects for {source.filename(row)} cannot be used: {error}."
        ) from None
    labels, count = sample.ragged[LABELS], len(kind.field.classes)
    if count and labels.size and labels.max() >= count:
        raise OptionError(
            f"The objects for {source.filename(row)} have the label {labels.max()}, but there are "
            f"{count} classes."
        )
    if sample.notes:
        warn("with_objects leaves out boxes without area; they must be XYXY, in pixels.")
    return sample.ragged
