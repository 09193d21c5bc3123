"""The start of every graph: a store's images, decoded and on the device."""

from typing import Any

import numpy as np
from nvidia.dali import fn, types
from nvidia.dali.data_node import DataNode

from dali_pipes.graph.backend import Backend
from dali_pipes.graph.stage import Graph, Plan
from dali_pipes.store import ivf
from dali_pipes.store.reader import Store
from dali_pipes.transforms.base import Form

#: The (corner, size) to decode, where the rest is not needed.
Region = tuple[DataNode, DataNode]
#: The shortest and the longest side of a VP9 video that NVDEC decodes.
_NVDEC_SIDES = 128, 8192


class ImageSource:
    """`form` describes the images as stored, which may be sideways or have other channels."""

    def __init__(self, store: Store, channels: int) -> None:
        self.store = store
        images = store._manifest.images
        self.storage = "encoded" if images.storage == "frames" else images.storage
        self.sideways = images.axes == "WHC"
        if self.storage == "array":
            channels = store._column("image").shape[3]
        elif self.storage in ("raw", "vp9"):
            channels = 3
        height, width = images.smallest
        smallest = (width, height) if self.sideways else (height, width)
        self.form = Form(channels, images.size and smallest, smallest)

    def clips_device(self, backend: Backend) -> str:
        """Where VP9 is decoded. One video that NVDEC refuses moves the whole store to the CPU."""
        sizes = self.store._sizes(np.arange(len(self.store)))
        fits = _NVDEC_SIDES[0] <= sizes.min() and sizes.max() <= _NVDEC_SIDES[1]
        return backend.device if fits else "cpu"

    def define(self, graph: Graph, region: Region | None) -> DataNode:
        if self.storage == "encoded":
            return decode(graph.input("images"), region, self.form.channels, graph.backend)
        if self.storage == "vp9" and self.clips_device(graph.backend) == "gpu":
            return graph.input("images", graph.layout, "gpu")
        return graph.to_device(graph.input("images", graph.layout))

    def sizes(self, rows: np.ndarray) -> np.ndarray:
        sizes = self.store._sizes(rows)
        return sizes[:, ::-1] if self.sideways else sizes

    def plan(self, batch: Plan) -> None:
        if self.storage == "array":
            batch.feeds["images"] = self.store._column("image").take(batch.rows, 0)
            return
        if self.storage == "vp9":
            assert batch.frames is not None
            firsts = batch.frames[:, :1] // ivf.GROUP * ivf.GROUP
            excerpts = map(self._excerpt, batch.sample_rows, firsts[:, 0], batch.frames[:, -1])
            batch.feeds["clips"] = list(excerpts)
            batch.feeds["frames"] = (batch.frames - firsts).astype(np.int32)
            return
        if batch.frames is None:
            members = self.store._members("image", batch.rows)
        else:
            places = self.store._ragged("video.place")
            members = self.store._shards.members(
                places.values[places.offsets[batch.rows] + batch.frames.ravel()]
            )
        if self.storage == "raw":  # a PPM file ends with its bare pixels
            members = [
                member[-height * width * 3 :].reshape(height, width, 3)
                for member, (height, width) in zip(members, batch.sizes.tolist(), strict=True)
            ]
        batch.feeds["images"] = members

    def _excerpt(self, row: int, first: int, last: int) -> np.ndarray:
        """An IVF file of a video's frames from a key frame on."""
        places = self.store._ragged("video.place")[row]
        shard, start, _ = places[first]
        (records,) = self.store._shards.members(
            np.array([[shard, start, places[last, 1:].sum() - start]])
        )
        height, width = self.store._sizes(np.array([row]))[0].tolist()
        header = np.frombuffer(ivf.header(width, height, int(last - first + 1)), np.uint8)
        return np.concatenate([header, records])


def decode(
    files: DataNode, region: Region | None, channels: int, backend: Backend, **options: Any
) -> DataNode:
    options |= {
        "device": "cpu",
        "output_type": types.RGB if channels == 3 else types.GRAY,
        "adjust_orientation": False,  # conversion has settled it
    }
    if backend.device == "gpu":
        # Fancy upsampling interpolates chroma as the CPU does. Before nvJPEG 13.2, asking for it
        # together with a region sends every 4:2:0 and 4:2:2 file to the CPU's decoder.
        options |= {"device": "mixed", "jpeg_fancy_upsampling": region is None}
        if backend.hw_decoder_load is not None:
            options["hw_decoder_load"] = backend.hw_decoder_load
    if region is None:
        return fn.decoders.image(files, **options)
    return fn.decoders.image_slice(files, start=region[0], shape=region[1], axes=[0, 1], **options)
