"""What every kind of field provides, and what it is given to work with."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Literal, Protocol

import msgspec
import numpy as np

from dali_pipes.fields.coordinates import Coordinates, PointSet

#: (height, width)
Size = tuple[int, int]
Count = Annotated[int, msgspec.Meta(ge=0)]
#: A name directly inside the store, so that no manifest can point anywhere else.
MemberName = Annotated[str, msgspec.Meta(pattern=r"\A\w[\w.-]*\Z")]


class Field(msgspec.Struct, frozen=True, omit_defaults=True):
    """One named part of every sample, as a store's manifest describes it.

    Attributes:
        kind: How it is stored and delivered, such as `"label"`, `"mask"` or `"objects"`.
        classes: Class names by label.
        annotated: False where it has no data, as in a test split.
        dtype: The type of its numbers, where the kind leaves that open.
        shape: The shape of one sample's value, where that is fixed.
        keys: What each object has beside its box.
        wide: Whether some mask needed 16 bits.
    """

    kind: str
    classes: tuple[str, ...] = ()
    annotated: bool = True
    dtype: Literal["int64", "float32"] | None = None
    shape: tuple[Count, ...] = ()
    keys: "dict[MemberName, Field]" = {}
    wide: bool = False


class EncodedSample:
    """Collects what the store will hold of one sample's targets.

    The targets describe an image of size `original`, which is stored at size `stored`.
    """

    def __init__(self, original: Size, stored: Size) -> None:
        self.original, self.stored = original, stored
        #: The factors for (x, y).
        self.scale = np.divide(stored, original)[::-1]
        #: PNG files by field name.
        self.files: dict[str, bytes] = {}
        #: By column name: one row of a fixed shape, and any number of rows.
        self.fixed: dict[str, np.ndarray] = {}
        self.ragged: dict[str, np.ndarray] = {}
        #: The fields whose mask needed 16 bits.
        self.wide: set[str] = set()
        #: What to count in the conversion's summary.
        self.notes: list[str] = []


class ColumnReader(Protocol):
    """The part of a data source from which targets are read."""

    def read_column(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        """A copy of these rows of a column, or else the whole column, read-only."""

    def read_ragged(self, name: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For a column whose rows differ in length: their values joined, and their lengths."""

    def read_row(self, name: str, row: int) -> np.ndarray:
        """One row of such a column, read-only."""

    def read_bytes(self, places: np.ndarray) -> list[np.ndarray]:
        """The bytes at each (shard, offset, length), which come from a `.place` column."""


class Batch(Protocol):
    """A batch after geometry. It makes the tensors, so that no kind needs to import torch."""

    source: ColumnReader
    rows: np.ndarray
    coordinates: Coordinates
    #: For video, each clip's frame numbers.
    frames: np.ndarray | None

    def tensor(self, values: np.ndarray) -> Any: ...

    def ids(self, name: str) -> Any:
        """A field's mask as int64: `B×H×W`, or a list of `H×W`."""

    def planes(self, name: str, tables: Sequence[np.ndarray]) -> Any:
        """`table[:, ids]` for each sample's mask."""

    def binary_planes(self, name: str, tables: Sequence[np.ndarray]) -> list[Any]:
        """The same for tables of zeros and ones, which is faster."""


class Canvas(Protocol):
    """A sample's preview. `number` chooses a colour."""

    def caption(self, text: str) -> None: ...
    def tint(self, area: np.ndarray, number: int | None) -> None: ...
    def blend(self, colours: np.ndarray) -> None: ...
    def box(self, corners: list[float], number: int, name: str) -> None: ...
    def polygon(self, points: list[list[float]], number: int) -> None: ...
    def dots(self, points: list[list[float]]) -> None: ...


class Kind:
    """Handles one field. The methods follow a value from conversion to the batch."""

    #: The field's name where a user's dataset gives such a value without one.
    default_name: ClassVar[str] = ""
    is_target: ClassVar[bool] = True
    #: Whether MixUp and CutMix blend it, and whether it is a class number that becomes one-hot.
    mixes: ClassVar[bool] = True
    is_class: ClassVar[bool] = False
    #: Other fields that only describe this one, and are never blended.
    companions: ClassVar[tuple[str, ...]] = ()
    #: Whether geometry moves it, and whether it has boxes by which transforms can filter objects.
    is_spatial: ClassVar[bool] = False
    has_boxes: ClassVar[bool] = False

    def __init__(self, name: str, field: Field, keys: Sequence[str] = ()) -> None:
        self.name, self.field, self.keys = name, field, keys

    @property
    def known_keys(self) -> list[str]:
        """What `target_keys` may choose from."""
        return []

    def parse(self, value: Any) -> Any:
        """A value from a user's dataset, in the form that `write` takes."""
        return as_array(value)

    def write(self, value: Any, sample: EncodedSample) -> None:
        """Check a value and add it to the sample. A bad one raises `SourceError`."""
        raise NotImplementedError

    def mask_fill(self, ignore_index: int) -> int | None:
        """If geometry must move a stored mask for it: the id of padding."""
        return None

    def load_boxes(self, source: ColumnReader, rows: np.ndarray) -> PointSet:
        """Two corners for each object."""
        raise NotImplementedError

    def load_points(self, source: ColumnReader, rows: np.ndarray) -> dict[str, PointSet]:
        """Points for geometry to move, by their names in `Coordinates.points`."""
        return {}

    def read(self, batch: Batch) -> Any:
        """The field's part of a batch."""
        raise NotImplementedError

    def to_tv_tensors(self, value: Any, sizes: Sequence[Size], tv_tensors: Any) -> Any:
        """What `read` gave, with the types of torchvision's module `tv_tensors`."""
        return value

    def draw(self, value: Any, canvas: Canvas) -> None:
        """Show one sample's part of a batch."""
        raise NotImplementedError

    def class_name(self, label: int) -> str:
        if label < 0:
            return "unlabelled"
        return self.field.classes[label] if label < len(self.field.classes) else str(label)


def as_array(value: Any) -> np.ndarray:
    """A copy of a tensor, or of anything that NumPy takes."""
    return np.array(value.detach().cpu().numpy() if hasattr(value, "detach") else value)


def describe(value: Any) -> str:
    """A user's value, briefly, for an error message."""
    return f"a {type(value).__name__} ({' '.join(repr(value).split())[:60]})"


def each(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to one tensor, or to each in nested lists and tuples."""
    if isinstance(value, list | tuple):
        return type(value)(each(function, item) for item in value)
    return function(value)
