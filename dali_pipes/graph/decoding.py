"""The start of every pipeline: reading a batch's images and masks, and decoding them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from nvidia.dali import fn, types
from nvidia.dali.data_node import DataNode

from dali_pipes.fields import Raster
from dali_pipes.fields.rasters import dense_values
from dali_pipes.graph.backends.base import Backend
from dali_pipes.graph.backends.cpu import CpuBackend
from dali_pipes.graph.builder import GraphBuilder, Inputs
from dali_pipes.graph.stage import BatchParams
from dali_pipes.ir import ImageSpec
from dali_pipes.store import DataSource, ivf

#: The shortest and the longest side of a VP9 video that NVDEC decodes.
_NVDEC_SIDES = 128, 8192


class ImageDecoder:
    """Reads the main images, or else those of the field `raster`.

    `spec` describes them as stored, which may be `sideways` or have other channels.
    """

    def __init__(
        self, source: DataSource, channels: int, backend: Backend, raster: Raster | None = None
    ) -> None:
        self.source, self.backend, images = source, backend, source.images
        self.storage: str = "encoded" if images.storage == "frames" else images.storage
        self.sideways = images.axes == "WHC"
        #: The name of the pipeline's input.
        self.input, self._stem, self._field = "images", "image", source.fields[images.field]
        if raster:
            self.storage = "dense" if raster.is_dense else "encoded"
            self.input, self._stem, self._field = f"{raster.stem}:images", raster.stem, raster.field
        if self.storage == "array":
            channels = source.read_column("image", np.zeros(1, np.int64)).shape[3]
        elif self.storage in ("raw", "vp9"):
            channels = 3
        elif self.storage == "dense":
            (channels,) = self._field.shape
        height, width = (side * self._field.scale for side in images.smallest)
        smallest, dense = (
            (width, height) if self.sideways else (height, width),
            self.storage == "dense",
        )
        self.spec = ImageSpec(
            channels,
            images.size and smallest,
            smallest,
            is_float=dense,
            normalized=dense,
            dense=dense,
        )
        fits = _NVDEC_SIDES[0] <= min(images.smallest) and max(images.largest) <= _NVDEC_SIDES[1]
        #: Where VP9 is decoded. One video that NVDEC refuses moves the whole store to the CPU.
        self.clips_device = backend.device if fits else "cpu"

    def sizes(self, rows: np.ndarray) -> np.ndarray:
        sizes = self.source.read_sizes(rows) * self._field.scale
        return sizes[:, ::-1] if self.sideways else sizes

    def places(self, rows: np.ndarray, frames: np.ndarray | None) -> np.ndarray:
        """Where the images lie, or each frame, or each VP9 clip from its key frame on."""
        if frames is None:
            return self.source.read_column(f"{self._stem}.place", rows)
        places = []
        for row, own in zip(rows, frames, strict=True):
            stored = self.source.read_row("video.place", row)
            if self.storage == "vp9":
                shard, start, _ = stored[own[0] // ivf.GROUP * ivf.GROUP]
                places.append(np.array([[shard, start, stored[own[-1], 1:].sum() - start]]))
            else:
                places.append(stored[own])
        return np.concatenate(places)

    def plan(self, batch: BatchParams) -> dict[str, Any]:
        source, rows, frames = self.source, batch.sample_rows, batch.frames
        if self.storage == "array":
            return {"images": source.read_column("image", rows)}
        if frames is None:
            files = source.read_files(self._stem, rows)
        else:
            files = source.read_bytes(self.places(rows, frames))
        if frames is not None and self.storage == "vp9":
            frames = frames - frames[:, :1] // ivf.GROUP * ivf.GROUP
            clips = list(map(_ivf_file, files, self.sizes(rows).tolist(), frames[:, -1] + 1))
            return {"clips": clips, "frames": frames.astype(np.int32)}
        if self.storage == "raw":  # a PPM file ends with its bare pixels
            files = [
                file[-height * width * 3 :].reshape(height, width, 3)
                for file, (height, width) in zip(files, batch.sizes.tolist(), strict=True)
            ]
        elif self.storage == "dense":
            dtype = np.float32 if self._field.wide else np.uint16
            files = [
                dense_values(file, height, width, self.spec.channels).astype(dtype, copy=False)
                for file, (height, width) in zip(files, batch.sizes.tolist(), strict=True)
            ]
        return {self.input: files}

    def emit(self, builder: GraphBuilder, region: Inputs | None, packed: bool) -> DataNode:
        if self.storage == "encoded":
            return decode(builder.input(self.input), region, self.spec.channels, self.backend)
        if self.storage == "vp9" and self.clips_device == "gpu":
            return builder.input("images", layout="HWC", device="gpu")
        images = builder.to_device(builder.input(self.input, layout="FHWC" if packed else "HWC"))
        narrow = self.storage == "dense" and not self._field.wide
        return fn.cast(images, dtype=types.FLOAT) if narrow else images


@dataclass(frozen=True)
class MaskDecoder:
    """A field's PNG of ids. `fill` is the id of padding, and `wide` ids need 16 bits."""

    field: str
    stem: str
    fill: int
    is_regions: bool
    wide: bool
    #: Set where ids that are stored in 8 bits need more in the graph.
    widened: bool = False

    @property
    def is_int16(self) -> bool:
        return self.wide or self.widened

    def places(self, source: DataSource, rows: np.ndarray) -> np.ndarray:
        return source.read_column(f"{self.stem}.place", rows)

    def plan(self, source: DataSource, rows: np.ndarray) -> dict[str, Any]:
        inputs: dict[str, Any] = {f"{self.stem}:files": source.read_files(self.stem, rows)}
        if self.wide:  # the decoder stretches an 8-bit file over 16 bits
            bits = source.read_column(f"{self.stem}.bits", rows)
            inputs[f"{self.stem}:stretch"] = np.where(bits == 8, 257, 1).astype(np.uint16)
        return inputs

    def emit(self, builder: GraphBuilder, region: Inputs | None) -> DataNode:
        """PNG decodes on the CPU in any case, and a mixed decoder would reserve GPU memory."""
        files, dtype = builder.input(f"{self.stem}:files"), types.UINT16 if self.wide else None
        ids = builder.to_device(decode(files, region, 1, CpuBackend(), dtype=dtype))
        if not self.wide:
            return fn.cast(ids, dtype=types.INT16) if self.widened else ids
        ids = ids // builder.to_device(builder.input(f"{self.stem}:stretch"))
        return fn.reinterpret(ids, dtype=types.INT16)  # which every geometric operator takes


