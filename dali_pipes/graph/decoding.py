"""The start of every pipeline: reading a batch's images and masks, and decoding them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from nvidia.dali import fn, types
from nvidia.dali.data_node import DataNode

from dali_pipes.errors import StoreError
from dali_pipes.fields import Raster, Size
from dali_pipes.fields.masks import layer_name
from dali_pipes.graph.backends.base import Backend
from dali_pipes.graph.builder import GraphBuilder, Inputs
from dali_pipes.graph.sizes import PlannedFiles, damaged
from dali_pipes.graph.stage import BatchParams, Plan
from dali_pipes.ir import ImageSpec
from dali_pipes.store import DataSource, forms
from dali_pipes.store.unpacked import Unpacked
from dali_pipes.store.videos import clip_places, coded_clip
from dali_pipes.video import nvdec

_NO_PLACES = np.zeros((0, 3), np.int64)


class ImageDecoder(ABC):
    """Reads the main images, or else those of the field `raster`. Each stored form has a subclass.

    `channels` are those that the caller wants. `spec` describes the images as they come, which may
    be `sideways` or have other channels.
    """

    def __init__(
        self,
        source: DataSource,
        form: forms.Form,
        channels: int,
        backend: Backend,
        raster: Raster | None,
    ) -> None:
        images = source.images
        self.source, self.form, self.backend = source, form, backend
        self.sideways = images.axes == "WHC"
        self._field_name = raster.name if raster else images.field
        self._field = source.fields[self._field_name]
        self._stem = raster.stem if raster else "image"
        #: The name of the pipeline's input.
        self.input = f"{raster.stem}:images" if raster else "images"
        #: Where a video decoder leaves its frames.
        self.clips_device = self._clips_device()

        smallest = self._at_field_scale(images.smallest)
        if self.sideways:
            smallest = smallest[::-1]
        self.spec = ImageSpec(
            self._channels(channels),
            size=smallest if images.size else None,
            smallest=smallest,
            is_float=form.is_dense,
            normalized=form.is_dense,
            dense=form.is_dense,
        )

    @property
    def takes_clips(self) -> bool:
        """Whether the plan holds `clips`, which become `images` before the pipeline is fed."""
        return self.form.is_coded_video

    def sizes(self, rows: np.ndarray) -> np.ndarray:
        """The (height, width) with which these rows' images enter the pipeline."""
        sizes, images = self.source.read_sizes(rows), self.source.images
        if not images.size:  # a wild size would fill the memory before any file is looked at
            is_wild = (sizes < images.smallest) | (sizes > images.largest)
            if is_wild.any():
                first = is_wild.any(1).argmax()
                height, width = sizes[first]
                raise damaged(self.source, rows[first], f"it is listed as {height}×{width} pixels")
        sizes = sizes * self._field.scale
        return sizes[:, ::-1] if self.sideways else sizes

    def places(self, rows: np.ndarray, frames: np.ndarray | None) -> np.ndarray:
        """Where the images or the clips lie."""
        if frames is None:
            return self.source.read_column(f"{self._stem}.place", rows)
        clips = zip(rows, frames, strict=True)
        return np.concatenate([clip_places(self.source, row, clip) for row, clip in clips])

    @abstractmethod
    def plan(self, batch: BatchParams) -> Plan:
        """Read what the pipeline must be fed for a batch."""

    def emit(self, builder: GraphBuilder, region: Inputs | None, packed: bool) -> DataNode:
        """Add the operators that give the images, on the device. By default they are fed as is."""
        return builder.to_device(builder.input(self.input, layout="FHWC" if packed else "HWC"))

    @abstractmethod
    def _channels(self, wanted: int) -> int:
        """How many channels the images come with."""

    def _clips_device(self) -> str:
        return "cpu"

    def _at_field_scale(self, size: Size) -> Size:
        return size[0] * self._field.scale, size[1] * self._field.scale

    def _read_files(self, batch: BatchParams) -> list[np.ndarray]:
        """The file of each image or frame. They are noted, so that their headers get checked."""
        if batch.frames is None:
            files = self.source.read_files(self._stem, batch.rows)
        else:
            files = self.source.read_bytes(self.places(batch.sample_rows, batch.frames))
        batch.files.append(
            PlannedFiles(self._field_name, batch.rows, files, batch.sizes, self.form.is_encoded)
        )
        return files


