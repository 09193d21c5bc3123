"""Timing each stage by itself, on real batches and with all of the loader's threads."""

import itertools
import mmap
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from dali_pipes.graph.dali_internals import DaliBatch
from dali_pipes.graph.stage import BatchParams, Plan, Stage
from dali_pipes.graph.stage_runner import StageRunner
from dali_pipes.ir import FusedGeometry, Joined
from dali_pipes.sampling import Step
from dali_pipes.tools.profiling.figures import StageKind, StageTime
from dali_pipes.wrappers.compiler import CompiledRecipe
from dali_pipes.wrappers.config import Config
from dali_pipes.wrappers.python_steps.planner import Planner
from dali_pipes.wrappers.python_steps.pool import Pool
from dali_pipes.wrappers.runtime import devices
from dali_pipes.wrappers.runtime.collator import Collator
from dali_pipes.wrappers.runtime.pixels import pixels_from
from dali_pipes.wrappers.runtime.sizing import pipeline_size
from dali_pipes.wrappers.runtime.timeline import Timeline
from dali_pipes.wrappers.runtime.video import clip_decoder

#: Rounds that are not counted, the fewest that are, and the seconds after which those suffice.
_WARM_UP, _LEAST_ROUNDS, _SECONDS = 2, 5, 4.0
#: A step that is seldom chosen may have taken no time at all.
_TICK = 1e-9


@dataclass(eq=False)
class Row:
    """One line of the table of stages."""

    name: str
    kind: StageKind
    fused: list[str] = field(default_factory=list)
    runner: StageRunner | None = None

    @property
    def is_empty(self) -> bool:
        return self.runner is None or self.runner.empty


def time_stages(
    config: Config,
    compiled: CompiledRecipe,
    timeline: Timeline,
    groups: Iterator[list[Step]],
    most_rounds: int,
) -> list[StageTime]:
    """As in a loader, the calling thread forks any workers, and another one runs the stages."""
    device = config.hardware.device
    pool = Pool(compiled.functions, config.hardware.workers) if compiled.runs else None

    def measure() -> list[StageTime]:
        devices.prepare_thread(device)
        devices.use_stream(devices.new_stream(device))
        with ExitStack() as resources:
            resources.callback(devices.release_memory, device)
            timer = _StageTimer(config, compiled, pool, timeline, resources)
            rounds = _counted_rounds(timer, groups, most_rounds)
        return [_averaged(row, rounds) for row in timer.shown_rows()]

    with ThreadPoolExecutor(1, "stages alone") as thread:
        try:
            return thread.submit(measure).result()
        finally:
            if pool:
                pool.workers.close()


@dataclass
class _Round:
    steps: Sequence[Step]
    seconds: defaultdict[Row, float] = field(default_factory=lambda: defaultdict(float))
    planning: defaultdict[Row, float] = field(default_factory=lambda: defaultdict(float))


def _counted_rounds(timer: "_StageTimer", groups: Iterator[list[Step]], most: int) -> list[_Round]:
    for _ in range(_WARM_UP):
        timer.round(next(groups))
    deadline = time.perf_counter() + _SECONDS
    rounds = [timer.round(next(groups)) for _ in range(_LEAST_ROUNDS)]
    while len(rounds) < most and time.perf_counter() < deadline:
        rounds.append(timer.round(next(groups)))
    return rounds


def _averaged(row: Row, rounds: Sequence[_Round]) -> StageTime:
    """The mean without the slowest round, which may have met the garbage collector."""
    kept = sorted(rounds, key=lambda timed: timed.seconds[row])[:-1]
    steps = [step for timed in kept for step in timed.steps]
    seconds = sum(timed.seconds[row] for timed in kept)
    return StageTime(
        row.name,
        row.kind,
        ms_per_batch=seconds / len(steps) * 1000,
        samples_per_second=sum(len(step.rows) for step in steps) / max(seconds, _TICK),
        fused=row.fused,
        host_ms=sum(timed.planning[row] for timed in kept) / len(steps) * 1000,
    )


