"""The lines of one of YOLO's label files, as objects."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dali_pipes.converters.discovery import layouts
from dali_pipes.converters.discovery.relabelling import Relabelling
from dali_pipes.converters.formats import shapes, text
from dali_pipes.converters.remarks import REMARKS
from dali_pipes.converters.source import SampleTargets
from dali_pipes.errors import SourceError
from dali_pipes.fields import Size
from dali_pipes.fields.boxes import to_corners
from dali_pipes.fields.object_keys import MISSING_POINT

#: How far a coordinate may lie outside 0 to 1 before it is taken for pixels or a mistake.
_SLACK = 0.25
#: A detector may add a confidence to each line, and a tracker an id.
_MOST_TRAILING = 2
_TRAILING = "numbers at the end of each line, such as a confidence or a track id"


@dataclass(frozen=True)
class LineReader:
    """`keypoints` is their shape, if there are any. `polygons` is set if any file has one."""

    labels: Relabelling
    keypoints: tuple[int, ...]
    polygons: bool
    #: Set if every line has four points, as an oriented box does.
    is_oriented: bool = False

    def read(self, path: Path, size: Size) -> SampleTargets:
        rows: dict[str, list[object]] = {"boxes": [], "labels": [], "keypoints": []}
        lines = text.rows(path) if os.path.lexists(path) else []
        outlines, remarks, scale = [], [], np.array(size[::-1])
        # One line with a number too many is more likely damaged.
        all_trail = all(len(cells) > 1 + self._count(cells[1:]) for _, cells in lines)
        for number, (kind, *cells) in lines:
            where = f"{path}, line {number},"
            known = self._class(kind, where)
            values = self._values(cells, all_trail, where)
            if len(values) < len(cells):
                remarks.append(_TRAILING)
            is_polygon = len(values) > 4 and not self.keypoints
            coordinates = values if is_polygon else values[:4]
            if coordinates.min() < -_SLACK or coordinates.max() > 1 + _SLACK:
                raise SourceError(f"{where} holds {cells[:4]}, but YOLO's coordinates are 0 to 1")
            label = self.labels.label(known)
            if label is None:
                remarks.append(self.labels.left_out(known))
                continue
            points = (coordinates if is_polygon else to_corners(coordinates, "cxcywh")).reshape(
                -1, 2
            ) * scale
            corners = points.ravel().tolist()
            rows["boxes"].append(shapes.around(points) if is_polygon else corners)
            rows["labels"].append(label)
            outlines.append((corners if is_polygon else shapes.outline(corners), where))
            if self.keypoints:
                rows["keypoints"].append(
                    _keypoints(values[4:].reshape(self.keypoints), scale, remarks)
                )
        masks = (shapes.filled([outline], size, where) for outline, where in outlines)
        if self.is_oriented:
            rows["corners"] = [outline for outline, _ in outlines]
        objects = {**rows, "masks": masks, "image_id": layouts.id_in(path.stem)}
        return {"objects": objects, REMARKS: remarks}

    def _class(self, cell: str, where: str) -> int:
        (number,), count = text.integers([cell], 1, where), len(self.labels.names)
        if number < 0 or 0 < count <= number:
            raise SourceError(f"{where} has the class {number}, but {count} are named")
        return number

    def _values(self, cells: Sequence[str], all_trail: bool, where: str) -> np.ndarray:
        """A line's numbers after its class, without any trailing ones."""
        if not self.keypoints and _is_pose(cells):
            raise SourceError(f"{where} looks like a pose, which needs kpt_shape in data.yaml")
        count = self._count(cells)
        if not count < len(cells) <= count + _MOST_TRAILING:
            return np.array(text.numbers(cells, count, where))
        if not all_trail:
            raise SourceError(
                f"{where} holds {cells!r:.100}, not {count} numbers; a confidence or a track id "
                "must end every line of a file, or none"
            )
        return np.array(text.numbers(cells, len(cells), where)[:count])

    def _count(self, cells: Sequence[str]) -> int:
        """How many of a line's numbers are coordinates."""
        if self.keypoints:
            return 4 + self.keypoints[0] * self.keypoints[1]
        return max(len(cells) // 2 * 2, 4) if self.polygons else 4


def has_polygons(path: Path) -> bool:
    with suppress(SourceError):
        lines = (cells[1:] for _, cells in text.rows(path) if len(cells) > 6)
        return any(not (_is_tracked_box(cells) or _is_pose(cells)) for cells in lines)
    return False


def has_only_oriented_boxes(path: Path) -> bool:
    """Whether each line is a class and four points, and perhaps a confidence."""
    with suppress(SourceError):
        return all(len(cells) in (9, 10) for _, cells in text.rows(path))
    return True  # it is absent, or will be skipped


def _is_tracked_box(cells: Sequence[str]) -> bool:
    """Six numbers are a triangle, unless they are a box in the image, a confidence and an id."""
    if len(cells) != 6:
        return False
    *box, one, other = text.numbers(cells, 6, "")
    corners = to_corners(box, "cxcywh")
    is_box = min(box) > 0 and corners.min() > -0.01 and corners.max() < 1.01
    return max(one, other) > 1 + _SLACK or (is_box and (one % 1 == 0 or other % 1 == 0))


def _is_pose(cells: Sequence[str]) -> bool:
    """A pose has visibilities of 0, 1 or 2 as every third number, which a polygon hardly has."""
    if len(cells) < 7 or len(cells) % 3 != 1:
        return False
    flags = {cell.partition(".")[0] + cell.partition(".")[2].rstrip("0") for cell in cells[6::3]}
    return "2" in flags and flags <= {"0", "1", "2"}


def _keypoints(points: np.ndarray, scale: np.ndarray, remarks: list[str]) -> np.ndarray:
    """In pixels. As in Ultralytics, a negative point without a visibility is missing."""
    points[:, :2] *= scale
    if points.shape[1] == 3:
        points[points[:, 2] < 0] = 0
    else:
        remarks += ["corner point"] * int((points == 0).all(1).sum())
        points[(points < 0).any(1)] = MISSING_POINT
    return points
