"""Reading PNG, TIFF, NumPy, `.flo` and PFM files with their values unchanged."""

import io
import math
import re
import zipfile
from typing import IO

import numpy as np
from numpy.lib import format as npy

from dali_pipes.converters import limits
from dali_pipes.converters.formats import tiff
from dali_pipes.errors import SourceError

_PFM_HEADER = re.compile(rb"P([Ff])\s+(\d+)\s+(\d+)\s+(\S+)\s")
#: More values than this along an array's last axis are more likely a row of pixels than channels.
_USUAL_CHANNELS = 16


def parse(data: bytes, size: tuple[int, int] | None, remarks: list[str]) -> np.ndarray | None:
    """`H×W×C` values, or None for another type of file. `size` is as for `channels_last`.

    `remarks` gets whatever else the file says about its values.
    """
    if data.startswith((b"\x93NUMPY", b"PK\x03\x04")):
        return channels_last(numpy_array(data), size)
    if data.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return _tiff(data, size, remarks)
    if data.startswith(b"\x89PNG"):  # Pillow would cut 16-bit colours to 8 bits
        import imagecodecs

        width, height = np.frombuffer(data, ">u4", 2, 16).tolist()
        limits.check_size("it", width * height * 8)
        return np.atleast_3d(imagecodecs.png_decode(data))
    if data.startswith(b"PIEH"):
        width, height = np.frombuffer(data, "<i4", 2, 4)
        return np.frombuffer(data, "<f4", offset=12).reshape(height, width, 2)
    if header := _PFM_HEADER.match(data):
        values = np.frombuffer(data, "<f4" if float(header[4]) < 0 else ">f4", offset=header.end())
        return values.reshape(int(header[3]), int(header[2]), 3 if header[1] == b"F" else 1)[::-1]
    return None


def numpy_array(data: bytes) -> np.ndarray:
    """The array of an `.npy` file, or the only one of an `.npz` file."""
    if not data.startswith(b"PK"):
        return _array_in(io.BytesIO(data))
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if len(members := archive.namelist()) != 1:
            names = [member.removesuffix(".npy") for member in members]
            raise SourceError(f"it holds the arrays {names}, not one")
        with archive.open(members[0]) as file:
            return _array_in(file)


def _array_in(file: IO[bytes]) -> np.ndarray:
    """NumPy allocates whatever the header states, so that is checked first."""
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    limits.check_size("its array", math.prod(shape) * dtype.itemsize)
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def channels_last(values: np.ndarray, size: tuple[int, int] | None = None) -> np.ndarray:
    """`H×W×C` for an array that may be `H×W` or `C×H×W`. `size` is the main image's, if known."""
    if values.ndim not in (2, 3) or values.dtype.kind not in "biuf" or not values.size:
        raise SourceError(f"it holds {values.dtype} of shape {values.shape}, not H×W×C numbers")
    if values.ndim == 2 or values.shape[:2] == size:
        return np.atleast_3d(values)
    first, middle, last = values.shape
    is_planar = last > _USUAL_CHANNELS and (first <= _USUAL_CHANNELS or middle == last)
    if values.shape[1:] == size or (is_planar and first < min(middle, last)):
        return values.transpose(1, 2, 0)
    return values


def _tiff(data: bytes, size: tuple[int, int] | None, remarks: list[str]) -> np.ndarray:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        series = file.series[0]
        limits.check_size("it", series.nbytes)
        values, axes = series.asarray(), series.axes
        tags = {tag.code: tag.value for tag in series.keyframe.tags}
        remarks += tiff.unapplied_to_dense(tags, values)
        if len(file.series) > 1:
            remarks.append("frames and pages after the first")
    if "Q" in axes:  # an array that was saved without saying what its axes are
        return channels_last(values.squeeze(), size)
    values = np.moveaxis(values, [axes.index("Y"), axes.index("X")], [0, 1])
    return values.reshape(*values.shape[:2], -1)
