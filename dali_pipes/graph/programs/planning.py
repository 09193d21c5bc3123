"""Drawing a batch's pixel programs on the host.

Each operation draws exactly what it draws for DALI's operators, so a checkpoint resumes alike on
either.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dali_pipes.graph import draws
from dali_pipes.graph.backends.kernels import box_blur_weights
from dali_pipes.graph.crop_state import CropState
from dali_pipes.graph.programs.steps import STEP_SIZE, Code, Programs, step_rows, table_of
from dali_pipes.graph.stage import BatchParams
from dali_pipes.ir import Choice, Node, PixelProgram, ops

#: The code for each of `ops.ADJUSTMENTS`. Warps and blurs get theirs later.
_ADJUSTMENT_CODES = np.array([Code.__members__.get(name.upper(), 0) for name in ops.ADJUSTMENTS])
_COLOUR_CODES = [Code[name.upper()] for name in ops.COLOUR_ADJUSTMENTS]
#: A blur skips the weights below this, all of which together move no pixel by a tenth of a level.
_LEAST_WEIGHT = 1e-5


class _Step(NamedTuple):
    """One step of all samples, as `step_rows` makes it."""

    rows: np.ndarray
    on_floats: bool = False
    mixes: bool = False


def plan_programs(program: PixelProgram, batch: BatchParams) -> Programs:
    """It also moves the batch's boxes and points, and notes the shares of mixed labels."""
    steps = _plan_nodes(program.nodes, batch)
    return Programs(
        table_of(len(batch.rows), [step.rows for step in steps]),
        steps_on_levels=sum(not step.on_floats for step in steps),
        mixing_steps=tuple(number for number, step in enumerate(steps) if step.mixes),
        partner_offset=batch.clip_length,
        has_noise=any(map(_reads_noise, program.all_ops)),
    )


def _reads_noise(op: ops.Op) -> bool:
    return isinstance(op, ops.Noise) or (isinstance(op, ops.Erase) and op.fill == "random")


def _plan_nodes(nodes: Sequence[Node[ops.Op]], batch: BatchParams) -> list[_Step]:
    return [step for node in nodes for step in _PLANNERS[type(node.op)](node, batch)]


def _choice(node: Node[Choice], batch: BatchParams) -> list[_Step]:
    """The branches share their steps: each sample's rows come from the branch that it takes."""
    picks = draws.branches(node, batch)
    branches = [
        _plan_nodes(nodes, replace(batch, active=batch.active & (picks == number)))
        for number, nodes in enumerate(node.op.branches)
    ]
    # Where one branch turns to floats all do, and they must do so in the same step.
    on_levels = [[step for step in steps if not step.on_floats] for steps in branches]
    on_floats = [[step for step in steps if step.on_floats] for steps in branches]
    alongside = [*itertools.zip_longest(*on_levels), *itertools.zip_longest(*on_floats)]
    return [_merged(steps, picks) for steps in alongside]


def _merged(steps: Sequence[_Step | None], picks: np.ndarray) -> _Step:
    """`steps` has one for each branch, or None where that branch has ended."""
    present = {branch: step for branch, step in enumerate(steps) if step is not None}
    size = max(step.rows.shape[1] for step in present.values())
    rows = np.zeros((len(picks), size), np.float32)
    for branch, step in present.items():
        np.copyto(rows[:, : step.rows.shape[1]], step.rows, where=(picks == branch)[:, None])
    on_floats = any(step.on_floats for step in present.values())
    return _Step(rows, on_floats, mixes=any(step.mixes for step in present.values()))


def _adjust(node: Node[ops.Adjust], batch: BatchParams) -> list[_Step]:
    op, samples = node.op, len(batch.rows)
    if not op.steps:
        return []
    drawn = op.draw(batch.random_for(node), batch.sizes)
    table = _adjustment_table(node, drawn, batch.sizes)
    chain_length = len(op.steps) // max(op.chains, 1)
    steps = []
    if drawn.weights is not None:
        steps.append(step_rows(samples, Code.BEGIN_BLEND, drawn.weights[:, 0]))
    for number, names in enumerate(op.steps):
        steps.append(table[:, number])
        if "blur" in names:
            blurs = drawn.codes[:, number] == ops.CODES["blur"]
            weights = box_blur_weights(np.where(blurs, drawn.values[:, number], 0))
            for code in (Code.BLUR_ACROSS, Code.BLUR_DOWN):
                steps.append(_blur_rows(blurs * code, weights, mirrors=False))
        chain, remainder = divmod(number + 1, chain_length)
        if drawn.weights is not None and remainder == 0:
            steps.append(step_rows(samples, Code.END_CHAIN, drawn.weights[:, chain]))
    if drawn.weights is not None:
        steps.append(step_rows(samples, Code.END_BLEND))
    return [_Step(rows) for rows in steps]


