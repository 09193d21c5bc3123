"""The fastest that a GPU could be fed, measured without one."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import replace

from nvidia.dali import Pipeline, fn

from dali_pipes.graph.runner import feed, tracked
from dali_pipes.ordering import Step
from dali_pipes.wrappers.explain import program_on
from dali_pipes.wrappers.loader import Loader
from dali_pipes.wrappers.timeline import Timeline

_WARM_UP = 2


def host_ceiling(loader: Loader, groups: Iterator[list[Step]], rounds: int) -> float:
    """Samples a second for which one thread can plan and feed the GPU graph's inputs.

    The inputs go to a pipeline that only looks at their shapes, and its run is not timed.
    """
    program = program_on(loader, "cuda")
    recipe, timeline = replace(loader._recipe(), program=program), Timeline()
    size = loader._setup().most_samples(recipe)
    _, inputs = program.pipeline(size, 1, None)
    if program.source.storage == "vp9":  # the frames come from a decoder, which is fed the files
        inputs["clips"] = inputs.pop("images")
    with tracked(Pipeline(size, 1, None, prefetch_queue_depth=1)) as sink:
        sources = (fn.external_source(name=name, no_copy=True) for name in inputs)
        sink.set_outputs(*(source.shape() for source in sources))
    sink.build()
    rates = []
    for _ in range(_WARM_UP + rounds):
        start = time.perf_counter()
        steps = next(groups)
        plan = recipe.plan(steps, timeline)
        feed(sink, inputs, plan, 1)
        rates.append(len(plan.sample_rows) / (time.perf_counter() - start))
        sink.run()
    sink._shutdown()
    return statistics.median(rates[_WARM_UP:])
