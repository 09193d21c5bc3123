"""Timing each stage by itself, on real batches and with all of the loader's threads."""

import mmap
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from dali_pipes.graph.layout import Scaling
from dali_pipes.graph.pieces import Definition, Piece, source_of, stage_of
from dali_pipes.graph.stage import Graph, Plan, Stage
from dali_pipes.graph.window import Window
from dali_pipes.ordering import Step
from dali_pipes.wrappers.batches import (
    Setup,
    clip_decoder,
    decode_clips,
    prepare_thread,
)
from dali_pipes.wrappers.handover import Handover
from dali_pipes.wrappers.profiling.figures import Kind, StageTime
from dali_pipes.wrappers.recipe import Recipe

#: Rounds that are not counted, the fewest that are, and the seconds after which those suffice.
_WARM_UP, _LEAST_ROUNDS, _SECONDS = 2, 5, 4.0


@dataclass(eq=False)
class Row:
    name: str
    kind: Kind
    fused: list[str] = field(default_factory=list)
    piece: Piece | None = None


def graph_rows(recipe: Recipe, setup: Setup) -> tuple[Row, list[Row], list[list[Row]]]:
    """The rows of the source, of the trunk's stages, and of each view's."""
    program, backend = recipe.program, recipe.program.backend
    sizing = setup.most_samples(recipe), setup.threads, setup.device_id

    def piece(definition: Definition, width: int) -> Piece:
        return Piece(definition, width, Graph(backend, program.packed), *sizing)

    def row(stage: Stage, prefix: str, fills: Sequence[int]) -> Row:
        parts, fused = stage.parts, []
        if isinstance(stage, Window) and stage.normalizes(backend):
            parts = parts + program.stages[program.stages.index(stage) + 1].parts
        elif isinstance(stage, Window) and not program.packed:
            parts = [part for part in parts if part not in stage.later_parts(backend)] or parts
        elif isinstance(stage, Scaling) and stage.ends and not program.packed:
            fused = stage.ends.later_parts(backend)
        fused = [*fused, *parts] if fused or len(parts) > 1 else []
        own = piece(stage_of(stage, fills), 1 + len(fills))
        return Row(prefix + " + ".join(fused or parts), "transform", fused, own)

    first = program.trunk[0] if program.trunk else None
    source = Row(
        "decoding" if program.source.storage in ("encoded", "vp9") else "copying in",
        "decoding",
        first.decoded_parts if isinstance(first, Window) else [],
        piece(source_of(program), 0),
    )
    fills = [ids.fill for ids in program.followers.maps]
    views = [
        [row(stage, f"view {number}: ", []) for stage in view]
        for number, view in enumerate(program.views, 1)
    ]
    return source, [row(stage, "", fills) for stage in program.trunk], views


def time_stages(
    recipe: Recipe, setup: Setup, groups: Iterator[list[Step]], most: int
) -> list[StageTime]:
    """For a thread of its own, as it limits torch there like the loader's."""
    prepare_thread(setup.device)
    with ExitStack() as stack:
        stack.callback(setup.release)
        bench = _Bench(recipe, setup, stack)
        for _ in range(_WARM_UP):
            bench.round(next(groups))
        rounds: list[_Round] = []
        deadline = time.perf_counter() + _SECONDS
        while len(rounds) < _LEAST_ROUNDS or (
            len(rounds) < most and time.perf_counter() < deadline
        ):
            rounds.append(bench.round(next(groups)))
    return [_averaged(row, rounds) for row in bench.shown]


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


class _Bench:
    def __init__(self, recipe: Recipe, setup: Setup, stack: ExitStack) -> None:
        self._recipe, self._timeline = recipe, setup.timeline
        self._handover, self._decoder = Handover(recipe, setup.device), clip_decoder(recipe, setup)
        if self._decoder:
            stack.callback(self._decoder.close)
        gpu = setup.device_id is not None
        self._source, self._trunk, self._views = graph_rows(recipe, setup)
        self._stages = [*self._trunk, *(row for view in self._views for row in view)]
        for row in (self._source, *self._stages):
            assert row.piece
            stack.callback(row.piece.close)
        self._reading = Row("reading", "reading")
        self._preparation = Row("host preparation", "preparation")
        self._ending = Row("hand-over", "hand-over")
        self.shown = [
            self._reading,
            self._preparation,
            *[self._source] * (gpu or self._source.name == "decoding"),
            *(row for row in self._stages if row.piece and not row.piece.empty),
            self._ending,
        ]

    def round(self, steps: Sequence[Step]) -> _Round:
        self._round = _Round(steps)
        plan = self._plan(steps)
        if self._decoder:
            with self._timed(self._source):
                decode_clips(self._decoder, plan)
        images, *masks = self._run([self._source, *self._trunk], plan, [])
        views = [self._run(view, plan, [images])[0] for view in self._views]
        with self._timed(self._ending):
            self._handover.batches(steps, plan, [*views, *masks])
        return self._round

    def _plan(self, steps: Sequence[Step]) -> Plan:
        spans, seconds = self._timeline.spans, self._round.seconds
        first = len(spans)
        with self._timed(self._preparation):
            plan = self._recipe.plan(steps, self._timeline)
        reading, *planning, _ = spans[first:]
        seconds[self._preparation] -= reading.seconds
        seconds[self._reading] += reading.seconds
        for row, span in zip(self._stages, planning, strict=True):
            self._round.planning[row] = span.seconds
        with self._timed(self._reading):  # so far the kernel has only been asked to
            for members in plan.feeds.values():
                for member in members if isinstance(members, list) else ():
                    member.reshape(-1)[:: mmap.PAGESIZE].tobytes()
        return plan

    def _run(self, rows: Sequence[Row], plan: Plan, values: list[Any]) -> list[Any]:
        for row in rows:
            if row.piece and not row.piece.empty:
                with self._timed(self._preparation):
                    row.piece.feed(plan)
                with self._timed(row):
                    values = row.piece.run(values)
        return values

    @contextmanager
    def _timed(self, row: Row) -> Iterator[None]:
        with self._timeline.span(row.name):
            yield
        self._round.seconds[row] += self._timeline.spans[-1].seconds
