"""Calling an Albumentations transform, with the targets that it can move."""

import functools
import random
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from dali_pipes.fields import Kind, as_array
from dali_pipes.fields.boxes import corners_of

#: The kinds whose values are masks, boxes and points. The keys of objects have these kinds too.
_MASKS, _BOXES, _POINTS = ("mask", "planes"), ("boxes",), ("points",)
#: A worker's two generators, from which all of Albumentations draws there.
_PYTHONS, _NUMPYS = random.Random(), np.random.Generator(np.random.PCG64())


def seed(number: int) -> None:
    """Each of its transforms has generators of its own, which the global seeds do not reach."""
    if "albumentations" in sys.modules:
        _share_generators()
        _PYTHONS.seed(number)
        _NUMPYS.bit_generator.state = np.random.PCG64(number).state


@functools.cache
def _share_generators() -> None:
    """Only workers call this. It reaches the transforms inside datasets and functions too."""
    import albumentations

    for base in (albumentations.BasicTransform, albumentations.BaseCompose):
        base.py_random = property(lambda _: _PYTHONS, lambda *_: None)
        base.random_generator = property(lambda _: _NUMPYS, lambda *_: None)


def call(
    transform: Callable[..., Any], image: object, kinds: Sequence[Kind], targets: dict[str, Any]
) -> object:
    """The new image. The values of these `kinds` in `targets` are replaced."""
    if not kinds and not getattr(transform, "processors", None):
        return transform(image=image)["image"]
    given = _Given()
    getters = {kind.name: _hand_in(kind, targets[kind.name], given) for kind in kinds}
    result = _for_our_targets(transform)(image=image, **given.keywords())
    for name, get in getters.items():
        targets[name] = get(result)
    return result["image"]


@functools.lru_cache(maxsize=64)
def _for_our_targets(transform: Any) -> Any:
    """The same transforms, told of our formats. The user's limits on boxes still hold."""
    import albumentations

    is_compose = type(transform) is albumentations.Compose
    users_boxes = transform.processors.get("bboxes") if is_compose else None
    limits = {}
    for name in ("min_area", "min_visibility", "min_width", "min_height", "max_accept_ratio"):
        if users_boxes and hasattr(users_boxes.params, name):
            limits[name] = getattr(users_boxes.params, name)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Got processor for")  # where no transform moves pixels
        return albumentations.Compose(
            list(transform.transforms) if is_compose else [transform],
            albumentations.BboxParams("pascal_voc", clip=True, **limits),
            albumentations.KeypointParams("xy", remove_invisible=False),
            p=transform.p if is_compose else 1,
        )


#: Takes one target out of what Albumentations returns.
_Getter = Callable[[Mapping[str, Any]], Any]


class _Given:
    """All masks, boxes and points of a sample. Boxes and points carry their numbers with them."""

    def __init__(self) -> None:
        self._masks: list[np.ndarray] = []
        self._boxes = np.zeros((0, 4), np.float32)
        self._points = np.zeros((0, 2), np.float32)

    def keywords(self) -> dict[str, object]:
        keywords: dict[str, object] = {
            "bboxes": np.column_stack([self._boxes, np.arange(len(self._boxes))]),
            "keypoints": np.column_stack([self._points, np.arange(len(self._points))]),
        }
        if self._masks:
            is_wide = max(int(mask.max()) for mask in self._masks) > 255
            keywords["masks"] = np.array(self._masks, np.uint16 if is_wide else np.uint8)
        return keywords

    def add_masks(self, masks: np.ndarray) -> _Getter:
        """`H×W`, or `N×H×W`."""
        first = len(self._masks)
        self._masks += [masks] if masks.ndim == 2 else list(masks)
        end = len(self._masks)

        def get(result: Mapping[str, Any]) -> np.ndarray:
            if first == end:
                return np.zeros((0, *_size_of(result["image"])), masks.dtype)
            planes = as_array(result["masks"][first:end]).astype(masks.dtype)
            return planes[0] if masks.ndim == 2 else planes

        return get

    def add_boxes(self, boxes: np.ndarray) -> _Getter:
        """The getter gives the boxes that are left, and each one's index among those given."""
        first = len(self._boxes)
        self._boxes = np.concatenate([self._boxes, boxes])

        def get(result: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
            return _numbered(result["bboxes"], 4, first, len(boxes))

        return get

    def add_points(self, points: np.ndarray) -> _Getter:
        """(x, y) or (x, y, visibility), with any axes before those. They keep their shape."""
        rows, first = points.reshape(-1, points.shape[-1]), len(self._points)
        self._points = np.concatenate([self._points, rows[:, :2]])

        def get(result: Mapping[str, Any]) -> np.ndarray:
            xy, indices = _numbered(result["keypoints"], 2, first, len(rows))
            # Padding that mirrors the image repeats points. The last copy stands for all.
            moved, is_left = rows.astype(np.float32), np.zeros(len(rows), bool)
            moved[indices, :2], is_left[indices] = xy, True
            if rows.shape[1] == 2:
                moved[~is_left | (rows == -1).all(1)] = -1
            else:
                limits = _size_of(result["image"])[::-1]
                is_inside = ((moved[:, :2] >= 0) & (moved[:, :2] <= limits)).all(1)
                moved[~(is_left & is_inside & (rows[:, 2] != 0))] = 0
            return moved.reshape(points.shape)

        return get


def _hand_in(kind: Kind, value: Any, given: _Given) -> _Getter:
    if kind.has_boxes:
        return _hand_in_objects(kind, value, given)
    get = _hand_in_array(kind.field.kind, kind.parse(value), given)
    if kind.field.kind in _BOXES:
        return lambda result: torch.from_numpy(get(result)[0])
    return lambda result: torch.from_numpy(get(result))


def _hand_in_array(kind: str, values: np.ndarray, given: _Given) -> _Getter:
    if kind in _MASKS:
        return given.add_masks(values)
    if kind in _BOXES:
        return given.add_boxes(values)
    if kind in _POINTS:
        return given.add_points(values)
    return lambda result: values


def _hand_in_objects(kind: Kind, objects: Mapping[str, Any], given: _Given) -> _Getter:
    get_boxes = given.add_boxes(corners_of(objects["boxes"]))
    key_kinds = {key: field.kind for key, field in kind.field.keys.items() if key in objects}
    getters = {}
    for key, key_kind in key_kinds.items():
        values = corners_of(objects[key]) if key_kind in _BOXES else as_array(objects[key])
        getters[key] = _hand_in_array(key_kind, values, given)

    def get(result: Mapping[str, Any]) -> dict[str, Any]:
        boxes, kept = get_boxes(result)
        moved = {**objects, "boxes": torch.from_numpy(boxes)}
        for key, get_key in getters.items():
            values = get_key(result)
            if key_kinds[key] in _BOXES:  # a second box that is gone becomes empty
                left, indices = values
                values = np.zeros((len(objects["boxes"]), 4), np.float32)
                values[indices] = left
            moved[key] = torch.from_numpy(values[kept])
        return moved

    return get


def _numbered(rows: object, width: int, first: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows that carry these numbers, and those numbers from 0."""
    table = np.asarray(rows, np.float32).reshape(-1, width + 1)
    indices = table[:, width].astype(np.int64) - first
    wanted = (indices >= 0) & (indices < count)
    return table[wanted, :width], indices[wanted]


def _size_of(image: np.ndarray | torch.Tensor) -> tuple[int, ...]:
    return tuple(image.shape[-2:] if isinstance(image, torch.Tensor) else image.shape[:2])
