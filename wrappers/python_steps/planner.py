"""Taking a batch through the sections of a recipe, and the Python steps between them."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from nvidia.dali.data_node import DataNode

from dali_pipes.fields import Tensors, load_coordinates
from dali_pipes.graph.arrivals import PLACEHOLDER, input_name
from dali_pipes.graph.builder import GraphBuilder
from dali_pipes.graph.dali_internals import DaliBatch
from dali_pipes.graph.decoding import MaskDecoder
from dali_pipes.graph.pipeline import Trace
from dali_pipes.graph.reading import StoreReading
from dali_pipes.graph.runner import SharedRunner
from dali_pipes.graph.sizes import PlannedFiles, check_sizes
from dali_pipes.graph.stage import BatchParams
from dali_pipes.ir import ImageSpec, Node, ops
from dali_pipes.ir.sections import PythonRun
from dali_pipes.sampling import Step
from dali_pipes.wrappers.compiler import CompiledRecipe
from dali_pipes.wrappers.config import Config
from dali_pipes.wrappers.ladder import gpu_work
from dali_pipes.wrappers.python_steps import results
from dali_pipes.wrappers.python_steps.images import Handed, from_pixels
from dali_pipes.wrappers.python_steps.jobs import Job, Reply, Result
from dali_pipes.wrappers.python_steps.moved import MovedTargets
from dali_pipes.wrappers.python_steps.requests import job_for
from dali_pipes.wrappers.runtime.pixels import Pixels, pixels_from
from dali_pipes.wrappers.runtime.self_check import check_first_batch
from dali_pipes.wrappers.runtime.sizing import pipeline_size
from dali_pipes.wrappers.runtime.video import clip_decoder

#: Does a job, as `Pool.run` does.
RunJob = Callable[[Job, Sequence[str], Callable[[int], str]], Reply]
_CPU = torch.device("cpu")


@dataclass
class _Journey:
    """What a batch shares with the batches of its partners."""

    moved: MovedTargets
    #: Set for the batch itself.
    step: Step | None = None
    #: What a live source fetches in place of rows.
    items: Sequence[object] | None = None


class Planner:
    """Each call works through one batch, and waits for it. Several threads may call at once."""

    def __init__(
        self,
        config: Config,
        compiled: CompiledRecipe,
        run_job: RunJob,
        trace: Trace,
        resources: ExitStack,
    ) -> None:
        self._config, self._compiled, self._run_job, self._trace = config, compiled, run_job, trace
        self._runners: dict[CompiledRecipe, SharedRunner] = {}
        self._resources = resources
        self._first = compiled.sections[0].pipeline
        self._clips = clip_decoder(config, self._first, resources)
        #: For the video decoder, and for building pipelines.
        self._lock = threading.Lock()
        self._checked: set[CompiledRecipe] = set()

    def arrived(self, steps: Sequence[Step], items: Sequence[object] | None = None) -> BatchParams:
        """The batch as the last section takes it. That section's stages are not planned yet."""
        start = self._first.begin(steps, self._trace)
        return self._arrived(self._compiled, start, _Journey(MovedTargets(), steps[0], items))

    def run(self, section: CompiledRecipe, batch: BatchParams) -> tuple[DaliBatch, ...]:
        """Plan a section's stages for a batch that has arrived at it, and run its pipeline."""
        pipeline = section.pipeline
        with self._trace("host preparation"):
            pipeline.plan_stages(batch, self._trace)
        with self._trace("waiting for DALI"), gpu_work(self._config.hardware):
            with self._lock:
                if section not in self._runners:
                    runner = SharedRunner(pipeline, pipeline_size(self._config, pipeline))
                    self._resources.callback(runner.close)
                    self._runners[section] = runner
            return self._runners[section].run(batch)

    def _arrived(
        self, section: CompiledRecipe, start: BatchParams, journey: _Journey
    ) -> BatchParams:
        if not section.earlier:
            return start
        before = section.earlier[-1]
        batch = self._arrived(before, start, journey)
        if section.fetches:
            items = batch.rows.tolist() if journey.items is None else journey.items
            views, masks = [items], {}
        else:
            pixels = self._pixels(before, batch, journey)
            views = [[_as_array(image) for image in view] for view in pixels.views]
            masks = pixels.masks
        arrived = self._through_python(section, batch, views, masks, journey)
        partners = partial(self._partners, section, _Journey(journey.moved))
        arrived.reading = _ReadingThroughPython(section.pipeline.reading, partners)
        if self._config.hardware.on_gpu:
            arrived.from_python.arrived = arrived.copy()
        return arrived

    def _partners(
        self, section: CompiledRecipe, journey: _Journey, batch: BatchParams, name: str
    ) -> BatchParams:
        start = self._first.reading.partners_of(replace(batch, files=[]), name)
        return self._arrived(section, start, journey)

    def _pixels(self, section: CompiledRecipe, batch: BatchParams, journey: _Journey) -> Pixels:
        """What a section makes of a batch, on the host."""
        start, hardware = time.perf_counter(), self._config.hardware
        if self._clips and "clips" in batch.inputs:
            with self._lock, self._trace("decoding clips"):
                frames = batch.inputs["images"] = self._clips.start(batch.inputs.pop("clips"))()
            sizes = (frame.shape[:2] for frame in frames)
            check_sizes(self._config.source, "video", batch.rows, sizes, batch.sizes)
        outputs = self.run(section, batch)
        with gpu_work(hardware):
            pixels = pixels_from(section, _CPU, batch, outputs, self._trace)
            if (
                journey.step
                and section.pipeline.backend.is_for_gpu
                and section not in self._checked
            ):
                check_first_batch(self._config, section, journey.step, batch, outputs, pixels)
                self._checked.add(section)
        batch.from_python.seconds[section.name] = time.perf_counter() - start
        masks = {name: [ids.cpu() for ids in batch_ids] for name, batch_ids in pixels.masks.items()}
        return pixels._replace(masks=dict(masks))

    def _through_python(
        self,
        section: CompiledRecipe,
        batch: BatchParams,
        views: Sequence[Sequence[Any]],
        masks: Mapping[str, Tensors],
        journey: _Journey,
    ) -> BatchParams:
        """A new batch, whose inputs are what the section's Python steps make of the views."""
        arrived = replace(batch, inputs={}, files=[], from_python=replace(batch.from_python))
        for mask in section.pipeline.masks:
            arrived.inputs[mask.input] = [
                ids.numpy()[..., None] for ids in masks.get(mask.field, ())
            ]
        wrong_guesses = {}
        for view, (run, images) in enumerate(zip(section.runs, views, strict=True)):
            made = self._results(run, batch, images, masks)
            handed = [result.image for result in made]
            if run.steps:
                spec = self._spec_of(run, batch, handed)
                if spec != run.result:
                    wrong_guesses[run.steps[-1].name] = spec
                    continue
            _put_images(arrived, view, handed, run.result)
            if run.gives_targets:
                self._put_targets(section, arrived, made, journey.moved)
        if wrong_guesses:
            raise results.WrongGuessError(wrong_guesses)
        return arrived

    def _results(
        self,
        run: PythonRun,
        batch: BatchParams,
        images: Sequence[Any],
        masks: Mapping[str, Tensors],
    ) -> list[Result]:
        """Samples on which no step acts do not visit a worker."""
        made: dict[int, Result] = {}
        job, indices = job_for(self._compiled.recipe, run, batch, images, masks)
        if indices:
            titles = [step.title for step in run.steps]
            with self._trace(" + ".join(titles)):
                reply = self._run_job(job, titles, lambda sent: self._name(batch, indices[sent]))
            made = dict(zip(indices, reply.results, strict=True))
            for step, seconds in zip(run.steps, reply.seconds, strict=True):
                batch.from_python.seconds[step.name] = seconds
        return [
            made[index] if index in made else Result(from_pixels(image), {}, None)
            for index, image in enumerate(images)
        ]

    def _spec_of(self, run: PythonRun, batch: BatchParams, images: Sequence[Handed]) -> ImageSpec:
        last = run.steps[-1]
        results.check_alike(images, last.title, partial(self._name, batch))
        is_first_guess = last.name not in self._compiled.recipe.arrivals
        only_widens = last.op.when is not None or last.op.calling == "row"
        return results.spec_of(images, run.result, is_first_guess, only_widens)

    def _put_targets(
        self,
        section: CompiledRecipe,
        batch: BatchParams,
        made: Sequence[Result],
        moved: MovedTargets,
    ) -> None:
        from_python = batch.from_python
        from_python.targets = {
            name: [result.targets[name] for result in made] for name in made[0].targets
        }
        samples = [result.moved for result in made if result.moved]
        if not samples:
            return
        from_python.moved, from_python.moved_rows = moved, moved.add(samples)
        kinds = self._compiled.recipe.targets.moved_kinds
        batch.coordinates = load_coordinates(kinds, moved, from_python.moved_rows)
        for mask in section.pipeline.masks:
            batch.inputs[mask.input] = [sample.mask(mask.stem) for sample in samples]

    def _name(self, batch: BatchParams, index: int) -> str:
        return self._config.source.filename(batch.rows[index])


