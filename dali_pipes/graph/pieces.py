"""A program cut into one pipeline a stage, because DALI cannot time its operators."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nvidia.dali import Pipeline
from nvidia.dali.data_node import DataNode

from dali_pipes.graph.program import Program
from dali_pipes.graph.runner import feed, tracked
from dali_pipes.graph.stage import Graph, Plan, Stage

#: From the images and the masks that follow them, to the same after a stage.
Definition = Callable[[Graph, Sequence[DataNode]], Sequence[DataNode]]


def source_of(program: Program) -> Definition:
    return lambda graph, _: program.decoded(graph)


def stage_of(stage: Stage, fills: Sequence[int]) -> Definition:
    return partial(_through, stage, fills)


def _through(
    stage: Stage, fills: Sequence[int], graph: Graph, nodes: Sequence[DataNode]
) -> list[DataNode]:
    masks = (stage.follow(graph, ids, fill) for ids, fill in zip(nodes[1:], fills, strict=True))
    return [stage.define(graph, nodes[0]), *masks]


class Piece:
    """Takes the `width` outputs of the piece before. One that is `empty` has been fused away."""

    def __init__(
        self,
        definition: Definition,
        width: int,
        graph: Graph,
        batch_size: int,
        num_threads: int,
        device_id: int | None,
    ) -> None:
        self.pipeline = tracked(
            Pipeline(batch_size, num_threads, device_id, prefetch_queue_depth=1)
        )
        with self.pipeline:
            device = graph.backend.device
            given = [graph.input(f"<{place}>", device=device) for place in range(width)]
            nodes = definition(graph, given)
            self._changed = [
                place for place, node in enumerate(nodes) if not given or node is not given[place]
            ]
            self.pipeline.set_outputs(*(nodes[place] for place in self._changed))
        self._planned = dict(list(graph.inputs.items())[width:])
        self.empty = not self._changed
        self._most_packs = num_threads if device_id is None else 1

    def feed(self, batch: Plan) -> None:
        self.pipeline.build()
        feed(self.pipeline, self._planned, batch, self._most_packs)

    def run(self, values: Sequence[Any]) -> list[Any]:
        """The outputs, complete also on the GPU."""
        for place in self._changed if values else ():
            self.pipeline.feed_input(f"<{place}>", values[place])
        changed = dict(zip(self._changed, self.pipeline.run(), strict=True))
        return list((dict(enumerate(values)) | changed).values())

    def close(self) -> None:
        self.pipeline._shutdown()
