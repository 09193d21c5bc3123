"""The operations to which all transforms are lowered.

An operation is a frozen description, with no DALI in it. Its `draw` function runs on the host for
each batch: it takes the batch's random numbers and the images' `B×2` (height, width), and gives
the parameters of each sample.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from dali_pipes.fields import Coordinates, Size
from dali_pipes.ir.spec import HeldAs, ImageSpec
from dali_pipes.sampling import BatchRng

#: What it takes first is what the operation's `draws_from` says.
Draw = Callable[[Any, np.ndarray], Any]
#: What an operation's `draw` is given first: random numbers of its own, all of its sample's, all
#: of those of the sample that it is a partner of, the corners of the tiles, or `ObjectWindows`.
DrawsFrom = Literal["own", "sample", "parent", "tiles", "objects"]


class ObjectWindows(NamedTuple):
    """Where each sample is one object: all of its numbers, and its part of its image."""

    random: BatchRng
    #: As (y, x). A window may reach beyond its image.
    corners: np.ndarray
    sizes: np.ndarray
    image_sizes: np.ndarray


class Op:
    #: The type of image that it works on.
    takes: ClassVar[Literal["uint8", "float", "any"]] = "any"
    #: Whether it moves pixels, so that masks, boxes and points must move too.
    moves_pixels: ClassVar[bool] = False
    draws_from: DrawsFrom = "own"

    @property
    def keeps_targets(self) -> bool:
        """Whether masks, boxes and points still fit the image afterwards."""
        return True

    def output(self, spec: ImageSpec) -> ImageSpec:
        return spec


class GeometryOp(Op):
    """Works along the image's axes, so that a run of them can be fused."""

    moves_pixels = True


def _resized(spec: ImageSpec, size: Size | None, smallest: Size = (1, 1)) -> ImageSpec:
    return replace(spec, size=size, smallest=size or smallest, sized_by_batch=False)


@dataclass(frozen=True)
class Crop(GeometryOp):
    """`draw` gives (corners, sizes). `advice` ends the error where a crop does not fit."""

    draw: Draw
    size: Size | None = None
    advice: str = "resize first"
    draws_from: DrawsFrom = "own"
    #: False where it only leaves out pixels that nothing later reads, so boxes stay whole.
    cuts_targets: bool = True
    #: Says of which samples no pixel at all is read later, so that any part of them will do.
    draw_unread: Callable[[BatchRng], np.ndarray] | None = None

    def output(self, spec: ImageSpec) -> ImageSpec:
        return _resized(spec, self.size)


@dataclass(frozen=True)
class Pad(GeometryOp):
    """`draw` gives the (top, left) and the (bottom, right) amounts."""

    draw: Draw
    fill: Sequence[float]
    mode: str
    size: Size | None = None
    to_batch: bool = False
    #: Whether the new area is no part of the image, so that the image's size leaves it out.
    is_margin: bool = False
    draws_from: DrawsFrom = "own"

    def output(self, spec: ImageSpec) -> ImageSpec:
        return replace(_resized(spec, self.size, spec.smallest), sized_by_batch=self.to_batch)


@dataclass(frozen=True)
class Resize(GeometryOp):
    """`draw` gives the new sizes. Each image takes one of `interpolation` at random."""

    draw: Draw
    interpolation: tuple[str, ...]
    antialias: bool
    size: Size | None = None
    smallest: Size = (1, 1)
    to_batch: bool = False

    def output(self, spec: ImageSpec) -> ImageSpec:
        return replace(_resized(spec, self.size, self.smallest), sized_by_batch=self.to_batch)


@dataclass(frozen=True)
class Flip(GeometryOp):
    """`draw` tells which images to flip along `axis`: 0 upside down, 1 left to right."""

    draw: Draw
    axis: int
    #: The order that keypoints then have, if left and right swap. None where nobody has said.
    keypoint_order: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Clamp(GeometryOp):
    """Moves the boxes, or else the points, into the image."""

    boxes: bool


@dataclass(frozen=True)
class TargetStyle(GeometryOp):
    """Says in which form targets are delivered, as the value of a `BoxStyle`'s `setting`."""

    setting: str
    value: object