def _as_array(image: torch.Tensor) -> np.ndarray:
    return image.numpy().transpose(1, 2, 0)


def _put_images(batch: BatchParams, view: int, images: Sequence[Handed], spec: ImageSpec) -> None:
    if spec.is_finished:
        finished = [image.data for image in images]
        batch.from_python.finished = {**batch.from_python.finished, view: finished}
        batch.inputs[input_name(view)] = [PLACEHOLDER] * len(images)
    else:
        batch.inputs[input_name(view)] = [results.for_dali(image, spec) for image in images]
    if view or images[0].size is None:
        return
    sizes = np.array([image.size or (1, 1) for image in images])
    if not np.array_equal(sizes, batch.sizes):
        batch.sizes, batch.unpadded = sizes, None
    if spec.is_encoded:
        batch.files.append(PlannedFiles("image", batch.rows, batch.inputs["images"], sizes))


@dataclass(frozen=True)
class _ReadingThroughPython:
    """Implements `stage.Reading`. A partner passes through all earlier sections too."""

    reading: StoreReading
    partners_of: Callable[[BatchParams, str], BatchParams]

    def emit(
        self, builder: GraphBuilder, nodes: Sequence[Node], mask: MaskDecoder | None
    ) -> DataNode:
        return self.reading.emit(builder, nodes, mask)

    @property
    def instance_map(self) -> MaskDecoder:
        return self.reading.instance_map

    def kept_ids(self, batch: BatchParams) -> list[np.ndarray]:
        return self.reading.kept_ids(batch)

    def refusal(self, batch: BatchParams, error: ops.SampleError) -> Exception:
        return self.reading.refusal(batch, error)
