"""An image on its way between DALI's arrays and the types that Python steps take and give."""

import os
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from dali_pipes.converters.adapters.pictures import picture
from dali_pipes.converters.source import Span
from dali_pipes.converters.writing import pixels as shown
from dali_pipes.converters.writing.images import Settings, prepare
from dali_pipes.errors import SourceError
from dali_pipes.fields import Size, describe
from dali_pipes.ir.spec import HeldAs

_FILES = (str, os.PathLike, bytes, bytearray, memoryview)


class Handed(NamedTuple):
    """What Python gives back for one sample."""

    #: `H×W×C` uint8 or float32, or a file's bytes, or whatever finished tensors the last step made.
    data: Any
    #: None where it is finished, and is no single image.
    size: Size | None
    channels: int
    held_as: HeldAs
    is_encoded: bool = False
    is_finished: bool = False

    @property
    def is_float(self) -> bool:
        return self.is_finished or self.data.dtype != np.uint8


def from_pixels(pixels: np.ndarray, held_as: HeldAs = "pil") -> Handed:
    height, width, channels = pixels.shape
    return Handed(pixels, (height, width), channels, held_as)


def is_file(image: object) -> bool:
    return isinstance(image, _FILES)


def size_of(image: object) -> Size | None:
    """None where it is no single image."""
    if isinstance(image, Image.Image):
        return image.height, image.width
    if isinstance(image, torch.Tensor) and image.ndim in (2, 3):
        return image.shape[-2], image.shape[-1]
    if isinstance(image, np.ndarray) and image.ndim in (2, 3):
        return image.shape[0], image.shape[1]
    return None


def converted(image: object, held_as: HeldAs, as_float: bool) -> object:
    """An image in the type that a step takes."""
    if held_as == "pil" and isinstance(image, Image.Image):
        return image
    pixels = _pixels(image)
    if pixels is None:
        raise SourceError(f"it cannot be given {describe(image)}, which is no image")
    if held_as == "pil" and pixels.dtype != np.uint8:
        pixels = np.rint(pixels.clip(0, 1) * 255).astype(np.uint8)
    if held_as == "tensor":
        tensor = torch.from_numpy(np.array(pixels.transpose(2, 0, 1), order="C"))
        return tensor.float().div_(255) if as_float and tensor.dtype == torch.uint8 else tensor
    if as_float and pixels.dtype == np.uint8:
        pixels = pixels / np.float32(255)
    if pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if held_as == "pil":
        return Image.fromarray(pixels)
    return np.require(pixels, requirements=["C", "W"])


class Opener(NamedTuple):
    """Opens a live dataset's images as a conversion would."""

    settings: Settings
    #: Those that `mode` asks for. Without it, files get three and the rest keep theirs.
    channels: int | None

    def takes(self, image: object) -> bool:
        """Whether the image needs more than its pixels taken."""
        if is_file(image) or isinstance(image, Image.Image | Handed):
            return True
        is_eight_bit = getattr(image, "dtype", None) in (np.uint8, torch.uint8)
        return is_eight_bit and self.channels is not None

    def handed(self, image: object, is_last: bool) -> Handed:
        """For DALI. A plain JPEG stays encoded."""
        if isinstance(image, Handed):  # a preprocessor has opened it already
            return image
        if not self.takes(image):
            return handed(image, is_last, is_dense=False)
        try:
            return self._as_stored(image)
        except Exception as error:  # decoders raise all sorts on bad bytes
            name = os.fspath(image) if isinstance(image, str | os.PathLike) else "its image"
            cause = getattr(error, "strerror", None) or error
            raise SourceError(f"{name} cannot be read: {cause}") from error

    def opened(self, image: object) -> object:
        """For a Python step. Unless `mode` is set, what is no file stays as it is."""
        if not self.takes(image) or (self.channels is None and not is_file(image)):
            return image
        stored = self.handed(image, is_last=False)
        if stored.is_float:
            return converted(stored.data, stored.held_as, as_float=True)
        if not stored.is_encoded:
            return _as_pil(stored.data)
        return _in_mode(shown.decode(stored.data.tobytes()), stored.channels)

    def _as_stored(self, image: object) -> Handed:
        channels = self.channels
        if channels is None:
            channels = 1 if getattr(image, "mode", "") in ("L", "1", "I;16") else 3
        source = picture(image, "it")
        prepared = prepare(source.read() if isinstance(source, Span) else source, self.settings)
        if prepared.pixels is None:
            assert isinstance(prepared.data, bytes)
            file = np.frombuffer(prepared.data, np.uint8)
            return Handed(file, prepared.size, channels, "pil", is_encoded=True)
        pixels = prepared.pixels
        if channels != pixels.shape[2]:
            pixels = _pil_pixels(_in_mode(_as_pil(pixels), channels))
        return from_pixels(pixels)


def handed(result: object, is_last: bool, is_dense: bool) -> Handed:
    """What a step has returned. Unless it is the last, that must be an image."""
    held_as: HeldAs = "tensor" if isinstance(result, torch.Tensor) else "pil"
    is_float_tensor = isinstance(result, torch.Tensor) and result.is_floating_point()
    pixels = None if is_last and is_float_tensor else _pixels(result)
    if pixels is not None and (is_dense or pixels.shape[2] in (1, 3)):
        return from_pixels(np.ascontiguousarray(pixels), held_as)
    if not is_last or result is None:
        raise SourceError(
            f"it gave {_shown(result)}, but what follows needs a PIL image, or an H×W×C array or "
            "a C×H×W tensor of uint8 or floats with 1 or 3 channels"
        )
    size = None
    if isinstance(result, np.ndarray | torch.Tensor) and result.ndim in (2, 3):
        size = result.shape[-2], result.shape[-1]
    return Handed(_finished(result), size, 1, held_as, is_finished=True)


def _pixels(image: object) -> np.ndarray | None:
    """`H×W×C` uint8 or float32, or None if it is no image."""
    if isinstance(image, Image.Image):
        return _pil_pixels(image)
    if isinstance(image, torch.Tensor) and image.ndim in (2, 3):
        tensor = image.detach().float() if image.is_floating_point() else image
        image = tensor.numpy() if tensor.ndim == 2 else tensor.numpy().transpose(1, 2, 0)
    if not isinstance(image, np.ndarray) or image.ndim not in (2, 3) or not image.size:
        return None
    if image.dtype.kind == "f":
        return np.atleast_3d(image.astype(np.float32, copy=False))
    return np.atleast_3d(image) if image.dtype == np.uint8 else None


def _pil_pixels(image: Image.Image) -> np.ndarray:
    if image.mode not in ("RGB", "L"):
        image = shown.eight_bit(image, shown.transparency(image))
    return np.atleast_3d(np.asarray(image))


def _as_pil(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _in_mode(image: Image.Image, channels: int) -> Image.Image:
    mode = "RGB" if channels == 3 else "L"
    return image if image.mode == mode else image.convert(mode)


def _finished(value: object) -> object:
    """torch cannot collate PIL images, so those in a list, tuple or dict become tensors."""
    if isinstance(value, Image.Image):
        return converted(value, "tensor", as_float=True)
    if type(value) in (list, tuple):
        return type(value)(map(_finished, value))  # type: ignore[call-arg, call-overload]
    if type(value) is dict:
        return {key: _finished(item) for key, item in value.items()}
    return value


def _shown(value: object) -> str:
    if isinstance(value, np.ndarray | torch.Tensor):
        return f"{value.dtype} of the shape {tuple(value.shape)}"
    return describe(value)
