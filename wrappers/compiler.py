"""Compiling a recipe for a data source and a back end. It needs no loader, and starts nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from dali_pipes.errors import OptionError, one_of
from dali_pipes.fields import Raster
from dali_pipes.graph.backends.base import Backend
from dali_pipes.graph.custom import check_keeps_pixels_in_place
from dali_pipes.graph.decoding import ImageDecoder, decoder_for
from dali_pipes.graph.pipeline import CompiledPipeline
from dali_pipes.graph.reading import StoreReading
from dali_pipes.ir import OpGraph, OpType, ops, walk, with_partners, without
from dali_pipes.ir.rasters import graph_for_raster
from dali_pipes.sampling import Clips, Parts, Tiling
from dali_pipes.sampling.clips import ClipOptions
from dali_pipes.store import CHANNELS, DataSource
from dali_pipes.transforms.base import Transform
from dali_pipes.transforms.compat.from_torchvision import translated
from dali_pipes.transforms.fitting import box_format_of, check_targets
from dali_pipes.transforms.lowering import lower
from dali_pipes.transforms.windows import tiling_of
from dali_pipes.video.tracks import need_pyav
from dali_pipes.wrappers.runtime.boxes import BoxStyle
from dali_pipes.wrappers.runtime.soft_labels import targets_to_blend
from dali_pipes.wrappers.runtime.targets import Targets

#: What DALI produces for each type. It has no bfloat16, so torch rounds that from float32.
_GRAPH_TYPES = {
    torch.float32: "float32",
    torch.float16: "float16",
    torch.bfloat16: "float32",
    torch.uint8: "uint8",
}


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

    @property
    def clips(self) -> Clips | None:
        return self.parts if isinstance(self.parts, Clips) else None


@dataclass(frozen=True, eq=False)
class CompiledRecipe:
    """A recipe with the pipeline that runs it."""

    recipe: Recipe
    #: The recipe as operations, before any back end's passes.
    operations: OpGraph
    pipeline: CompiledPipeline
    box_style: BoxStyle

    def has(self, kind: type[ops.Op]) -> bool:
        """Whether the recipe has an operation of this kind."""
        return _first_op(self.operations, kind) is not None

    @property
    def can_mix(self) -> bool:
        """Whether the transforms have a MixUp or a CutMix."""
        return self.has(ops.Mix) or self.has(ops.Blend)

    @property
    def depends_on_batch(self) -> bool:
        """Whether a sample's pixels depend on the others in its batch."""
        is_sized_by_batch = any(node.output.sized_by_batch for node in walk(self.operations.nodes))
        return is_sized_by_batch or self.has(ops.Mix)


def compile_recipe(source: DataSource, recipe: Recipe, backend: Backend) -> CompiledRecipe:
    """Lower the transforms to operations, check them against the targets, and optimize them.

    Raises:
        OptionError: If the recipe does not fit the source or the targets.
    """
    targets = recipe.targets
    channels = _channels(source, recipe)
    decoder = decoder_for(source, channels, backend)
    operations = _lowered(recipe, decoder, channels)
    _check_targets(source, recipe, operations, backend)
    box_style = replace(recipe.boxes, format=box_format_of(operations, recipe.boxes.format))

    graph = operations
    if not recipe.mixing:
        graph = without(without(graph, ops.Mix), ops.Blend)
    rasters = {
        kind.name: _raster_pipeline(
            decoder_for(source, channels, backend, kind), kind, recipe, graph
        )
        for kind in targets.rasters
    }
    masks = targets.masks
    if _first_op(operations, ops.Mosaic):  # the ids of its four images share one map
        masks = [replace(mask, widened=mask.is_regions) for mask in masks]
    pipeline = CompiledPipeline(
        StoreReading(decoder, masks, targets.spatial, _crowd_column(recipe)),
        _optimized(with_partners(graph), decoder),
        recipe.parts,
        recipe.seed,
        rasters,
        mix=_first_op(operations, ops.Mix),
    )
    return CompiledRecipe(recipe, operations, pipeline, box_style)


