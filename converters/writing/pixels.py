"""Decoding an image into the 8-bit pixels that a viewer shows."""

import io
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from dali_pipes.converters import limits
from dali_pipes.converters.formats import tiff
from dali_pipes.converters.formats.sniff import really
from dali_pipes.converters.formats.wellformed import without_metadata
from dali_pipes.errors import SourceError, is_bug
from dali_pipes.fields import Size

KEEP_VALUES = "fields={'image': 'dense'} keeps any values and channels"
JPEG_FORMATS = ("JPEG", "MPO")
FURTHER_CHANNELS = "channels past the third, which fields={'image': 'dense'} keeps"


def decode(data: bytes) -> Image.Image:
    return decoded(data)[0]


def decoded(data: bytes) -> tuple[Image.Image, bytes]:
    """The image, and its bytes without any metadata that Pillow stumbles over."""
    try:
        return _loaded(_opened(data), data), data
    except Exception as error:
        if is_bug(error):
            raise
        bare = without_metadata(data)
        if bare == data:
            raise
    return _loaded(_opened(bare), bare), bare


def as_viewed(data: bytes) -> tuple[Image.Image, bytes]:
    """`decoded`, for a picture. Pillow heeds a TIFF's white at zero only up to 8 bits."""
    try:
        image, data = decoded(data)
        is_inverted = tiff.is_white_at_zero(getattr(image, "tag_v2", {}))
    except SourceError:
        readable = tiff.with_black_at_zero(data)
        if readable is None:
            raise
        image, is_inverted = decode(readable), True
    if is_inverted and image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        white = 1 if image.mode == "F" else 65535
        image.frombytes((white - values.astype(float)).astype(values.dtype).tobytes())
    return image, data


def upright_jpeg_size(data: bytes, trusts_end: bool = False) -> Size | None:
    """The size of a JPEG that is whole and needs no turning, or else None.

    Decoding at an eighth of the size reads every byte too, and takes about 70% of the time. With
    `trusts_end` that is left out for a file that ends with the marker for its end.
    """
    with suppress(Exception):  # `decoded` then tells the cause
        image = _opened(data)
        if image.format in JPEG_FORMATS and orientation(image) == 1:
            size = image.height, image.width
            if not (trusts_end and data.endswith(b"\xff\xd9")):
                image.draft(None, (1, 1))
                _loaded(image, data)
            return size
    return None


def orientation(image: Image.Image) -> int:
    """From 1, for upright, to 8. From 5 up, the sides are swapped."""
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except Exception as error:  # a broken EXIF block says nothing
        if is_bug(error):
            raise
        return 1
    return int(value) if value is not None and value in range(1, 9) else 1


def upright(image: Image.Image, turn: int) -> Image.Image:
    bare = image.copy()  # Pillow would write the other tags anew, and fail on a broken one
    bare.info = {key: value for key, value in image.info.items() if key == "transparency"}
    bare.getexif()[ExifTags.Base.Orientation] = turn
    ImageOps.exif_transpose(bare, in_place=True)
    return bare


def same_shape(one: Size, other: Size) -> bool:
    """Whether one size is the other scaled, but for rounding."""
    return abs(one[0] * other[1] - one[1] * other[0]) <= max(*one, *other)


def transparency(image: Image.Image) -> np.ndarray | None:
    """The alpha channel, unless all is opaque."""
    if not image.has_transparency_data or image.mode.startswith("I"):
        return None
    alpha = np.asarray(image.convert("RGBA").getchannel("A"))
    return alpha if alpha.min() < 255 else None


def is_band(image: Image.Image, alpha: np.ndarray) -> bool:
    """Whether a fourth channel is more likely measured, such as infrared, than transparency."""
    return image.format == "TIFF" and bool(np.mean(alpha % 255 > 0) > 0.5)


def eight_bit(image: Image.Image, alpha: np.ndarray | None = None) -> Image.Image:
    """Mode L or RGB, with deep samples scaled. Given its `alpha`, it is laid on white."""
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image, np.float32)
        white = 1 if image.mode == "F" else 65535
        if not (values.min() >= 0 and values.max() <= white):
            raise SourceError(
                f"its values span {values.min():g} to {values.max():g}, outside 0 to {white}; "
                f"{KEEP_VALUES}"
            )
        return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.mode not in ("L", "RGB"):
        image = image.convert("L" if image.mode in ("1", "LA") else "RGB")
    if alpha is None:
        return image
    return Image.composite(
        image, Image.new(image.mode, image.size, "white"), Image.fromarray(alpha)
    )


def remarks_on(image: Image.Image, data: bytes) -> list[str]:
    """What is lost when this file becomes one 8-bit picture."""
    tags = getattr(image, "tag_v2", {})
    remarks = []
    if tags.get(ExifTags.Base.SamplesPerPixel, 1) > 3 and image.mode in ("RGB", "RGBX"):
        remarks.append(FURTHER_CHANNELS)
    if tags:
        remarks += tiff.unapplied_to_values(tags, image)
    if image.format != "MPO" and getattr(image, "is_animated", False):
        remarks.append("frames and pages after the first")

    is_deep_tiff = 16 in tags.get(ExifTags.Base.BitsPerSample, ())
    is_deep_png = data[12:16] == b"IHDR" and data[24:25] == b"\x10"
    if image.mode.startswith("I"):
        remarks += remarks_on_depth(np.asarray(image), 65535)
    elif is_deep_tiff or is_deep_png:  # Pillow gives the high bytes of deep colours
        remarks += remarks_on_depth(np.asarray(image), 255)
    return remarks


def remarks_on_depth(values: np.ndarray, white: int) -> list[str]:
    is_dim = np.atleast_3d(values)[..., :3].max() <= white // 4
    return ["deep image", "few bits"] if is_dim else ["deep image"]


def _opened(data: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data))
    except Image.DecompressionBombError as error:
        raise SourceError(f"{error} For files that you trust, pass max_pixels=") from None
    except UnidentifiedImageError:
        may_be_dense = data.startswith((b"II*", b"MM\0", b"II+", b"\x93NUMPY"))
        advice = f"; {KEEP_VALUES}" if may_be_dense else ""
        raise SourceError(
            f"it is not an image that Pillow can read{really(data)}{advice}"
        ) from None
    limits.check_pixels(image.height, image.width)
    return image


def _loaded(image: Image.Image, data: bytes) -> Image.Image:
    image.load()
    if ImageFile.LOAD_TRUNCATED_IMAGES and image.format in JPEG_FORMATS:
        # Training scripts often set this flag for the whole process, and `load` then pads.
        last_scan = data.rfind(b"\xff\xda")
        if data.find(b"\xff\xd9", last_scan) < 0:
            raise SourceError("image file is truncated")
    return image
