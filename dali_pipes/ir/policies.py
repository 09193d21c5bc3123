"""Taking a policy's warps out of it, so that masks, boxes and points can follow them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from dali_pipes.ir import matrices, ops
from dali_pipes.ir.nodes import Choice, Node
from dali_pipes.sampling import BatchRng

#: From all of each sample's numbers and its size, one step of the policy.
_DrawStep = Callable[[BatchRng, np.ndarray], ops.Adjustments]
_FIRST_WARP = ops.CODES[ops.WARP_ADJUSTMENTS[0]]


def unfolded(node: Node[ops.Op]) -> Iterator[Node[ops.Op]]:
    """For each step, a change of colour and a choice among warps, with the whole's draws."""
    op = node.op
    assert isinstance(op, ops.Adjust)
    for step, names in enumerate(op.steps):
        draw = partial(_draw_step, op, node.name, step)
        colours = tuple(name for name in names if name not in ops.WARP_ADJUSTMENTS)
        adjust = ops.Adjust(partial(_colours, draw), [colours], draws_from="sample")
        yield replace(node, op=adjust, name=f"{node.name}.{step}.colour")
        if len(colours) == len(names):
            continue
        branches: list[tuple[Node[ops.Op], ...]] = [()]
        for name in op.interpolation:
            warp = ops.Warp(partial(_matrices, draw), name, op.fill, draws_from="sample")
            branches.append((replace(node, op=warp, name=f"{node.name}.{step}.{len(branches)}"),))
        choice = Choice(tuple(branches), (1,) * len(branches), partial(_branch, draw))
        yield replace(node, op=choice, name=f"{node.name}.{step}.warp")


def _draw_step(
    op: ops.Adjust, name: str, step: int, random: BatchRng, sizes: np.ndarray
) -> ops.Adjustments:
    codes, values, filters, _ = op.draw(random.stream(name), sizes)
    return ops.Adjustments(
        codes[:, step], values[:, step], None if filters is None else filters[:, step]
    )


def _colours(draw: _DrawStep, random: BatchRng, sizes: np.ndarray) -> ops.Adjustments:
    codes, values, _, _ = draw(random, sizes)
    return ops.Adjustments(np.where(codes < _FIRST_WARP, codes, 0)[:, None], values[:, None])


def _matrices(
    draw: _DrawStep, random: BatchRng, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    codes, values, _, _ = draw(random, sizes)
    return matrices.of_policy(codes, values, sizes), sizes


def _branch(draw: _DrawStep, random: BatchRng) -> np.ndarray:
    """0 for no warp, and otherwise the number of its filter. Neither depends on the size."""
    codes, _, filters, _ = draw(random, np.ones((len(random), 2), np.int64))
    assert filters is not None
    return np.where(codes < _FIRST_WARP, 0, filters + 1)
