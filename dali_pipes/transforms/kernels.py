"""Pillow's image operations, built from DALI operators that are fast on the CPU too.

DALI's own colour operators compute other formulas, and crash on one channel. Each kernel has a
host side, from a value for each sample to its feeds, and a graph side.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from nvidia.dali import fn, math, types
from nvidia.dali.data_node import DataNode

from dali_pipes.transforms.pixels import Inputs

Feeds = dict[str, Any]

_WHITE = types.Constant(255, types.UINT8)
#: Floats from 2**23 up hold whole numbers only. Adding this one therefore rounds, and leaves the
#: result in the low bits.
_ROUNDER = np.float32(1.5 * 2**23)
#: Added before rounding, this truncates as Pillow and torchvision do.
TRUNCATE = -0.499
#: The hue circle has six sectors, each of this many steps.
_SECTOR = 255


class Kernel(NamedTuple):
    plan: Callable[[np.ndarray, np.ndarray], Feeds]  # of the values and the image sizes
    define: Callable[[DataNode, Inputs], DataNode]


def to_bytes(levels: DataNode) -> DataNode:
    """Round floats into 0..255. On the CPU this takes a third of the time of `fn.cast` alone."""
    bits = fn.reinterpret(levels + float(_ROUNDER), dtype=types.INT32)
    return fn.cast(bits - int(_ROUNDER.view(np.int32)), dtype=types.UINT8)


def gray(images: DataNode, channels: int, output_channels: int = 1) -> DataNode:
    if channels == 3:
        images = fn.color_space_conversion(images, image_type=types.RGB, output_type=types.GRAY)
    if output_channels == 3:
        images = fn.color_space_conversion(images, image_type=types.GRAY, output_type=types.RGB)
    return images


def separable(images: DataNode, inputs: Inputs, border: str) -> DataNode:
    for name in ("row", "column"):
        images = fn.filter(images, inputs.on_device(name), border=border)
    return images


def separable_feeds(across: np.ndarray, down: np.ndarray) -> Feeds:
    return {"row": across[:, None, :], "column": down[:, :, None]}


def _nothing(values: np.ndarray, sizes: np.ndarray) -> Feeds:
    return {}


def _as(dtype: Any) -> Callable[[np.ndarray, np.ndarray], Feeds]:
    return lambda values, sizes: {"value": values.astype(dtype)}


def _brightness(images: DataNode, inputs: Inputs) -> DataNode:
    return fn.brightness_contrast(images, brightness=inputs["value"], brightness_shift=TRUNCATE / 255)


def _saturation(images: DataNode, inputs: Inputs) -> DataNode:
    factor = inputs.on_device("value")
    return to_bytes(images * factor + (gray(images, 3) * (1 - factor) + TRUNCATE))


def _contrast(images: DataNode, inputs: Inputs) -> DataNode:
    factor = inputs.on_device("value")
    mean = math.floor(fn.reductions.mean(gray(images, inputs.channels), dtype=types.FLOAT) + 0.5)
    return to_bytes(images * factor + (mean * (1 - factor) + TRUNCATE))


def _sharpness_feeds(values: np.ndarray, sizes: np.ndarray) -> Feeds:
    kernels = np.tile(((1 - values) / 13)[:, None, None], (1, 3, 3))
    kernels[:, 1, 1] = kernels[:, 1, 1] * 5 + values
    return {"kernel": kernels, "size": sizes, "at": np.tile([[0, 0], [1, 1]], (len(sizes), 1, 1))}


def _sharpness(images: DataNode, inputs: Inputs) -> DataNode:
    """Pillow leaves the outermost pixels as they are."""
    inner = fn.filter(images, inputs.on_device("kernel"), mode="valid")
    return fn.multi_paste(images, inner, out_anchors=inputs["at"], output_size=inputs["size"])


def _posterize_feeds(values: np.ndarray, sizes: np.ndarray) -> Feeds:
    return {"value": (0xFF00 >> values.clip(0, 8).astype(np.int64)).astype(np.uint8)}


def _solarize(images: DataNode, inputs: Inputs) -> DataNode:
    return images ^ ((images >= inputs.on_device("value")) * _WHITE)


def _solarize_add(images: DataNode, inputs: Inputs) -> DataNode:
    return images + (images < types.Constant(128, types.UINT8)) * inputs.on_device("value")


def _autocontrast(images: DataNode, inputs: Inputs) -> DataNode:
    low = fn.reductions.min(images, axes=[0, 1], keep_dims=True)
    span = fn.reductions.max(images, axes=[0, 1], keep_dims=True) - low
    scale = 255.0 / (span + (span == 0) * 255.0)  # a flat channel stays as it is
    return to_bytes(images * scale + (TRUNCATE - low * (span != 0) * scale))


def _equalize(images: DataNode, inputs: Inputs) -> DataNode:
    """DALI spreads the pixels above the darkest value, and Pillow those below the brightest.

    The two differ widely on images with a plain background, but each is the other's negative.
    Pillow also rounds the pixels for each level down to a whole number, and does nothing if that
    is zero, which matters on small images.
    """
    spread = fn.equalize(images ^ _WHITE) ^ _WHITE
    below = images != fn.reductions.max(images, axes=[0, 1], keep_dims=True)
    ones = fn.reinterpret(below, dtype=types.UINT8)
    count = fn.reductions.sum(ones, axes=[0, 1], keep_dims=True, dtype=types.FLOAT)
    step = math.floor(count / 255.0)
    stretch = count / (math.max(step, 1.0) * 255.0) * (step != 0)
    return to_bytes(spread * stretch + images * (step == 0))


def _hue_feeds(values: np.ndarray, sizes: np.ndarray) -> Feeds:
    """The turn, plus where each channel's dip starts; one more lap keeps the sums positive."""
    sectors = values[:, None] * 6 + np.array([5, 3, 1]) + 6
    return {"value": np.rint(sectors * _SECTOR).astype(np.int16)}


