"""The fastest that one core could feed a GPU, measured without one."""

import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nvidia.dali import Pipeline, fn

from dali_pipes.graph import dali_internals
from dali_pipes.graph.backends.gpu import GpuBackend
from dali_pipes.graph.pipeline import CompiledPipeline, PipelineSize
from dali_pipes.graph.programs.launches import Memory, launches_for
from dali_pipes.graph.runner import feed
from dali_pipes.graph.stage import BatchParams
from dali_pipes.graph.stage_runner import StageRunner
from dali_pipes.sampling import Step
from dali_pipes.tools.profiling.tiny_graph import with_tiny_images
from dali_pipes.wrappers.compiler import compile_recipe
from dali_pipes.wrappers.config import Config
from dali_pipes.wrappers.runtime.sizing import images_in_batch

_WARM_UP = 2
#: Addresses for packing the kernel's launches, none of which is made.
_NO_MEMORY = Memory(1, 1, 1, 1, lambda size, zeroed: 1)


class HostCosts(NamedTuple):
    """The host's seconds for each sample."""

    #: The loader's thread plans the batch, feeds DALI and packs the kernel's launches.
    python: float
    #: DALI's executor runs each operator, whatever its pixels.
    executor: float

    @property
    def ceiling(self) -> float:
        """The samples a second that one core manages."""
        return 1 / (self.python + self.executor)


def host_costs(config: Config, groups: Iterator[list[Step]], rounds: int) -> HostCosts:
    """The medians over this many groups of steps, for the GPU's graph."""
    backend = GpuBackend(
        device="cpu",
        uses_kernel=config.hardware.gpu_path == "kernel",
        decodes_regions=config.hardware.backend().decodes_regions,
    )
    compiled = compile_recipe(config.source, config.recipe, backend).pipeline
    timed = list(itertools.islice(groups, _WARM_UP + rounds))
    size = images_in_batch(config)
    return HostCosts(
        statistics.median(_python_seconds(compiled, size, timed)[_WARM_UP:]),
        statistics.median(_executor_seconds(compiled, size, timed)[_WARM_UP:]),
    )


def _python_seconds(
    compiled: CompiledPipeline, size: int, groups: Sequence[list[Step]]
) -> list[float]:
    """The real inputs go to a pipeline that only looks at their shapes, and is not timed."""
    _, inputs = compiled.define(size, 1, None)
    if compiled.decoder.takes_clips:  # the frames come from a decoder, which is fed the packets
        inputs["packets"] = inputs.pop("images")
    with dali_internals.fork_safe(Pipeline(size, 1, None, prefetch_queue_depth=1)) as sink:
        sources = (fn.external_source(name=name, no_copy=True) for name in inputs)
        sink.set_outputs(*(source.shape() for source in sources))
    sink.build()
    seconds = []
    for steps in groups:
        start = time.perf_counter()
        plan = compiled.plan(steps)
        plan.inputs["packets"] = [clip.runs[0].records for clip in plan.inputs.get("clips", ())]
        feed(sink, inputs, plan, compiled.packs(num_threads=1))
        _pack_launches(compiled, plan)
        seconds.append((time.perf_counter() - start) / len(plan.sample_rows))
        sink.run()
    dali_internals.shut_down(sink)
    return seconds


def _pack_launches(compiled: CompiledPipeline, plan: BatchParams) -> None:
    for stage in compiled.kernel_stages.values():
        spec = stage.node.input
        shape = len(plan.rows), *spec.smallest, spec.channels
        list(launches_for(stage.programs(plan), shape, stage.form, _NO_MEMORY))


def _executor_seconds(
    compiled: CompiledPipeline, size: int, groups: Sequence[list[Step]]
) -> list[float]:
    """The graph runs on tiny images, with the CPU's form of each operator, on one thread."""
    tiny = with_tiny_images(compiled)
    runner = StageRunner.for_whole(tiny, PipelineSize(size, 1, None))
    seconds = []
    for steps in groups:
        plan = tiny.plan(steps)
        runner.feed(plan)
        start = time.perf_counter()
        runner.run([])
        seconds.append((time.perf_counter() - start) / len(plan.sample_rows))
    runner.close()
    return seconds
