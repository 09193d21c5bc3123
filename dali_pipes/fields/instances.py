"""The objects' masks: finding each object's pixels in a sample's map of ids, after geometry.

A sample's map may hold the ids of several images, which take turns as `Coordinates` notes. Images
that were blended in lie in a second map, the layer 1.
"""

import io
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from PIL.PngImagePlugin import PngImageFile

from dali_pipes.aliases import Tensor
from dali_pipes.errors import OptionError
from dali_pipes.fields import doubts
from dali_pipes.fields.base import (
    Batch,
    Canvas,
    ColumnReader,
    EncodedSample,
    Field,
    MaskPart,
    Refit,
    Runs,
    Size,
    as_array,
)
from dali_pipes.fields.coordinates import Coordinates
from dali_pipes.fields.masks import Planes
from dali_pipes.fields.object_keys import Values
from dali_pipes.fields.regions import Extent, Regions

#: Ids pass through the DALI graph as signed 16-bit numbers.
_MOST_IDS = 1 << 15


class Instances(NamedTuple):
    """The objects that one sample has kept."""

    #: Their indices among the batch's objects.
    objects: np.ndarray
    #: For each of them and each id, whether that belongs to it; and the layer that has those ids.
    table: np.ndarray
    layers: np.ndarray


class InstanceMasks(Values):
    """A binary mask for each object, stored as planes: those of the field itself for `masks`."""

    def __init__(self, name: str, field: Field, key: str) -> None:
        super().__init__(name, field, key)
        self._planes = Planes(name if key == "masks" else f"{name}.{key}", field)
        self.version = 1 if key == "masks" else 2
        #: The name of its map of ids, and of the column of its tables.
        self.map_name, self.table_column = self._planes.name, f"{self._planes.stem}.table"
        #: Whether some stored map has ids beyond 255.
        self.is_wide = False
        #: By row, the pixels that each stored mask covers.
        self._areas: dict[int, np.ndarray] = {}

    def write_kept(self, value: Any, kept: np.ndarray, sample: EncodedSample) -> None:
        extents: list[Extent] = []
        ids, table = Regions.of_masks(value, sample.original, extents)
        self._planes.write(Regions(ids, self._kept(table, kept)), sample)
        if extents and self.key == "masks":
            scaled = np.array(extents)[kept] * np.tile(sample.scale, 2)
            sample.remarks += doubts.of_instances(scaled, sample.ragged[f"{self.stem}.boxes"])
        if self._planes.name in sample.wide:
            sample.wide.add(self.name)

    def masks(self, ignore_index: int) -> list[MaskPart]:
        return [mask._replace(repeats=False) for mask in self._planes.masks(ignore_index)]

    def read(self, batch: Batch) -> list[Tensor]:
        samples = self.instances(batch.source, batch.coordinates, len(batch.rows))
        tables, layers = [one.table for one in samples], [one.layers for one in samples]
        return batch.binary_planes(self.map_name, tables, layers)

    def to_tv_tensors(self, value: Tensor, sizes: Sequence[Size], tv_tensors: ModuleType) -> Tensor:
        return tv_tensors.Mask(value)

    def draw(self, value: Tensor, canvas: Canvas) -> None:
        for number, mask in enumerate(as_array(value)):
            canvas.tint(mask > 0, number)

    def instances(
        self, source: ColumnReader, coordinates: Coordinates, count: int
    ) -> list[Instances]:
        """Those of each of `count` samples."""
        counts = source.read_ragged(f"{self.stem}.boxes", coordinates.rows)[1]
        starts = np.append(0, counts.cumsum())
        samples = []
        for sample in range(count):
            images = np.flatnonzero(coordinates.owners == sample)
            tables, objects = {}, []
            for image in images.tolist():
                kept = np.flatnonzero(coordinates.kept[starts[image] : starts[image + 1]])
                objects.append(starts[image] + kept)
                if len(kept):
                    row = coordinates.rows[image]
                    tables[image] = self._planes.table(source, row, counts[image])[kept]
            layers = coordinates.layers[images].repeat(list(map(len, objects)))
            table = self._joined(tables, coordinates, images)
            samples.append(Instances(np.concatenate(objects), table, layers))
        return samples

    def refit(self, batch: Batch, limits: Refit | None) -> None:
        """Fit boxes to what is left of their masks, and drop the objects that keep too little.

        Without `limits`, that is only for the objects on which something may have been pasted.
        """
        coordinates = batch.coordinates
        is_due = coordinates.kept & (coordinates.is_pasted_on | (limits is not None))
        if not is_due.any():
            return
        areas, limits = np.zeros(len(is_due)), limits or Refit()
        samples = self.instances(batch.source, coordinates, len(batch.rows))
        for sample, (objects, table, layers) in enumerate(samples):
            is_due[objects] &= table.any(1)  # an object that never had a mask keeps its box
            for layer in np.unique(layers[is_due[objects]]).tolist():
                chosen = is_due[objects] & (layers == layer)
                runs = batch.runs(self.map_name, sample, layer)
                boxes, areas[objects[chosen]] = _measured(table[chosen], runs)
                coordinates.boxes.xy[objects[chosen]] = boxes

        extents = coordinates.extents
        is_small = (extents.min(1) < limits.min_size) | (extents.prod(1) < limits.min_area)
        coordinates.kept &= ~(is_due & (is_small | (areas == 0)))
        if limits.min_visibility:
            whole = self._stored_areas(batch.source, coordinates) * coordinates.area_factors
            # Resampling moves a mask's edge by a pixel, which is no loss.
            allowance = extents.sum(1) / 2
            visible = np.where(
                is_due, (areas + allowance) / np.maximum(whole, 1), coordinates.visible
            )
            coordinates.kept &= visible >= limits.min_visibility

    def _joined(
        self, tables: dict[int, np.ndarray], coordinates: Coordinates, images: np.ndarray
    ) -> np.ndarray:
        """One table for all of a sample's images, from those of the ones that have objects."""
        if len(images) == 1 and tables:
            return tables[images[0]]
        factors, offsets = coordinates.id_factors, coordinates.id_offsets
        if any(table.shape[1] * factors[image] > _MOST_IDS for image, table in tables.items()):
            raise OptionError("Joined images have too many overlapping instance masks to number.")
        width = 2 * _MOST_IDS if self.is_wide else 256 * factors[images].max()
        width = max([width, *(table.shape[1] * factors[image] for image, table in tables.items())])
        joined, start = np.zeros((sum(map(len, tables.values())), width), np.uint8), 0
        for image, table in tables.items():
            columns = joined[start : start + len(table), offsets[image] :: factors[image]]
            columns[:, : table.shape[1]] = table
            start += len(table)
        return joined

    def _stored_areas(self, source: ColumnReader, coordinates: Coordinates) -> np.ndarray:
        """The pixels of each object before any transform. A map is decoded for that only once."""
        counts = source.read_ragged(f"{self.stem}.boxes", coordinates.rows)[1]
        for row, count in zip(coordinates.rows.tolist(), counts.tolist(), strict=True):
            if row not in self._areas:
                (file,) = source.read_files(self._planes.stem, np.array([row]))
                table = self._planes.table(source, row, count)
                ids = np.asarray(PngImageFile(io.BytesIO(file.tobytes())))
                pixels = np.bincount(ids.ravel(), minlength=table.shape[1])[: table.shape[1]]
                self._areas[row] = (table @ pixels).astype(np.float32)
        return np.concatenate([self._areas[row] for row in coordinates.rows.tolist()])


def _measured(table: np.ndarray, runs: Runs) -> tuple[np.ndarray, np.ndarray]:
    """For each row of the table: two corners of the box around its pixels, and their number."""
    ids, regions = np.unique(runs.ids, return_inverse=True)
    lows, highs = np.full((2, len(ids)), np.iinfo(np.int64).max), np.zeros((2, len(ids)), np.int64)
    for axis, (low, high) in enumerate([(runs.starts, runs.stops), (runs.ys, runs.ys + 1)]):
        np.minimum.at(lows[axis], regions, low)
        np.maximum.at(highs[axis], regions, high)
    has = table[:, ids] != 0
    bottom_right = np.where(has[:, None], highs, 0).max(2)
    top_left = np.where(has[:, None], lows, bottom_right[..., None]).min(2)
    areas = has @ np.bincount(regions, runs.stops - runs.starts)
    return np.stack([top_left, bottom_right], 1), areas
