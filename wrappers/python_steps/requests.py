"""Putting together the job that takes a batch through a run of Python steps."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dali_pipes.fields import Tensors
from dali_pipes.graph.stage import BatchParams
from dali_pipes.ir import Node, ops
from dali_pipes.ir.sections import PythonRun
from dali_pipes.wrappers.python_steps.jobs import Call, Job, Sample
from dali_pipes.wrappers.python_steps.live import LiveSource
from dali_pipes.wrappers.python_steps.moved import with_wanted_keys_only
from dali_pipes.wrappers.recipe import Recipe


def job_for(
    recipe: Recipe,
    run: PythonRun,
    batch: BatchParams,
    images: Sequence[Any],
    masks: Mapping[str, Tensors],
) -> tuple[Job, list[int]]:
    """The job, and the indices in the batch of the samples that it holds."""
    targets, source = recipe.targets, recipe.targets.source
    seeds = [_seeds(step, batch) for step in run.steps]
    samples = [Sample(image, [of_step[i] for of_step in seeds]) for i, image in enumerate(images)]
    if run.gives_targets and not run.fetches:
        for sample, values in zip(samples, targets.by_sample(batch, masks), strict=True):
            sample.targets = values
    indices = [
        index
        for index, sample in enumerate(samples)
        if run.gives_targets or any(seed is not None for seed in sample.seeds)
    ]
    spatial = [kind for kind in targets.kinds if kind.is_spatial and kind.field.annotated]
    job = Job(
        [_call_of(step.op) for step in run.steps],
        [samples[index] for index in indices],
        source.layout if isinstance(source, LiveSource) else targets.layout,
        spatial=[with_wanted_keys_only(kind) for kind in spatial],
        to_write=targets.moved_kinds,
        tv_tensors=recipe.tv_tensors,
        is_last=run.is_last,
        is_dense=run.result.dense,
        white=run.result.white,
        opener=source.opener if isinstance(source, LiveSource) else None,
    )
    return job, indices


def _seeds(step: Node[ops.Python], batch: BatchParams) -> list[int | None]:
    """Like every draw, they follow from the seed, the epoch and each sample's position."""
    seeds = batch.random.stream(step.name).integers(0, 2**32).tolist()
    acts = step.op.when(batch.random) if step.op.when else np.ones(len(seeds), bool)
    return [seed if is_active else None for seed, is_active in zip(seeds, acts, strict=True)]


def _call_of(op: ops.Python) -> Call:
    is_joint = isinstance(op, ops.JointPython)
    return Call(id(op.function), op.calling, op.held_as, op.as_float, op.takes_as_is, is_joint)
