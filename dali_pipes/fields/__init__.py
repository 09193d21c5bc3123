"""The kinds of field that a sample can have.

Each kind is one class, which knows how its values are checked, stored, moved by geometry, batched
and drawn. To add a kind, write the class and add it to `KINDS`.
"""

from collections.abc import Sequence

import numpy as np

from dali_pipes.fields.base import (
    ColumnReader,
    EncodedSample,
    Field,
    Kind,
    MaskPart,
    Size,
    as_array,
    describe,
    each,
)
from dali_pipes.fields.coordinates import Coordinates
from dali_pipes.fields.masks import Mask, Planes
from dali_pipes.fields.media import Audio, CodedAudio, Video
from dali_pipes.fields.objects import Objects
from dali_pipes.fields.points import Boxes, Points, Polygons
from dali_pipes.fields.rasters import Bands, Dense, Flow, Picture, Raster
from dali_pipes.fields.values import Array, Label, Text, Texts

#: By the name that a store's manifest gives them.
KINDS: dict[str, type[Kind]] = {
    "image": Picture,
    "dense": Dense,
    "bands": Bands,
    "flow": Flow,
    "video": Video,
    "audio": Audio,
    "coded_audio": CodedAudio,
    "label": Label,
    "array": Array,
    "text": Text,
    "texts": Texts,
    "points": Points,
    "polygons": Polygons,
    "boxes": Boxes,
    "mask": Mask,
    "planes": Planes,
    "objects": Objects,
}


def kind_of(name: str, field: Field, keys: Sequence[str] = ()) -> Kind:
    """The object that handles a field. `keys` are the optional parts of it to load."""
    return KINDS[field.kind](name, field, keys)


def load_coordinates(kinds: Sequence[Kind], source: ColumnReader, rows: np.ndarray) -> Coordinates:
    """The boxes and points that these fields have in these rows."""
    points = {name: xy for kind in kinds for name, xy in kind.load_points(source, rows).items()}
    boxes = next((kind.load_boxes(source, rows) for kind in kinds if kind.has_boxes), None)
    tracked = any(kind.needs_matrices for kind in kinds)
    matrices = np.tile(np.eye(3), (len(rows), 1, 1)) if tracked else None
    if boxes is None:
        return Coordinates(points=points, matrices=matrices)
    return Coordinates(boxes, points, matrices, rows)
