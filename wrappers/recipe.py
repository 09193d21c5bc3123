"""A loader's recipe, and fitting its targets to its transforms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from dali_pipes.errors import OptionError, warn
from dali_pipes.fields.boxes import ORIENTED_FORMAT
from dali_pipes.fields.objects import CORNERS
from dali_pipes.graph.backends.base import Backend
from dali_pipes.graph.custom import check_keeps_pixels_in_place
from dali_pipes.ir import ImageSpec, OpGraph, ops, walk
from dali_pipes.ir.nodes import first_op
from dali_pipes.sampling import Clips, Parts
from dali_pipes.store import DataSource
from dali_pipes.transforms.base import Transform
from dali_pipes.transforms.fitting import check_blends_come_last, check_targets, users_of_masks
from dali_pipes.transforms.python import name_of
from dali_pipes.wrappers.runtime.boxes import BoxStyle
from dali_pipes.wrappers.runtime.soft_labels import targets_to_blend
from dali_pipes.wrappers.runtime.targets import Targets


@dataclass(frozen=True, eq=False)
class Recipe:
    """What is made of each sample. `Loader` documents the fields with its arguments' names."""

    transforms: Sequence[Transform]
    targets: Targets
    #: None stands for the store's.
    mode: str | None = None
    dtype: torch.dtype = torch.float32
    channels_last: bool = False
    #: As the arguments say it. `CompiledRecipe.box_style` also heeds the transforms.
    boxes: BoxStyle = field(default_factory=BoxStyle)
    #: The clips or tiles, where samples are those.
    parts: Parts | None = None
    seed: int = 0
    #: False once MixUp and CutMix are turned off. Labels stay soft.
    mixing: bool = True
    tv_tensors: bool = False
    #: What Python steps have been seen to give, by the names of their nodes.
    arrivals: Mapping[str, ImageSpec] = field(default_factory=dict)

    @property
    def clips(self) -> Clips | None:
        return self.parts if isinstance(self.parts, Clips) else None


def with_needed_keys(recipe: Recipe, graph: OpGraph) -> Recipe:
    """Its targets also load the keys of the objects that the transforms and the format need."""
    objects, keys = recipe.targets.objects, []
    if titles := users_of_masks(graph):
        if objects is None or "masks" not in objects.field.keys:
            raise OptionError(
                f"{titles[0]} needs instance masks; ask a store that has them for 'objects'."
            )
        keys.append("masks")
    if objects and recipe.boxes.format == ORIENTED_FORMAT:
        if CORNERS not in objects.field.keys and "masks" in objects.field.keys:
            warn(
                f"{recipe.targets.source.title} has no oriented boxes, so 'xywhr' starts from its "
                "upright ones. If its source has them, convert it with overwrite=True."
            )
        keys.append(CORNERS)
    return replace(recipe, targets=recipe.targets.loading(keys)) if keys else recipe


def for_live_targets(recipe: Recipe, graph: OpGraph) -> Recipe:
    """A live dataset's masks and boxes come as it gave them, unless something must change them."""
    targets = recipe.targets
    movers = [
        node
        for node in walk(graph.nodes)
        if isinstance(node.op, ops.Join)
        or (node.op.moves_pixels and not isinstance(node.op, ops.Python))
    ]
    has_built_in = any(kind.name not in targets.source.fields for kind in targets.spatial)
    if not (movers or has_built_in or recipe.tv_tensors or recipe.boxes != BoxStyle()):
        return replace(recipe, targets=targets.unmoved())
    for kind in targets.spatial:
        if kind.name in targets.source.fields and not kind.can_pass_python:
            raise OptionError(
                f"{kind.name!r} of the {targets.source.title} seems to cover its image, but only "
                "masks, boxes and points of a live dataset can move with it. Move it in "
                "__getitem__, or convert the dataset with dp.convert."
            )
    return recipe


def check_recipe(
    source: DataSource, recipe: Recipe, graph: OpGraph, style: BoxStyle, backend: Backend
) -> None:
    """Refuse a recipe after which some target would no longer fit its image."""
    targets = recipe.targets
    if recipe.boxes != BoxStyle() and not any(kind.has_boxes for kind in targets.kinds):
        raise OptionError(
            "box_format, normalize_boxes, max_objects and keep_crowd need the target 'objects'."
        )
    annotated = [kind for kind in targets.kinds if kind.field.annotated]
    check_targets(graph, annotated, has_clips=recipe.clips is not None)
    _check_style(recipe, style)
    if any(mask.is_regions for mask in targets.masks):
        check_blends_come_last(graph.nodes)
    if recipe.clips and (joint := first_op(graph, ops.JointPython)):
        raise OptionError(
            f"{name_of(joint.function)} would get each frame with its clip's target; "
            "use target_transform or batch_transform."
        )
    if targets.spatial:
        for node in walk(graph.nodes):
            check_keeps_pixels_in_place(node, backend.device)
    if mix := first_op(graph, ops.Mix):
        targets_to_blend(targets.kinds, mix, source, bool(targets.transform))


def _check_style(recipe: Recipe, style: BoxStyle) -> None:
    """Refuse a form of the targets that has nothing to act on, or that torchvision's types lack."""
    targets = recipe.targets
    keys = targets.objects.field.keys if targets.objects else {}
    has_keypoints = any(keys[key].kind == "points" for key in targets.keys if key in keys)
    if style.normalizes_keypoints and not has_keypoints:
        raise OptionError("NormalizeKeyPoints needs keypoints; ask for them in target_keys.")
    if style.mask_stride > 1 and not targets.masks:
        raise OptionError("DownscaleMasks needs masks; ask for them in target or target_keys.")
    if recipe.tv_tensors and (style.format == ORIENTED_FORMAT or style.normalizes_keypoints):
        raise OptionError("tv_tensors holds upright boxes and points in pixels; drop one.")
