"""The base of all stages, and the batch that they plan."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, Protocol

import numpy as np
from nvidia.dali.data_node import DataNode

from dali_pipes.fields import ColumnReader, Coordinates
from dali_pipes.graph.backends.base import Backend
from dali_pipes.graph.builder import GraphBuilder, Inputs
from dali_pipes.graph.sizes import PlannedFiles
from dali_pipes.ir import Node, OpType, ops
from dali_pipes.sampling import BatchRng

if TYPE_CHECKING:
    from dali_pipes.graph.decoding import MaskDecoder
_NARROWER = {np.dtype(np.float64): np.float32, np.dtype(np.int64): np.int32}
#: A pipeline's inputs for one batch, by name. Most are arrays with a row for each sample. Files and
#: images of different sizes are lists of arrays, and clips are lists until they have been decoded.
Plan = dict[str, Any]


class Reading(Protocol):
    """The start of a pipeline, with which a stage can begin again for other samples."""

    def partners_of(self, batch: "BatchParams", name: str) -> "BatchParams":
        """A batch with a partner for each sample, as it comes from the store."""

    def emit(
        self, builder: GraphBuilder, nodes: Sequence[Node], mask: "MaskDecoder | None"
    ) -> DataNode:
        """The decoded images, or this mask, as these nodes need them."""

    @property
    def instance_map(self) -> "MaskDecoder":
        """The decoder of the objects' masks, which must be loaded."""

    def kept_ids(self, batch: "BatchParams") -> list[np.ndarray]:
        """For each sample and each id in that map: whether it belongs to an object that is kept."""

    def refusal(self, batch: "BatchParams", error: ops.SampleError) -> Exception:
        """The same error, with the sample's file."""


@dataclass
class FromPython:
    """What Python steps have made of a batch, beside the pixels that DALI is fed."""

    #: By the field's name, each sample's target. Of objects that geometry moves, it is only the
    #: keys that do not move.
    targets: dict[str, list[Any]] = field(default_factory=dict)
    #: Where the targets that geometry moves are now read from, and the batch's rows in there.
    moved: ColumnReader | None = None
    moved_rows: np.ndarray | None = None
    #: By the view's number, each sample's final tensors.
    finished: dict[int, list[Any]] = field(default_factory=dict)
    #: For the profiler: the time of each earlier section and of each step, by their names.
    seconds: dict[str, float] = field(default_factory=dict)
    #: A copy of the batch as it arrived, before its stages were planned, for a GPU's self-check.
    arrived: "BatchParams | None" = None


@dataclass
class BatchParams:
    """One batch on the host. Each array has a row for each image, or for each frame of a clip."""

    rows: np.ndarray
    random: BatchRng
    #: The images' (height, width) after the stages planned so far.
    sizes: np.ndarray
    #: Which samples pass through the current stage. Inside a choice, not all do.
    active: np.ndarray
    coordinates: Coordinates = field(default_factory=Coordinates)
    #: For video, each clip's frame numbers.
    frames: np.ndarray | None = None
    #: What the pipeline is fed, by name.
    inputs: Plan = field(default_factory=dict)
    #: All files that the pipeline reads, those of partners and further fields included.
    files: list[PlannedFiles] = field(default_factory=list)
    #: For each MixUp or CutMix that acts on the batch: the share of itself that an image keeps.
    mix_shares: list[float] = field(default_factory=list)
    #: The sizes before the images were padded to the batch's, if they were.
    unpadded: np.ndarray | None = None
    #: For tiles, each one's (top, left).
    corners: np.ndarray | None = None
    #: Where each sample is one object, its window.
    windows: ops.ObjectWindows | None = None
    reading: Reading | None = None
    #: Draws a partner for each sample: its row, or the number of its tile.
    draw_partners: Callable[[BatchRng], np.ndarray] | None = None
    #: In a batch of partners, the numbers of the samples that they join.
    parent_random: BatchRng | None = None
    #: Set where the batch is planned only to check it, so that no file is read.
    is_trial: bool = False
    from_python: FromPython = field(default_factory=FromPython)

    @property
    def clip_length(self) -> int:
        return 1 if self.frames is None else self.frames.shape[1]

    @property
    def sample_rows(self) -> np.ndarray:
        """One row for each image or clip."""
        return self.rows[:: self.clip_length]

    def copy(self) -> "BatchParams":
        """One that can be planned without changing this one."""
        return replace(
            self,
            coordinates=deepcopy(self.coordinates),
            inputs=dict(self.inputs),
            mix_shares=list(self.mix_shares),
        )

    def random_for(self, node: Node) -> Any:
        """What the node's `draw` takes; see `ops.DrawsFrom`."""
        others = {
            "sample": self.random,
            "parent": self.parent_random,
            "tiles": self.corners,
            "objects": self.windows,
        }
        if node.op.draws_from in others:
            return others[node.op.draws_from]
        if node.shared_name:
            return self.random.stream(node.shared_name).shared()
        return self.random.stream(node.name)