class _ArrayDecoder(ImageDecoder):
    def plan(self, batch: BatchParams) -> Plan:
        return {self.input: self.source.read_column("image", batch.rows)}

    def _channels(self, wanted: int) -> int:
        images = self.source.images
        shape = self.source.read_column("image", np.zeros(1, np.int64)).shape[1:]
        size = images.smallest[::-1] if self.sideways else images.smallest
        if shape not in ((*size, 1), (*size, 3)):
            raise StoreError(
                f"{self.source.title} holds images of the shape {shape}, but lists them as {size}, "
                "so it has been damaged; Store.verify() names the files."
            )
        return int(shape[2])


class _EncodedDecoder(ImageDecoder):
    def plan(self, batch: BatchParams) -> Plan:
        return {self.input: self._read_files(batch)}

    def emit(self, builder: GraphBuilder, region: Inputs | None, packed: bool) -> DataNode:
        largest = self._at_field_scale(self.source.images.largest)
        options = self.backend.decoder_options(region is not None, largest)
        return decode(builder.input(self.input), region, self.spec.channels, **options)

    def _channels(self, wanted: int) -> int:
        return wanted


class _UncompressedDecoder(ImageDecoder):
    form: forms.UncompressedFiles

    def plan(self, batch: BatchParams) -> Plan:
        files, images = self._read_files(batch), []
        for row, file, (height, width) in zip(batch.rows, files, batch.sizes.tolist(), strict=True):
            try:
                images.append(self.form.pixels(file, (height, width), self._field))
            except ValueError:
                cause = f"its {self._field_name} is too short for {height}×{width} pixels"
                raise damaged(self.source, row, cause) from None
        return {self.input: images}

    def emit(self, builder: GraphBuilder, region: Inputs | None, packed: bool) -> DataNode:
        images = super().emit(builder, region, packed)
        if self.form.is_dense and not self._field.wide:  # they were uploaded as uint16
            return fn.cast(images, dtype=types.FLOAT)
        return images

    def _channels(self, wanted: int) -> int:
        return self.form.channels(self._field)


class _UnpackedDecoder(ImageDecoder):
    """It maps pixels that were decoded earlier, so a tile reads only its own."""

    unpacked: Unpacked

    def places(self, rows: np.ndarray, frames: np.ndarray | None) -> np.ndarray:
        return _NO_PLACES

    def plan(self, batch: BatchParams) -> Plan:
        scale = self._field.scale
        return {self.input: self.unpacked.pixels(self._stem, batch.rows, self.spec.channels, scale)}

    def emit(self, builder: GraphBuilder, region: Inputs | None, packed: bool) -> DataNode:
        return builder.to_device(_cut(builder.input(self.input, layout="HWC"), region))

    def _channels(self, wanted: int) -> int:
        return wanted


class _ClipDecoder(ImageDecoder):
    """It only reads the packets. `wrappers/runtime/video.py` turns them into frames."""

    def plan(self, batch: BatchParams) -> Plan:
        assert batch.frames is not None
        clips = zip(batch.sample_rows, batch.frames, strict=True)
        return {"clips": [coded_clip(self.source, row, frames) for row, frames in clips]}

    def emit(self, builder: GraphBuilder, region: Inputs | None, packed: bool) -> DataNode:
        if self.clips_device == "gpu":
            return builder.input(self.input, layout="HWC", device="gpu")
        return super().emit(builder, region, packed)

    def _channels(self, wanted: int) -> int:
        return 3

    def _clips_device(self) -> str:
        return self.backend.device if self.backend.uses_nvdec else "cpu"


class _Vp9Decoder(_ClipDecoder):
    def _clips_device(self) -> str:
        """One video that NVDEC refuses moves the whole store to the CPU."""
        extremes = self.source.images.smallest, self.source.images.largest
        if all(nvdec.fits("vp9", width, height) for height, width in extremes):
            return super()._clips_device()
        return "cpu"


_DECODERS: dict[type[forms.Form], type[ImageDecoder]] = {
    forms.PixelArray: _ArrayDecoder,
    forms.EncodedFiles: _EncodedDecoder,
    forms.RawFiles: _UncompressedDecoder,
    forms.DenseFiles: _UncompressedDecoder,
    forms.JpegFrames: _EncodedDecoder,
    forms.Vp9Video: _Vp9Decoder,
    forms.PacketVideo: _ClipDecoder,
}


