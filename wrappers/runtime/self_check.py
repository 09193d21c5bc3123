"""Comparing a GPU's first batch with what the CPU makes of it.

The kernel must match closely, since the CPU can be given the very same pixels. Decoders and
filters may differ a little, and a recipe can magnify that, so whole samples are compared coarsely.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import adaptive_avg_pool2d

from dali_pipes.errors import warn
from dali_pipes.fields.base import Tensors
from dali_pipes.graph.dali_internals import DaliBatch
from dali_pipes.graph.pipeline import CompiledPipeline
from dali_pipes.graph.stage import BatchParams
from dali_pipes.graph.stage_runner import StageRunner, interpreted
from dali_pipes.ir import ops
from dali_pipes.sampling import Step
from dali_pipes.wrappers.compiler import CompiledRecipe
from dali_pipes.wrappers.config import Config, compile_config
from dali_pipes.wrappers.runtime.pixels import Pixels, pixels_from, tensors_of
from dali_pipes.wrappers.runtime.sizing import pipeline_size
from dali_pipes.wrappers.runtime.video import clip_decoder

#: Of a sample's values, two and this share more may be further than these levels of 255 from the
#: CPU's program. Those are roundings that fell the other way, and that a later step magnified.
_KERNEL_SHARE, _KERNEL_LEVELS = 0.001, 2
#: How many images are compared from the store on, and the fewest clips.
_IMAGES, _CLIPS = 16, 4
#: Their differences are averaged within a grid of this side, where rounding and colour edges
#: cancel. The mean over its cells must stay below these levels.
_GRID, _LEVELS = 4, 5
#: The share of a mask that may differ, since the nearest filter may break ties the other way.
_MASK_SHARE = 0.1


class _Gap(NamedTuple):
    """How far one image lies from the CPU's, as a multiple of what is allowed."""

    excess: float
    description: str


def check_first_batch(
    config: Config,
    compiled: CompiledRecipe,
    step: Step,
    params: BatchParams,
    outputs: Sequence[DaliBatch],
    pixels: Pixels,
) -> None:
    """Raise if `pixels`, made from DALI's `outputs`, are wrong. They start with the step's."""
    for view in compiled.pipeline.kernel_stages:
        threads = config.hardware.threads
        _check_kernel(compiled, view, params, outputs[view], pixels.views[view], threads)
    _check_samples(config, compiled, step, params, pixels)


def _check_kernel(
    compiled: CompiledRecipe,
    view: int,
    params: BatchParams,
    output: DaliBatch,
    results: Tensors,
    threads: int,
) -> None:
    """On all samples, so that every kind of step in the batch is covered."""
    pipeline, recipe = compiled.pipeline, compiled.recipe
    stage = pipeline.kernel_stages[view]
    images = tensors_of(output, stage.node.input, pipeline.packed)
    assert isinstance(images, torch.Tensor) and isinstance(results, torch.Tensor)
    references = torch.from_numpy(interpreted(stage, images.cpu().numpy(), params, threads))
    if recipe.channels_last:
        references = references.movedim(-1, -3)
    if recipe.dtype == torch.uint8:  # the CPU's programs leave rounding their floats to DALI
        references = references.clamp(0, 255)
    levels = _levels_per_unit(compiled, pipeline, view)
    allowed = 2 + _KERNEL_SHARE * references[0].numel()
    for row, result, reference in zip(params.rows, results.cpu(), references, strict=True):
        gaps = ((result.float() - reference) * levels).abs()
        if (~(gaps <= _KERNEL_LEVELS)).sum() > allowed:  # written so that NaN counts
            raise RuntimeError(
                f"the kernel's result for {pipeline.source.filename(row)} is up to "
                f"{gaps.max():.0f} levels of 255 from the CPU's"
            )


