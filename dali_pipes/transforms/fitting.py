"""Checking that a loader's targets still fit the image after its transforms."""

from collections.abc import Sequence
from typing import Any

from dali_pipes.errors import OptionError, warn
from dali_pipes.fields import Field, Kind
from dali_pipes.fields.objects import CORNERS
from dali_pipes.ir import Choice, Node, OpGraph, ops, walk
from dali_pipes.transforms.compat.callables import moves_only_the_image


def check_targets(graph: OpGraph, kinds: Sequence[Kind], has_clips: bool) -> None:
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
                "RandAugment, RandomAffine or Mosaic."
            )
        if isinstance(op, ops.Python):
            _check_python(node.title, op, kinds)
        if isinstance(op, ops.Join):
            _check_join(node, kinds, has_clips)
        if isinstance(op, ops.Displace) and any(kind.needs_matrices for kind in kinds):
            raise OptionError(f"No matrix describes {node.title}, as geometry and flow need one.")
        if isinstance(op, ops.Flip) and op.keypoint_order:
            _check_flip_pairs(node.title, op.keypoint_order, kinds)
    for node in walk(graph.nodes[len(graph.trunk) :]):
        moves_pixels = node.op.moves_pixels and not isinstance(node.op, ops.TargetStyle)
        moves_targets = spatial and (moves_pixels or isinstance(node.op, ops.Join))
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


def styles_of(graph: OpGraph, box_format: str | None) -> dict[str, Any]:
    """The settings of `BoxStyle` that transforms give. `box_format` is the loader's argument."""
    for choice in (node for node in graph.nodes if isinstance(node.op, Choice)):
        for node in walk([choice]):
            if isinstance(node.op, ops.TargetStyle):
                raise OptionError(f"{node.title} cannot stand inside a random choice.")
    styles = [node.op for node in graph.nodes if isinstance(node.op, ops.TargetStyle)]
    settings = {style.setting: style.value for style in styles}
    named = settings.get("format", box_format)
    if box_format not in (None, named):
        raise OptionError(
            f"box_format={box_format!r} contradicts ConvertBoundingBoxFormat({named!r}); drop one."
        )
    return settings


def users_of_masks(graph: OpGraph) -> list[str]:
    """The transforms that need the objects' masks."""
    titles = []
    for node in walk(graph.nodes):
        if isinstance(node.op, ops.Paste):
            titles.append("CopyPaste")
        if isinstance(node.op, ops.TargetStyle) and node.op.setting == "refit":
            titles.append(f"{node.title}(from_masks=True)")
    return titles


def check_blends_come_last(nodes: Sequence[Node], has_blended: bool = False) -> bool:
    """Instance masks have one further map for what is blended in. Gives whether that is in use."""
    for node in nodes:
        if isinstance(node.op, Choice):
            outcomes = [check_blends_come_last(branch, has_blended) for branch in node.op.branches]
            has_blended = any(outcomes)
        elif has_blended and isinstance(node.op, ops.Blend | ops.Paste):
            raise OptionError("With instance masks, MixUp can stand once, and after any CopyPaste.")
        has_blended |= isinstance(node.op, ops.Blend)
    return has_blended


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
        if CORNERS in kind.keys and kind.has_boxes and op.calling != "joint":
            raise OptionError(f"{title} cannot move oriented boxes; use native transforms.")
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


def _check_join(node: Node, kinds: Sequence[Kind], has_clips: bool) -> None:
    if has_clips:
        raise OptionError(f"{node.title} joins images, not clips.")
    blends = isinstance(node.op, ops.Blend)
    for kind in kinds:
        if not kind.can_join(blends):
            carried = "objects, but no mask of classes" if blends else "objects and masks"
            raise OptionError(
                f"{node.title} joins several images, and {kind.name!r} would describe only one of "
                f"them. It carries {carried}."
            )


def flip_order_of(kinds: Sequence[Kind]) -> tuple[int, ...] | None:
    """That of the delivered keypoints, as their dataset tells it. It is empty without any."""
    if not any(count > 1 for kind in kinds for count in _delivered_point_counts(kind)):
        return ()
    keys = (field for kind in kinds for key, field in kind.field.keys.items() if key in kind.keys)
    return next((field.flip_order for field in keys if field.flip_order), None)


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
