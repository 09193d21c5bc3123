"""Samples that are parts of a store's rows: a video's clips, or a large image's tiles."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dali_pipes.aliases import JsonObject
from dali_pipes.fields import Size
from dali_pipes.store.mapped import spans


class Parts(ABC):
    """Parts are numbered through the store, row by row."""

    @abstractmethod
    def state(self) -> JsonObject:
        """The settings that a checkpoint must share to be resumed."""

    @abstractmethod
    def _counts(self) -> np.ndarray:
        """How many each row has."""

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def of_rows(self, rows: np.ndarray) -> np.ndarray:
        """The numbers of all parts of these rows."""
        return spans(self._firsts, rows)[0]

    def rows(self) -> np.ndarray:
        """Each part's row."""
        return np.repeat(np.arange(len(self._firsts) - 1), np.diff(self._firsts))

    def locate(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each part's row, and its index among that row's parts."""
        rows = np.searchsorted(self._firsts, numbers, "right") - 1
        return rows, numbers - self._firsts[rows]

    @cached_property
    def _firsts(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(self._counts())])


@dataclass(frozen=True, eq=False)
class Tiling(Parts):
    """Windows of `size` that cover images of `sizes`. The last of each row or column ends flush."""

    sizes: np.ndarray
    size: Size
    stride: Size
    #: Whether the recipe places them at random instead, and whether it resizes the images first.
    is_random: bool = False
    is_resized: bool = False

    def state(self) -> JsonObject:
        settings: list[object] = [*self.size, *self.stride]
        # Checkpoints that were saved without these two settings must still match.
        if self.is_random:
            settings.append("random")
        if self.is_resized:
            settings.append(len(self))
        return {"tiles": settings}

    def cut(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each tile's row, and its (top, left)."""
        rows, indices = self.locate(numbers)
        room = np.maximum(self.sizes[rows] - self.size, 0)
        cells = np.column_stack(np.divmod(indices, self._grids(self.sizes[rows])[:, 1]))
        return rows, np.minimum(cells * self.stride, room)

    def _counts(self) -> np.ndarray:
        return np.asarray(self._grids(self.sizes).prod(1))

    def _grids(self, sizes: np.ndarray) -> np.ndarray:
        """How many rows and columns of tiles cover each image."""
        room = np.maximum(sizes - self.size, 0)
        return np.asarray(np.ceil(room / self.stride), np.int64) + 1