@dataclass(frozen=True)
class FilterObjects(GeometryOp):
    """`draw` also takes the boxes. It gives the objects to drop, and a crop if it `crops`."""

    draw: Callable[[BatchRng, np.ndarray, Coordinates], Any]
    crops: bool = False

    def output(self, spec: ImageSpec) -> ImageSpec:
        return _resized(spec, None) if self.crops else spec


class Transpose(Op):
    """Swaps height and width."""

    moves_pixels = True

    def output(self, spec: ImageSpec) -> ImageSpec:
        smallest = spec.smallest[::-1]
        return replace(spec, size=smallest if spec.size else None, smallest=smallest)


@dataclass(frozen=True)
class Warp(Op):
    """`draw` gives a matrix for each image, as in `matrices`, and the new sizes."""

    moves_pixels = True
    draw: Draw
    interpolation: str
    fill: Sequence[float]
    keeps_size: bool = True
    is_affine: bool = True
    #: The output's, where it does not keep the input's and is known.
    size: Size | None = None
    draws_from: DrawsFrom = "own"

    def output(self, spec: ImageSpec) -> ImageSpec:
        return spec if self.keeps_size else _resized(spec, self.size)


class Windows(NamedTuple):
    """For each sample, and for x and then y: a window's (top, left), and a factor."""

    corners: np.ndarray
    factors: np.ndarray


@dataclass(frozen=True)
class Displace(Op):
    """Each pixel is taken from as far off as two windows of one `field` say, times their factors.

    A window has the image's size, and wraps around the field.
    """

    takes, moves_pixels = "uint8", True
    draw: Callable[[BatchRng, np.ndarray], Windows]
    field: Callable[[], np.ndarray]
    interpolation: str
    fill: Sequence[float]


class Join(Op):
    """Joins each image with partners from elsewhere in the epoch. See `joins`."""


@dataclass(frozen=True)
class Mosaic(Join):
    """Four images, each resized by `resize`, meet at the (y, x) that `draw` gives."""

    moves_pixels = True
    draw: Callable[[BatchRng], np.ndarray]
    resize: Resize
    size: Size
    fill: Sequence[float]

    def output(self, spec: ImageSpec) -> ImageSpec:
        return _resized(spec, self.size)


@dataclass(frozen=True)
class Blend(Join):
    """Lays an image over one partner. `draw` gives the share of itself that it keeps."""

    draw: Draw


