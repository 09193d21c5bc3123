"""Timing each stage by itself, on real batches and with all of the loader's threads."""

import itertools
import mmap
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from dali_pipes.graph.stage import BatchParams, Stage
from dali_pipes.graph.stage_runner import StageRunner
from dali_pipes.ir import FusedGeometry, Joined
from dali_pipes.sampling import Step
from dali_pipes.tools.profiling.figures import StageKind, StageTime
from dali_pipes.wrappers.config import Config
from dali_pipes.wrappers.runtime import devices
from dali_pipes.wrappers.runtime.collator import Collator
from dali_pipes.wrappers.runtime.pixels import pixels_from
from dali_pipes.wrappers.runtime.timeline import Timeline
from dali_pipes.wrappers.runtime.video import clip_decoder

#: Rounds that are not counted, the fewest that are, and the seconds after which those suffice.
_WARM_UP, _LEAST_ROUNDS, _SECONDS = 2, 5, 4.0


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
    config: Config, timeline: Timeline, groups: Iterator[list[Step]], most: int
) -> list[StageTime]:
    """Call this on a thread of its own, which it sets up like the loader's."""
    devices.prepare_thread(config.device)
    devices.use_stream(devices.new_stream(config.device))
    with ExitStack() as resources:
        resources.callback(devices.release_memory, config.device)
        timer = _StageTimer(config, timeline, resources)
        for _ in range(_WARM_UP):
            timer.round(next(groups))
        rounds: list[_Round] = []
        deadline = time.perf_counter() + _SECONDS
        while len(rounds) < _LEAST_ROUNDS or (
            len(rounds) < most and time.perf_counter() < deadline
        ):
            rounds.append(timer.round(next(groups)))
    return [_averaged(row, rounds) for row in timer.shown]


@dataclass
class _Round:
    steps: Sequence[Step]
    seconds: defaultdict[Row, float] = field(default_factory=lambda: defaultdict(float))
    planning: defaultdict[Row, float] = field(default_factory=lambda: defaultdict(float))


def _averaged(row: Row, rounds: Sequence[_Round]) -> StageTime:
    """The mean without the slowest round, which may have met the garbage collector."""
    kept = sorted(rounds, key=lambda one: one.seconds[row])[:-1]
    steps = [step for one in kept for step in one.steps]
    seconds = sum(one.seconds[row] for one in kept)
    return StageTime(
        row.name,
        row.kind,
        ms_per_batch=seconds / len(steps) * 1000,
        samples_per_second=sum(len(step.rows) for step in steps) / seconds,
        fused=row.fused,
        host_ms=sum(one.planning[row] for one in kept) / len(steps) * 1000,
    )


class _StageTimer:
    def __init__(self, config: Config, timeline: Timeline, resources: ExitStack) -> None:
        self._config, self._pipeline, self._timeline = config, config.pipeline, timeline
        self._collator = Collator(config, timeline.span)
        self._clips = clip_decoder(config, resources)
        pipeline, region = config.pipeline, config.pipeline.region

        def runner(stage: Stage[Any] | None) -> StageRunner:
            made = StageRunner(pipeline, stage, *config.dali_sizes)
            resources.callback(made.close)
            return made

        def row(stage: Stage[Any], prefix: str = "") -> Row:
            if isinstance(stage.op, Joined):  # most of which is decoding them
                return Row(f"{prefix}{stage.node.title}'s partners", "decoding", [], runner(stage))
            fused = list(stage.node.transforms) if len(stage.node.transforms) > 1 else []
            return Row(prefix + stage.node.title, "transform", fused, runner(stage))

        crops = region.op.crops if region and isinstance(region.op, FusedGeometry) else []
        decodes = pipeline.decoder.storage == "encoded" or pipeline.decoder.takes_clips
        fused = list(dict.fromkeys(step.title for step in crops))
        title = "video decoding" if pipeline.decoder.storage == "packets" else "decoding"
        self._source = Row(title if decodes else "copying in", "decoding", fused, runner(None))
        self._trunk = list(map(row, pipeline.trunk))
        self._views = [
            [row(stage, f"view {number}: ") for stage in view]
            for number, view in enumerate(pipeline.views, 1)
        ]
        self._stages = [*self._trunk, *(row for view in self._views for row in view)]
        #: The kernel runs after DALI, during the hand-over, so its rows have no operators.
        self._kernels = [[*self._trunk, *self._views[view]][-1] for view in pipeline.kernel_stages]
        self._rasters = []
        for name, raster in pipeline.rasters.items():
            whole = StageRunner(raster, None, *config.dali_sizes, whole=True)
            resources.callback(whole.close)
            self._rasters.append(Row(f"the field {name}", "decoding", runner=whole))
        self._reading = Row("reading", "reading")
        self._preparation = Row("host preparation", "preparation")
        self._ending = Row("hand-over", "hand-over")
        self._batch_transform = Row("batch_transform", "batch_transform")
        self.shown = [
            self._reading,
            self._preparation,
            *[self._source] * (decodes or config.device.type == "cuda"),
            *(row for row in self._stages if row in self._kernels or not row.is_empty),
            *self._rasters,
            self._ending,
            *[self._batch_transform] * (config.batch_transform is not None),
        ]

    def round(self, steps: Sequence[Step]) -> _Round:
        self._round = _Round(steps)
        config = self._config
        for step in steps if config.streams else ():  # the network has a row of its own
            config.source.read_bytes(self._pipeline.places(step, config.targets.kinds))
        params = self._plan(steps)
        if self._clips:
            with self._timed(self._source):
                params.inputs["images"] = self._clips.start(params.inputs.pop("clips"))()
        images, *masks = self._run([self._source, *self._trunk], params, [])
        views = [self._run(view, params, [images])[0] for view in self._views]
        masks += [self._run([row], params, [])[0] for row in self._rasters]
        self._hand_over(steps, params, [*views, *masks])
        return self._round

    def _hand_over(self, steps: Sequence[Step], params: BatchParams, outputs: list[Any]) -> None:
        """The spans within it are each view's kernel, and then the calls of `batch_transform`."""
        events, seconds = self._timeline.events, self._round.seconds
        first = len(events)
        with self._timed(self._ending):
            pixels = pixels_from(self._config, params, outputs, self._timeline.span)
            self._collator.batches(steps, params, pixels)
        rows = itertools.chain(self._kernels, itertools.repeat(self._batch_transform))
        for event, row in zip(events[first:-1], rows, strict=False):
            seconds[self._ending] -= event.seconds
            seconds[row] += event.seconds

    def _plan(self, steps: Sequence[Step]) -> BatchParams:
        events, seconds = self._timeline.events, self._round.seconds
        first = len(events)
        with self._timed(self._preparation):
            params = self._pipeline.plan(steps, self._timeline.span)
        reading, *planning, _ = events[first:]
        seconds[self._preparation] -= reading.seconds
        seconds[self._reading] += reading.seconds
        for row, event in zip(self._stages, planning, strict=True):
            self._round.planning[row] = event.seconds
        with self._timed(self._reading):  # planning only asked the kernel to read; now wait for it
            inputs = dict(params.inputs)
            inputs["clips"] = [run.records for clip in inputs.get("clips", ()) for run in clip.runs]
            for files in inputs.values():
                for file in files if isinstance(files, list) else ():
                    file.reshape(-1)[:: mmap.PAGESIZE].tobytes()
        return params

    def _run(self, rows: Sequence[Row], params: BatchParams, values: list[Any]) -> list[Any]:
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
