"""Further images and dense values, each of which has a branch of its own in the DALI graph."""

import copy
import io
from collections.abc import Sequence
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from dali_pipes.aliases import Tensor
from dali_pipes.errors import SourceError
from dali_pipes.fields import doubts
from dali_pipes.fields.base import (
    Batch,
    Canvas,
    EncodedSample,
    FileReader,
    Kind,
    Size,
    Target,
    Tensors,
    as_array,
    each,
)


class Raster(Kind):
    """A value for each pixel, at the main image's size or at a whole multiple of it."""

    is_spatial, version = True, 2
    given_as = "file"
    #: Whether its numbers have units of their own, rather than being levels of light.
    is_dense: ClassVar[bool] = False

    @property
    def holds_vectors(self) -> bool | None:
        """Whether its channels are (x, y) vectors. None where they might be."""
        return False

    def parse(self, value: Any) -> object:
        """A copy, since a dataset may reuse its buffer. Tensors have their channels first."""
        if hasattr(value, "detach"):
            return np.moveaxis(as_array(value), 0, -1) if value.ndim == 3 else as_array(value)
        return copy.copy(value)

    def read(self, batch: Batch) -> Tensors:
        return batch.pixels(self.name)

    def to_tv_tensors(self, value: Target, sizes: Sequence[Size], tv_tensors: ModuleType) -> Target:
        kind = tv_tensors.Mask if self.is_dense else tv_tensors.Image
        return each(lambda item: kind(item) if hasattr(item, "detach") else item, value)

    def draw(self, value: Tensor, canvas: Canvas) -> None:
        canvas.picture(self.name, as_array(value), self.is_dense)


class Picture(Raster):
    """An 8-bit image, stored as the main one is."""

    def load(
        self, value: object, files: FileReader, sample: EncodedSample
    ) -> tuple[str, bytes, int]:
        return files.picture(value, sample)

    def write(self, value: tuple[str, bytes, int], sample: EncodedSample) -> None:
        extension, data, scale = value
        sample.files[self.stem] = extension, data
        sample.traits[self.name] = {"scale": scale}


class Dense(Raster):
    """`H×W×C` numbers, stored as a `.npy` file of uint16 or float32."""

    is_dense = True

    @property
    def holds_vectors(self) -> bool | None:
        return None if self.field.shape == (2,) else False

    def load(self, value: object, files: FileReader, sample: EncodedSample) -> np.ndarray:
        return files.values(value, sample.original)

    def write(self, value: np.ndarray, sample: EncodedSample) -> None:
        scale = scale_of(value.shape[:2], sample.original)
        if sample.stored != sample.original:  # the nearest filter invents no values
            down, across = (
                ((np.arange(new * scale) + 0.5) * old / new).astype(np.int64)
                for old, new in zip(sample.original, sample.stored, strict=True)
            )
            value = value[np.ix_(down, across)]
        value, file = _storable(value), io.BytesIO()
        np.save(file, value)
        sample.files[self.stem] = "npy", file.getvalue()
        sample.traits[self.name] = {"shape": value.shape[2:], "scale": scale}
        if value.dtype == np.float32:
            sample.wide.add(self.name)


class Bands(Dense):
    """Dense values whose channels are known not to be vectors."""

    @property
    def holds_vectors(self) -> bool | None:
        return False


class Flow(Dense):
    """Dense values whose first two channels are (x, y) vectors, in its own pixels."""

    needs_matrices = True

    @property
    def holds_vectors(self) -> bool | None:
        return True

    def write(self, value: np.ndarray, sample: EncodedSample) -> None:
        if value.shape[2] < 2:
            raise SourceError(f"its {self.name} has one channel, but flow needs x and y")
        vectors = value.astype(np.float32)
        if value.dtype == np.uint16 and value.shape[2] == 3 and value[..., 2].max() <= 1:
            vectors[..., :2] = (vectors[..., :2] - 2**15) / 64  # KITTI's, with its valid flag
            value = vectors
        sample.remarks += doubts.of_flow(value)
        vectors[..., :2] *= sample.scale
        super().write(vectors, sample)

    def read(self, batch: Batch) -> Tensors:
        return batch.vectors(self.name)


def scale_of(size: Sequence[int], main: Size) -> int:
    """How many times the main image's size this is."""
    scale = size[0] // main[0]
    if tuple(size) != (main[0] * scale, main[1] * scale):
        advice = "; make the smaller one the main image" if size[0] < main[0] else ""
        raise SourceError(
            f"its size {size[0]}×{size[1]} is not a whole multiple of the image's "
            f"{main[0]}×{main[1]}{advice}"
        )
    return scale


def dense_values(file: np.ndarray, height: int, width: int, channels: int) -> np.ndarray:
    """A view of the numbers in a stored file. NumPy's short header names their type."""
    dtype = np.dtype("<u2" if b"'<u2'" in file[:32].tobytes() else "<f4")
    values = file[-height * width * channels * dtype.itemsize :].view(dtype)
    return values.reshape(height, width, channels)


def _storable(values: np.ndarray) -> np.ndarray:
    if np.can_cast(values.dtype, np.uint16):
        return np.ascontiguousarray(values, "<u2")
    if values.dtype.kind in "iu" and max(-int(values.min()), int(values.max())) > 2**24:
        raise SourceError("its whole numbers pass 16,777,216, which float32 cannot hold exactly")
    with np.errstate(over="ignore"):  # a "no data" value such as -1e308 becomes infinite
        return np.ascontiguousarray(values, "<f4")
