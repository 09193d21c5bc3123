"""A recipe compiled for a store: its DALI graph, and the host's work for each batch."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
from nvidia.dali import Pipeline
from nvidia.dali.data_node import DataNode

from dali_pipes.draws import Draws
from dali_pipes.errors import OptionError
from dali_pipes.graph.backend import Backend
from dali_pipes.graph.compiler import Chain, branch_out, check_followers, mixers
from dali_pipes.graph.followers import Followers
from dali_pipes.graph.layout import Output, Recolouring, Scaling, Transposing
from dali_pipes.graph.source import ImageSource
from dali_pipes.graph.stage import Graph, Plan, define_all
from dali_pipes.graph.window import Window
from dali_pipes.store.reader import Store
from dali_pipes.transforms.base import SampleError, Transform

#: How many batches are inside a pipeline at once.
DEPTH = 2


class Program:
    def __init__(
        self,
        store: Store,
        transforms: Sequence[Transform],
        channels: int,
        output: Output,
        followers: Followers,
        backend: Backend,
    ) -> None:
        check_followers(transforms, followers)
        self.store, self.output, self.followers = store, output, followers
        self.source, self.backend = ImageSource(store, channels), backend
        white = 255 if output.dtype == "uint8" else 1
        chain = Chain("", replace(self.source.form, white=white))
        if self.source.sideways:
            chain.stages.append(Transposing("upright", chain.form))
        if chain.form.channels != channels:
            chain.stages.append(Recolouring("mode", chain.form))
        views = branch_out(chain, transforms, output)
        self.has_views = bool(views)
        self.mixers = mixers(transforms)
        if len({(mixer.num_classes, mixer.label_smoothing) for mixer in self.mixers}) > 1:
            raise OptionError("Give MixUp and CutMix the same num_classes and label_smoothing.")
        #: The stages that run once, and those that follow for each output.
        self.trunk, self.views = chain.stages, [view.stages for view in views] or [[]]
        self.trunk_form = chain.form
        self.forms = [view.form for view in views or [chain]]
        self.stages = list(itertools.chain(self.trunk, *self.views))
        self.packed = self.source.storage == "array" and all(s.packable for s in self.stages)
        first = self.trunk[0] if self.trunk else None
        self._region = None
        by_region = backend.region_decoding and self.source.storage == "encoded"
        if by_region and isinstance(first, Window) and first.can_decode:
            first.decodes, self._region = True, first.region

    @property
    def decodes_regions(self) -> bool:
        return self._region is not None

    def normalization(self, view: int) -> tuple[np.ndarray, np.ndarray]:
        """The `C×1×1` mean and std that lead from delivered images back to [0, 1]."""
        mean, std = np.zeros((1, 1, 1)), np.ones((1, 1, 1))
        for stage in [*self.trunk, *self.views[view]]:
            if isinstance(stage, Scaling):
                mean = mean + std * np.reshape(stage.mean, (-1, 1, 1))
                std = std * np.reshape(stage.std, (-1, 1, 1))
        return mean, std

    def pipeline(
        self, batch_size: int, num_threads: int, device_id: int | None
    ) -> tuple[Pipeline, dict[str, list[str]]]:
        """A new pipeline, and the `Graph.inputs` that it must be fed."""
        pipeline = Pipeline(batch_size, num_threads, device_id, prefetch_queue_depth=DEPTH)
        graph = Graph(self.backend, self.packed)
        with pipeline:
            images, *masks = self.decoded(graph)
            images = define_all(self.trunk, graph, images)
            outputs = [define_all(view, graph, images) for view in self.views]
            for ids, mask in zip(self.followers.maps, masks, strict=True):
                outputs.append(define_all(self.trunk, graph, mask, ids.fill))
            pipeline.set_outputs(*outputs)
        return pipeline, graph.inputs

    def decoded(self, graph: Graph) -> list[DataNode]:
        """The images, and each map of ids that follows them."""
        region = self._region(graph) if self._region else None
        images = self.source.define(graph, region)
        return [images, *(ids.define(graph, region) for ids in self.followers.maps)]

    def plan(
        self,
        rows: np.ndarray,
        random: Draws,
        frames: np.ndarray | None = None,
        span: Callable[[str], AbstractContextManager[Any]] = nullcontext,
    ) -> Plan:
        """A clip's `frames` are samples of their own to DALI, and share the clip's draws."""
        if frames is not None:
            rows, random = np.repeat(rows, frames.shape[1]), random._repeated(frames.shape[1])
        sizes, active = self.source.sizes(rows), np.ones(len(rows), bool)
        batch = Plan(rows, random, sizes, self.packed, active, self.backend)
        batch.frames, batch.marks = frames, self.followers.marks(self.store, rows)
        with span("reading"):
            self.source.plan(batch)
            for ids in self.followers.maps:
                ids.plan(self.store, batch)
        try:
            for stage in self.trunk:
                with span(stage.title):
                    stage.plan(batch)
            fork = replace(batch, kept=[])
            for number, view in enumerate(self.views):
                # All views mix alike, so the first one speaks for the target.
                branch = replace(fork, kept=[]) if number else batch
                for stage in view:
                    with span(stage.title):
                        stage.plan(branch)
        except SampleError as error:
            raise OptionError(f"{self.store.filename(rows[error.place])}: {error}.") from None
        return batch

    def rehearse(self, rows: np.ndarray | None) -> None:
        """Plan the lowest and the narrowest image now, rather than fail on them in mid-epoch."""
        extremes = np.zeros(1, np.int64)
        if not self.source.form.size:
            sizes = self.store._column("image.size")
            extremes = (sizes if rows is None else sizes[rows]).argmin(0)
        frames = (
            np.zeros((len(extremes), 1), np.int64) if self.store._manifest.images.is_video else None
        )
        self.plan(extremes if rows is None else rows[extremes], Draws._at(0, 0, extremes), frames)
