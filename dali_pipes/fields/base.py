"""What every kind of field provides, and what it is given to work with."""

import hashlib
import io
import os
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from types import ModuleType
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Protocol, TypeAlias

import msgspec
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from dali_pipes.aliases import Tensor
from dali_pipes.errors import OptionError, SourceError
from dali_pipes.fields.coordinates import Coordinates, PointSet

#: (height, width)
Size = tuple[int, int]
Count = Annotated[int, msgspec.Meta(ge=0)]
#: A name directly inside the store, so that no manifest can point anywhere else.
MemberName = Annotated[str, msgspec.Meta(pattern=r"\A\w[\w.-]*\Z")]
#: A batch of arrays: one tensor where they have one shape, and otherwise a list.
Tensors: TypeAlias = Tensor | list[Tensor]
#: A field's part of a batch. Each kind chooses the type, such as tensors, strings or dicts.
Target: TypeAlias = Any
#: One sample's boxes, labels and further keys, as torchvision's detection models take them.
SampleObjects: TypeAlias = dict[str, Any]
#: Whether a source holds a field's values itself, or they are files or pictures to be decoded.
GivenAs = Literal["value", "file"]
#: For each column, a function from its old class numbers to the new ones.
Renumbering: TypeAlias = dict[str, Callable[[np.ndarray], np.ndarray]]


class Field(msgspec.Struct, frozen=True, omit_defaults=True):
    """One named part of every sample, as a store's manifest describes it.

    Attributes:
        kind: How it is stored and delivered, such as `"label"`, `"mask"` or `"objects"`.
        classes: Class names by label.
        annotated: False where it has no data, as in a test split.
        dtype: The type of its numbers, where the kind leaves that open. Dense values that are
            `"int64"` are planes of a mask.
        shape: The shape of one sample's value, where that is fixed. For dense values, of a pixel's.
        keys: What each object has beside its box.
        wide: Whether some mask needed 16 bits, or some dense values needed floats.
        scale: How many times as high and as wide as the main image it is.
        flip_order: The order of its keypoints in a mirrored image, where the dataset tells it.
    """

    kind: str
    classes: tuple[str, ...] = ()
    annotated: bool = True
    dtype: Literal["int64", "float32", "bool"] | None = None
    shape: tuple[Count, ...] = ()
    keys: "dict[MemberName, Field]" = {}
    wide: bool = False
    scale: Annotated[int, msgspec.Meta(ge=1)] = 1
    flip_order: tuple[Count, ...] = ()

    def __repr__(self) -> str:
        # Names of cached stores depend on this text, so it shows these only where they are set.
        is_hidden = {"scale": self.scale == 1, "flip_order": not self.flip_order}
        shown = (name for name in self.__struct_fields__ if not is_hidden.get(name))
        return f"Field({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"


class EncodedSample:
    """Collects what the store will hold of one sample's targets.

    The targets describe an image of size `original`, which is stored at size `stored`.
    """

    def __init__(self, original: Size, stored: Size) -> None:
        self.original, self.stored = original, stored
        #: For a video, how many frames are stored.
        self.frame_count: int | None = None
        #: A file's extension and bytes, by `Kind.stem`. The writer may put their place instead.
        self.files: dict[str, tuple[str, Any]] = {}
        #: By field name: the attributes of `Field` that the data decides. All samples must agree.
        self.traits: dict[str, dict[str, object]] = {}
        #: By column name: one row of a fixed shape, and any number of rows.
        self.fixed: dict[str, np.ndarray] = {}
        self.ragged: dict[str, np.ndarray] = {}
        #: The fields that need `Field.wide`.
        self.wide: set[str] = set()
        #: What to count in the conversion's summary.
        self.notes: list[str] = []
        #: What may deserve a warning; see `converters.remarks`.
        self.remarks: list[str] = []

    @property
    def scale(self) -> np.ndarray:
        """The factors for (x, y)."""
        return np.asarray(np.divide(self.stored, self.original)[::-1])

    def add_mask(self, stem: str, ids: np.ndarray) -> None:
        """`ids` are uint8 or uint16, and have the `original` size."""
        image, file = Image.fromarray(ids), io.BytesIO()
        if self.stored != self.original:
            image = image.resize(self.stored[::-1], Image.Resampling.NEAREST)
        image.save(file, "PNG")
        self.files[stem] = "png", file.getvalue()


class MaskPart(NamedTuple):
    """A map of ids that geometry moves. `fill` is the id of padding."""

    name: str
    stem: str
    fill: int
    #: Whether an id means something else in each sample, as those of instance masks do.
    is_regions: bool = False
    #: Whether it continues into padding that repeats or mirrors the image. An instance does not,
    #: since its box stays as it is.
    repeats: bool = True


class Refit(NamedTuple):
    """What an object must keep when its box is fitted to its mask. Sizes are in pixels."""

    min_size: float = 0
    min_area: float = 0
    min_visibility: float = 0


