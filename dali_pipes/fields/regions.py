"""A stack of planes as one map of regions and a table, and that table as a store holds it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from dali_pipes.errors import SourceError
from dali_pipes.fields.base import Size

#: The box around a mask, as (left, top, right, bottom).
Extent = tuple[int, int, int, int]
#: A table of binary planes with more entries than this lists only its ones. It would otherwise
#: grow with the square of the number of planes.
_MOST_DENSE = 1 << 17
#: What a sample with such a table is counted as. The store then needs format version 3.
SPARSE_TABLES = "with_crowded_masks"


class Regions(NamedTuple):
    """A stack of uint8 planes as one `H×W` map: plane `k` is `table[k][ids]`.

    Pixels that agree in all planes share an id, so overlapping instance masks cost one small PNG,
    and one pass through the geometric transforms. Id 0 is empty in every plane.
    """

    ids: np.ndarray
    #: An array, or a sparse one of SciPy's.
    table: Any

    @classmethod
    def of_masks(
        cls,
        masks: "Iterable[np.ndarray] | Regions",
        size: Size,
        extents: list[Extent] | None = None,
    ) -> "Regions":
        """`extents` gets the XYXY box around each mask."""
        if isinstance(masks, Regions):
            return masks
        # A mask makes a new region of its part of each one that it covers, which is the parent.
        ids, parents, planes, count = np.zeros(size, np.int32), [0], [0], 0
        for mask in masks:
            if mask.shape != size:
                raise SourceError(f"an instance mask is {mask.shape}, but the image is {size}")
            left, top, right, bottom = extent = _extent(mask)
            inside, window = mask[top:bottom, left:right] != 0, ids[top:bottom, left:right]
            covered, ranks = np.unique(window[inside], return_inverse=True)
            window[inside] = len(parents) + ranks
            parents += covered.tolist()
            planes += [count] * len(covered)
            count += 1
            if extents is not None:
                extents.append(extent)
        used = np.bincount(ids.ravel(), minlength=len(parents)) > 0
        used[0] = True
        table = _table(np.flatnonzero(used), np.array(parents), np.array(planes), count)
        return cls((np.cumsum(used) - 1)[ids], table)

    @classmethod
    def of_values(cls, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Ids from 1 up for a map of non-negative integers, and the value of each."""
        present = np.bincount(values.ravel()) > 0
        return np.cumsum(present, dtype=np.int32)[values], np.flatnonzero(present)

    @property
    def is_sparse(self) -> bool:
        return not isinstance(self.table, np.ndarray)

    def stored_table(self) -> np.ndarray:
        """As bytes. A dense table starts with 0, so a sparse one starts with 1."""
        if not self.is_sparse:
            return np.asarray(self.table.astype(np.uint8).ravel())
        ones = np.column_stack(self.table.nonzero())
        return np.concatenate([[1], self.table.shape, ones.ravel()]).astype("<u4").view(np.uint8)


def flat_table(stored: np.ndarray) -> np.ndarray:
    """The planes' rows one after the other, from what `Regions.stored_table` gave."""
    if not stored[:1].any():
        return stored
    numbers = np.frombuffer(stored.tobytes(), "<u4")
    table = np.zeros(numbers[1:3], np.uint8)
    table[numbers[3::2], numbers[4::2]] = 1
    return table.ravel()


def _extent(mask: np.ndarray) -> Extent:
    rows = np.flatnonzero(mask.any(1))
    if not len(rows):
        return 0, 0, 0, 0
    top, bottom = int(rows[0]), int(rows[-1]) + 1
    columns = np.flatnonzero(mask[top:bottom].any(0))
    return int(columns[0]), top, int(columns[-1]) + 1, bottom


def _table(regions: np.ndarray, parents: np.ndarray, planes: np.ndarray, count: int) -> Any:
    """A region lies in the plane that made it, and in all that its parent lies in."""
    shape, columns = (count, len(regions)), np.arange(len(regions))
    ones = [np.zeros((2, 0), np.int64)]
    while regions.any():
        columns, regions = columns[regions > 0], regions[regions > 0]
        ones.append(np.stack([planes[regions], columns]))
        regions = parents[regions]
    indices = np.hstack(ones)
    if count * shape[1] > max(_MOST_DENSE, 8 * indices.shape[1]):
        from scipy.sparse import csr_array

        return csr_array((np.ones(indices.shape[1], np.uint8), tuple(indices)), shape)
    table = np.zeros(shape, np.uint8)
    table[tuple(indices)] = 1
    return table
