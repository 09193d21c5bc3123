"""The fastest that a GPU could be fed, measured without one."""

import statistics
import time
from collections.abc import Iterator

from nvidia.dali import Pipeline, fn

from dali_pipes.graph import dali_internals
from dali_pipes.graph.backends.gpu import GpuBackend
from dali_pipes.graph.runner import feed
from dali_pipes.sampling import Step
from dali_pipes.wrappers.config import Config

_WARM_UP = 2


def host_ceiling(config: Config, groups: Iterator[list[Step]], rounds: int) -> float:
    """Samples a second for which one thread can plan and feed the GPU graph's inputs.

    The inputs go to a pipeline that only looks at their shapes, and its run is not timed.
    """
    # Defined on the CPU, with the same inputs, since a Custom transform may not suit a GPU.
    compiled, size = config.compile(GpuBackend(device="cpu")), config.dali_sizes[0]
    _, inputs = compiled.define(size, 1, None)
    if compiled.decoder.takes_clips:  # the frames come from a decoder, which is fed the packets
        inputs["packets"] = inputs.pop("images")
    with dali_internals.fork_safe(Pipeline(size, 1, None, prefetch_queue_depth=1)) as sink:
        sources = (fn.external_source(name=name, no_copy=True) for name in inputs)
        sink.set_outputs(*(source.shape() for source in sources))
    sink.build()
    rates = []
    for _ in range(_WARM_UP + rounds):
        start = time.perf_counter()
        steps = next(groups)
        plan = compiled.plan(steps)
        plan.inputs["packets"] = [clip.runs[0].records for clip in plan.inputs.get("clips", ())]
        feed(sink, inputs, plan, compiled.packed)
        rates.append(len(plan.sample_rows) / (time.perf_counter() - start))
        sink.run()
    dali_internals.shut_down(sink)
    return statistics.median(rates[_WARM_UP:])
