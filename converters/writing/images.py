"""Choosing the form in which an image is stored, and encoding it."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from dali_pipes.converters.formats.png import quick_png
from dali_pipes.converters.formats.wellformed import plain_jpeg, plain_png, without_gamma
from dali_pipes.converters.source import MaybeFile, Span
from dali_pipes.converters.writing import pixels as shown
from dali_pipes.errors import SourceError
from dali_pipes.fields import Size

#: Images up to this height and width are candidates for one array.
TINY = 64
#: From here up, a PNG is worth writing again in a form that decodes faster.
LARGE_PIXELS = 400_000
RESIZED_QUALITY = 90
FULL_SIZE_QUALITY = 95


@dataclass(frozen=True)
class Settings:
    short_side: int | None
    encoding: str
    quality: int | None = None
    exif: str = "ignore"
    #: Whether the main image keeps its depth and channels.
    dense: bool = False
    #: "white" or "drop". None leaves it to the source.
    alpha: str | None = None


class Prepared(NamedTuple):
    """An image as it will be stored. `pixels` is set where it may join an array instead."""

    extension: str
    data: bytes | Span
    size: tuple[int, int]
    pixels: np.ndarray | None
    notes: tuple[str, ...]
    #: The upright size before `short_side`.
    original: tuple[int, int]
    remarks: tuple[str, ...] = ()


def prepare(
    source: Any,
    settings: Settings,
    stored_size: Callable[[Size], Size] | None = None,
    stated: Size | None = None,
) -> Prepared:
    """Decode an image and choose its stored form. An unreadable one raises with the cause.

    `stored_size` gives the (height, width) to store for the image's own, in place of `short_side`.
    `stated` is the size that its annotation gives, which can tell whether that saw it upright.
    """
    if isinstance(source, Exception):
        raise source
    if isinstance(source, MaybeFile):
        source = _file_or_image(source)
    data = source.read() if isinstance(source, Span) else source
    if isinstance(data, bytes):
        changes = settings.short_side or settings.quality or settings.encoding == "raw"
        if (
            not (changes or stored_size)
            and plain_jpeg(data)
            and (size := shown.upright_jpeg_size(data))
        ):
            return Prepared("jpg", _file(source, data), size, None, (), size)
        original, readable = shown.as_viewed(data)
        source, data = source if readable is data else readable, readable
    else:
        original = _from_array(data) if isinstance(data, np.ndarray) else data
        data = b""
    if not original.width or not original.height:
        raise SourceError(f"it has {original.width} × {original.height} pixels")

    image, notes, remarks = original, [], shown.remarks_on(original, data)
    if getattr(source, "dtype", None) == np.uint16:
        remarks += shown.remarks_on_depth(source, 65535)
    if (turn := shown.orientation(original)) > 1:
        exif = settings.exif
        sides = original.size, original.size[::-1]
        fits = [shown.same_shape(stated, size) for size in sides] if stated else []
        if turn >= 5 and sum(fits) == 1:
            exif = "apply" if fits[0] else "ignore"
        notes.append("exif_applied" if exif == "apply" else "exif_ignored")
        remarks += ["sideways"] * (exif == "unsure")
        image = shown.upright(image, turn) if exif == "apply" else image
    if (alpha := shown.transparency(image)) is not None:
        if isinstance(source, np.ndarray) or shown.is_band(original, alpha):
            remarks.append(shown.FURTHER_CHANNELS)
        elif settings.alpha == "drop":
            remarks.append("transparency, which alpha='white' lays on white")
        else:
            image = shown.eight_bit(image, alpha)
            notes.append("laid_on_white")
    stored = _stored(image, original, data, _file(source, data), settings, stored_size)
    return stored._replace(notes=(*notes, *stored.notes), remarks=tuple(remarks))


def _file(source: Any, data: bytes) -> bytes | Span:
    """Reading a file again costs the writer less than receiving its bytes from a process."""
    return source._replace(length=len(data)) if isinstance(source, Span) else data


def _stored(
    image: Image.Image,
    original: Image.Image,
    data: bytes,
    file: bytes | Span,
    settings: Settings,
    stored_size: Callable[[Size], Size] | None,
) -> Prepared:
    """`original` is what `data` decodes to, and `file` holds those bytes."""
    notes: list[str] = []
    was_jpeg = bool(data) and original.format in shown.JPEG_FORMATS
    smaller = shrunk_size(image.size, settings.short_side)
    if stored_size and (wanted := stored_size(image.size[::-1])[::-1]) != image.size:
        smaller = wanted
    size = (smaller or image.size)[::-1]
    full = image.size[::-1]
    untouched = image is original and not smaller
    if was_jpeg and untouched and settings.encoding != "raw" and plain_jpeg(data):
        if settings.quality:
            lighter = encode(shown.eight_bit(image), "JPEG", quality=settings.quality)
            if len(lighter) < len(data):
                return Prepared("jpg", lighter, size, None, (*notes, "encoded_anew"), full)
        return Prepared("jpg", file, size, None, tuple(notes), full)

    image = shown.eight_bit(image)
    if smaller:
        image = image.resize(smaller, Image.Resampling.BICUBIC)
        notes.append("resized")
    if settings.encoding == "jpeg" or (settings.encoding == "auto" and was_jpeg and not untouched):
        quality = settings.quality or (RESIZED_QUALITY if smaller else FULL_SIZE_QUALITY)
        chroma = "4:2:0" if smaller or settings.quality else "4:4:4"
        encoded = encode(image, "JPEG", quality=quality, subsampling=chroma)
        return Prepared("jpg", encoded, size, None, (*notes, "encoded_anew"), full)

    pixels = np.asarray(image).reshape(*size, -1) if max(size) <= TINY else None
    if settings.encoding == "raw":
        return Prepared(
            "ppm", encode(image.convert("RGB"), "PPM"), size, pixels, tuple(notes), full
        )
    if untouched and original.format == "PNG" and plain_png(data):
        data = without_gamma(data)
    else:
        notes += ["encoded_anew"] if data else []
        data = encode(image, "PNG", compress_level=1)
    if size[0] * size[1] >= LARGE_PIXELS:
        quick = quick_png(np.asarray(image).reshape(*size, -1))
        data = quick if len(quick) < 1.25 * len(data) else data  # drawings would grow a lot
    return Prepared("png", data, size, pixels, tuple(notes), full)


def encode(image: Image.Image, form: str, **options: Any) -> bytes:
    """Encode the pixels, without any colour profile, transparency or orientation."""
    bare = image.copy()
    bare.info = {}
    buffer = io.BytesIO()
    bare.save(buffer, form, **options)
    return buffer.getvalue()


def shrunk_size(size: tuple[int, int], short_side: int | None) -> tuple[int, int] | None:
    """The size that torchvision's `Resize(short_side)` gives, where that is smaller."""
    short = min(size)
    if short_side is None or short <= short_side:
        return None
    return short_side * size[0] // short, short_side * size[1] // short


def _file_or_image(candidate: MaybeFile) -> Any:
    image = candidate.image
    image = _from_array(image) if isinstance(image, np.ndarray) else image
    try:
        data = candidate.file.read()
        both = shown.decode(data), image
        stored, given = (shown.eight_bit(one, shown.transparency(one)) for one in both)
        same = np.array_equal(np.asarray(stored.convert("RGB")), np.asarray(given.convert("RGB")))
    except Exception:  # the file may have nothing to do with the image
        same = False
    return data if same else image


def _from_array(pixels: np.ndarray) -> Image.Image:
    if pixels.dtype == np.uint16:
        pixels = np.rint(pixels / 257).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