class _StageTimer:
    def __init__(
        self,
        config: Config,
        compiled: CompiledRecipe,
        pool: Pool | None,
        timeline: Timeline,
        resources: ExitStack,
    ) -> None:
        pipeline = compiled.pipeline
        self._config, self._compiled, self._pipeline = config, compiled, pipeline
        self._timeline, self._resources = timeline, resources
        self._size = pipeline_size(config, pipeline)
        self._collator = Collator(compiled, config.delivery, config.hardware.device, timeline.span)
        self._clips = clip_decoder(config, pipeline, resources)
        self._decodes = pipeline.decoder.form.is_encoded or pipeline.decoder.takes_clips

        self._reading = Row("reading", "reading")
        self._preparation = Row("host preparation", "preparation")
        self._planner = None
        if pool:
            self._planner = Planner(config, compiled, pool.run, timeline.span, resources)
        self._before_last_section = _rows_before_last_section(compiled)
        self._source = self._decoder_row()
        self._trunk = [self._stage_row(stage) for stage in pipeline.trunk]
        self._views = [
            [self._stage_row(stage, f"view {number}: ") for stage in view]
            for number, view in enumerate(pipeline.views, 1)
        ]
        self._stages = list(itertools.chain(self._trunk, *self._views))
        #: The kernel runs after DALI, during the hand-over, so its rows have no operators.
        self._kernels = [(self._views[view] or self._trunk)[-1] for view in pipeline.kernel_stages]
        self._rasters = [
            self._row(
                f"the field {name}", "decoding", [], StageRunner.for_whole(raster, self._size)
            )
            for name, raster in pipeline.rasters.items()
        ]
        self._ending = Row("hand-over", "hand-over")
        self._batch_transform = Row("batch_transform", "batch_transform")

    def shown_rows(self) -> list[Row]:
        """Those that do some work."""
        rows = [self._reading, self._preparation, *self._before_last_section.values()]
        if self._decodes or self._config.hardware.on_gpu:
            rows.append(self._source)
        rows += [row for row in self._stages if row in self._kernels or not row.is_empty]
        rows += [*self._rasters, self._ending]
        if self._config.delivery.batch_transform is not None:
            rows.append(self._batch_transform)
        return rows

    def round(self, steps: Sequence[Step]) -> _Round:
        self._round = _Round(steps)
        config = self._config
        if config.streams:  # the network has a row of its own
            for step in steps:
                config.source.read_bytes(self._pipeline.places(step, config.recipe.targets.kinds))
        params = self._plan(steps)
        if self._clips:
            with self._timed(self._source):
                wait_for_frames = self._clips.start(params.inputs.pop("clips"))
                params.inputs["images"] = wait_for_frames()
        images, *masks = self._run([self._source, *self._trunk], params, [])
        views = [self._run(view, params, [images])[0] for view in self._views]
        masks += [self._run([row], params, [])[0] for row in self._rasters]
        self._hand_over(steps, params, [*views, *masks])
        return self._round

    def _decoder_row(self) -> Row:
        pipeline = self._pipeline
        name = "decoding" if self._decodes else "copying in"
        if pipeline.decoder.form.needs_pyav:
            name = "video decoding"
        fused = []
        if pipeline.region and isinstance(pipeline.region.op, FusedGeometry):
            fused = list(dict.fromkeys(crop.title for crop in pipeline.region.op.crops))
        return self._row(name, "decoding", fused, StageRunner.for_decoders(pipeline, self._size))

    def _stage_row(self, stage: Stage, prefix: str = "") -> Row:
        runner = StageRunner.for_stage(self._pipeline, self._size, stage)
        name, transforms = prefix + stage.node.title, stage.node.transforms
        if isinstance(stage.op, Joined):  # most of which is decoding them
            return self._row(f"{name}'s partners", "decoding", [], runner)
        fused = list(transforms) if len(transforms) > 1 else []
        return self._row(name, "transform", fused, runner)

    def _row(self, name: str, kind: StageKind, fused: list[str], runner: StageRunner) -> Row:
        self._resources.callback(runner.close)
        return Row(name, kind, fused, runner)

    def _hand_over(
        self, steps: Sequence[Step], params: BatchParams, outputs: list[DaliBatch]
    ) -> None:
        """The spans within it are each view's kernel, and then the calls of `batch_transform`."""
        events, seconds = self._timeline.events, self._round.seconds
        first = len(events)
        with self._timed(self._ending):
            device = self._config.hardware.device
            pixels = pixels_from(self._compiled, device, params, outputs, self._timeline.span)
            self._collator.batches(steps, params, pixels)
        rows = itertools.chain(self._kernels, itertools.repeat(self._batch_transform))
        for event, row in zip(events[first:-1], rows, strict=False):
            seconds[self._ending] -= event.seconds
            seconds[row] += event.seconds

    def _plan(self, steps: Sequence[Step]) -> BatchParams:
        events, seconds = self._timeline.events, self._round.seconds
        first = len(events)
        with self._timed(self._preparation):
            if self._planner:
                params = self._planner.arrived(steps)
            else:
                params = self._pipeline.begin(steps, self._timeline.span)
        for event in events[first:]:
            if event.name == "reading":
                seconds[self._preparation] -= event.seconds
                seconds[self._reading] += event.seconds
        for name, spent in params.from_python.seconds.items():
            seconds[self._preparation] -= spent
            seconds[self._before_last_section[name]] += spent

        first = len(events)
        with self._timed(self._preparation):
            self._pipeline.plan_stages(params, self._timeline.span)
        for row, event in zip(self._stages, events[first:-1], strict=True):
            self._round.planning[row] = event.seconds
        if not self._planner:  # planning only asked the kernel to read, so now wait for it
            with self._timed(self._reading):
                _touch_files(params.inputs)
        return params

    def _run(
        self, rows: Sequence[Row], params: BatchParams, values: list[DaliBatch]
    ) -> list[DaliBatch]:
        for row in rows:
            if row.runner and not row.runner.empty:
                with self._timed(self._preparation):
                    row.runner.feed(params)
                with self._timed(row):
                    values = row.runner.run(values)
        return values

    @contextmanager
    def _timed(self, row: Row) -> Iterator[None]:
        with self._timeline.span(row.name):
            yield
        self._round.seconds[row] += self._timeline.events[-1].seconds


def _rows_before_last_section(compiled: CompiledRecipe) -> dict[str, Row]:
    """One for each Python step and each pipeline before one, by their names in `FromPython`."""
    rows: dict[str, Row] = {}
    for section in compiled.sections_that_run:
        for run in section.runs:
            rows |= {step.name: Row(step.title, "python") for step in run.steps}
        if section.hands_over:
            titles = (title for node in section.pipeline.graph.nodes for title in node.transforms)
            fused = list(dict.fromkeys(titles))
            if section.pipeline.decoder.form.is_encoded or section.pipeline.decoder.takes_clips:
                rows[section.name] = Row(" + ".join(["decoding", *fused]), "decoding", fused)
            else:
                rows[section.name] = Row(" + ".join(fused) or "copying out", "transform", fused)
    return rows


def _touch_files(inputs: Plan) -> None:
    """Read a byte of each page of the plan's files."""
    files = [run.records for clip in inputs.get("clips", ()) for run in clip.runs]
    for name, value in inputs.items():
        if name != "clips" and isinstance(value, list):
            files += value
    for file in files:
        file.reshape(-1)[:: mmap.PAGESIZE].tobytes()