def native_transforms(
    transforms: object, dtype: torch.dtype, targets: Targets, output_format: str = "TCHW"
) -> list[Transform]:
    """A user's `transforms`, with those of torchvision replaced by their twins."""
    type_name = str(one_of("dtype", dtype, _GRAPH_TYPES)).removeprefix("torch.")
    pads_masks = any(
        mask.fill == targets.ignore_index and not mask.is_regions for mask in targets.masks
    )
    mask_fill = targets.ignore_index if pads_masks else None
    return translated(transforms, type_name, mask_fill, output_format)


def parts_of(
    source: DataSource, transforms: Sequence[Transform], train: bool, clips: ClipOptions
) -> Parts | None:
    """The clips or the tiles that take the place of whole rows, if any do."""
    tiles = tiling_of(transforms)
    if source.images.is_video and tiles:
        raise OptionError(f"Tiles is for images, but {source.title} holds videos.")
    if source.images.form.needs_pyav:
        need_pyav(f"Loading {source.title}")
    if source.images.is_video or clips.given:
        return Clips.of(source, train, clips)
    if tiles:
        return Tiling(source.read_sizes(), *tiles)
    return None


def _channels(source: DataSource, recipe: Recipe) -> int:
    mode = one_of("mode", recipe.mode or source.images.mode, CHANNELS)
    if recipe.mode and source.images.form.is_dense and not recipe.targets.rasters:
        raise OptionError(f"mode is for 8-bit images, but {source.title} holds dense values.")
    return CHANNELS[mode]


def _lowered(recipe: Recipe, decoder: ImageDecoder, channels: int) -> OpGraph:
    gives_bytes = recipe.dtype == torch.uint8
    if decoder.spec.dense and gives_bytes:
        raise OptionError(f"{decoder.source.title} holds dense values, which uint8 cannot hold.")
    stored = replace(
        decoder.spec, white=255 if gives_bytes else 1, has_boxes=bool(recipe.targets.objects)
    )
    output = ops.Normalize(dtype=_GRAPH_TYPES[recipe.dtype], channels_last=recipe.channels_last)
    return lower(recipe.transforms, stored, decoder.sideways, channels, output)


def _check_targets(source: DataSource, recipe: Recipe, graph: OpGraph, backend: Backend) -> None:
    """Refuse a recipe after which some target would no longer fit its image."""
    targets = recipe.targets
    if recipe.boxes != BoxStyle() and not any(kind.has_boxes for kind in targets.kinds):
        raise OptionError(
            "box_format, normalize_boxes, max_objects and keep_crowd need the target 'objects'."
        )
    annotated = [kind for kind in targets.kinds if kind.field.annotated]
    check_targets(graph, annotated, whole_images=recipe.parts is None)
    if targets.spatial:
        for node in walk(graph.nodes):
            check_keeps_pixels_in_place(node, backend.device)
    if mix := _first_op(graph, ops.Mix):
        targets_to_blend(targets.kinds, mix, source, bool(targets.transform))


def _raster_pipeline(
    decoder: ImageDecoder, kind: Raster, recipe: Recipe, image_graph: OpGraph
) -> CompiledPipeline:
    """The pipeline of a further image or a dense field, which repeats the image's geometry."""
    targets = recipe.targets
    graph = graph_for_raster(image_graph, kind, decoder.spec, targets.ignore_index)
    objects = [targets.objects] if targets.objects else []  # some crops are placed by the boxes
    reading = StoreReading(decoder, (), objects, _crowd_column(recipe))
    return CompiledPipeline(reading, _optimized(graph, decoder), None, recipe.seed)


def _crowd_column(recipe: Recipe) -> str | None:
    """The column that marks the objects to leave out, if any are."""
    objects = recipe.targets.objects
    if recipe.boxes.keep_crowd or objects is None or "iscrowd" not in objects.known_keys:
        return None
    return f"{objects.stem}.iscrowd"


def _optimized(graph: OpGraph, decoder: ImageDecoder) -> OpGraph:
    backend = decoder.backend
    return backend.optimize(graph, backend.decodes_regions and decoder.form.is_encoded)


def _first_op(graph: OpGraph, kind: type[OpType]) -> OpType | None:
    return next((node.op for node in walk(graph.nodes) if isinstance(node.op, kind)), None)
