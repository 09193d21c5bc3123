"""The start of every pipeline: reading a batch's images and masks, and decoding them."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from nvidia.dali import fn, types
from nvidia.dali.data_node import DataNode

from dali_pipes.errors import StoreError
from dali_pipes.fields import Raster
from dali_pipes.fields.rasters import dense_values
from dali_pipes.graph.backends.base import Backend
from dali_pipes.graph.builder import GraphBuilder, Inputs
from dali_pipes.graph.sizes import PlannedFiles, damaged
from dali_pipes.graph.stage import BatchParams
from dali_pipes.ir import ImageSpec
from dali_pipes.store import DataSource
from dali_pipes.store.videos import clip_places, coded_clip
from dali_pipes.video import nvdec


class ImageDecoder:
    """Reads the main images, or else those of the field `raster`.

    `spec` describes them as stored, which may be `sideways` or have other channels.
    """

    def __init__(
        self,
        source: DataSource,
        channels: int,
        backend: Backend,
        raster: Raster | None = None,
        use_nvdec: bool = True,
    ) -> None:
        self.source, self.backend, images = source, backend, source.images
        self.storage: str = "encoded" if images.storage == "frames" else images.storage
        self.sideways = images.axes == "WHC"
        #: The name of the pipeline's input.
        self.input, self._stem, self._field = "images", "image", source.fields[images.field]
        self._name = raster.name if raster else images.field
        if raster:
            self.storage = "dense" if raster.is_dense else "encoded"
            self.input, self._stem, self._field = f"{raster.stem}:images", raster.stem, raster.field
        if self.storage == "array":
            channels = _channels_of_array(source)
        elif self.storage == "raw" or self.takes_clips:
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
        if self.storage == "vp9":  # one video that NVDEC refuses moves the whole store to the CPU
            use_nvdec &= all(nvdec.fits("vp9", w, h) for h, w in (images.smallest, images.largest))
        #: Where a decoder of clips leaves their frames.
        self.clips_device = backend.device if use_nvdec else "cpu"

    @property
    def takes_clips(self) -> bool:
        """Whether the plan holds `clips`, which become `images` before the pipeline is fed."""
        return self.storage in ("vp9", "packets")

    def sizes(self, rows: np.ndarray) -> np.ndarray:
        sizes, images = self.source.read_sizes(rows), self.source.images
        if not images.size:  # a wild size would fill the memory before any file is looked at
            is_wild = (sizes < images.smallest) | (sizes > images.largest)
            if is_wild.any():
                place = is_wild.any(1).argmax()
                cause = "it is listed as {}×{} pixels".format(*sizes[place])
                raise damaged(self.source, rows[place], cause)
        sizes = sizes * self._field.scale
        return sizes[:, ::-1] if self.sideways else sizes

    def places(self, rows: np.ndarray, frames: np.ndarray | None) -> np.ndarray:
        """Where the images or the clips lie."""
        if frames is None:
            return self.source.read_column(f"{self._stem}.place", rows)
        return np.concatenate(list(map(partial(clip_places, self.source), rows, frames)))

    def plan(self, batch: BatchParams) -> dict[str, Any]:
        source, rows, frames = self.source, batch.sample_rows, batch.frames
        if self.storage == "array":
            return {"images": source.read_column("image", rows)}
        if frames is None:
            files = source.read_files(self._stem, rows)
        elif self.takes_clips:
            return {"clips": list(map(partial(coded_clip, source), rows, frames))}
        else:
            files = source.read_bytes(self.places(rows, frames))
        planned = PlannedFiles(
            self._name, batch.rows, files, batch.sizes, self.storage == "encoded"
        )
        batch.files.append(planned)
        if self.storage == "encoded":
            return {self.input: files}
        images = []
        for row, file, (height, width) in zip(batch.rows, files, batch.sizes.tolist(), strict=True):
            try:
                images.append(self._bare_values(file, height, width))
            except ValueError:
                cause = f"its {self._name} is too short for {height}×{width} pixels"
                raise damaged(source, row, cause) from None
        return {self.input: images}

    def _bare_values(self, file: np.ndarray, height: int, width: int) -> np.ndarray:
        if self.storage == "raw":  # a PPM file ends with its pixels
            return file[-height * width * 3 :].reshape(height, width, 3)
        values = dense_values(file, height, width, self.spec.channels)
        return values.astype(np.float32 if self._field.wide else np.uint16, copy=False)

    def emit(self, builder: GraphBuilder, region: Inputs | None, packed: bool) -> DataNode:
        if self.storage == "encoded":
            height, width = (side * self._field.scale for side in self.source.images.largest)
            options = self.backend.decoder_options(region is not None, (height, width))
            return decode(builder.input(self.input), region, self.spec.channels, **options)
        if self.takes_clips and self.clips_device == "gpu":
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
    #: Whether it continues into padding that repeats or mirrors the image.
    repeats: bool
    wide: bool
    #: Set where ids that are stored in 8 bits need more in the graph.
    widened: bool = False

    @property
    def is_int16(self) -> bool:
        return self.wide or self.widened

    def places(self, source: DataSource, rows: np.ndarray) -> np.ndarray:
        return source.read_column(f"{self.stem}.place", rows)

    def plan(self, source: DataSource, batch: BatchParams) -> dict[str, Any]:
        files = source.read_files(self.stem, batch.rows)
        batch.files.append(PlannedFiles(self.field, batch.rows, files, batch.sizes))
        inputs: dict[str, Any] = {f"{self.stem}:files": files}
        if self.wide:  # the decoder stretches an 8-bit file over 16 bits
            bits = source.read_column(f"{self.stem}.bits", batch.rows)
            inputs[f"{self.stem}:stretch"] = np.where(bits == 8, 257, 1).astype(np.uint16)
        return inputs

    def emit(self, builder: GraphBuilder, region: Inputs | None) -> DataNode:
        """PNG decodes on the CPU in any case, and a mixed decoder would reserve GPU memory."""
        files, dtype = builder.input(f"{self.stem}:files"), types.UINT16 if self.wide else None
        ids = builder.to_device(decode(files, region, 1, device="cpu", dtype=dtype))
        if not self.wide:
            return fn.cast(ids, dtype=types.INT16) if self.widened else ids
        ids = ids // builder.to_device(builder.input(f"{self.stem}:stretch"))
        return fn.reinterpret(ids, dtype=types.INT16)  # which every geometric operator takes


class OnesDecoder(MaskDecoder):
    """A mask of ones that no store holds. Whatever geometry adds to it is padding."""

    def places(self, source: DataSource, rows: np.ndarray) -> np.ndarray:
        return np.zeros((0, 3), np.int64)

    def plan(self, source: DataSource, batch: BatchParams) -> dict[str, Any]:
        sizes = batch.sizes
        ones = np.ones(sizes.prod(1).max(), np.uint8)
        return {f"{self.stem}:ones": [ones[: h * w].reshape(h, w, 1) for h, w in sizes.tolist()]}

    def emit(self, builder: GraphBuilder, region: Inputs | None) -> DataNode:
        ones = builder.to_device(builder.input(f"{self.stem}:ones", layout="HWC"))
        if region is None:
            return ones
        return fn.slice(ones, start=region["corner"], shape=region["extent"], axes=[0, 1])


def decode(files: DataNode, region: Inputs | None, channels: int, **options: Any) -> DataNode:
    """Decode whole files, or only the box that `region` has as `corner` and `extent`."""
    options["output_type"] = types.RGB if channels == 3 else types.GRAY
    options["adjust_orientation"] = False  # conversion has already applied or ignored EXIF
    if region is None:
        return fn.decoders.image(files, **options)
    box = {"start": region["corner"], "shape": region["extent"], "axes": [0, 1]}
    return fn.decoders.image_slice(files, **box, **options)


def _channels_of_array(source: DataSource) -> int:
    shape, images = source.read_column("image", np.zeros(1, np.int64)).shape[1:], source.images
    size = images.smallest if images.axes == "HWC" else images.smallest[::-1]
    if shape not in ((*size, 1), (*size, 3)):
        raise StoreError(
            f"{source.title} holds images of the shape {shape}, but lists them as {size}, so it "
            "has been damaged; Store.verify() names the files."
        )
    return shape[2]
