"""Running one stage as a pipeline of its own, to time it or to check it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from nvidia.dali import Pipeline

from dali_pipes.graph import dali_internals
from dali_pipes.graph.backends.cpu import CpuBackend
from dali_pipes.graph.builder import GraphBuilder
from dali_pipes.graph.pipeline import CompiledPipeline
from dali_pipes.graph.programs.stages import InterpreterStage, KernelStage
from dali_pipes.graph.runner import feed
from dali_pipes.graph.stage import BatchParams, Stage, emit_stages, named_inputs


class StageRunner:
    """Runs a `stage` on the images and masks of the stage before.

    Without a stage it decodes, or with `whole` it runs all of `compiled`.
    """

    def __init__(
        self,
        compiled: CompiledPipeline,
        stage: Stage[Any] | None,
        batch_size: int,
        num_threads: int,
        device_id: int | None,
        whole: bool = False,
    ) -> None:
        self._packs = compiled.packs(num_threads)
        self.pipeline = Pipeline(batch_size, num_threads, device_id, prefetch_queue_depth=1)
        builder = GraphBuilder(compiled.backend.device, compiled.reading)
        masks = [None, *(mask for mask in compiled.masks if stage in compiled.trunk)]
        with dali_internals.fork_safe(self.pipeline):
            if stage is None:
                given, nodes = (
                    [],
                    compiled.emit(builder) if whole else compiled.emit_decoders(builder),
                )
            else:
                given = [builder.input(f"<{i}>", device=builder.device) for i in range(len(masks))]
                nodes = [
                    emit_stages([stage], builder, *pair) for pair in zip(given, masks, strict=True)
                ]
            self._changed = [i for i, node in enumerate(nodes) if not given or node is not given[i]]
            self.pipeline.set_outputs(*(nodes[place] for place in self._changed))
        self._sources = dict(list(builder.sources.items())[len(given) :])
        #: Whether the stage has no operators, as a jitter of hue has none on gray images.
        self.empty = not self._changed

    def feed(self, batch: BatchParams) -> None:
        self.pipeline.build()
        feed(self.pipeline, self._sources, batch, self._packs)

    def run(self, values: Sequence[Any]) -> list[Any]:
        """The images and masks after the stage. On a GPU, too, they are complete."""
        for place in self._changed if values else ():
            self.pipeline.feed_input(f"<{place}>", values[place])
        changed = dict(zip(self._changed, self.pipeline.run(), strict=True))
        return list((dict(enumerate(values)) | changed).values())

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