def decoder_for(
    source: DataSource,
    channels: int,
    backend: Backend,
    raster: Raster | None = None,
    unpacked: Unpacked | None = None,
) -> ImageDecoder:
    """The decoder of the main images, or else of the field `raster`."""
    form = source.images.form
    if raster:
        form = forms.DenseFiles() if raster.is_dense else forms.EncodedFiles()
    if unpacked and form.is_encoded:
        decoder = _UnpackedDecoder(source, form, channels, backend, raster)
        decoder.unpacked = unpacked
        return decoder
    return _DECODERS[type(form)](source, form, channels, backend, raster)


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
    #: Set after a Python step, where the batch's inputs hold the ids as arrays already.
    is_handed_over: bool = False
    #: 1 for the map of the images that are blended in. See `fields/instances.py`.
    layer: int = 0
    #: Set where tiles are cut from large images, whose masks are then decoded only once.
    unpacked: Unpacked | None = None

    @property
    def is_int16(self) -> bool:
        return self.wide or self.widened

    @property
    def input(self) -> str:
        """The name of the input that holds the ids where they come as `H×W×1` arrays."""
        return f"{layer_name(self.stem, self.layer if self.is_handed_over else 0)}:ids"

    def places(self, source: DataSource, rows: np.ndarray) -> np.ndarray:
        return _NO_PLACES if self.unpacked else source.read_column(f"{self.stem}.place", rows)

    def plan(self, source: DataSource, batch: BatchParams) -> Plan:
        if self.unpacked:
            dtype = np.int16 if self.is_int16 else np.uint8
            return {self.input: self.unpacked.ids(self.stem, batch.rows, dtype)}
        files = source.read_files(self.stem, batch.rows)
        batch.files.append(PlannedFiles(self.field, batch.rows, files, batch.sizes))
        inputs: Plan = {f"{self.stem}:files": files}
        if self.wide:  # the decoder stretches an 8-bit file over 16 bits
            bits = source.read_column(f"{self.stem}.bits", batch.rows)
            inputs[f"{self.stem}:stretch"] = np.where(bits == 8, 257, 1).astype(np.uint16)
        return inputs

    def emit(self, builder: GraphBuilder, region: Inputs | None) -> DataNode:
        """PNG decodes on the CPU in any case, and a mixed decoder would reserve GPU memory."""
        if self.is_handed_over or self.unpacked:
            return self._emit_arrays(builder, region)
        files, dtype = builder.input(f"{self.stem}:files"), types.UINT16 if self.wide else None
        ids = builder.to_device(decode(files, region, 1, device="cpu", dtype=dtype))
        if not self.wide:
            return fn.cast(ids, dtype=types.INT16) if self.widened else ids
        ids = ids // builder.to_device(builder.input(f"{self.stem}:stretch"))
        return fn.reinterpret(ids, dtype=types.INT16)  # which every geometric operator takes

    def _emit_arrays(self, builder: GraphBuilder, region: Inputs | None) -> DataNode:
        arrays = builder.input(self.input, layout="HWC")
        if self.unpacked:  # too large to upload whole
            return builder.to_device(_cut(arrays, region))
        return _cut(builder.to_device(arrays), region)


class OnesDecoder(MaskDecoder):
    """A mask of ones that no store holds. Whatever geometry adds to it is padding."""

    def places(self, source: DataSource, rows: np.ndarray) -> np.ndarray:
        return _NO_PLACES

    def plan(self, source: DataSource, batch: BatchParams) -> Plan:
        sizes = batch.sizes
        ones = np.ones(sizes.prod(1).max(), np.int16 if self.is_int16 else np.uint8)
        return {self.input: [ones[: h * w].reshape(h, w, 1) for h, w in sizes.tolist()]}

    def emit(self, builder: GraphBuilder, region: Inputs | None) -> DataNode:
        return self._emit_arrays(builder, region)


def _cut(arrays: DataNode, region: Inputs | None) -> DataNode:
    """`H×W×C` arrays, or only the box that `region` has."""
    if region is None:
        return arrays
    return fn.slice(arrays, start=region["corner"], shape=region["extent"], axes=[0, 1])


def decode(files: DataNode, region: Inputs | None, channels: int, **options: object) -> DataNode:
    """Decode whole files, or only the box that `region` has as `corner` and `extent`."""
    options["output_type"] = types.RGB if channels == 3 else types.GRAY
    options["adjust_orientation"] = False  # conversion has already applied or ignored EXIF
    if region is None:
        return fn.decoders.image(files, **options)
    box = {"start": region["corner"], "shape": region["extent"], "axes": [0, 1]}
    return fn.decoders.image_slice(files, **box, **options)