def _check_samples(
    config: Config, compiled: CompiledRecipe, step: Step, params: BatchParams, pixels: Pixels
) -> None:
    """On samples from all over the batch, as a GPU shares it out among several decoders."""
    count, frames = len(step.rows), params.clip_length
    chosen = np.unique(np.linspace(0, count - 1, max(_IMAGES // frames, _CLIPS)).astype(np.int64))
    # Samples that are mixed, or sized alike, can only be made together with their whole batch.
    arrived = params.from_python.arrived
    computed = np.arange(count) if compiled.depends_on_batch or arrived else chosen
    part = step._replace(rows=step.rows[computed], positions=step.positions[computed])
    try:
        reference, repeated = _on_the_cpu(
            config, len(compiled.earlier), arrived or part, np.searchsorted(computed, chosen)
        )
    except Exception as error:  # a Custom transform may use an operator that only a GPU has
        warn(f"The GPU's first batch is unchecked, as the CPU cannot make it: {error!s:.300}")
        return
    fault = _worst_fault(compiled, _selected(pixels, chosen, frames), reference)
    if fault is None:
        return
    if repeated and not _are_equal(repeated.views, reference.views):
        warn("The GPU's first batch is unchecked, as a Custom transform differs from run to run.")
        return
    image, description = fault
    name = config.source.filename(params.sample_rows[chosen[image // frames]])
    raise RuntimeError(f"{name} differs from the CPU's result: {description}")


def _on_the_cpu(
    config: Config, section: int, start: Step | BatchParams, wanted: np.ndarray
) -> tuple[Pixels, Pixels | None]:
    """The wanted samples of a step, or of a batch that has come from Python steps.

    With a Custom transform they are made a second time too.
    """
    cpu = torch.device("cpu")
    config = config.with_hardware(device=cpu, gpu_path="cpu")
    config = config.with_batching(batch_size=len(start.rows))
    compiled = compile_config(config).sections[section]
    pipeline = compiled.pipeline
    params = pipeline.plan_stages(pipeline.begin([start]) if isinstance(start, Step) else start)
    with ExitStack() as resources:
        if clips := clip_decoder(config, pipeline, resources):
            params.inputs["images"] = clips.start(params.inputs.pop("clips"))()
        runner = StageRunner.for_whole(pipeline, pipeline_size(config, pipeline))
        resources.callback(runner.close)

        def run() -> Pixels:
            runner.feed(params)
            pixels = pixels_from(compiled, cpu, params, runner.run([]), nullcontext)
            return _selected(pixels, wanted, params.clip_length)

        first = run()
        return first, (run() if compiled.has(ops.Custom) else None)


def _selected(pixels: Pixels, samples: np.ndarray, frames: int) -> Pixels:
    """Copies of some samples' images or frames, as floats on the CPU."""
    rows = (samples[:, None] * frames + np.arange(frames)).ravel().tolist()

    def pick(images: Tensors) -> list[torch.Tensor]:
        return [images[row].to("cpu", torch.float32, copy=True) for row in rows]

    return Pixels(
        tuple(pick(view) for view in pixels.views),
        {name: pick(masks) for name, masks in pixels.masks.items()},
        {name: pick(images) for name, images in pixels.rasters.items()},
    )


def _are_equal(views: Sequence[Tensors], others: Sequence[Tensors]) -> bool:
    for view, other in zip(views, others, strict=True):
        if not all(map(torch.equal, view, other)):
            return False
    return True


def _worst_fault(compiled: CompiledRecipe, ours: Pixels, theirs: Pixels) -> tuple[int, str] | None:
    """The image that differs most, and how, in the first output that is too far off."""
    for gaps in _gaps_by_output(compiled, ours, theirs):
        excesses = np.array([gap.excess for gap in gaps])
        is_wrong = bool(excesses.max() > 1)
        if compiled.has(ops.Adjust):
            # Equalizing or solarizing can turn one level into thirty, so a few outliers prove
            # nothing. Most samples must be off, or over a quarter far off, or one beyond measure.
            is_wrong = (excesses > 1).mean() > 0.5 or (excesses > 3).mean() > 0.25
        if is_wrong or excesses.max() == math.inf:
            worst = int(excesses.argmax())
            return worst, gaps[worst].description
    return None


def _gaps_by_output(compiled: CompiledRecipe, ours: Pixels, theirs: Pixels) -> Iterator[list[_Gap]]:
    for view, images in enumerate(ours.views):
        yield _image_gaps(compiled, compiled.pipeline, view, images, theirs.views[view])
    for name, raster in compiled.pipeline.rasters.items():
        yield _image_gaps(compiled, raster, 0, ours.rasters[name], theirs.rasters[name])
    for name, masks in ours.masks.items():
        yield [_mask_gap(*pair) for pair in zip(masks, theirs.masks[name], strict=True)]


def _image_gaps(
    compiled: CompiledRecipe,
    pipeline: CompiledPipeline,
    view: int,
    images: Tensors,
    references: Tensors,
) -> list[_Gap]:
    gaps, levels = [], _levels_per_unit(compiled, pipeline, view)
    for image, reference in zip(images, references, strict=True):
        if image.shape != reference.shape:
            gaps.append(_wrong_shape(image, reference))
            continue
        if pipeline.graph.input.dense:  # which have units of their own, and NaN for padding
            image, reference = image.nan_to_num(0, 0, 0), reference.nan_to_num(0, 0, 0)
            levels = 255 / reference.abs().max().clamp(min=1e-6)
        cells = adaptive_avg_pool2d((image - reference) * levels, _GRID)
        gap = cells.abs().mean().nan_to_num(math.inf, math.inf).item()
        gaps.append(_Gap(gap / _LEVELS, f"its pixels are {gap:.0f} levels of 255 apart"))
    return gaps


def _levels_per_unit(
    compiled: CompiledRecipe, pipeline: CompiledPipeline, view: int
) -> torch.Tensor:
    """For each channel, how many levels of 255 one unit of a delivered image is."""
    _, std = pipeline.normalization(view)
    white = 255 if compiled.dtype_of(pipeline.graph.outputs[view]) == torch.uint8 else 1
    return torch.from_numpy(std * 255 / white).float()


def _mask_gap(mask: torch.Tensor, reference: torch.Tensor) -> _Gap:
    if mask.shape != reference.shape:
        return _wrong_shape(mask, reference)
    share = (mask != reference).float().mean().item()
    return _Gap(share / _MASK_SHARE, f"{share:.0%} of its mask has other ids")


def _wrong_shape(ours: torch.Tensor, theirs: torch.Tensor) -> _Gap:
    return _Gap(math.inf, f"it has the shape {tuple(ours.shape)}, not {tuple(theirs.shape)}")
