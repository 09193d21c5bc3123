"""From the figures to the bottleneck, and to what may be done about it."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from dali_pipes.graph.decoding import ImageDecoder
from dali_pipes.graph.pipeline import CompiledPipeline
from dali_pipes.ir import FusedGeometry, Joined, Node, ops
from dali_pipes.sampling import ShuffleSchedule
from dali_pipes.store import forms
from dali_pipes.tools.profiling.figures import Pace, StageTime, Verdict
from dali_pipes.wrappers.config import Config, Hardware
from dali_pipes.wrappers.runtime import devices

#: Below this share of waiting the model sets the pace; above this speed-up it is still slowed.
_WAITING, _SLOWED = 0.05, 1.15


def judge(
    config: Config,
    pipeline: CompiledPipeline,
    stages: Sequence[StageTime],
    training: Pace | None,
    speedup: float | None,
) -> Verdict:
    work = sum(stage.ms_per_batch for stage in stages)
    if training and speedup and training.wait_fraction < _WAITING:
        summary = (
            f"The model is the bottleneck: training waits for data {training.wait_fraction:.1%} "
            "of the time."
        )
        advice = ["A faster loader would gain little; speed up the step itself."]
        # A loss far beyond the loader's own work has another cause, such as a busy machine.
        if speedup > _SLOWED and training.ms_per_batch * (1 - 1 / speedup) < 4 * work:
            advice = [
                f"The step runs {speedup:.2f}× as fast with the loader stopped, so the two compete "
                "for cores or for the GPU. Try a lower num_threads.",
                *_smaller_store(pipeline),
            ]
        return Verdict("model", "model", summary, advice)

    slowest = max(stages, key=lambda stage: stage.ms_per_batch)
    share = slowest.ms_per_batch / work
    name, kind, advice = slowest.name, slowest.kind, list(_advice(config, pipeline, slowest))
    planner = max(stages, key=lambda stage: stage.host_ms)
    if kind == "preparation" and planner.host_ms > slowest.ms_per_batch / 2:
        name, kind = planner.name, planner.kind
        cause = (
            f"{name} spends its time drawing parameters on the host. In a Custom transform, "
            "compute draw() for the whole batch with NumPy."
        )
        if config.streams and kind == "decoding":
            cause = f"{name} are not read ahead. Open the store without stream=True."
        advice.insert(0, cause)
    summary = f"The slowest stage is {name}, with {share:.0%} of the loader's work."
    if training and speedup:
        summary = (
            f"Training waits for data {training.wait_fraction:.0%} of the time, and a perfect "
            f"loader would make it {speedup:.2f}× as fast. {summary}"
        )
    return Verdict(name, kind, summary, advice)


def _advice(config: Config, pipeline: CompiledPipeline, stage: StageTime) -> Iterator[str]:
    if stage.kind == "network":
        yield from _fewer_requests(config)
        yield from _smaller_store(pipeline)
    elif stage.kind == "cache":
        yield "Set DALI_PIPES_CACHE to a folder on a local SSD."
        yield from _smaller_store(pipeline)
    elif stage.kind == "batch_transform":
        yield (
            "batch_transform runs on one thread. Make it work on the whole batch at once, or "
            "store its result with with_columns, as for tokens."
        )
    elif stage.kind == "python":
        yield (
            f"{stage.name} runs as Python, on {config.hardware.workers} workers. Use a native "
            "transform in its place, put it after the crop or resize, or raise num_workers."
        )
    elif stage.kind == "reading":
        yield "Copy the store to a local SSD, or give the page cache enough memory to hold it."
        yield from _smaller_store(pipeline)
        yield "If reads are slow only now and then, raise prefetch."
    elif stage.kind == "preparation":
        yield "Use larger batches: preparation runs on one thread, at a fixed cost a batch."
    elif stage.kind == "hand-over":
        yield from _cheaper_handover(config)
    else:
        yield from _cheaper_graph(config.hardware, pipeline, stage)


def _fewer_requests(config: Config) -> Iterator[str]:
    schedule = config.schedule
    shuffles_blocks = isinstance(schedule, ShuffleSchedule) and schedule.blocks
    if config.batching.train and not shuffles_blocks:
        yield "Use shuffle='blocks': a full shuffle or a sampler may need a request a sample."
    if any(stream.room < stream.size for stream in config.streams):
        yield "Raise cache_limit: later epochs fetch nothing once the cache holds the whole store."
    else:
        yield "The cache can hold the whole store, so only the first epoch needs the network."
    yield "Keep the store in the same region as the machine."


def _cheaper_handover(config: Config) -> Iterator[str]:
    if config.recipe.targets.transform:
        yield "target_transform runs in Python for each sample; apply it to the batch instead."
    if config.recipe.dtype == torch.bfloat16:
        yield "bfloat16 is rounded from float32 here; float16 comes from DALI directly."
    if config.delivery.channels_first:
        yield "output_format='CTHW' copies each clip; with channels_last=True it does not."
    yield "Ask only for the targets and target_keys that the step uses."


def _cheaper_graph(
    hardware: Hardware, pipeline: CompiledPipeline, stage: StageTime
) -> Iterator[str]:
    named = [node for node in pipeline.graph.nodes if node.transforms[0] in stage.name]
    usual = FusedGeometry | Joined | ops.Normalize | ops.Transpose
    if any(not isinstance(node.op, usual) for node in named):
        yield f"Put {stage.name} after any crop or resize, or apply it to fewer samples."
    elif stage.kind == "decoding" or any(map(_resizes, named)):
        yield from _smaller_store(pipeline)
    if stage.kind == "decoding":
        yield from _cheaper_decoding(hardware, pipeline.decoder)
    cores = devices.own_cores()
    if hardware.threads < cores:
        yield f"Use more threads: num_threads is {hardware.threads}, and {cores} cores are at hand."
    elif not hardware.on_gpu:
        yield "All cores have a thread. Use more cores, or a GPU."
    else:
        yield "Larger batches keep a GPU busier."


def _cheaper_decoding(hardware: Hardware, decoder: ImageDecoder) -> Iterator[str]:
    if not decoder.takes_clips:
        if hardware.on_gpu:
            yield "Tune hw_decoder_load, the hardware decoder's share: profile with tune."
        return
    if hardware.on_gpu and hardware.video_decoder == "cpu":
        yield "video_decoder='cpu' leaves the GPU's video decoder idle; try 'auto'."
    if isinstance(decoder.form, forms.PacketVideo):
        yield (
            "Each clip is decoded from the key frame before it. If those are far apart, convert "
            "with codec='h264', which puts one every 16 frames."
        )
    yield "Convert with codec='jpeg', which decodes only a clip's own frames and takes more space."


def _smaller_store(pipeline: CompiledPipeline) -> Iterator[str]:
    """Advise `short_side` where the recipe shrinks the images a good deal anyway."""
    sizes = [node.output.size for node in pipeline.graph.nodes if _resizes(node)]
    if not sizes or None in sizes:
        return
    enough = math.ceil(max(max(size) for size in sizes if size) * 8 / 7)  # 256 for 224
    rows = np.linspace(0, len(pipeline.source) - 1, 1000).astype(np.int64)
    usual = int(np.median(pipeline.source.read_sizes(rows).min(1)))
    if usual > 1.25 * enough:
        keeps_packets = isinstance(pipeline.decoder.form, forms.PacketVideo)
        codec = "codec='h264' and " if keeps_packets else ""
        yield (
            f"Convert with {codec}short_side={enough}: the images' short side is typically {usual} "
            "pixels. Small random crops then lose some detail."
        )


def _resizes(node: Node[ops.Op]) -> bool:
    return isinstance(node.op, FusedGeometry) and bool(node.op.find(ops.Resize))
