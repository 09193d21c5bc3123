"""A loader's settings, checked and frozen. Everything behind a loader is built from them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import torch

from dali_pipes.errors import OptionError
from dali_pipes.graph.backends.base import Backend
from dali_pipes.graph.backends.cpu import CpuBackend
from dali_pipes.graph.backends.gpu import GpuBackend
from dali_pipes.graph.custom import check_still
from dali_pipes.graph.decoding import ImageDecoder
from dali_pipes.graph.pipeline import CompiledPipeline
from dali_pipes.graph.reading import StoreReading
from dali_pipes.ir import OpGraph, following, ops, walk, with_partners, without
from dali_pipes.sampling import Clips, Parts, Schedule, Sharding
from dali_pipes.store import DataSource
from dali_pipes.store.stream import StreamReader
from dali_pipes.transforms.base import Transform
from dali_pipes.transforms.fitting import box_format_of, check_targets, warn_of_unpaired_flips
from dali_pipes.transforms.lowering import lower
from dali_pipes.wrappers.runtime import devices
from dali_pipes.wrappers.runtime.boxes import BoxStyle
from dali_pipes.wrappers.runtime.soft_labels import blended
from dali_pipes.wrappers.runtime.targets import Targets

#: What DALI produces for each type. It has no bfloat16, so torch rounds that from float32.
GRAPH_TYPES = {
    torch.float32: "float32",
    torch.float16: "float16",
    torch.bfloat16: "float32",
    torch.uint8: "uint8",
}
#: The most pixels and steps that pass through DALI as one. Larger groups gained nothing.
_GROUP_PIXELS, _GROUP_STEPS = 2**20, 16


@dataclass(frozen=True, eq=False)
class Config:
    """`Loader` documents the settings that have the names of its arguments."""

    source: DataSource
    #: Those of its stores that are streamed.
    streams: Sequence[StreamReader]
    schedule: Schedule
    #: The clips or tiles, where samples are those.
    parts: Parts | None
    transforms: Sequence[Transform]
    targets: Targets
    batch_size: int
    train: bool
    drop_last: bool
    seed: int
    rank: int | None
    world_size: int | None
    channels: int
    dtype: torch.dtype
    channels_last: bool
    #: For video: `CTHW` in place of `TCHW`.
    channels_first: bool
    tv_tensors: bool
    device: torch.device
    num_threads: int | None
    prefetch: int
    hw_decoder_load: float | None
    region_decoding: bool
    use_nvdec: bool
    #: For dict batches: each key's place among the targets, or None for the image.
    output: Mapping[str, int | None] | None
    batch_transform: Callable[[Any], Any] | None
    even_batches: bool
    #: As the arguments say it. `box_style` also heeds the transforms.
    boxes: BoxStyle
    #: False once MixUp and CutMix are turned off. Labels stay soft.
    mixing: bool = True
    #: The highest of `ladder.PATHS` that a GPU may take.
    gpu_path: str = "kernel"

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def pipeline(self) -> CompiledPipeline:
        """The recipe, compiled for the device."""
        return self.compile(self._backend())

    def compile(self, backend: Backend) -> CompiledPipeline:
        """Lower the transforms to operations, fuse them, and compile them for a back end."""
        decoder = ImageDecoder(self.source, self.channels, backend, use_nvdec=self.use_nvdec)
        graph, targets = self._lowered, self.targets
        for node in walk(graph.nodes) if targets.spatial else ():
            check_still(node, backend.device)
        mix = next((node.op for node in walk(graph.nodes) if isinstance(node.op, ops.Mix)), None)
        if mix:  # a target that it cannot mix is refused now
            blended(targets.kinds, mix, self.source, bool(targets.transform))
        graph = graph if self.mixing else without(without(graph, ops.Mix), ops.Blend)
        objects, crowd, rasters = [targets.objects] if targets.objects else [], None, {}
        if not self.boxes.keep_crowd and objects and "iscrowd" in objects[0].known_keys:
            crowd = f"{objects[0].stem}.iscrowd"
        for kind in targets.rasters:
            own = ImageDecoder(self.source, self.channels, backend, kind)
            branch = self._optimized(following(graph, kind, own.spec, targets.ignore_index), own)
            reading = StoreReading(own, (), objects, crowd)
            rasters[kind.name] = CompiledPipeline(reading, branch, None, self.seed)
        mosaic = self.has(ops.Mosaic)
        masks = [replace(mask, widened=mosaic and mask.is_regions) for mask in targets.masks]
        reading = StoreReading(decoder, masks, targets.spatial, crowd)
        graph = self._optimized(with_partners(graph), decoder)
        return CompiledPipeline(reading, graph, self.parts, self.seed, rasters, mix)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def path(self) -> str:
        """Which of `ladder.PATHS` makes the batches. Only heavy recipes need the kernel."""
        if not self.on_gpu:
            return "cpu"
        if self.gpu_path == "kernel" and not self.pipeline.kernel_stages:
            return "operators"
        return self.gpu_path

    @property
    def epochs_differ(self) -> bool:
        """False for evaluation, whose passes are meant to be alike."""
        return bool(self.train or self.schedule.state()["shuffle"])

    @property
    def clips(self) -> Clips | None:
        return self.parts if isinstance(self.parts, Clips) else None

    @cached_property
    def box_style(self) -> BoxStyle:
        return replace(self.boxes, format=box_format_of(self._lowered, self.boxes.format))

    @property
    def can_mix(self) -> bool:
        """Whether the transforms have a MixUp or a CutMix."""
        return self.has(ops.Mix) or self.has(ops.Blend)

    @property
    def depends_on_batch(self) -> bool:
        """Whether a sample's pixels depend on the others in its batch."""
        nodes = walk(self._lowered.nodes)
        return any(isinstance(node.op, ops.Mix) or node.output.sized_by_batch for node in nodes)

    def has(self, kind: type[ops.Op]) -> bool:
        """Whether the recipe has an operation of this kind."""
        return any(isinstance(node.op, kind) for node in walk(self._lowered.nodes))

    def warn_of_doubts(self) -> None:
        """For a recipe that runs, but may make targets wrong."""
        warn_of_unpaired_flips(self._lowered, self.targets.spatial)

    @cached_property
    def _lowered(self) -> OpGraph:
        """The recipe as operations, before any back end's passes."""
        decoder = ImageDecoder(self.source, self.channels, self._backend())
        if decoder.spec.dense and self.dtype == torch.uint8:
            raise OptionError(f"{self.source.title} holds dense values, which uint8 cannot hold.")
        white, has_boxes = 255 if self.dtype == torch.uint8 else 1, bool(self.targets.objects)
        stored = replace(decoder.spec, white=white, has_boxes=has_boxes)
        output = ops.Normalize(dtype=GRAPH_TYPES[self.dtype], channels_last=self.channels_last)
        graph = lower(self.transforms, stored, decoder.sideways, self.channels, output)
        kinds = [kind for kind in self.targets.kinds if kind.field.annotated]
        check_targets(graph, kinds, whole_images=self.parts is None)
        box_format_of(graph, self.boxes.format)
        return graph

    @property
    def threads(self) -> int:
        return self.num_threads or devices.default_threads(self.device)

    @property
    def images_in_batch(self) -> int:
        """Each frame of a clip counts as one."""
        return self.batch_size * (self.clips.frames if self.clips else 1)

    @property
    def dali_sizes(self) -> tuple[int, int, int | None]:
        """A DALI pipeline's batch size, threads and device. Its samples may be frames or packs."""
        samples = self.threads if self.pipeline.packed else self.images_in_batch
        device_id = self.device.index if self.pipeline.backend.device == "gpu" else None
        return samples, self.threads, device_id

    @property
    def group_size(self) -> int:
        """How many steps pass through DALI as one.

        A batch of tiny images costs less than planning and launching it, so several share that
        cost. This is safe because no sample of a packed pipeline depends on its neighbours.
        """
        graph, targets = self.pipeline.graph, self.targets
        by_batch = targets.spatial or targets.transform or self.batch_transform or self.tv_tensors
        if by_batch or not self.pipeline.packed:
            return 1
        pixels = max(math.prod(spec.smallest) for spec in (graph.input, *graph.outputs))
        return min(max(_GROUP_PIXELS // (pixels * self.batch_size), 1), _GROUP_STEPS)

    def sharding(self) -> Sharding:
        """This rank's share. It is looked up each time, as `torch.distributed` may start later."""
        rank, world_size = self.rank, self.world_size
        if shard := self.schedule.shard:
            if rank not in (None, shard[0]) or world_size not in (None, shard[1]):
                raise OptionError(
                    f"The sampler is rank {shard[0]} of {shard[1]}, but the loader was given "
                    f"rank={rank} and world_size={world_size}; leave those two out."
                )
            rank, world_size = shard
        rank, world_size = devices.rank_and_world(rank, world_size)
        padded = self.even_batches and world_size > 1
        return Sharding(self.batch_size, rank, world_size, self.train, self.drop_last, padded)

    @cached_property
    def state(self) -> dict[str, Any]:
        """What decides each epoch's samples, which a checkpoint must share to be resumed."""
        parts = self.parts.state() if self.parts else {}
        return {"store": self.source.identity, "seed": self.seed, **self.schedule.state(), **parts}

    def _optimized(self, graph: OpGraph, decoder: ImageDecoder) -> OpGraph:
        has_stepped_down = self.on_gpu and self.gpu_path == "whole-images"
        regions = self.region_decoding and decoder.storage == "encoded" and not has_stepped_down
        return decoder.backend.optimize(graph, regions)

    def _backend(self) -> Backend:
        if not self.on_gpu or self.gpu_path == "cpu":
            return CpuBackend()
        where = "gpu" if self.device.type == "cuda" else "cpu"  # tests rehearse a GPU on the CPU
        return GpuBackend(self.hw_decoder_load, where, uses_kernel=self.gpu_path == "kernel")
