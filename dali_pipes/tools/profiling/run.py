"""`profile`: the order of the measurements."""

from dali_pipes.errors import OptionError, whole_number
from dali_pipes.tools.profiling.ceiling import host_costs
from dali_pipes.tools.profiling.figures import Memory
from dali_pipes.tools.profiling.loops import Loop, TrainingStep
from dali_pipes.tools.profiling.network import time_streaming
from dali_pipes.tools.profiling.report import Profile
from dali_pipes.tools.profiling.stages import time_stages
from dali_pipes.tools.profiling.tuning import tuned
from dali_pipes.tools.profiling.usage import gpu_megabytes, private_megabytes
from dali_pipes.tools.profiling.verdict import judge
from dali_pipes.wrappers.loader import Loader
from dali_pipes.wrappers.python_steps.live import LiveSource
from dali_pipes.wrappers.runtime import devices


def profile(
    loader: Loader,
    step: TrainingStep | None = None,
    *,
    batches: int | None = None,
    tune: bool = False,
) -> Profile:
    """Measure where a loader's time goes. Its position and its `stats` stay as they are.

    Args:
        loader: The loader, of which a copy runs.
        step: A function of one `(images, targets)` batch, such as a training step. It is really
            called, so a model that it updates is trained a little.
        batches: How many to time; by default 30, and more where they are tiny.
        tune: Also try thread counts, prefetch depths and the hardware decoder's share.

    Examples:
        >>> report = dp.profile(loader, lambda batch: model(batch[0]).sum().backward())
        >>> print(report)
    """
    _check(loader, step)
    batches = None if batches is None else whole_number("batches", batches)
    host, gpu = private_megabytes(), gpu_megabytes(loader.device)
    with Loop(loader, batches) as loop:
        stages = []
        if loop.config.streams:  # first of all, before the loader has filled the cache
            pipeline = loop.loader.compiled_recipe.pipeline
            stages += time_streaming(loop.config, pipeline, loop.timeline, loop.next_epoch())
        startup = loop.start()
        alone = loop.alone()
        config, compiled = loop.config, loop.loader.compiled_recipe
        host_now, gpu_now = private_megabytes(), gpu_megabytes(loader.device)
        gpu_rise = None if gpu is None or gpu_now is None else max(gpu_now - gpu, 0)
        training = step_ms = speedup = None
        if step:
            training, step_ms = loop.training(step), loop.replayed(step)
            # A perfect loader would at least save the waiting, even if noise slowed the replay.
            step_ms = min(step_ms, training.ms_per_batch * (1 - training.wait_fraction))
            speedup = training.ms_per_batch / step_ms
        stages += time_stages(config, compiled, loop.timeline, loop.unread(), loop.count)
        ceiling = None
        if not compiled.runs:
            ceiling = host_costs(config, loop.unread(), min(loop.count, 15)).ceiling
    return Profile(
        store=config.source.title
        if isinstance(config.source, LiveSource)
        else loader.store.readers[0].title,
        device=str(config.hardware.device),
        batch_size=config.batching.batch_size,
        num_threads=config.hardware.threads,
        prefetch=config.hardware.prefetch,
        cpu_cores=devices.own_cores(),
        startup_seconds=startup,
        loader=alone,
        training=training,
        wait_fraction=training.wait_fraction if training else None,
        step_ms=step_ms,
        speedup=speedup,
        stages=stages,
        host_ceiling=ceiling,
        memory_mb=Memory(host_now, max(host_now - host, 0), gpu_now, gpu_rise),
        verdict=judge(config, compiled.sections[0].pipeline, stages, training, speedup),
        tuning=tuned(loader, step, batches) if tune else None,
        events=loop.timeline.events,
        timed_from=loop.timed_from,
    )


def _check(loader: object, step: object) -> None:
    if not isinstance(loader, Loader):
        raise OptionError(f"profile needs a dali_pipes.Loader, not a {type(loader).__name__}.")
    if step is not None and not callable(step):
        raise OptionError(f"step is {step!r:.80}; use a function of one batch.")
    iter(loader)  # which refuses a closed loader
    if not len(loader):
        raise OptionError(f"{loader!r} has no batch to profile; check indices and drop_last.")