def _adjustment_table(
    node: Node[ops.Adjust], drawn: ops.Adjustments, sizes: np.ndarray
) -> np.ndarray:
    codes = _ADJUSTMENT_CODES[drawn.codes]
    if node.input.channels == 1:
        codes[np.isin(codes, _COLOUR_CODES)] = Code.IDENTITY
    table = np.zeros((*codes.shape, STEP_SIZE), np.float32)
    table[..., 0] = codes
    table[..., 1] = drawn.values
    if drawn.filters is not None:
        warps = draws.are_warps(drawn.codes, drawn.values).nonzero()
        matrices = draws.policy_matrices(drawn.codes[warps], drawn.values[warps], sizes[warps[0]])
        filters = np.array([Code[f"WARP_{name.upper()}"] for name in node.op.interpolation])
        table[warps] = step_rows(
            len(matrices),
            filters[drawn.filters[warps]],
            matrices[:, :2].reshape(-1, 6),
            _colours(node.op.fill),
        )
    return table


def _blur(node: Node[ops.Blur], batch: BatchParams) -> list[_Step]:
    across, down = node.op.draw(batch.random_for(node), batch.sizes)
    return [
        _Step(_blur_rows(Code.BLUR_ACROSS, across, mirrors=True)),
        _Step(_blur_rows(Code.BLUR_DOWN, down, mirrors=True)),
    ]


def _blur_rows(codes: np.ndarray | Code, weights: np.ndarray, mirrors: bool) -> np.ndarray:
    """The weights are symmetric, and fall towards both ends."""
    outwards = weights[:, weights.shape[1] // 2 :]
    reach = (outwards[:, 1:] > _LEAST_WEIGHT).sum(1)
    return step_rows(len(weights), codes, mirrors, reach, outwards)


def _gray(node: Node[ops.Gray], batch: BatchParams) -> list[_Step]:
    """A program holds a gray image as equal channels, so making it RGB takes no step."""
    if node.input.channels == 1:
        return []
    return [_Step(step_rows(len(batch.rows), Code.GRAY))]


def _geometry(node: Node[ops.Op], batch: BatchParams) -> list[_Step]:
    """All but flips change only the boxes and points."""
    state = CropState(batch)
    state.apply(node, batch.random_for(node))
    if not isinstance(node.op, ops.Flip):
        return []
    rows = step_rows(len(batch.rows), state.flipped.any(1) * Code.FLIP, state.flipped)
    return [_Step(rows, node.input.is_float)]


def _normalize(node: Node[ops.Normalize], batch: BatchParams) -> list[_Step]:
    gives_floats = node.op.dtype != "uint8"
    if not node.op.mean and gives_floats == node.input.is_float:  # it only sets the memory order
        return []
    mean, std = draws.mean_and_std(node)
    rows = step_rows(len(batch.rows), Code.NORMALIZE, _colours(mean), _colours(1 / std))
    return [_Step(rows, on_floats=True)]


def _noise(node: Node[ops.Noise], batch: BatchParams) -> list[_Step]:
    op, spec = node.op, node.input
    starts = op.draw(batch.random_for(node), batch.sizes)
    code, white = (Code.NOISE_ON_FLOATS, 1) if spec.is_float else (Code.NOISE_ON_LEVELS, 255)
    numbers = starts, spec.channels, op.sigma * white, op.mean * white, op.clip
    return [_Step(step_rows(len(starts), code, *numbers), spec.is_float)]


def _erase(node: Node[ops.Erase], batch: BatchParams) -> list[_Step]:
    op, samples = node.op, len(batch.rows)
    steps = []
    for chosen, corners, sizes, fills in op.draw(batch.random_for(node), batch.sizes):
        if op.fill == "random":
            codes = chosen * Code.ERASE_WITH_NOISE
            rows = step_rows(samples, codes, corners, sizes, fills, node.input.channels)
        else:
            colours = _colours(fills if isinstance(op.fill, str) else op.fill)
            rows = step_rows(samples, chosen * Code.ERASE, corners, sizes, colours)
        steps.append(_Step(rows, on_floats=True))
    return steps


def _mixup(node: Node[ops.MixUp], batch: BatchParams) -> list[_Step]:
    shares = draws.mixup_shares(node, batch)
    return [_Step(step_rows(len(shares), Code.MIXUP, shares), on_floats=True, mixes=True)]


def _cutmix(node: Node[ops.CutMix], batch: BatchParams) -> list[_Step]:
    corners, sizes = draws.cutmix_boxes(node, batch)
    rows = step_rows(len(sizes), Code.CUTMIX, corners, sizes)
    return [_Step(rows, node.input.is_float, mixes=True)]


def _colours(values: Sequence[float] | np.ndarray) -> np.ndarray:
    """One colour, or one for each sample, as rows of three. A single channel is repeated."""
    rows = np.atleast_2d(values)
    return np.broadcast_to(rows, (len(rows), 3))


_PLANNERS: dict[type[ops.Op], Callable[[Node[Any], BatchParams], list[_Step]]] = {
    Choice: _choice,
    ops.Adjust: _adjust,
    ops.Blur: _blur,
    ops.Gray: _gray,
    ops.Flip: _geometry,
    ops.Clamp: _geometry,
    ops.TargetStyle: _geometry,
    ops.FilterObjects: _geometry,
    ops.Normalize: _normalize,
    ops.Noise: _noise,
    ops.Erase: _erase,
    ops.MixUp: _mixup,
    ops.CutMix: _cutmix,
}