def _hue(images: DataNode, inputs: Inputs) -> DataNode:
    """A turn in HSV. Each channel lies below the brightest by a share that depends on the hue."""
    red, green, blue = (
        fn.cast(images[:, :, channel : channel + 1], dtype=types.INT16) for channel in range(3)
    )
    top = math.max(red, math.max(green, blue))
    chroma = top - math.min(red, math.min(green, blue))
    by_red = red == top
    by_green = (green == top) > by_red
    arc = (
        by_red * (green - blue)
        + by_green * (2 * chroma + blue - red)
        + (by_red == by_green) * (4 * chroma + red - green)
    )
    hue = fn.cast(arc * _SECTOR // math.max(chroma, 1), dtype=types.INT16)
    places = np.arange(20 * _SECTOR) / _SECTOR % 6
    dips = np.minimum(places, 4 - places).clip(0, 1).tolist()
    dip = fn.lookup_table(hue + inputs.on_device("value"), keys=list(range(len(dips))), values=dips)
    return to_bytes(top - chroma * dip)


def _box_blur_feeds(values: np.ndarray, sizes: np.ndarray) -> Feeds:
    """Pillow's Gaussian blur: three passes of a box whose ends have fractional weight."""
    variance = values[:, None] ** 2 / 3
    reach = np.floor((np.sqrt(12 * variance + 1) - 1) / 2)
    end = (
        (2 * reach + 1) * (reach * (reach + 1) - 3 * variance) / (6 * (variance - (reach + 1) ** 2))
    )
    box = np.clip(reach + 1 + end - np.abs(np.arange(-2, 3)), 0, 1)  # enough for a radius of 2
    box /= box.sum(1, keepdims=True)
    kernels = np.stack([np.convolve(np.convolve(row, row), row) for row in box])
    return separable_feeds(kernels, kernels)


KERNELS = {
    "brightness": Kernel(_as(np.float32), _brightness),
    "saturation": Kernel(_as(np.float32), _saturation),
    "contrast": Kernel(_as(np.float32), _contrast),
    "hue": Kernel(_hue_feeds, _hue),
    "sharpness": Kernel(_sharpness_feeds, _sharpness),
    "posterize": Kernel(
        _posterize_feeds, lambda images, inputs: images & inputs.on_device("value")
    ),
    "solarize": Kernel(lambda values, sizes: {"value": np.ceil(values).astype("i2")}, _solarize),
    "solarize_add": Kernel(_as(np.uint8), _solarize_add),
    "autocontrast": Kernel(_nothing, _autocontrast),
    "equalize": Kernel(_nothing, _equalize),
    "blur": Kernel(_box_blur_feeds, lambda images, inputs: separable(images, inputs, "clamp")),
}


def useful(names: Sequence[str], channels: int) -> list[str]:
    """The kernels among `names` that can change an image with these channels."""
    idle = ("saturation", "hue") if channels == 1 else ()
    return [name for name in KERNELS if name in names and name not in idle]
