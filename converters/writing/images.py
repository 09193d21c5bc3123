"""Decoding one image in full, repairing it, and encoding it for the store."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from dali_pipes.converters import limits
from dali_pipes.converters.formats.png import quick_png
from dali_pipes.converters.formats.sniff import really
from dali_pipes.converters.formats.wellformed import plain_jpeg, plain_png
from dali_pipes.converters.source import MaybeFile, Span
from dali_pipes.errors import SourceError
from dali_pipes.fields import Size

#: Images up to this height and width are candidates for one array.
TINY = 64
#: From here up, a PNG is worth writing again in a form that decodes faster.
LARGE_PIXELS = 400_000
RESIZED_QUALITY = 90
FULL_SIZE_QUALITY = 95
KEEP_VALUES = "fields={'image': 'dense'} keeps any values and channels"

_JPEG_FORMATS = ("JPEG", "MPO")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Settings:
    short_side: int | None
    encoding: str
    quality: int | None = None
    exif: str = "ignore"
    #: Whether the main image keeps its depth and channels.
    dense: bool = False


class Prepared(NamedTuple):
    """An image as it will be stored. `pixels` is set where it may join an array instead."""

    extension: str
    data: bytes | Span
    size: tuple[int, int]
    pixels: np.ndarray | None
    notes: tuple[str, ...]
    #: The upright size before `short_side`.
    original: tuple[int, int]


def prepare(
    source: Any, settings: Settings, stored_size: Callable[[Size], Size] | None = None
) -> Prepared:
    """Decode an image and choose its stored form. An unreadable one raises with the cause.

    `stored_size` gives the (height, width) to store for the image's own, in place of `short_side`.
    """
    if isinstance(source, Exception):
        raise source
    if isinstance(source, MaybeFile):
        source = _file_or_image(source)
    data = source.read() if isinstance(source, Span) else source
    if isinstance(data, bytes):
        original = decode(data)
    else:
        original = _from_array(data) if isinstance(data, np.ndarray) else data
        data = b""
    if not original.width or not original.height:
        raise SourceError(f"it has {original.width} × {original.height} pixels")

    notes = []
    image = original
    if turn := _UPRIGHT.get(original.getexif().get(ExifTags.Base.Orientation, 1)):
        notes.append("exif_applied" if settings.exif == "apply" else "exif_ignored")
        image = image.transpose(turn) if settings.exif == "apply" else image
    was_jpeg = bool(data) and original.format in _JPEG_FORMATS
    smaller = shrunk_size(image.size, settings.short_side)
    if stored_size and (wanted := stored_size(image.size[::-1])[::-1]) != image.size:
        smaller = wanted
    size = (smaller or image.size)[::-1]
    full = image.size[::-1]
    untouched = image is original and not smaller
    if was_jpeg and untouched and settings.encoding != "raw" and plain_jpeg(data):
        if settings.quality:
            lighter = encode(_eight_bit(image), "JPEG", quality=settings.quality)
            if len(lighter) < len(data):
                return Prepared("jpg", lighter, size, None, (*notes, "encoded_anew"), full)
        # Reading the file again costs the writer less than receiving its bytes from a process.
        kept = source._replace(length=len(data)) if isinstance(source, Span) else data
        return Prepared("jpg", kept, size, None, tuple(notes), full)

    image = _eight_bit(image)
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
    if not (untouched and original.format == "PNG" and plain_png(data)):
        notes += ["encoded_anew"] if data else []
        data = encode(image, "PNG", compress_level=1)
    if size[0] * size[1] >= LARGE_PIXELS:
        quick = quick_png(np.asarray(image).reshape(*size, -1))
        data = quick if len(quick) < 1.25 * len(data) else data  # drawings would grow a lot
    return Prepared("png", data, size, pixels, tuple(notes), full)


def decode(data: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data))
    except UnidentifiedImageError:
        advice = f"; {KEEP_VALUES}" * data.startswith((b"II*", b"MM\0", b"II+", b"\x93NUMPY"))
        raise SourceError(
            f"it is not an image that Pillow can read{really(data)}{advice}"
        ) from None
    if image.width * image.height > limits.PIXELS:
        raise SourceError(
            f"it has {image.width:,} × {image.height:,} pixels, over the limit of {limits.PIXELS:,}"
        )
    image.load()
    if ImageFile.LOAD_TRUNCATED_IMAGES and image.format in _JPEG_FORMATS:
        # Training scripts often set this flag for the whole process, and `load` then pads.
        last_scan = data.rfind(b"\xff\xda")
        if data.find(b"\xff\xd9", last_scan) < 0:
            raise SourceError("image file is truncated")
    return image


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
        stored, given = (_eight_bit(one).convert("RGB") for one in (decode(data), image))
        same = np.array_equal(np.asarray(stored), np.asarray(given))
    except Exception:  # the file may have nothing to do with the image
        same = False
    return data if same else image


def _from_array(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _eight_bit(image: Image.Image) -> Image.Image:
    """Mode L or RGB. Alpha is dropped, as torchvision drops it; deep samples are scaled."""
    if image.mode in ("L", "RGB"):
        return image
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image, np.float32)
        white = 1 if image.mode == "F" else 65535
        if not (values.min() >= 0 and values.max() <= white):
            raise SourceError(
                f"its values span {values.min():g} to {values.max():g}, outside 0 to {white}; "
                f"{KEEP_VALUES}"
            )
        return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")  # Pillow warns when converting straight to RGB
    return image.convert("L" if image.mode in ("1", "LA") else "RGB")
