"""Checking that a loader's targets still fit the image after its transforms."""

from collections.abc import Sequence

from dali_pipes.errors import OptionError, warn
from dali_pipes.fields import Field, Kind
from dali_pipes.ir import Node, OpGraph, ops, walk
from dali_pipes.transforms.compat.callables import moves_only_the_image


def check_targets(graph: OpGraph, kinds: Sequence[Kind], whole_images: bool) -> None:
    """`whole_images` is False where the samples are clips or tiles."""
    spatial = any(kind.is_spatial for kind in kinds)
    for node in walk(graph.nodes):
        op = node.op
        if isinstance(op, ops.FilterObjects) and not graph.input.has_boxes:
            raise OptionError(
                f"{node.title} needs boxes; ask an annotated store for the target 'objects'."
            )
        if spatial and not op.keeps_targets:
            raise OptionError(
                f"Masks, boxes and points cannot follow {node.title}, as in torchvision, and "
                "neither can any other spatial target; use ColorJitter, RandomPhotometricDistort, "
                "RandomAffine or Mosaic."
            )
        if isinstance(op, ops.Python):
            _check_python(node.title, op, kinds)
        if isinstance(op, ops.Join):
            _check_join(node, kinds, whole_images)
        if isinstance(op, ops.Displace) and any(kind.needs_matrices for kind in kinds):
            raise OptionError(f"No matrix describes {node.title}, as geometry and flow need one.")
        if isinstance(op, ops.Flip) and op.keypoint_order:
            _check_flip_pairs(node.title, op.keypoint_order, kinds)
    for node in walk(graph.nodes[len(graph.trunk) :]):
        moves_targets = spatial and (node.op.moves_pixels or isinstance(node.op, ops.Join))
        if moves_targets or isinstance(node.op, ops.JointPython):
            raise OptionError(f"Views share one target, so {node.title} must come before Views.")


def warn_of_unpaired_flips(graph: OpGraph, kinds: Sequence[Kind]) -> None:
    """A flip that keeps the points' order calls the left eye the right one."""
    most = max((count for kind in kinds for count in _delivered_point_counts(kind)), default=0)
    for node in walk(graph.nodes):
        if most > 1 and isinstance(node.op, ops.Flip) and node.op.keypoint_order is None:
            return warn(
                f"{node.title} mirrors {most} keypoints but keeps their order, which mixes up any "
                "left and right ones. Name those with flip_pairs=, or pass flip_pairs='none' if "
                "there are none."
            )


def box_format_of(graph: OpGraph, given: str | None) -> str | None:
    """The format that the loader's argument, or the last `ConvertBoundingBoxFormat`, asks for."""
    everywhere = [node.op for node in walk(graph.nodes) if isinstance(node.op, ops.BoxFormat)]
    names = [node.op.name for node in graph.nodes if isinstance(node.op, ops.BoxFormat)]
    if len(everywhere) > len(names):
        raise OptionError("ConvertBoundingBoxFormat cannot stand inside a random choice.")
    if names and given not in (None, names[-1]):
        raise OptionError(
            f"box_format={given!r} contradicts ConvertBoundingBoxFormat({names[-1]!r}); drop one."
        )
    return names[-1] if names else given


def _check_python(title: str, op: ops.Python, kinds: Sequence[Kind]) -> None:
    spatial = [kind for kind in kinds if kind.is_spatial]
    if not isinstance(op, ops.JointPython):
        if spatial and moves_only_the_image(op.function):
            raise OptionError(
                f"{title} runs as Python, where it would move the image but not "
                f"{spatial[0].name!r}; use torchvision's v2 transform or ours in its place."
            )
        return
    for kind in spatial:
        if not kind.can_pass_python:
            raise OptionError(
                f"{title} can move masks, boxes and points, but not {kind.name!r}; use native "
                "transforms, or a DataLoader on dp.Dataset(store, transforms=...)."
            )


def _check_flip_pairs(title: str, order: Sequence[int], kinds: Sequence[Kind]) -> None:
    counts = [count for kind in kinds for count in _point_counts(kind.field)]
    if counts and max(counts) < len(order):
        raise OptionError(
            f"{title}'s flip_pairs name {len(order)} keypoints, but the store has {max(counts)}."
        )


def _check_join(node: Node, kinds: Sequence[Kind], whole_images: bool) -> None:
    if not whole_images:
        raise OptionError(f"{node.title} joins whole images, not clips or tiles.")
    blends = isinstance(node.op, ops.Blend)
    for kind in kinds:
        if not kind.can_join(blends):
            carried = "boxes and keypoints, but no masks" if blends else "objects and masks"
            raise OptionError(
                f"{node.title} joins several images, and {kind.name!r} would describe only one of "
                f"them. It carries {carried}."
            )


def _delivered_point_counts(kind: Kind) -> list[int]:
    if not kind.field.keys:
        return _point_counts(kind.field)
    wanted = (field for key, field in kind.field.keys.items() if key in kind.keys)
    return [count for field in wanted for count in _point_counts(field)]


def _point_counts(field: Field) -> list[int]:
    """The number of keypoints in each set of them that the field has."""
    counts = [count for key in field.keys.values() for count in _point_counts(key)]
    if field.kind == "points" and len(field.shape) == 2:
        counts.append(field.shape[0])
    return counts
