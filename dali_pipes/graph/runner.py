"""Feeding planned batches to a DALI pipeline, and collecting them in the same order."""

import ctypes
import os
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn

from dali_pipes.errors import DaliPipesError, OptionError, StoreError
from dali_pipes.graph.backend import Backend
from dali_pipes.graph.dali_internals import feed_input, is_broadcast
from dali_pipes.graph.program import DEPTH, Program
from dali_pipes.graph.source import decode
from dali_pipes.graph.stage import Plan

_pipelines: weakref.WeakSet[Pipeline] = weakref.WeakSet()


def tracked(pipeline: Pipeline) -> Pipeline:
    """Make the pipeline safe to inherit through a fork."""
    _pipelines.add(pipeline)
    return pipeline


def feed(
    pipeline: Pipeline, inputs: Mapping[str, Sequence[str]], batch: Plan, most_packs: int
) -> None:
    """Give a pipeline its inputs. It reads them in place, so the plan must outlive the run."""
    count = len(batch.rows)
    packs = max(n for n in range(1, most_packs + 1) if count % n == 0)
    value: Any
    for name, stacked in inputs.items():
        if stacked:
            value = _stack([batch.feeds[part] for part in stacked])
        elif (value := batch.feeds.get(name)) is None:
            raise OptionError(f"{name} is used by a transform's apply, but its draw lacks it.")
        if isinstance(value, np.ndarray) and (batch.packed or not is_broadcast(value)):
            value = batch.feeds[name] = np.ascontiguousarray(value)
        if batch.packed:
            value = value.reshape(packs, count // packs, *value.shape[1:])
        feed_input(pipeline, name, value)


def _stack(feeds: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([rows if rows.ndim > 1 else rows[:, None] for rows in feeds], 1)


class Runner:
    """Takes up to `capacity` batches before the first is collected.

    On the CPU two pipelines share the threads and take turns. A pipeline's threads all wait for
    each other after every operator, which idles a tenth of the time or more.
    """

    def __init__(
        self, program: Program, batch_size: int, num_threads: int, device_id: int | None
    ) -> None:
        halves = [(num_threads + 1) // 2, num_threads // 2]
        shares = filter(None, halves) if device_id is None else [num_threads]
        self._lanes = deque(_Lane(program, batch_size, threads, device_id) for threads in shares)
        self._submitted: deque[_Lane] = deque()
        self.capacity = DEPTH * len(self._lanes)

    def submit(self, batch: Plan) -> None:
        self._lanes[0].submit(batch)
        self._submitted.append(self._lanes[0])
        self._lanes.rotate()

    def collect(self) -> tuple[Any, ...]:
        """The outputs of the oldest submitted batch, complete also on the GPU."""
        return self._submitted.popleft().collect()

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()


class _Lane:
    """One pipeline. Each batch is fed before it is scheduled, so DALI never waits for an input."""

    def __init__(
        self, program: Program, batch_size: int, num_threads: int, device_id: int | None
    ) -> None:
        self.program = program
        self._pipeline, self._inputs = program.pipeline(batch_size, num_threads, device_id)
        tracked(self._pipeline).build()
        self._most_packs = num_threads if device_id is None else 1
        self._flying: deque[tuple[Plan, bool]] = deque()
        self._started = False

    def submit(self, batch: Plan, wanted: bool = True) -> None:
        feed(self._pipeline, self._inputs, batch, self._most_packs)
        self._flying.append((batch, wanted))
        if self._started or len(self._flying) == DEPTH:  # the first call schedules this many
            self._started = True
            self._pipeline.schedule_run()

    def collect(self) -> tuple[Any, ...]:
        while not self._started:
            self.submit(self._flying[0][0], wanted=False)
        while True:
            batch, wanted = self._flying[0]
            try:
                outputs = self._pipeline.outputs()
            except Exception as error:
                raise self._explain(batch, error) from error
            self._flying.popleft()
            if wanted:
                return tuple(outputs)

    def close(self) -> None:
        """Stop DALI's threads and free its buffers, whoever still refers to the pipeline."""
        self._pipeline._shutdown()
        self._flying.clear()

    def _explain(self, batch: Plan, error: Exception) -> DaliPipesError:
        """DALI names no file, so the batch's images are decoded again one at a time."""
        store = self.program.store
        if self.program.source.storage == "encoded":
            probe = Pipeline(1, 1, None, prefetch_queue_depth=1)
            with probe:
                probe.set_outputs(decode(fn.external_source(name="file"), None, 3, Backend()))
            for row, member in zip(batch.rows, batch.feeds["images"], strict=True):
                try:
                    shape = tuple(probe.run(file=[member])[0].shape()[0][:2])
                except Exception:
                    shape = None
                if shape != tuple(store._sizes(row[None])[0]):
                    return StoreError(
                        f"{store.filename(row)} (sample {row} of {store.path}) cannot be decoded, "
                        "so the store has been damaged; Store.verify() names the files."
                    )
        advice = ""
        if self.program.backend.gpu and self.program.decodes_regions:
            advice = "\nIf the GPU's decoder is what failed, try region_decoding=False."
        first = store.filename(batch.rows[0])
        return DaliPipesError(f"DALI failed on the batch that starts with {first}: {error}{advice}")


def _abandon_inherited() -> None:
    """A forked child has none of DALI's threads, so shutting a pipeline down would hang it."""
    for pipeline in _pipelines:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pipeline._pipe))
        pipeline._pipe = None


os.register_at_fork(after_in_child=_abandon_inherited)
