"""Whether values look like what their field says that they are.

Each function gives remarks, which `converters.remarks` counts and turns into warnings.
"""

from collections.abc import Sequence
from typing import SupportsInt

import numpy as np
from numpy.typing import ArrayLike

from dali_pipes.fields.base import Size

#: The id that masks use for void, whatever their classes.
_VOID = 255
#: Up to here float32 keeps two decimals of any number.
_PRECISE = 1e5


def of_boxes(boxes: np.ndarray, kept: np.ndarray, size: Size) -> list[str]:
    return _repeated(
        {
            "box": len(boxes),
            "dropped box": (~kept).sum(),
            "outside box": _is_outside(boxes.reshape(-1, 2, 2), size).any(1).sum(),
            "normalized box": ((np.abs(boxes) < 1.5).all(1) & (boxes % 1 > 0).any(1)).sum(),
        }
    )


def of_points(xy: np.ndarray, size: Size) -> list[str]:
    """For the `N×2` points that are annotated."""
    return _repeated({"point": len(xy), "outside point": _is_outside(xy, size).sum()})


def of_instances(extents: np.ndarray, boxes: np.ndarray) -> list[str]:
    """`extents` are the XYXY boxes around the masks of the objects that have these `boxes`."""
    is_large = (boxes[:, 2:] - boxes[:, :2] >= 3).all(1)  # a sliver may cover no pixel's centre
    is_empty = extents[:, 2] == extents[:, 0]
    low = np.maximum(extents[:, :2], boxes[:, :2] - 1)
    high = np.minimum(extents[:, 2:], boxes[:, 2:] + 1)
    shared = (high - low).clip(0).prod(1)
    larger = np.maximum(_areas(extents), _areas(boxes))
    return _repeated(
        {
            "instance mask": is_large.sum(),
            "empty mask": (is_large & is_empty).sum(),
            "misplaced mask": (is_large & ~is_empty & (2 * shared < larger)).sum(),
        }
    )


def of_mask(ids: np.ndarray, classes: Sequence[str]) -> list[str]:
    is_drawn, is_void = ids != 0, ids == _VOID
    if not is_drawn.any():
        return []
    return _repeated(
        {
            "mask with ids": 1,
            "0/255 mask": np.array_equal(is_drawn, is_void),
            "blurred mask": is_blurred(ids),
            "unnamed ids": bool(classes) and ((ids >= len(classes)) & ~is_void).any(),
        }
    )


def is_blurred(ids: np.ndarray) -> bool:
    """Whether a mask's edges have many values of their own, as a smoothing filter leaves them."""
    ids = some_rows(ids)
    changes = ids[:, 1:] != ids[:, :-1]
    is_single = changes[:, 1:] & changes[:, :-1]
    edges = np.count_nonzero(changes)
    if 4 * np.count_nonzero(is_single) < edges or 3 * edges > ids.size:
        return False
    return len(np.unique(ids[:, 1:-1][is_single])) >= 8


def some_rows(values: np.ndarray) -> np.ndarray:
    """Enough for a check, and few enough that it takes no time beside encoding the mask."""
    return values[:: len(values) // 48 + 1]


def of_flow(values: np.ndarray) -> list[str]:
    """Real motion has both signs, and is mostly smaller than the image."""
    lengths = np.abs(values[::8, ::8, :2].astype(np.float32)).max(2)
    # Middlebury's files mark unknown flow by 1e9 and more.
    known = lengths[lengths < 1e9]
    is_wild = known.size > 0 and np.median(known) > max(values.shape[:2])
    return _repeated({"flow": 1, "odd flow": is_wild or values.dtype.kind == "u"})


def of_floats(name: str, given: ArrayLike, stored: np.ndarray) -> list[str]:
    """Whether float32 has lost more of the `given` numbers than their distant decimals."""
    if stored.dtype != np.float32:
        return []
    exact = np.asarray(given, float).reshape(stored.shape)
    doubtful = ((np.abs(stored) > _PRECISE) | (stored == 0)) & (stored != exact)
    for number, rounded in zip(exact[doubtful], stored[doubtful], strict=True):
        if rounded == 0 or abs(float(str(rounded)) - number) > 0.005:
            return [f"digits of {name!r} that float32 loses"]
    return []


def _areas(boxes: np.ndarray) -> np.ndarray:
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).prod(1))


def _is_outside(xy: np.ndarray, size: Size) -> np.ndarray:
    sides = np.array(size[::-1])
    slack = np.maximum(0.05 * sides, 2)
    return np.asarray(((xy < -slack) | (xy > sides + slack)).any(-1))


def _repeated(counts: dict[str, SupportsInt]) -> list[str]:
    return [remark for remark, count in counts.items() for _ in range(int(count))]
