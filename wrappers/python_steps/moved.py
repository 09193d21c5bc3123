"""Masks, boxes and points that Python has made, in a form in which geometry can move them further.

Their kinds write them as they would for a store, but into memory, and then read them from there.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from dali_pipes.errors import OptionError, SourceError
from dali_pipes.fields import EncodedSample, Kind, Size, describe, kind_of

#: The keys of objects that tell about the whole image, and so never move.
OF_THE_IMAGE = ("image_id", "original_size")


class MovedSample(EncodedSample):
    """It keeps masks as arrays."""

    def __init__(self, size: Size) -> None:
        super().__init__(size, size)
        self.masks: dict[str, np.ndarray] = {}

    def add_mask(self, stem: str, ids: np.ndarray) -> None:
        self.masks[stem] = ids.astype(np.int16)[..., None]

    def mask(self, stem: str) -> np.ndarray:
        """`H×W×1` ids. A live dataset gives no `pixel_mask`, which starts as ones."""
        return self.masks[stem] if stem in self.masks else np.ones((*self.stored, 1), np.int16)


def with_wanted_keys_only(kind: Kind) -> Kind:
    """A step sees only the keys of the objects that the loader was asked for."""
    if not kind.has_boxes:
        return kind
    keys = {key: field for key, field in kind.field.keys.items() if key in ("labels", *kind.keys)}
    wanted = [key for key in kind.keys if key not in OF_THE_IMAGE]
    return kind_of(kind.name, msgspec.structs.replace(kind.field, keys=keys), wanted)


def written(
    kinds: Sequence[Kind], targets: dict[str, Any], size: Size, allows_other_keys: bool
) -> MovedSample:
    """Take these kinds' values out of `targets`. Of objects, the keys that do not move stay."""
    sample = MovedSample(size)
    for kind in kinds:
        if kind.name not in targets:
            continue
        value = targets.pop(kind.name)
        if kind.has_boxes:
            value, targets[kind.name] = _split_objects(kind, value, allows_other_keys)
        kind.write(kind.parse(value), sample)
    return sample


def _split_objects(
    kind: Kind, objects: object, allows_other_keys: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    if not isinstance(objects, Mapping) or "boxes" not in objects:
        raise SourceError(f"its {kind.name} are {describe(objects)}, not a dict with 'boxes'")
    moving = {key: value for key, value in objects.items() if key in ("boxes", *kind.field.keys)}
    staying = {key: value for key, value in objects.items() if key not in moving}
    new_keys = [key for key in staying if key not in OF_THE_IMAGE]
    if new_keys and not allows_other_keys:
        raise SourceError(f"it adds the key {new_keys[0]!r}; do that in target_transform")
    if "labels" not in moving and not allows_other_keys:
        raise SourceError(f"its {kind.name} have lost their 'labels'")
    return moving, staying


class MovedTargets:
    """Implements `fields.ColumnReader` for the samples of one batch, and their partners."""

    def __init__(self) -> None:
        self._samples: list[MovedSample] = []

    def add(self, samples: Sequence[MovedSample]) -> np.ndarray:
        """The rows that they get."""
        self._samples += samples
        return np.arange(len(self._samples) - len(samples), len(self._samples))

    def read_sizes(self, rows: np.ndarray | None = None) -> np.ndarray:
        return np.array([sample.stored for sample in self._chosen(rows)])

    def read_original_sizes(self, rows: np.ndarray) -> np.ndarray:
        return self.read_sizes(rows)

    def read_column(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        return np.stack([sample.fixed[name] for sample in self._chosen(rows)])

    def read_ragged(self, name: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values = [sample.ragged[name] for sample in self._chosen(rows)]
        return np.concatenate(values), np.array([len(row) for row in values])

    def read_row(self, name: str, row: int) -> np.ndarray:
        return self._samples[row].ragged[name]

    def read_files(self, stem: str, rows: np.ndarray) -> list[np.ndarray]:
        raise OptionError(
            "min_visibility with from_masks needs the stored masks, but Python has made these; "
            "drop one of the two."
        )

    def read_bytes(self, places: np.ndarray) -> list[np.ndarray]:
        raise NotImplementedError("Kinds that can pass Python have no files.")

    def _chosen(self, rows: np.ndarray | None) -> list[MovedSample]:
        return self._samples if rows is None else [self._samples[row] for row in rows]
