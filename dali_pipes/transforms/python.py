"""Transforms that run as Python."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dali_pipes.errors import OptionError, one_of
from dali_pipes.ir import ImageSpec, ops
from dali_pipes.ir.spec import HeldAs
from dali_pipes.transforms import arguments
from dali_pipes.transforms.base import Transform

#: Any size will do as a guess, since it only lets the transforms after the step be checked.
_GUESSED_SIZE = (224, 224)


@dataclass(frozen=True)
class Python(Transform):
    """Call a function on each sample, in the loader's worker processes.

    Any callable in a recipe runs in this way. This class is for saying what it takes.

    Args:
        function: It returns an image of any of the three types, and of any size. As the last step
            it may also return a list, tuple or dict of tensors.
        image: What it gets: `"pil"`, `"numpy"` for an `H×W×C` array, or `"tensor"` for `C×H×W`.
            Gray arrays are `H×W`. The values are uint8, or float32 after `ToTensor` or `Normalize`.
        joint: Call it as `function(image, target)`, with the target as `dp.Dataset` gives it. It
            returns both, so that it can move masks, boxes and points.

    Examples:
        >>> T.Python(lambda pixels: cv2.medianBlur(pixels, 3), image="numpy")
    """

    function: Callable[..., Any]
    image: str = "pil"
    joint: bool = False

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise arguments.refusal(self, "function", "a callable")
        one_of("Python's image", self.image, ("pil", "numpy", "tensor"))


@dataclass(frozen=True)
class PythonStep(Transform):
    """A callable of a recipe, with all that has been worked out about how to call it."""

    function: Callable[..., Any]
    calling: ops.Calling = "image"
    #: None leaves the image in the type that it had last.
    held_as: HeldAs | None = None
    #: Whether a `ToTensor` has come before it.
    as_float: bool = False
    #: Its name, where that is not the function's.
    name: str | None = None

    @property
    def title(self) -> str:
        return self.name or name_of(self.function)

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        held_as = self.held_as or spec.held_as
        if held_as == "pil" and spec.is_float and self.held_as is None:
            held_as = "tensor"
        if held_as == "pil" and spec.normalized:
            raise OptionError(
                f"{self.title} would get a PIL image, which cannot hold normalized or dense "
                "values; use T.Python with image='tensor' or image='numpy'."
            )
        is_float = held_as != "pil" and (spec.is_float or self.as_float)
        is_joint = self.calling == "joint"
        if self.calling in ("tv_tensors", "albumentations"):
            is_joint = spec.has_spatial_targets

        gives: HeldAs = "tensor" if held_as == "tensor" else "pil"
        result = replace(spec, is_float=is_float, held_as=gives, is_encoded=False)
        if not spec.dense:  # whatever transform takes one channel also takes three
            result = replace(result, channels=3)
        if is_joint or not spec.has_spatial_targets:  # else the size must stay
            size = spec.size or _GUESSED_SIZE
            result = replace(
                result, size=size, smallest=size, sized_by_batch=False, stacks_if_equal=True
            )
        kind = ops.JointPython if is_joint else ops.Python
        return [kind(self.function, self.calling, held_as, is_float, self.held_as is None, result)]


@dataclass(frozen=True)
class LiveItem(Transform):
    """The step that starts the recipe of a live dataset: `fetch` gives the item of a row."""

    fetch: Callable[[Any], object]
    title: str
    #: What the dataset's first item was like.
    example: ImageSpec

    def to_ops(self, spec: ImageSpec) -> Sequence[ops.Op]:
        result = replace(
            self.example,
            white=spec.white,
            has_boxes=spec.has_boxes,
            has_spatial_targets=spec.has_spatial_targets,
        )
        return [ops.Python(self.fetch, "row", result.held_as, False, True, result)]


def name_of(function: object) -> str:
    """A callable's name, for messages and reports."""
    inner = getattr(function, "func", function)  # of a `partial`
    return str(getattr(inner, "__name__", type(inner).__name__))
