"""Feeding planned batches to DALI, and collecting its outputs in the same order."""

from collections import deque
from collections.abc import Mapping, Sequence
from queue import SimpleQueue

import numpy as np
from nvidia.dali import Pipeline, fn

from dali_pipes.errors import DaliPipesError, OptionError
from dali_pipes.graph import custom, dali_internals, sizes
from dali_pipes.graph.dali_internals import DaliBatch
from dali_pipes.graph.decoding import decode
from dali_pipes.graph.pipeline import DEPTH, CompiledPipeline, PipelineSize
from dali_pipes.graph.stage import BatchParams
from dali_pipes.store import DataSource


class Runner:
    """Takes up to `capacity` batches before the first is collected.

    On the CPU two pipelines share the threads and take turns. A pipeline's threads all wait for
    each other after every operator, which would idle a tenth of the time or more.
    """

    def __init__(self, compiled: CompiledPipeline, size: PipelineSize) -> None:
        self._lanes = deque(_Lane(compiled, share) for share in _lane_sizes(size))
        self._submitted: deque[_Lane] = deque()
        self.capacity = DEPTH * len(self._lanes)

    def submit(self, batch: BatchParams) -> None:
        self._lanes[0].submit(batch)
        self._submitted.append(self._lanes[0])
        self._lanes.rotate()

    def collect(self) -> tuple[DaliBatch, ...]:
        """The outputs of the oldest submitted batch. On a GPU, too, they are complete."""
        return self._submitted.popleft().collect()

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()


class SharedRunner:
    """Runs one batch at a time for each of several threads, on whichever pipeline is free."""

    def __init__(self, compiled: CompiledPipeline, size: PipelineSize) -> None:
        self._compiled = compiled
        self._lanes = [_Lane(compiled, share) for share in _lane_sizes(size)]
        self._free: SimpleQueue[int] = SimpleQueue()
        for number in range(len(self._lanes)):
            self._free.put(number)

    def run(self, batch: BatchParams) -> tuple[DaliBatch, ...]:
        number = self._free.get()
        lane = self._lanes[number]
        try:
            lane.submit(batch)
            return lane.collect()
        except DaliPipesError:  # it ends the pipeline, which an earlier batch may yet need
            lane.close()
            self._lanes[number] = _Lane(self._compiled, lane.size)
            raise
        finally:
            self._free.put(number)

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()


def _lane_sizes(size: PipelineSize) -> list[PipelineSize]:
    if size.device_id is not None or size.num_threads == 1:
        return [size]
    half = size.num_threads // 2
    return [size._replace(num_threads=count) for count in (size.num_threads - half, half)]


class _Lane:
    """One pipeline. Each batch is fed before it is scheduled, so DALI never waits for an input."""

    def __init__(self, compiled: CompiledPipeline, size: PipelineSize) -> None:
        self._compiled, self.size = compiled, size
        self._pipeline, self._sources = compiled.define(*size)
        dali_internals.fork_safe(self._pipeline).build()
        self._packs = compiled.packs(size.num_threads)
        self._in_flight: deque[tuple[BatchParams, bool]] = deque()
        self._started = False

    def submit(self, batch: BatchParams, wanted: bool = True) -> None:
        feed(self._pipeline, self._sources, batch, self._packs)
        self._in_flight.append((batch, wanted))
        if self._started or len(self._in_flight) == DEPTH:  # the first call schedules this many
            self._started = True
            self._pipeline.schedule_run()

    def collect(self) -> tuple[DaliBatch, ...]:
        while not self._started:  # too few batches came to start DALI, so repeat the first
            self.submit(self._in_flight[0][0], wanted=False)
        while True:
            batch, wanted = self._in_flight[0]
            try:
                outputs = self._pipeline.outputs()
            except Exception as error:
                raise _diagnosed(self._compiled.source, batch, error) from error
            self._in_flight.popleft()
            if wanted:
                for planned in batch.files:
                    sizes.check_headers(self._compiled.source, planned)
                return tuple(outputs)

    def close(self) -> None:
        dali_internals.shut_down(self._pipeline)
        self._in_flight.clear()


def feed(
    pipeline: Pipeline, sources: Mapping[str, Sequence[str]], batch: BatchParams, packs: int
) -> None:
    """Give a pipeline its inputs. It reads them in place, so the batch must outlive the run.

    A packed pipeline gets the images as at most `packs` samples. For any other, `packs` is 0.
    """
    count = len(batch.rows)
    if packs:  # all packs must be of one length
        packs = max(n for n in range(1, packs + 1) if count % n == 0)
    for name, stacked_names in sources.items():
        value = _stacked(batch, stacked_names) if stacked_names else batch.inputs.get(name)
        if value is None:
            raise OptionError(f"{name} is used by a transform's apply, but its draw lacks it.")
        if isinstance(value, np.ndarray) and (packs or not dali_internals.is_broadcast(value)):
            value = batch.inputs[name] = np.ascontiguousarray(value)
        if packs:
            value = value.reshape(packs, count // packs, *value.shape[1:])
        dali_internals.feed_input(pipeline, name, value)


def _stacked(batch: BatchParams, names: Sequence[str]) -> np.ndarray:
    """Several inputs as one, joined along each sample's first axis."""
    inputs = [batch.inputs[name] for name in names]
    return np.concatenate([rows if rows.ndim > 1 else rows[:, None] for rows in inputs], axis=1)


def _diagnosed(source: DataSource, batch: BatchParams, error: Exception) -> DaliPipesError:
    """DALI names no file, so the batch's files are decoded again one at a time."""
    if refusal := custom.changed_shape(error):
        return refusal
    with Pipeline(1, 1, None, prefetch_queue_depth=1) as probe:
        probe.set_outputs(decode(fn.external_source(name="file"), None, 3, device="cpu"))
    for planned in batch.files:
        sizes.check_headers(source, planned)
    encoded = [planned for planned in batch.files if planned.are_encoded]
    for planned in encoded:
        for row, file in zip(planned.rows, planned.files, strict=True):
            try:
                probe.run(file=[file])
            except Exception:
                return sizes.damaged(source, row, f"its {planned.field} cannot be decoded")
    name = source.filename(batch.rows[0])
    return DaliPipesError(f"DALI failed on the batch that starts with {name}: {error}")
