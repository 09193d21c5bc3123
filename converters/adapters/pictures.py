"""Understanding images that come as Python values."""

import os

import numpy as np
from PIL import Image

from dali_pipes.converters.source import ImageSource, Span
from dali_pipes.converters.writing.pixels import KEEP_VALUES
from dali_pipes.errors import SourceError, is_bug
from dali_pipes.fields import describe

_CHANNELS = (1, 3, 4)


def picture(image: object, name: str) -> ImageSource:
    """Copy an image into a form that `images.prepare` takes. A dataset may reuse its buffer."""
    if isinstance(image, SourceError):
        return image
    if isinstance(image, str | os.PathLike):
        return Span(os.path.abspath(image))
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, Image.Image):
        return _copied(image)
    return _as_levels(_channels_last(image, name), name)


def _copied(image: Image.Image) -> bytes | Image.Image | SourceError:
    try:
        return _unread_jpeg(image) or image.copy()
    except Exception as error:  # a lazily opened file turns out to be broken
        if is_bug(error):
            raise
        return SourceError(str(error))


def _channels_last(image: object, name: str) -> np.ndarray:
    """A tensor has its channels first, and an array wherever it has 1, 3 or 4."""
    is_tensor = hasattr(image, "detach")
    if hasattr(image, "detach"):
        pixels: np.ndarray = image.detach().cpu().numpy()
    elif isinstance(image, np.ndarray):
        pixels = image
    else:
        raise SourceError(
            f"{name} has {describe(image)} as its image; give a PIL image, an array, a tensor, "
            "encoded bytes or a path."
        )
    shape = pixels.shape
    if len(shape) == 3 and shape[0] in _CHANNELS and (is_tensor or shape[2] not in _CHANNELS):
        return pixels.transpose(1, 2, 0)
    if len(shape) == 2 or (len(shape) == 3 and shape[2] in _CHANNELS):
        return pixels
    raise SourceError(
        f"{name} has shape {shape}, but a picture has 1, 3 or 4 channels; {KEEP_VALUES}."
    )


def _as_levels(pixels: np.ndarray, name: str) -> np.ndarray:
    """A copy in uint8, or in uint16 if it was that. Floats must lie in [0, 1]."""
    if pixels.dtype == np.uint16 and pixels.size:
        return pixels.copy()  # scaled later, where its depth is checked
    if pixels.dtype == np.uint8 or not pixels.size:
        return pixels.astype(np.uint8)
    white = 255 if pixels.dtype.kind in "iu" else 1
    if not (pixels.min() >= 0 and pixels.max() <= white):
        raise SourceError(
            f"{name} has {pixels.dtype} values from {pixels.min():g} to {pixels.max():g}, outside "
            f"0 to {white}. Give images before normalization, and normalize in the Loader. "
            f"For measurements, {KEEP_VALUES}."
        )
    return np.rint(pixels * (255 / white)).astype(np.uint8)


def _unread_jpeg(image: Image.Image) -> bytes | None:
    """The file's bytes, if the image is a JPEG that was opened but never loaded or changed."""
    file = getattr(image, "fp", None)
    if image.format != "JPEG" or file is None or getattr(image, "decoderconfig", None):
        return None
    position = file.tell()
    file.seek(0)
    data: bytes = file.read()
    file.seek(position)
    return data
