"""Checking transforms' arguments, in the spellings that torchvision accepts."""

import math
from collections.abc import Sequence
from enum import Enum
from numbers import Integral, Real
from typing import Any, TypeAlias

from dali_pipes.errors import OptionError
from dali_pipes.fields import Size
from dali_pipes.ir import ImageSpec
from dali_pipes.ir.spec import MOST_PIXELS
from dali_pipes.transforms.base import Transform

#: A filter's name or the constant of torchvision or Pillow, or several to choose from at random.
Interpolation: TypeAlias = str | int | Enum | Sequence[str | int | Enum]
#: One level, or one for each channel. None is black.
Fill: TypeAlias = float | Sequence[float] | None
FILTERS = ("nearest", "bilinear", "bicubic", "lanczos")
#: The longest side that an argument may name.
_LONGEST = 2**20
_PILLOW_FILTERS: dict[object, str] = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


def refusal(transform: Transform, name: str, wanted: str) -> OptionError:
    """The error for an argument that cannot be used."""
    value = getattr(transform, name)
    return OptionError(f"{type(transform).__name__}'s {name} is {value!r}; use {wanted}.")


def numbers(value: object) -> tuple[float, ...]:
    """One finite number or a sequence of them, as a tuple; empty for anything else."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    items = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    found: list[float] = []
    for item in items:
        if not isinstance(item, Real) or not math.isfinite(item):
            return ()
        found.append(int(item) if isinstance(item, Integral) else float(item))
    return tuple(found)


def whole_numbers(
    transform: Transform, name: str, counts: Sequence[int], least: float, most: float = _LONGEST
) -> list[int]:
    values = numbers(getattr(transform, name))
    if len(values) not in counts or any(value != int(value) or value < least for value in values):
        how_many = " or ".join(map(str, counts))
        bound = f", each at least {least}" if math.isfinite(least) else ""
        raise refusal(transform, name, f"{how_many} whole numbers{bound}")
    if max(map(abs, values)) > most:
        raise refusal(transform, name, f"at most {most:,} pixels")
    return [int(value) for value in values]


def size(transform: Transform, name: str = "size") -> Size:
    values = whole_numbers(transform, name, (1, 2), 1)
    if values[0] * values[-1] > MOST_PIXELS:
        raise refusal(transform, name, f"at most {MOST_PIXELS:,} pixels in all")
    return values[0], values[-1]


def number(transform: Transform, name: str, low: float = 0, high: float = math.inf) -> float:
    values = numbers(getattr(transform, name))
    if len(values) != 1 or not low <= values[0] <= high:
        raise refusal(transform, name, f"a number from {low} to {high}")
    return values[0]


def interval(
    transform: Transform, name: str, low: float = 0, high: float = math.inf
) -> tuple[float, float]:
    values = numbers(getattr(transform, name))
    if len(values) != 2 or not low <= values[0] <= values[1] <= high:
        raise refusal(transform, name, f"a rising pair of numbers from {low} to {high}")
    return values[0], values[1]


def count(transform: Transform, name: str, low: int, high: float = math.inf) -> int:
    value = getattr(transform, name)
    if not isinstance(value, Integral) or not low <= int(value) <= high:
        raise refusal(transform, name, f"a whole number from {low} to {high}")
    return int(value)


def around(
    transform: Transform, name: str, centre: float, low: float = -math.inf, high: float = math.inf
) -> tuple[float, float]:
    """A (min, max) pair, or one number for that far on both sides of `centre`."""
    if len(numbers(getattr(transform, name))) != 1:
        return interval(transform, name, low, high)
    reach = number(transform, name, 0, high - centre)
    return max(centre - reach, low), centre + reach


def ratios(transform: Transform) -> tuple[float, float]:
    return interval(transform, "ratio", 1e-6)


def choice(transform: Transform, name: str, choices: Sequence[object]) -> Any:
    value = getattr(transform, name)
    value = getattr(value, "value", value)  # torchvision's enums
    if value not in choices:
        raise refusal(transform, name, " or ".join(map(repr, choices)))
    return value


def filters(transform: Transform, allowed: Sequence[str] = FILTERS) -> tuple[str, ...]:
    """The names of the filters in the transform's `interpolation`."""
    given = vars(transform)["interpolation"]
    items = given if isinstance(given, list | tuple) else [given]
    names = []
    for item in items:
        value = getattr(item, "value", item)
        names.append(_PILLOW_FILTERS.get(value, str(value).lower().removesuffix("-exact")))
    if not names or not set(names) <= set(allowed):
        raise refusal(transform, "interpolation", " or ".join(map(repr, allowed)))
    return tuple(names)


def one_filter(transform: Transform, allowed: Sequence[str] = FILTERS) -> str:
    names = filters(transform, allowed)
    if len(names) != 1:
        raise refusal(transform, "interpolation", "one filter")
    return names[0]


def fill(transform: Transform) -> tuple[float, ...]:
    given = vars(transform)["fill"]
    values = numbers(0 if given is None else given)
    if not values:
        raise refusal(transform, "fill", "one number, or one for each channel")
    return values


def levels(values: Sequence[float]) -> list[float]:
    """Pixel values on the 0..255 scale. Floats that all lie in [0, 1] are shares of white."""
    shares = any(isinstance(value, float) for value in values) and all(0 <= v <= 1 for v in values)
    return [round(value * 255, 4) if shares else value for value in values]


def fill_for(transform: Transform, spec: ImageSpec) -> list[float]:
    """The `fill` for each channel, in the units that the images have at that point."""
    values: Sequence[float] = fill(transform)
    if not spec.normalized:
        if not 0 <= min(values) <= max(values) <= 255:
            raise refusal(transform, "fill", "values from 0 to 255")
        values = [level / 255 if spec.is_float else round(level) for level in levels(values)]
    return per_channel(transform, "fill", values, spec.channels)


def per_channel(
    transform: Transform, name: str, values: Sequence[float], channels: int
) -> list[float]:
    if len(values) == channels:
        return [float(value) for value in values]
    if len(set(values)) == 1:
        return [float(values[0])] * channels
    noun = "channel" if channels == 1 else "channels"
    raise OptionError(
        f"{type(transform).__name__}'s {name} has {len(values)} values, but the images have "
        f"{channels} {noun} there; give one value, or change the Loader's mode."
    )