class Stage(ABC, Generic[OpType]):
    """Turns one node into DALI operators.

    In a `packed` pipeline, one DALI sample holds many images, as the frames of a sequence. On tiny
    images DALI's cost for each sample outweighs the pixel work, and packing pays it once.
    """

    def __init__(self, node: Node[OpType], backend: Backend, packed: bool) -> None:
        self.node, self.op, self.backend, self.packed = node, node.op, backend, packed

    @classmethod
    def can_pack(cls, node: Node) -> bool:
        return False

    def plan(self, batch: BatchParams) -> Plan:
        """This stage's inputs for a batch. It also updates the batch's sizes and coordinates."""
        return {}

    @abstractmethod
    def emit(self, images: DataNode, inputs: Inputs) -> DataNode:
        """Add the operators for the images."""

    def emit_mask(self, ids: DataNode, inputs: Inputs, fill: int) -> DataNode:
        """Move a mask as `emit` moves the image. New area gets the id `fill`."""
        return ids

    def stackable(self) -> Mapping[str, np.ndarray]:
        """An example of the inputs that have one type and shape in every batch. By default all."""
        return self.plan(self.example_batch())

    def example_batch(self) -> BatchParams:
        """A batch of one sample that no store holds, to see what a plan looks like."""
        rows, sizes = np.zeros(1, np.int64), np.array([self.node.input.smallest])
        random = BatchRng.at(0, 0, rows)
        windows = ops.ObjectWindows(random, np.zeros_like(sizes), sizes, sizes)
        return BatchParams(rows, random, sizes, np.zeros(1, bool), windows=windows)


def plan_stage(stage: Stage, batch: BatchParams) -> None:
    batch.inputs |= named_inputs(stage, stage.plan(batch))


def emit_stages(
    stages: Sequence[Stage],
    builder: GraphBuilder,
    node: DataNode,
    mask: "MaskDecoder | None" = None,
) -> DataNode:
    """Pass images through the stages or, given its decoder, a mask."""
    for stage in stages:
        if stage.backend.stacks_inputs:
            builder.stack(named_inputs(stage, stage.stackable()))
        spec = stage.node.input
        inputs = Inputs(builder, stage.node.prefix, spec.channels, spec.size, mask)
        node = stage.emit_mask(node, inputs, mask.fill) if mask else stage.emit(node, inputs)
    return node


def narrowed(values: Any) -> Any:
    """DALI's operators take their arguments in 32 bits."""
    kind = _NARROWER.get(getattr(values, "dtype", None))  # type: ignore[arg-type]
    return values.astype(kind) if kind else values


def named_inputs(stage: Stage, inputs: Mapping[str, object]) -> Plan:
    """A stage's inputs as the pipeline is fed them."""
    return {stage.node.prefix + name: narrowed(values) for name, values in inputs.items()}
