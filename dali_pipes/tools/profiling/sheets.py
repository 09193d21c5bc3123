"""A profile's figures as rows of text, for the terminal and for the page."""

from collections.abc import Iterator

from dali_pipes.tools.profiling.figures import Figures, Pace, StageTime, Tuning

STAGES = ("Stage, alone", "ms/batch", "Samples/s", "Share", "")
TRIALS = ("Setting", "Samples/s")


def heading(profile: Figures) -> str:
    return (
        f"{profile.store} on {profile.device}, with batch_size={profile.batch_size}, "
        f"num_threads={profile.num_threads}, prefetch={profile.prefetch}"
    )


def stages(profile: Figures) -> Iterator[tuple[str, ...]]:
    total = sum(stage.ms_per_batch for stage in profile.stages)
    for stage in profile.stages:
        figures = f"{stage.ms_per_batch:,.2f}", f"{stage.samples_per_second:,.0f}"
        yield stage.name, *figures, f"{stage.ms_per_batch / total:.0%}", _note(stage)


def _note(stage: StageTime) -> str:
    if stage.fused and stage.kind == "decoding":
        return f"fused with the crop of {', '.join(stage.fused)}"
    return "fused" if stage.fused else ""


def totals(profile: Figures) -> Iterator[tuple[str, str]]:
    yield from _paced("Loader alone", profile.loader, profile.cpu_cores)
    if profile.training:
        yield from _paced("With the step", profile.training, profile.cpu_cores)
        yield "  waiting", f"{profile.wait_fraction:.1%} of the time"
        yield "Step alone", f"{profile.step_ms:,.2f} ms a batch, {profile.speedup:.2f}× as fast"
    if profile.host_ceiling is not None:
        yield "Host ceiling", f"{profile.host_ceiling:,.0f} samples/s can be fed to a GPU"
    yield "First batch", f"{profile.startup_seconds:.2f} s"
    memory = profile.memory_mb
    used = "{:,.0f} MB, of which the loader added {:,.0f}"
    yield "Host memory", used.format(memory.host, memory.host_loader)
    if memory.gpu is not None:
        yield "GPU memory", used.format(memory.gpu, memory.gpu_loader)


def _paced(name: str, pace: Pace, cores: int) -> Iterator[tuple[str, str]]:
    yield name, f"{pace.samples_per_second:,.0f} samples/s, {pace.ms_per_batch:,.2f} ms a batch"
    yield "  latency", f"p50 {pace.p50_ms:,.2f} ms, p99 {pace.p99_ms:,.2f} ms"
    yield "  CPU", f"{pace.cpu_cores_used:.1f} of {cores} cores busy"


def trials(tuning: Tuning) -> Iterator[tuple[str, str]]:
    for trial in tuning.trials:
        yield f"{trial.setting}={trial.value}", f"{trial.samples_per_second:,.0f}"


def best(tuning: Tuning) -> str:
    return "Best settings: " + ", ".join(f"{key}={value}" for key, value in tuning.best.items())
