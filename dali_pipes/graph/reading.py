"""The start of a pipeline: a batch's files, boxes and points, as they come from the store."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from nvidia.dali.data_node import DataNode

from dali_pipes.errors import OptionError
from dali_pipes.fields import Kind, load_coordinates
from dali_pipes.fields.instances import InstanceMasks
from dali_pipes.graph.builder import GraphBuilder, Inputs
from dali_pipes.graph.decoding import ImageDecoder, MaskDecoder
from dali_pipes.graph.stage import BatchParams
from dali_pipes.ir import Node, ops, region_of
from dali_pipes.sampling import BatchRng, Tiling
from dali_pipes.store.objects import WINDOW


@dataclass(frozen=True)
class StoreReading:
    """Implements `stage.Reading`. Objects are left out where the column `unwanted` is not 0."""

    decoder: ImageDecoder
    masks: Sequence[MaskDecoder]
    targets: Sequence[Kind]
    unwanted: str | None = None
    instances: InstanceMasks | None = None
    tiling: Tiling | None = None

    def begin(self, rows: np.ndarray, random: BatchRng, **more: Any) -> BatchParams:
        source = self.decoder.source
        coordinates = load_coordinates(self.targets, source, rows)
        if self.unwanted:
            coordinates.kept &= source.read_ragged(self.unwanted, rows)[0] == 0
        if self.decoder.sideways and coordinates.matrices is not None:
            coordinates.matrices = coordinates.matrices[:, [1, 0, 2]]
        sizes, active = self.decoder.sizes(rows), np.ones(len(rows), bool)
        if self._has_windows:
            corners, extents = np.hsplit(source.read_column(WINDOW, rows), 2)
            more["windows"] = ops.ObjectWindows(random, corners, extents, source.read_sizes(rows))
        return BatchParams(rows, random, sizes, active, coordinates, reading=self, **more)

    @cached_property
    def _has_windows(self) -> bool:
        return WINDOW in self.decoder.source.columns

    @property
    def instance_map(self) -> MaskDecoder:
        assert self.instances
        return next(mask for mask in self.masks if mask.field == self.instances.map_name)

    def kept_ids(self, batch: BatchParams) -> list[np.ndarray]:
        assert self.instances
        source = batch.from_python.moved or self.decoder.source
        samples = self.instances.instances(source, batch.coordinates, len(batch.rows))
        return [np.asarray(sample.table.any(0)) for sample in samples]

    def read(self, batch: BatchParams) -> None:
        if batch.is_trial:
            return
        batch.inputs |= self.decoder.plan(batch)
        for mask in self.masks:
            if mask.layer:  # it has the files of the layer 0
                continue
            batch.inputs |= mask.plan(self.decoder.source, batch)

    def partners_of(self, batch: BatchParams, name: str) -> BatchParams:
        """A sample that needs no partner is its own, so that nothing more is read for it."""
        random, draw = batch.random.stream(name), batch.draw_partners
        rows, corners = batch.rows, batch.corners
        if draw:
            drawn = draw(random.stream("row"))
            if self.tiling and corners is not None:
                drawn, drawn_corners = self.tiling.cut(drawn)
                corners = np.where(batch.active[:, None], drawn_corners, corners)
            rows = np.where(batch.active, drawn, rows)
        partners = self.begin(
            rows, random, corners=corners, draw_partners=draw, parent_random=batch.random
        )
        partners.active, partners.is_trial = batch.active, batch.is_trial
        partners.files = batch.files
        self.read(partners)
        return partners

    def emit(
        self,
        builder: GraphBuilder,
        nodes: Sequence[Node],
        mask: MaskDecoder | None,
        packed: bool = False,
    ) -> DataNode:
        node = region_of(nodes)
        region = Inputs(builder, node.prefix, self.decoder.spec.channels) if node else None
        return mask.emit(builder, region) if mask else self.decoder.emit(builder, region, packed)

    def refusal(self, batch: BatchParams, error: ops.SampleError) -> Exception:
        return OptionError(f"{self.decoder.source.filename(batch.rows[error.sample])}: {error}.")