class OnesDecoder(MaskDecoder):
    """A mask of ones that no store holds. Whatever geometry adds to it is padding."""

    def places(self, source: DataSource, rows: np.ndarray) -> np.ndarray:
        return np.zeros((0, 3), np.int64)

    def plan(self, source: DataSource, rows: np.ndarray) -> dict[str, Any]:
        sizes = source.read_sizes(rows)
        sizes = sizes[:, ::-1] if source.images.axes == "WHC" else sizes
        ones = np.ones(sizes.prod(1).max(), np.uint8)
        return {f"{self.stem}:ones": [ones[: h * w].reshape(h, w, 1) for h, w in sizes.tolist()]}

    def emit(self, builder: GraphBuilder, region: Inputs | None) -> DataNode:
        ones = builder.to_device(builder.input(f"{self.stem}:ones", layout="HWC"))
        if region is None:
            return ones
        return fn.slice(ones, start=region["corner"], shape=region["extent"], axes=[0, 1])


def _ivf_file(records: np.ndarray, size: list[int], count: int) -> np.ndarray:
    return np.concatenate(
        [np.frombuffer(ivf.header(size[1], size[0], int(count)), np.uint8), records]
    )


def decode(
    files: DataNode, region: Inputs | None, channels: int, backend: Backend, **options: Any
) -> DataNode:
    """Decode whole files, or only the box that `region` has as `corner` and `extent`."""
    options |= backend.decoder_options(region is not None)
    options["output_type"] = types.RGB if channels == 3 else types.GRAY
    options["adjust_orientation"] = False  # conversion has already applied or ignored EXIF
    if region is None:
        return fn.decoders.image(files, **options)
    box = {"start": region["corner"], "shape": region["extent"], "axes": [0, 1]}
    return fn.decoders.image_slice(files, **box, **options)
