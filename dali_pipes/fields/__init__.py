"""The kinds of field that a sample can have.

Each kind is one class, which knows how its values are checked, stored, moved by geometry, batched
and drawn. To add a kind, write the class and add it to `KINDS`: `fields=`, tables and the store's
format version all go by that entry.
"""

from collections.abc import Sequence

import numpy as np

from dali_pipes.fields.base import (
    ColumnReader,
    EncodedSample,
    Field,
    GivenAs,
    Kind,
    MaskPart,
    SampleObjects,
    Size,
    Target,
    Tensors,
    as_array,
    describe,
    each,
)
from dali_pipes.fields.coordinates import Coordinates, PointSet
from dali_pipes.fields.masks import Mask, Planes
from dali_pipes.fields.media import Audio, CodedAudio, Frames, Video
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
    "frames": Frames,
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


def kinds_given_as(form: GivenAs) -> list[str]:
    """The kinds that `fields=` may name for values of this form."""
    return [name for name, kind in KINDS.items() if kind.given_as == form]


def load_coordinates(kinds: Sequence[Kind], source: ColumnReader, rows: np.ndarray) -> Coordinates:
    """The boxes and points that these fields have in these rows."""
    points: dict[str, PointSet] = {}
    for kind in kinds:
        points |= kind.load_points(source, rows)
    matrices = None
    if any(kind.needs_matrices for kind in kinds):
        matrices = np.tile(np.eye(3), (len(rows), 1, 1))
    for kind in kinds:
        if kind.has_boxes:
            return Coordinates(kind.load_boxes(source, rows), points, matrices, rows)
    return Coordinates(points=points, matrices=matrices)