class Runs(NamedTuple):
    """A map of ids, as the stretches of one id within each of its rows."""

    ids: np.ndarray
    ys: np.ndarray
    starts: np.ndarray
    stops: np.ndarray


class FileReader(Protocol):
    """The converter's decoders. Each takes a file, or a value that is already in memory."""

    def picture(self, source: object, sample: EncodedSample) -> tuple[str, bytes, int]:
        """A further image as it is stored: its extension, its bytes and its scale."""

    def values(self, source: object, size: Size) -> np.ndarray:
        """`H×W×C` numbers, unchanged. `size` is the main image's."""

    def ids(self, source: object, name: str) -> ArrayLike:
        """The ids of the mask that has this name."""


class ColumnReader(Protocol):
    """The part of a data source from which targets are read."""

    def read_sizes(self, rows: np.ndarray | None = None) -> np.ndarray:
        """The stored, upright (height, width) of these rows, or of all."""

    def read_original_sizes(self, rows: np.ndarray) -> np.ndarray:
        """The same before conversion shrank the images."""

    def read_column(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        """A copy of these rows of a column, or else the whole column, read-only."""

    def read_ragged(self, name: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For a column whose rows differ in length: their values joined, and their lengths."""

    def read_row(self, name: str, row: int) -> np.ndarray:
        """One row of such a column, read-only."""

    def read_files(self, stem: str, rows: np.ndarray) -> list[np.ndarray]:
        """The bytes of each row's image or mask. Images from an array come as PPM or PGM files."""

    def read_bytes(self, places: np.ndarray) -> list[np.ndarray]:
        """The bytes at each (shard, offset, length), which come from a `.place` column."""


class Batch(Protocol):
    """A batch after geometry. It makes the tensors, so that no kind needs to import torch."""

    source: ColumnReader
    rows: np.ndarray
    coordinates: Coordinates
    #: For video, each clip's frame numbers.
    frames: np.ndarray | None
    #: Each sample's (height, width), before it was padded to the batch's.
    sizes: np.ndarray
    ignore_index: int

    @property
    def matrices(self) -> np.ndarray:
        """`B×3×3` maps from the stored images' (x, y) to the batch's."""

    def tensor(self, values: np.ndarray) -> Tensor: ...

    def styled(self, boxes: PointSet) -> np.ndarray:
        """A row of float32 for each, in the format and the units that the loader was asked for."""

    def styled_points(self, points: PointSet) -> np.ndarray:
        """Their `xy`, in the units that the loader was asked for."""

    def runs(self, name: str, sample: int, layer: int) -> Runs:
        """Those of one sample's mask, at its full size."""

    def pixels(self, name: str) -> Tensors:
        """A field as the DALI graph delivered it: one tensor, or a list of one a sample."""

    def vectors(self, name: str) -> Tensors:
        """The same, with the first two channels turned and scaled as (x, y) vectors."""

    def ids(self, name: str) -> Tensors:
        """A field's mask as int64: `B×H×W`, or a list of `H×W`."""

    def planes(self, name: str, tables: Sequence[np.ndarray]) -> Tensors:
        """`table[:, ids]` for each sample's mask."""

    def binary_planes(
        self, name: str, tables: Sequence[np.ndarray], layers: Sequence[np.ndarray]
    ) -> list[Tensor]:
        """The same for tables of zeros and ones, which is faster. `layers` has each row's."""

    def painted(self, name: str, values: Sequence[np.ndarray], image_mask: str) -> Tensors:
        """`values[ids]` for each sample's mask, but `ignore_index` where `image_mask` is 0."""


class Canvas(Protocol):
    """A sample's preview. `number` chooses a colour."""

    def caption(self, text: str) -> None: ...
    def tint(self, area: np.ndarray, number: int | None) -> None: ...
    def blend(self, colours: np.ndarray) -> None: ...
    def box(self, corners: list[float], number: int, name: str) -> None: ...
    def polygon(self, points: list[list[float]], number: int) -> None: ...
    def dots(self, points: list[list[float]]) -> None: ...
    def picture(self, name: str, pixels: np.ndarray, stretch: bool) -> None:
        """Show `C×H×W` values beside the sample. `stretch` maps their range to the display's."""


class Kind:
    """Handles one field. The methods follow a value from conversion to the batch."""

    #: The field's name where a user's dataset gives such a value without one.
    default_name: ClassVar[str] = ""
    #: The first version of the store format that has it.
    version: int = 1
    #: None where only the built-in converters make it, so that `fields=` cannot name it.
    given_as: ClassVar[GivenAs | None] = "value"
    #: Whether it is a class number, and whether MixUp and CutMix can blend it.
    is_class: ClassVar[bool] = False
    can_mix: ClassVar[bool] = False
    #: Whether it only tells about a sample, so that mixing may leave it alone without being told.
    is_metadata: ClassVar[bool] = False
    #: Whether geometry moves it, and whether it has boxes by which transforms can filter objects.
    is_spatial: ClassVar[bool] = False
    has_boxes: ClassVar[bool] = False
    #: Whether it needs `Batch.matrices`.
    needs_matrices: ClassVar[bool] = False
    #: Whether Python can move it: `parse` takes what `read` gives, and `write` makes no file but
    #: masks.
    can_pass_python: ClassVar[bool] = False
    #: For a target that is made of the objects: the keys of them that it needs.
    object_keys: ClassVar[tuple[str, ...]] = ()

    def __init__(self, name: str, field: Field, keys: Sequence[str] = ()) -> None:
        self.name, self.field, self.keys = name, field, keys

    @cached_property
    def stem(self) -> str:
        """What its columns and files are called: its name, made safe for a file system."""
        if re.fullmatch(r"\w{1,200}", self.name, re.ASCII):
            return self.name
        digest = hashlib.sha256(os.fsencode(self.name)).hexdigest()[:8]
        return f"{re.sub('[^0-9A-Za-z]', '_', self.name)[:40] or '_'}-{digest}"

    @property
    def known_keys(self) -> list[str]:
        """What `target_keys` may choose from."""
        return []

    def parse(self, value: Any) -> Any:
        """A value from a user's dataset, in the form that `write` takes."""
        return as_array(value)

    def parse_cell(self, value: Any) -> Any:
        """The same for a table's cell or a JSON value, which is None where it is empty."""
        if value is None:
            raise SourceError(f"its {self.name} is empty")
        return self.parse(value)

    def load(self, value: Any, files: FileReader, sample: EncodedSample) -> Any:
        """Decode a value that may be a file, for `write`. It runs on a conversion's workers."""
        return value

    def write(self, value: Any, sample: EncodedSample) -> None:
        """Check a value and add it to the sample. A bad one raises `SourceError`."""
        raise NotImplementedError

    def column(self, source: ColumnReader, rows: np.ndarray) -> np.ndarray:
        """These rows' values, for `Store.column`."""
        raise OptionError(
            f"{self.name!r} is a field of kind {self.field.kind}, not a column; read it with a "
            "Loader or a Dataset."
        )

    def renumbering(self, labels: np.ndarray, count: int) -> Renumbering:
        """For each column, the function that turns class `i` into `labels[i]` of `count`."""
        if (labels != np.arange(len(labels))).any():
            raise OptionError("its class numbers are in pixels, which cannot be renumbered")
        return {}

    def masks(self, ignore_index: int) -> list[MaskPart]:
        """The masks that geometry must move for it."""
        return []

    def can_join(self, blends: bool) -> bool:
        """Whether it still fits an image that has others beside it, or `blends` with one."""
        return self.is_metadata

    def load_boxes(self, source: ColumnReader, rows: np.ndarray) -> PointSet:
        """Two corners for each object."""
        raise NotImplementedError

    def load_points(self, source: ColumnReader, rows: np.ndarray) -> dict[str, PointSet]:
        """Points for geometry to move, by their names in `Coordinates.points`."""
        return {}

    def places(
        self, source: ColumnReader, rows: np.ndarray, frames: np.ndarray | None
    ) -> np.ndarray:
        """Each (shard, offset, length) that `read` will ask for, to be fetched ahead."""
        return np.zeros((0, 3), np.int64)

    def settle(self, batch: Batch, refit: Refit | None) -> None:
        """Decide by the finished masks which objects are left, before any target is read."""

    def read(self, batch: Batch) -> Target:
        """The field's part of a batch."""
        raise NotImplementedError

    def to_tv_tensors(self, value: Target, sizes: Sequence[Size], tv_tensors: ModuleType) -> Target:
        """What `read` gave, with the types of torchvision's module `tv_tensors`."""
        return value

    def draw(self, value: Target, canvas: Canvas) -> None:
        """Show one sample's part of a batch."""
        raise NotImplementedError

    def class_name(self, label: int) -> str:
        if label < 0:
            return "unlabelled"
        return self.field.classes[label] if label < len(self.field.classes) else str(label)


def as_array(value: object) -> np.ndarray:
    """A copy of a tensor, or of anything that NumPy takes."""
    if not hasattr(value, "detach"):
        return np.array(value)
    tensor = value.detach().cpu()
    if "bfloat" in str(tensor.dtype):  # which NumPy lacks
        tensor = tensor.float()
    return np.array(tensor.numpy())


def describe(value: object) -> str:
    """A user's value, briefly, for an error message."""
    return f"a {type(value).__name__} ({' '.join(repr(value).split())[:60]})"


def each(function: Callable[[Tensor], object], value: Any) -> Any:
    """Apply a function to one tensor, or to each in nested lists and tuples."""
    if isinstance(value, list | tuple):
        return type(value)(each(function, item) for item in value)
    return function(value)


def renumbered(labels: np.ndarray, old: np.ndarray) -> np.ndarray:
    """`labels[old]`, in which -1 stays -1."""
    if old.size and old.max() >= len(labels):
        raise OptionError(
            f"The label {old.max()} has no name among its store's {len(labels)} classes, so it "
            "cannot be matched with the other store's."
        )
    return np.where(old < 0, old, labels[old.clip(0)])
