"""The one pass over a store's pixels, through a loader."""

from typing import NamedTuple

import numba
import numpy as np
import torch

from dali_pipes import transforms as T
from dali_pipes.progress import progress
from dali_pipes.store import CHANNELS, Store
from dali_pipes.wrappers.loader import Loader

#: The sides of a thumbnail's gray and of its colours.
SIDE, COLOUR_SIDE = 16, 4
_PIXELS_A_BATCH, _LARGEST_BATCH = 1 << 23, 2048


class Pixels(NamedTuple):
    """A row for each sample."""

    #: `N×C`: the sums of the levels and of their squares.
    sums: np.ndarray
    squares: np.ndarray
    #: `N×SIDE²` and `N×(3·COLOUR_SIDE²)` uint8.
    gray: np.ndarray
    colours: np.ndarray


def measured(store: Store) -> Pixels:
    count, channels = len(store), CHANNELS[store.source.images.mode]
    found = Pixels(
        np.zeros((count, channels), np.int64),
        np.zeros((count, channels), np.int64),
        np.zeros((count, SIDE**2), np.uint8),
        np.zeros((count, 3 * COLOUR_SIDE**2), np.uint8),
    )
    mean_area = store.sizes.prod(1, dtype=np.int64).mean()
    loader = Loader(
        store,
        int(np.clip(_PIXELS_A_BATCH / mean_area, 1, _LARGEST_BATCH)),
        transforms=[T.Views([], [T.Resize((SIDE, SIDE))])],
        target="index",
        dtype=torch.uint8,
        device="cpu",
        rank=0,
        world_size=1,
    )
    with loader, progress("Auditing", count) as advance:
        for (images, thumbnails), indices in loader:
            rows = indices.numpy()
            for row, image in zip(rows.tolist(), images, strict=True):
                planes = np.ascontiguousarray(image.numpy()).reshape(channels, -1)
                _add_up(planes, found.sums[row], found.squares[row])
            found.gray[rows], found.colours[rows] = _gray_and_colours(thumbnails.numpy())
            advance(len(rows))
    return found


@numba.njit(nogil=True)
def _add_up(planes: np.ndarray, sums: np.ndarray, squares: np.ndarray) -> None:
    for channel in range(len(planes)):
        plane, total, total_of_squares = planes[channel], np.int64(0), np.int64(0)
        for index in range(len(plane)):
            level = np.int32(plane[index])
            total += level
            total_of_squares += level * level
        sums[channel], squares[channel] = total, total_of_squares


def _gray_and_colours(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """JPEG keeps brightness far better than colour, so the two are compared apart."""
    count, block = len(thumbnails), SIDE // COLOUR_SIDE
    rgb = np.broadcast_to(thumbnails, (count, 3, SIDE, SIDE)).astype(np.float32)
    gray = 0.299 * rgb[:, 0] + 0.587 * rgb[:, 1] + 0.114 * rgb[:, 2]
    colours = rgb.reshape(count, 3, COLOUR_SIDE, block, COLOUR_SIDE, block).mean((3, 5))
    return gray.round().reshape(count, -1), colours.round().reshape(count, -1)
