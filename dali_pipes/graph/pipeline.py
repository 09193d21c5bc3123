"""A recipe compiled for a data source and a device."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from nvidia.dali import Pipeline
from nvidia.dali.data_node import DataNode

from dali_pipes.fields import Kind
from dali_pipes.graph.builder import GraphBuilder
from dali_pipes.graph.programs.stages import KernelStage
from dali_pipes.graph.reading import StoreReading
from dali_pipes.graph.stage import BatchParams, emit_stages, plan_stage
from dali_pipes.ir import FusedGeometry, Node, OpGraph, PixelProgram, ops, region_of
from dali_pipes.sampling import BatchRng, Clips, Parts, Step, Tiling

#: How many batches are inside a DALI pipeline at once.
DEPTH = 2
#: Wraps a named piece of work, for profilers.
Trace = Callable[[str], AbstractContextManager[object]]


class PipelineSize(NamedTuple):
    """The first arguments of DALI's `Pipeline`. Its samples may be frames, or packs of images."""

    batch_size: int
    num_threads: int
    #: None on the CPU.
    device_id: int | None


class CompiledPipeline:
    """Plans each batch on the host, and defines the DALI pipelines that run the plans.

    Each of `rasters` does the same for a further image or a dense field, with the same draws. DALI
    runs them as branches of one pipeline, whose outputs are the views, the masks and the rasters.
    """

    def __init__(
        self,
        reading: StoreReading,
        graph: OpGraph,
        parts: Parts | None,
        seed: int,
        rasters: Mapping[str, "CompiledPipeline"] | None = None,
        mix: ops.Mix | None = None,
    ) -> None:
        decoder, masks = reading.decoder, reading.masks
        self.decoder, self.source, self.backend = decoder, decoder.source, decoder.backend
        self.reading, self.graph, self.masks = reading, graph, masks
        self.clips = parts if isinstance(parts, Clips) else None
        self._tiling = parts if isinstance(parts, Tiling) else None
        self.parts, self._seed, self.rasters = parts, seed, rasters or {}
        packable = (self.backend.stage_type(node, True).can_pack(node) for node in graph.nodes)
        self.packed = decoder.form.is_array and not masks and all(packable)
        self.trunk = self.backend.stages(graph.trunk, self.packed)
        self.views = [self.backend.stages(view, self.packed) for view in graph.all_views]
        #: By the view's number, the stages whose programs must still run on DALI's output.
        self.kernel_stages = {
            number: stage
            for number, view in enumerate(self.views)
            for stage in [*self.trunk, *view]
            if isinstance(stage, KernelStage)
        }
        #: The node whose crop the decoder makes, if there is one.
        self.region = region_of(graph.trunk)
        #: A MixUp or CutMix of the recipe. All of them agree on how labels are mixed.
        self.mix = mix

    def plan(self, steps: Sequence[Step], trace: Trace = nullcontext) -> BatchParams:
        """One plan for one or several steps of an epoch."""
        return self.plan_stages(self.begin(steps, trace), trace)

    def begin(self, steps: Sequence[Step], trace: Trace = nullcontext) -> BatchParams:
        """The steps' samples as they come from the store."""
        rows, random, frames, corners = self._samples(steps)
        partners = None if steps[0].order is None else steps[0].order.partners
        return self._read(rows, random, trace, frames, corners=corners, draw_partners=partners)

    def plan_stages(self, batch: BatchParams, trace: Trace = nullcontext) -> BatchParams:
        """Add each stage's inputs to a batch, and give it back."""
        try:
            for stage in self.trunk:
                with trace(stage.node.title):
                    plan_stage(stage, batch)
            # All views mix alike, so only the first one notes its shares for the labels.
            copies = [replace(batch, mix_shares=[]) for _ in self.views[1:]]
            for view, view_batch in zip(self.views, [batch, *copies], strict=True):
                for stage in view:
                    with trace(stage.node.title):
                        plan_stage(stage, view_batch)
        except ops.SampleError as error:
            raise self.reading.refusal(batch, error) from None
        for raster in self.rasters.values():
            raster_batch = raster.reading.begin(
                batch.rows, batch.random, corners=batch.corners, is_trial=batch.is_trial
            )
            raster.reading.read(raster_batch)
            batch.inputs |= raster.plan_stages(raster_batch).inputs
            batch.files += raster_batch.files
        return batch

    def places(self, step: Step, targets: Sequence[Kind]) -> np.ndarray:
        """Each (shard, offset, length) that a step will read, but for those of any partners."""
        rows, _, frames, _ = self._samples([step])
        decoders = [self.decoder, *(raster.decoder for raster in self.rasters.values())]
        places = [decoder.places(rows, frames) for decoder in decoders]
        places += [mask.places(self.source, rows) for mask in self.masks]
        return np.concatenate(places + [kind.places(self.source, rows, frames) for kind in targets])

    def packs(self, num_threads: int) -> int:
        """The most DALI samples into which a batch is packed: one a CPU thread. 0 if unpacked."""
        if not self.packed:
            return 0
        return num_threads if self.backend.device == "cpu" else 1

    def check_sizes(self, rows: np.ndarray | None) -> None:
        """Plan the lowest and the narrowest image now, so that a crop cannot fail in mid-epoch."""
        extremes = np.zeros(1, np.int64)
        if not self.decoder.spec.size:
            extremes = self.source.read_sizes(rows).argmin(0)
        frames = np.zeros((len(extremes), 1), np.int64) if self.clips else None
        random = BatchRng.at(0, 0, extremes)
        rows = extremes if rows is None else rows[extremes]
        corners = np.zeros((len(extremes), 2), int)
        trial = self._read(rows, random, nullcontext, frames, corners=corners, is_trial=True)
        self.plan_stages(trial)

    def define(
        self, batch_size: int, num_threads: int, device_id: int | None
    ) -> tuple[Pipeline, dict[str, list[str]]]:
        """A new DALI pipeline, and the `GraphBuilder.sources` that it must be fed."""
        builder = GraphBuilder(self.backend.device, self.reading)
        with Pipeline(batch_size, num_threads, device_id, prefetch_queue_depth=DEPTH) as pipeline:
            pipeline.set_outputs(*self.emit(builder))
        return pipeline, builder.sources

    def emit(self, builder: GraphBuilder) -> list[DataNode]:
        images, *masks = self.emit_decoders(builder)
        images = emit_stages(self.trunk, builder, images)
        outputs = [emit_stages(view, builder, images) for view in self.views]
        for decoder, ids in zip(self.masks, masks, strict=True):
            outputs.append(emit_stages(self.trunk, builder, ids, decoder))
        return outputs + [node for raster in self.rasters.values() for node in raster.emit(builder)]

    def emit_decoders(self, builder: GraphBuilder) -> list[DataNode]:
        """The images, and then each mask."""
        masks = [None, *self.masks]
        return [self.reading.emit(builder, self.graph.trunk, mask, self.packed) for mask in masks]

    def normalization(self, view: int) -> tuple[np.ndarray, np.ndarray]:
        """The `C×1×1` mean and std that lead from delivered images back to [0, 1]."""
        mean, std = np.zeros((1, 1, 1)), np.ones((1, 1, 1))
        nodes: list[Node[ops.Op]] = []
        for stage in [*self.trunk, *self.views[view]]:
            if isinstance(stage.op, FusedGeometry):
                nodes.extend(stage.op.steps)
            elif isinstance(stage.op, PixelProgram):
                nodes.extend(stage.op.nodes)
            else:
                nodes.append(stage.node)
        for op in (node.op for node in nodes):
            if isinstance(op, ops.Normalize) and op.mean:
                mean = mean + std * np.reshape(op.mean, (-1, 1, 1))
                std = std * np.reshape(op.std, (-1, 1, 1))
        return mean, std

    def _read(
        self,
        rows: np.ndarray,
        random: BatchRng,
        trace: Trace,
        frames: np.ndarray | None,
        **more: Any,
    ) -> BatchParams:
        """To DALI each frame of a clip is a sample. The frames share their clip's draws."""
        if frames is not None:
            rows, random = np.repeat(rows, frames.shape[1]), random.repeated(frames.shape[1])
        batch = self.reading.begin(rows, random, frames=frames, **more)
        with trace("reading"):
            self.reading.read(batch)
        return batch

    def _samples(
        self, steps: Sequence[Step]
    ) -> tuple[np.ndarray, BatchRng, np.ndarray | None, np.ndarray | None]:
        """The steps' rows and random numbers, with the frames of clips or the corners of tiles."""
        rows = np.concatenate([step.rows for step in steps])
        positions = np.concatenate([step.positions for step in steps])
        random = BatchRng.at(self._seed, steps[0].epoch, positions)
        frames = corners = None
        if self.clips:
            rows, frames = self.clips.cut(rows, random)
        if self._tiling:
            rows, corners = self._tiling.cut(rows)
        return rows, random, frames, corners