@dataclass(frozen=True)
class Paste(Join):
    """Pastes some of one partner's objects. `draw` takes the sample of each, and gives which."""

    draw: Callable[[BatchRng, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Gray(Op):
    """Makes the image gray, with this many channels."""

    takes = "uint8"
    channels: int

    def output(self, spec: ImageSpec) -> ImageSpec:
        return replace(spec, channels=self.channels)


#: What `Adjust` can do to an image, as Pillow does it. Each takes one number for each sample.
COLOUR_ADJUSTMENTS = ("saturation", "hue", "gray", "permute_channels")
WARP_ADJUSTMENTS = ("shear_x", "shear_y", "shift_x", "shift_y", "rotate")
ADJUSTMENTS = (
    "identity",
    "brightness",
    "contrast",
    "sharpness",
    "blur",
    "posterize",
    "solarize",
    "solarize_add",
    "autocontrast",
    "equalize",
    "jpeg",
    *COLOUR_ADJUSTMENTS,
    *WARP_ADJUSTMENTS,
)
#: The number by which `Adjustments` names each. Identity is 0.
CODES = {name: code for code, name in enumerate(ADJUSTMENTS)}


class Adjustments(NamedTuple):
    """For each sample and step: the code of an adjustment, its number, and a warp's filter."""

    codes: np.ndarray
    values: np.ndarray
    filters: np.ndarray | None = None
    #: For each sample: the weights of the original and of each chain.
    weights: np.ndarray | None = None


@dataclass(frozen=True)
class Adjust(Op):
    """A row of steps, in each of which a sample takes one of the adjustments that `steps` lists.

    With `chains`, the steps are cut into that many runs. Each starts from the original image, and
    the results are blended with it.
    """

    takes = "uint8"
    draw: Callable[[BatchRng, np.ndarray], Adjustments]
    steps: Sequence[tuple[str, ...]]
    chains: int = 0
    interpolation: Sequence[str] = ()
    fill: Sequence[float] = ()
    draws_from: DrawsFrom = "own"

    @property
    def keeps_targets(self) -> bool:
        return not self.interpolation  # only policies have one, and they may warp


@dataclass(frozen=True)
class Blur(Op):
    """`draw` gives each image's weights across and down."""

    draw: Draw


class ErasedBoxes(NamedTuple):
    """One box for each `chosen` image. `fills` holds colours, or where its noise starts."""

    chosen: np.ndarray
    corners: np.ndarray
    sizes: np.ndarray
    fills: np.ndarray


#: A box's noise is a stretch of one fixed sequence, and starts at one of this many places.
NOISE_STARTS = 1 << 20


@dataclass(frozen=True)
class Erase(Op):
    """`draw` gives `count` times `ErasedBoxes`. `fill` is numbers, "colour" or "random"."""

    takes = "float"
    draw: Callable[[BatchRng, np.ndarray], list[ErasedBoxes]]
    count: int
    fill: Sequence[float] | str


@dataclass(frozen=True)
class Noise(Op):
    """Adds normal noise, in shares of white. `draw` gives where each image's noise starts."""

    draw: Draw
    mean: float
    sigma: float
    clip: bool


@dataclass(frozen=True)
class Mix(Op):
    """Mixes each image with the one before it. Draws are shared by the whole batch."""

    draw: Draw
    num_classes: int | None
    label_smoothing: float
    #: The targets to blend beside the labels, where the user has named them.
    fields: tuple[str, ...] | None

    @property
    def keeps_targets(self) -> bool:
        return False


class MixUp(Mix):
    """`draw` gives the share of itself that each image keeps."""

    takes = "float"


class CutMix(Mix):
    """`draw` gives the (corners, sizes) of the boxes to paste."""


@dataclass(frozen=True)
class Normalize(Op):
    """Converts to floats in [0, 1], normalizes, and writes this type and memory order."""

    mean: Sequence[float] = ()
    std: Sequence[float] = ()
    dtype: str = "float32"
    channels_last: bool = True

    def output(self, spec: ImageSpec) -> ImageSpec:
        return replace(spec, is_float=True, normalized=spec.normalized or bool(self.mean))


@dataclass(frozen=True)
class Custom(Op):
    """A user's own `draw`, and a function that defines DALI operators with its results."""

    takes = "uint8"
    draw: Callable[[BatchRng, np.ndarray], Mapping[str, Any]]
    apply: Callable[[Any, Any], Any]
    #: Whether the user has said that it moves no pixel.
    is_still: bool = False


@dataclass(frozen=True, kw_only=True)
class MovingCustom(Custom):
    """`warp` moves other fields as `apply` moves the image."""

    moves_pixels = True
    warp: Warp


#: What a Python step's function takes: an image, (image, target), the same as torchvision's
#: `tv_tensors`, Albumentations' keywords, or a row of a live dataset.
Calling = Literal["image", "joint", "tv_tensors", "albumentations", "row"]


@dataclass(frozen=True)
class Python(Op):
    """A user's function, which worker processes call on each sample. See `sections`."""

    function: Callable[..., Any]
    calling: Calling
    #: The type in which it gets the image, and whether uint8 becomes floats in [0, 1] first.
    held_as: HeldAs
    as_float: bool
    #: Whether it takes what a Python step just before it returns, whatever that is.
    takes_as_is: bool
    #: What it gives. This is a guess until its first results have arrived.
    result: ImageSpec
    #: Inside a random choice: which samples it acts on, from all their numbers.
    when: Callable[[BatchRng], np.ndarray] | None = None

    def output(self, spec: ImageSpec) -> ImageSpec:
        return self.result


class JointPython(Python):
    """It also gets the targets, and returns them."""

    moves_pixels = True


@dataclass(frozen=True)
class Arrival(Op):
    """Starts a view with images of its own, which come from Python steps."""

    spec: ImageSpec

    def output(self, spec: ImageSpec) -> ImageSpec:
        return self.spec


class SampleError(Exception):
    """An operation cannot handle the sample with this index in the batch."""

    def __init__(self, sample: int, reason: str) -> None:
        super().__init__(reason)
        self.sample = sample
