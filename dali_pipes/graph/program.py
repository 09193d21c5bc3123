"""A recipe compiled for a store: its DALI graph, and the host's work for each batch."""

from collections.abc import Sequence

import numpy as np
from nvidia.dali import Pipeline

from dali_pipes.draws import Draws
from dali_pipes.errors import OptionError
from dali_pipes.graph.compiler import Chain
from dali_pipes.graph.layout import Output, Recolouring, Scaling, Transposing
from dali_pipes.graph.source import ImageSource
from dali_pipes.graph.stage import Graph, Plan
from dali_pipes.graph.window import Window
from dali_pipes.store.reader import Store
from dali_pipes.transforms.base import SampleError, Transform

#: How many batches are inside DALI at once.
DEPTH = 2


class Program:
    def __init__(
        self, store: Store, transforms: Sequence[Transform], channels: int, output: Output
    ) -> None:
        self.store, self.output = store, output
        self.source = ImageSource(store, channels)
        chain = Chain("", self.source.form, output)
        if self.source.sideways:
            chain.stages.append(Transposing("upright", chain.form))
        if chain.form.channels != channels:
            chain.stages.append(Recolouring("mode", chain.form))
        chain.extend(transforms)
        chain.finish()
        self.stages, self.form = chain.stages, chain.form
        self.packed = self.source.storage == "array" and all(s.packable for s in self.stages)
        first = self.stages[0]
        if isinstance(first, Window) and self.source.storage == "encoded":
            first.decodes = first.can_decode

    @property
    def normalization(self) -> tuple[np.ndarray, np.ndarray]:
        """The `C×1×1` mean and std that lead from delivered images back to [0, 1]."""
        mean, std = np.zeros((1, 1, 1)), np.ones((1, 1, 1))
        for stage in self.stages:
            if isinstance(stage, Scaling):
                mean = mean + std * np.reshape(stage.mean, (-1, 1, 1))
                std = std * np.reshape(stage.std, (-1, 1, 1))
        return mean, std

    def pipeline(
        self, batch_size: int, num_threads: int, gpu: bool, device_id: int | None
    ) -> tuple[Pipeline, list[str]]:
        """The defined pipeline, and the names of the inputs that it must be fed."""
        pipeline = Pipeline(batch_size, num_threads, device_id, prefetch_queue_depth=DEPTH)
        graph = Graph(gpu, self.packed)
        with pipeline:
            first = self.stages[0]
            region = first.region(graph) if isinstance(first, Window) and first.decodes else None
            images = self.source.define(graph, region)
            for stage in self.stages:
                images = stage.define(graph, images)
            pipeline.set_outputs(images)
        return pipeline, graph.inputs

    def plan(self, rows: np.ndarray, random: Draws) -> Plan:
        batch = Plan(rows, random, self.source.sizes(rows), self.packed)
        self.source.plan(batch)
        try:
            for stage in self.stages:
                stage.plan(batch)
        except SampleError as error:
            raise OptionError(f"{self.store.filename(rows[error.place])}: {error}.") from None
        return batch

    def rehearse(self, rows: np.ndarray | None) -> None:
        """Plan the lowest and the narrowest image now, rather than fail on them in mid-epoch."""
        extremes = np.zeros(1, np.int64)
        if not self.source.form.size:
            sizes = self.store._column("image.size")
            extremes = (sizes if rows is None else sizes[rows]).argmin(0)
        self.plan(extremes if rows is None else rows[extremes], Draws._at(0, 0, extremes))
