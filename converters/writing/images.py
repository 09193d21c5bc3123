"""Choosing the form in which an image is stored, and encoding it."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from imagecodecs import deflate_crc32
from PIL import Image

from dali_pipes.converters.formats.png import quick_png
from dali_pipes.converters.formats.wellformed import plain_jpeg, plain_png, without_gamma
from dali_pipes.converters.source import ImageSource, MaybeFile, Span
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
    #: Set where the image is used at once. A file is then trusted where its header and its end are
    #: right, and pixels that would be stored without loss are not encoded.
    in_memory: bool = False
    #: Set where a file that needs no change stays where it is.
    in_place: bool = False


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
    #: The CRC-32 of the bytes that were checked, where they may stay in place.
    crc: int | None = None


def prepare(
    source: ImageSource,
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
    content = source.read() if isinstance(source, Span) else source
    prepared = _prepared(source, content, settings, stored_size, stated)
    if settings.in_place and isinstance(prepared.data, Span):
        return prepared._replace(crc=deflate_crc32(content))
    return prepared


def _prepared(
    source: object,
    content: bytes | Image.Image | np.ndarray,
    settings: Settings,
    stored_size: Callable[[Size], Size] | None,
    stated: Size | None,
) -> Prepared:
    data = b""
    if isinstance(content, bytes):
        may_change = settings.short_side or settings.quality or settings.encoding == "raw"
        if not (may_change or stored_size) and plain_jpeg(content):
            size = shown.upright_jpeg_size(content, settings.in_memory)
            if size:  # the usual case: the file is stored as it is
                return Prepared("jpg", _file(source, content), size, None, (), size)
        original, data = shown.as_viewed(content)
        if data is not content:  # it has been mended, so its file no longer holds it
            source = data
    else:
        original = _from_array(content) if isinstance(content, np.ndarray) else content
    if not original.width or not original.height:
        raise SourceError(f"it has {original.width} × {original.height} pixels")

    notes: list[str] = []
    remarks = shown.remarks_on(original, data)
    is_array = isinstance(source, np.ndarray)
    if isinstance(source, np.ndarray) and source.dtype == np.uint16:
        remarks += shown.remarks_on_depth(source, 65535)
    image = _oriented(original, settings.exif, stated, notes, remarks)
    image = _opaque(image, original, is_array, settings.alpha, notes, remarks)
    stored = _stored(image, original, data, _file(source, data), settings, stored_size)
    return stored._replace(notes=(*notes, *stored.notes), remarks=tuple(remarks))


def _oriented(
    image: Image.Image, exif: str, stated: Size | None, notes: list[str], remarks: list[str]
) -> Image.Image:
    """The image, turned by its EXIF orientation if `exif` or the `stated` size says so."""
    orientation = shown.orientation(image)
    if orientation == 1:
        return image
    swaps_sides = orientation >= 5
    if stated and swaps_sides:
        fits_turned = shown.same_shape(stated, (image.width, image.height))
        fits_as_stored = shown.same_shape(stated, (image.height, image.width))
        if fits_turned != fits_as_stored:
            exif = "apply" if fits_turned else "ignore"
    if exif == "apply":
        notes.append("exif_applied")
        return shown.upright(image, orientation)
    notes.append("exif_ignored")
    if exif == "unsure":
        remarks.append("sideways")
    return image


def _opaque(
    image: Image.Image,
    original: Image.Image,
    is_array: bool,
    alpha_mode: str | None,
    notes: list[str],
    remarks: list[str],
) -> Image.Image:
    """The image laid on white, unless its fourth channel is to be dropped."""
    alpha = shown.transparency(image)
    if alpha is None:
        return image
    if is_array or shown.is_band(original, alpha):
        remarks.append(shown.FURTHER_CHANNELS)
        return image
    if alpha_mode == "drop":
        remarks.append("transparency, which alpha='white' lays on white")
        return image
    notes.append("laid_on_white")
    return shown.eight_bit(image, alpha)


def _file(source: object, data: bytes) -> bytes | Span:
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
    smaller = _new_size(image, settings.short_side, stored_size)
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

    if settings.in_memory:
        return Prepared("", b"", size, np.asarray(image).reshape(*size, -1), tuple(notes), full)
    pixels = np.asarray(image).reshape(*size, -1) if max(size) <= TINY else None
    if settings.encoding == "raw":
        return Prepared(
            "ppm", encode(image.convert("RGB"), "PPM"), size, pixels, tuple(notes), full
        )
    is_plain = untouched and original.format == "PNG" and plain_png(data)
    if data and not is_plain:
        notes.append("encoded_anew")
    png = without_gamma(data) if is_plain else encode(image, "PNG", compress_level=1)
    stored = file if settings.in_place and png == data else _quicker_if_large(image, png)
    return Prepared("png", stored, size, pixels, tuple(notes), full)


def _new_size(
    image: Image.Image, short_side: int | None, stored_size: Callable[[Size], Size] | None
) -> tuple[int, int] | None:
    """The (width, height) to resize the image to, or None if it keeps its size."""
    if stored_size:
        height, width = stored_size((image.height, image.width))
        if (width, height) != image.size:
            return width, height
    return shrunk_size(image.size, short_side)


def _quicker_if_large(image: Image.Image, png: bytes) -> bytes:
    """A PNG of the image that decodes faster than this one, where that is worth its size."""
    if image.width * image.height < LARGE_PIXELS:
        return png
    quick = quick_png(np.asarray(image).reshape(image.height, image.width, -1))
    return quick if len(quick) < 1.25 * len(png) else png  # drawings would grow a lot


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


def _file_or_image(candidate: MaybeFile) -> Span | Image.Image:
    image = candidate.image
    image = _from_array(image) if isinstance(image, np.ndarray) else image
    try:
        data = candidate.file.read()
        both = shown.decode(data), image
        stored, given = (shown.eight_bit(one, shown.transparency(one)) for one in both)
        same = np.array_equal(np.asarray(stored.convert("RGB")), np.asarray(given.convert("RGB")))
    except Exception:  # the file may have nothing to do with the image
        same = False
    return candidate.file if same else image


def _from_array(pixels: np.ndarray) -> Image.Image:
    if pixels.dtype == np.uint16:
        pixels = np.rint(pixels / 257).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
