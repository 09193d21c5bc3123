"""Pillow's image operations, built from DALI operators that suit both devices.

DALI's own colour operators compute other formulas, and crash on one channel.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from nvidia.dali import fn, math, types
from nvidia.dali.data_node import DataNode

from dali_pipes.graph.builder import Inputs

KernelInputs = dict[str, np.ndarray]

#: DALI rounds to the nearest level. With this added, it truncates as Pillow does.
TRUNCATE = -0.499
_WHITE = types.Constant(255, types.UINT8)
#: Floats from 2**23 up hold whole numbers only. Adding this one therefore rounds, and leaves the
#: result in the low bits.
_ROUNDER = np.float32(1.5 * 2**23)


class Kernel(NamedTuple):
    """`plan` makes the inputs from each sample's number and image size. `emit` takes them."""

    plan: Callable[[np.ndarray, np.ndarray], KernelInputs]
    emit: Callable[..., DataNode]
    #: A number that changes nothing. With one, the kernel runs on the whole batch, unsplit.
    neutral: float | None = None
    #: It leaves images with a shorter side than this as they are.
    smallest: int = 1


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


def separable_inputs(across: np.ndarray, down: np.ndarray) -> KernelInputs:
    return {"row": across[:, None, :], "column": down[:, :, None]}


def paste_inputs(corners: np.ndarray, extents: np.ndarray, sizes: np.ndarray) -> KernelInputs:
    """For `paste`: each patch's (top, left) and (height, width), and its image's size."""
    return {
        "hole_corner": corners.astype(np.float32),
        "hole_extent": extents.astype(np.float32),
        "canvas_start": -corners,
        "canvas_shape": sizes,
    }


def paste(images: DataNode, patches: DataNode, inputs: Inputs) -> DataNode:
    """Lay a patch over each image, by clearing its box and adding it.

    DALI has `multi_paste` for this, but on a GPU that reads out of bounds wherever a row ends 1 to
    31 values past a multiple of 256.
    """
    hole = {"anchor": inputs["hole_corner"], "shape": inputs["hole_extent"], "axes": [0, 1]}
    canvas = {"start": inputs["canvas_start"], "shape": inputs["canvas_shape"], "axes": [0, 1]}
    return fn.erase(images, **hole) + fn.slice(patches, **canvas, out_of_bounds_policy="pad")


def _nothing(values: np.ndarray, sizes: np.ndarray) -> KernelInputs:
    return {}


def value_as(dtype: DTypeLike) -> Callable[[np.ndarray, np.ndarray], KernelInputs]:
    return lambda values, sizes: {"value": values.astype(dtype)}


def _brightness(images: DataNode, inputs: Inputs) -> DataNode:
    truncate = TRUNCATE / 255
    return fn.brightness_contrast(images, brightness=inputs["value"], brightness_shift=truncate)


def _sharpness_inputs(values: np.ndarray, sizes: np.ndarray) -> KernelInputs:
    kernels = np.repeat((1 - values) / 13, 9).reshape(-1, 3, 3)
    kernels[:, 1, 1] = kernels[:, 1, 1] * 5 + values
    return {"kernel": kernels, **paste_inputs(np.ones_like(sizes), sizes - 2, sizes)}


def _sharpness(images: DataNode, inputs: Inputs) -> DataNode:
    """Pillow leaves the outermost pixels as they are."""
    inner = fn.filter(images, inputs.on_device("kernel"), mode="valid")
    return paste(images, inner, inputs)


def _posterize_inputs(values: np.ndarray, sizes: np.ndarray) -> KernelInputs:
    return {"value": (0xFF00 >> values.clip(0, 8).astype(np.int64)).astype(np.uint8)}


def _solarize(images: DataNode, inputs: Inputs) -> DataNode:
    return images ^ ((images >= inputs.on_device("value")) * _WHITE)


def _solarize_add(images: DataNode, inputs: Inputs) -> DataNode:
    return images + (images < types.Constant(128, types.UINT8)) * inputs.on_device("value")


def _autocontrast(images: DataNode, inputs: Inputs) -> DataNode:
    low = fn.reductions.min(images, axes=[0, 1], keep_dims=True)
    span = fn.reductions.max(images, axes=[0, 1], keep_dims=True) - low
    flat = span == 0  # such a channel stays as it is
    above = images - low * (span != 0)
    stretched = above * types.Constant(255, types.UINT16) // (span + flat * _WHITE)
    return fn.cast(stretched, dtype=types.UINT8)


