"""Running one stage as a pipeline of its own, because DALI cannot time single operators."""

from collections.abc import Sequence
from typing import Any

from nvidia.dali import Pipeline

from dali_pipes.graph import dali_internals
from dali_pipes.graph.builder import GraphBuilder
from dali_pipes.graph.pipeline import CompiledPipeline
from dali_pipes.graph.runner import feed
from dali_pipes.graph.stage import BatchParams, Stage, emit_stages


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
