"""The per-sample numbers that DALI's operators and pixel programs both need, made in one place."""

import numpy as np

from dali_pipes.graph.stage import BatchParams
from dali_pipes.ir import Choice, Node, matrices, ops
from dali_pipes.ir.ops import CODES, WARP_ADJUSTMENTS

#: This shift makes a point on the line between two pixels fall where Pillow puts it.
_TIE_BREAK = np.array([[0, 0, 2e-4], [0, 0, 2e-4], [0, 0, 0]])


def branches(node: Node[Choice], batch: BatchParams) -> np.ndarray:
    """The number of the branch that each sample takes."""
    if node.op.pick:
        return node.op.pick(batch.random)
    return np.asarray(batch.random_for(node).weighted(node.op.weights))


def mean_and_std(node: Node[ops.Normalize]) -> np.ndarray:
    """Two rows, in the units of the node's input."""
    op = node.op
    unit = (1 if node.input.is_float else 255) / (255 if op.dtype == "uint8" else 1)
    return (np.array([op.mean or [0], op.std or [1]]) * unit).astype(np.float32)


def warp_matrices(exact: np.ndarray) -> np.ndarray:
    """The matrices as a warp is given them."""
    return (exact + _TIE_BREAK).astype(np.float32)


def are_warps(codes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Which of a policy's adjustments move pixels."""
    return np.asarray((codes >= CODES[WARP_ADJUSTMENTS[0]]) & (values != 0))


def policy_matrices(codes: np.ndarray, values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return warp_matrices(matrices.of_policy(codes, values, sizes))


def mixup_shares(node: Node[ops.MixUp], batch: BatchParams) -> np.ndarray:
    """The share of itself that each image keeps. It is also noted for the labels."""
    shares: np.ndarray = node.op.draw(batch.random_for(node), batch.sizes)
    _note_share(batch, shares)
    return shares


def cutmix_boxes(node: Node[ops.CutMix], batch: BatchParams) -> tuple[np.ndarray, np.ndarray]:
    """The corners and sizes to paste. The share outside them is noted for the labels."""
    corners, sizes = node.op.draw(batch.random_for(node), batch.sizes)
    _note_share(batch, 1 - sizes.prod(1) / batch.sizes.prod(1))
    return corners, sizes


def mixing_partners(batch: BatchParams) -> np.ndarray:
    """Each image is mixed with the one before it, and each frame with that of the clip before."""
    return np.roll(np.arange(len(batch.rows)), batch.clip_length)


def _note_share(batch: BatchParams, shares: np.ndarray) -> None:
    """The whole batch has one share, and takes the same branch of any choice."""
    if batch.active[0]:
        batch.mix_shares.append(float(shares[0]))