def _equalize_inputs(values: np.ndarray, sizes: np.ndarray) -> KernelInputs:
    return {"small": sizes[:, 0] * sizes[:, 1] < 255 * 255 / 2}


def _equalize(images: DataNode, inputs: Inputs) -> DataNode:
    """DALI spreads the pixels above the darkest value, and Pillow those below the brightest.

    The two differ widely on images with a plain background, but each is the other's negative.
    Pillow also rounds the pixels for each level down to a whole number, and does nothing if that
    is zero. Only on small images can this move the mean by a level, so only they pay for it.
    """

    def spread(some: DataNode) -> DataNode:
        return fn.equalize(some ^ _WHITE) ^ _WHITE

    def in_whole_steps(some: DataNode) -> DataNode:
        below = some != fn.reductions.max(some, axes=[0, 1], keep_dims=True)
        ones = fn.reinterpret(below, dtype=types.UINT8)
        count = fn.reductions.sum(ones, axes=[0, 1], keep_dims=True, dtype=types.FLOAT)
        step = math.floor(count / 255.0)
        stretch = count / (math.max(step, 1.0) * 255.0) * (step != 0)
        return to_bytes(spread(some) * stretch + some * (step == 0))

    if inputs.size is None:
        return inputs.where("small", images, in_whole_steps, spread)
    small = _equalize_inputs(np.zeros(1), np.array([inputs.size]))["small"][0]
    return in_whole_steps(images) if small else spread(images)


def box_blur_weights(radii: np.ndarray) -> np.ndarray:
    """Pillow's Gaussian blur: three passes of a box whose ends have fractional weight."""
    variance = radii[:, None] ** 2 / 3
    reach = np.floor((np.sqrt(12 * variance + 1) - 1) / 2)
    end = (
        (2 * reach + 1) * (reach * (reach + 1) - 3 * variance) / (6 * (variance - (reach + 1) ** 2))
    )
    box = np.clip(reach + 1 + end - np.abs(np.arange(-2, 3)), 0, 1)  # enough for a radius of 2
    box /= box.sum(1, keepdims=True)
    return np.fft.irfft(np.fft.rfft(box, 13) ** 3, 13)  # three convolutions of each row


def _box_blur_inputs(values: np.ndarray, sizes: np.ndarray) -> KernelInputs:
    weights = box_blur_weights(values)
    return separable_inputs(weights, weights)


def _order_inputs(values: np.ndarray, sizes: np.ndarray) -> KernelInputs:
    """Each value holds an order of the channels as three digits in base 3."""
    return {"order": values.astype(np.int32)[:, None] // [9, 3, 1] % 3}


def _permute_channels(images: DataNode, inputs: Inputs) -> DataNode:
    planes = fn.transpose(images, perm=[2, 0, 1], output_layout="FHW")
    planes = fn.sequence_rearrange(planes, new_order=inputs["order"])
    return fn.transpose(planes, perm=[1, 2, 0], output_layout="HWC")


def _jpeg(images: DataNode, inputs: Inputs) -> DataNode:
    colours = gray(images, 1, 3) if inputs.channels == 1 else images
    distorted = fn.jpeg_compression_distortion(colours, quality=inputs["value"])
    return gray(distorted, 3) if inputs.channels == 1 else distorted


SHARED = {
    "jpeg": Kernel(value_as(np.int32), _jpeg),
    "brightness": Kernel(value_as(np.float32), _brightness),
    "sharpness": Kernel(_sharpness_inputs, _sharpness, smallest=3),
    "posterize": Kernel(
        _posterize_inputs, lambda images, inputs: images & inputs.on_device("value")
    ),
    "solarize": Kernel(lambda values, sizes: {"value": np.ceil(values).astype("i2")}, _solarize),
    "solarize_add": Kernel(value_as(np.uint8), _solarize_add),
    "autocontrast": Kernel(_nothing, _autocontrast),
    "equalize": Kernel(_equalize_inputs, _equalize),
    "blur": Kernel(_box_blur_inputs, lambda images, inputs: separable(images, inputs, "clamp")),
    "gray": Kernel(_nothing, lambda images, inputs: gray(images, 3, 3)),
    "permute_channels": Kernel(_order_inputs, _permute_channels),
}
