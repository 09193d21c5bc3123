"""Running one stage as a pipeline of its own, to time it or to check it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from nvidia.dali import Pipeline
from nvidia.dali.data_node import DataNode

from dali_pipes.graph import dali_internals
from dali_pipes.graph.arrivals import ArrivalStage
from dali_pipes.graph.backends.cpu import CpuBackend
from dali_pipes.graph.builder import GraphBuilder
from dali_pipes.graph.dali_internals import DaliBatch
from dali_pipes.graph.pipeline import CompiledPipeline, PipelineSize
from dali_pipes.graph.programs.stages import InterpreterStage, KernelStage
from dali_pipes.graph.runner import feed
from dali_pipes.graph.stage import BatchParams, Stage, emit_stages, named_inputs


class StageRunner:
    """Runs a part of `compiled`. `emit` defines that part, from nodes for the values of `run`."""

    def __init__(
        self,
        compiled: CompiledPipeline,
        size: PipelineSize,
        emit: Callable[[GraphBuilder, list[DataNode]], list[DataNode]],
        input_count: int = 0,
    ) -> None:
        self._packs, self._input_count = compiled.packs(size.num_threads), input_count
        self.pipeline = Pipeline(*size, prefetch_queue_depth=1)
        builder = GraphBuilder(compiled.backend.device, compiled.reading)
        with dali_internals.fork_safe(self.pipeline):
            given = [builder.input(f"<{i}>", device=builder.device) for i in range(input_count)]
            results = emit(builder, given)
            #: The indices of the results that are not simply what was given.
            self._changed = [
                i for i, node in enumerate(results) if not given or node is not given[i]
            ]
            self.pipeline.set_outputs(*(results[i] for i in self._changed))
        self._sources = dict(list(builder.sources.items())[input_count:])
        #: Whether the stage has no operators, as a jitter of hue has none on gray images.
        self.empty = not self._changed

    @classmethod
    def for_whole(cls, compiled: CompiledPipeline, size: PipelineSize) -> "StageRunner":
        return cls(compiled, size, lambda builder, _: compiled.emit(builder))

    @classmethod
    def for_decoders(cls, compiled: CompiledPipeline, size: PipelineSize) -> "StageRunner":
        return cls(compiled, size, lambda builder, _: compiled.emit_decoders(builder))

    @classmethod
    def for_stage(
        cls, compiled: CompiledPipeline, size: PipelineSize, stage: Stage
    ) -> "StageRunner":
        """It takes the images of the stage before, and in the trunk also its masks."""
        if isinstance(stage, ArrivalStage):
            return cls(compiled, size, lambda builder, _: [emit_stages([stage], builder, None)])
        masks = compiled.masks if stage in compiled.trunk else []

        def emit(builder: GraphBuilder, given: list[DataNode]) -> list[DataNode]:
            pairs = zip(given, [None, *masks], strict=True)
            return [emit_stages([stage], builder, node, mask) for node, mask in pairs]

        return cls(compiled, size, emit, input_count=1 + len(masks))

    def feed(self, batch: BatchParams) -> None:
        self.pipeline.build()
        feed(self.pipeline, self._sources, batch, self._packs)

    def run(self, values: Sequence[DaliBatch]) -> list[DaliBatch]:
        """The images and masks after the stage. On a GPU, too, they are complete."""
        if not self._input_count:
            return list(self.pipeline.run())
        results = list(values)
        for index in self._changed:
            self.pipeline.feed_input(f"<{index}>", values[index])
        for index, output in zip(self._changed, self.pipeline.run(), strict=True):
            results[index] = output
        return results

    def close(self) -> None:
        dali_internals.shut_down(self.pipeline)


def interpreted(
    kernel: KernelStage, images: np.ndarray, batch: BatchParams, num_threads: int
) -> np.ndarray:
    """What the CPU makes of the images and the programs that the kernel was given."""
    stage = InterpreterStage(kernel.node, CpuBackend(), packed=False)
    inputs = stage.operator_inputs(kernel.programs(batch), batch, np.array([images.shape[1:3]]))
    batch = replace(batch, inputs={"images": images, **named_inputs(stage, inputs)})
    builder = GraphBuilder("cpu")
    pipeline = Pipeline(len(images), num_threads, None, prefetch_queue_depth=1)
    with dali_internals.fork_safe(pipeline):
        pipeline.set_outputs(emit_stages([stage], builder, builder.input("images", layout="HWC")))
    try:
        pipeline.build()
        feed(pipeline, builder.sources, batch, packs=0)
        (results,) = pipeline.run()
        return np.asarray(results.as_array())
    finally:
        dali_internals.shut_down(pipeline)
