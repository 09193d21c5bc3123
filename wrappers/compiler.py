"""Compiling a recipe for a data source and a back end. It needs no loader, and starts nothing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from dali_pipes.errors import OptionError, one_of
from dali_pipes.fields import Raster
from dali_pipes.fields.masks import layer_name
from dali_pipes.graph.arrivals import ArrivalDecoder
from dali_pipes.graph.backends.base import Backend
from dali_pipes.graph.decoding import ImageDecoder, MaskDecoder, decoder_for
from dali_pipes.graph.pipeline import CompiledPipeline
from dali_pipes.graph.reading import StoreReading
from dali_pipes.ir import ImageSpec, Node, OpGraph, ops, walk, with_partners, without
from dali_pipes.ir.nodes import first_op
from dali_pipes.ir.rasters import graph_for_raster
from dali_pipes.ir.sections import PythonRun, Section, sections_of
from dali_pipes.ir.surroundings import with_windows
from dali_pipes.sampling import Clips, Parts, Tiling
from dali_pipes.sampling.clips import ClipOptions
from dali_pipes.store import CHANNELS, DataSource
from dali_pipes.store.objects import WINDOW
from dali_pipes.store.unpacked import Unpacked
from dali_pipes.transforms.base import Transform
from dali_pipes.transforms.compat.recipes import translated
from dali_pipes.transforms.fitting import flip_order_of, styles_of
from dali_pipes.transforms.lowering import lower
from dali_pipes.transforms.python import LiveItem
from dali_pipes.transforms.windows import tiles_over, tiling_of
from dali_pipes.video.tracks import need_pyav
from dali_pipes.wrappers.python_steps.live import LiveSource
from dali_pipes.wrappers.recipe import Recipe, check_recipe, for_live_targets, with_needed_keys
from dali_pipes.wrappers.runtime.boxes import BoxStyle
from dali_pipes.wrappers.runtime.targets import Targets

#: Images with so many pixels and tiles are decoded only once.
_LARGE_PIXELS, _LEAST_TILES = 1_000_000, 2
#: What DALI produces for each type. It has no bfloat16, so torch rounds that from float32.
_GRAPH_TYPES = {
    torch.float32: "float32",
    torch.float16: "float16",
    torch.bfloat16: "float32",
    torch.uint8: "uint8",
}


@dataclass(frozen=True, eq=False)
class CompiledRecipe:
    """A recipe with the pipeline that runs it or, if it has Python steps, its last section."""

    recipe: Recipe
    #: The recipe as operations, before any back end's passes.
    operations: OpGraph
    pipeline: CompiledPipeline
    box_style: BoxStyle
    #: The sections before this one, and the Python steps between the last of them and this one.
    earlier: "tuple[CompiledRecipe, ...]" = ()
    runs: tuple[PythonRun, ...] = ()
    #: Whether its images go to Python steps, as `H×W×C` uint8 or float32.
    hands_over: bool = False

    @property
    def sections(self) -> "tuple[CompiledRecipe, ...]":
        return *self.earlier, self

    @property
    def sections_that_run(self) -> "tuple[CompiledRecipe, ...]":
        """A live dataset has no store for the first one to read."""
        return self.sections[1:] if isinstance(self.pipeline.source, LiveSource) else self.sections

    @property
    def name(self) -> str:
        return f"section {len(self.earlier)}"

    @property
    def fetches(self) -> bool:
        """Whether its images are a live dataset's, so that the section before never runs."""
        return any(run.fetches for run in self.runs)

    @property
    def python_steps(self) -> list[Node[ops.Python]]:
        return [step for section in self.sections for run in section.runs for step in run.steps]

    @property
    def functions(self) -> dict[int, Callable[..., Any]]:
        """Those of its Python steps, by their `id`."""
        return {id(step.op.function): step.op.function for step in self.python_steps}

    def dtype_of(self, spec: ImageSpec) -> torch.dtype:
        """The type of an output of its pipeline."""
        if not self.hands_over:
            return self.recipe.dtype
        return torch.float32 if spec.is_float else torch.uint8

    def has(self, kind: type[ops.Op]) -> bool:
        """Whether the recipe has an operation of this kind."""
        return first_op(self.operations, kind) is not None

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
    channels = _channels(source, recipe)
    unpacked = _unpacked(source, recipe)
    decoder = decoder_for(source, channels, backend, None, unpacked)
    operations = _lowered(recipe, decoder, channels)
    box_style = replace(recipe.boxes, **styles_of(operations, recipe.boxes.format))
    recipe = with_needed_keys(recipe, operations)
    if isinstance(source, LiveSource):
        recipe = for_live_targets(recipe, operations)
    check_recipe(source, recipe, operations, box_style, backend)

    graph = operations
    if not recipe.mixing:
        graph = without(without(graph, ops.Mix), ops.Blend)
    *earlier_sections, last = sections_of(graph)
    earlier: tuple[CompiledRecipe, ...] = ()
    for section in earlier_sections:
        decodes = section.graph.input.is_encoded if section.runs else decoder.form.is_encoded
        stored = decoder_for(source, channels, backend.before_python(decodes), None, unpacked)
        pipeline = _pipeline(section, stored, recipe, operations, rasters={})
        handing = replace(recipe, channels_last=True)
        compiled = CompiledRecipe(
            handing, operations, pipeline, box_style, earlier, section.runs, True
        )
        earlier += (compiled,)

    if recipe.arrivals and recipe.targets.rasters:
        # They need the conversion at the end, which finished tensors do without.
        graph = _lowered(replace(recipe, arrivals={}), decoder, channels)
    rasters = {
        kind.name: _raster_pipeline(
            decoder_for(source, channels, backend.without_kernel(), kind, unpacked),
            kind,
            recipe,
            graph,
        )
        for kind in recipe.targets.rasters
    }
    pipeline = _pipeline(last, decoder, recipe, operations, rasters)
    return CompiledRecipe(recipe, operations, pipeline, box_style, earlier, last.runs)


def native_transforms(
    transforms: object, dtype: torch.dtype, targets: Targets, output_format: str = "TCHW"
) -> list[Transform]:
    """A user's `transforms`, with those of torchvision replaced by their twins."""
    pads_masks = any(
        mask.fill == targets.ignore_index and not mask.is_regions for mask in targets.masks
    )
    mask_fill = targets.ignore_index if pads_masks else None
    return translated(transforms, type_name(dtype), mask_fill, output_format)


def type_name(dtype: torch.dtype) -> str:
    """The name of a type that a loader can deliver."""
    return str(one_of("dtype", dtype, _GRAPH_TYPES)).removeprefix("torch.")


def parts_of(
    source: DataSource, transforms: Sequence[Transform], train: bool, clips: ClipOptions
) -> Parts | None:
    """The clips or the tiles that take the place of whole rows, if any do."""
    tiles = tiling_of(transforms)
    if tiles and isinstance(source, LiveSource):
        raise OptionError(f"Tiles needs all sizes ahead; convert the {source.title} first.")
    if source.images.is_video and tiles:
        raise OptionError(f"Tiles is for images, but {source.title} holds videos.")
    if source.images.form.needs_pyav:
        need_pyav(f"Loading {source.title}")
    if source.images.is_video or clips.given:
        return Clips.of(source, train, clips)
    if tiles and WINDOW in source.columns:
        raise OptionError("Tiles covers whole images, but per_object makes samples of their parts.")
    return tiles_over(tiles, source.read_sizes()) if tiles else None


def _unpacked(source: DataSource, recipe: Recipe) -> Unpacked | None:
    """Set where the tiles are cut from images that are much larger."""
    if not isinstance(recipe.parts, Tiling):
        return None
    areas = source.read_sizes().prod(1, dtype=float)
    area_of_a_tiles_image = np.average(areas, weights=areas)
    has_many_tiles = len(recipe.parts) >= _LEAST_TILES * len(source)
    return Unpacked(source) if has_many_tiles and area_of_a_tiles_image >= _LARGE_PIXELS else None


def _channels(source: DataSource, recipe: Recipe) -> int:
    mode = one_of("mode", recipe.mode or source.images.mode, CHANNELS)
    if recipe.mode and source.images.form.is_dense and not recipe.targets.rasters:
        raise OptionError(f"mode is for 8-bit images, but {source.title} holds dense values.")
    return CHANNELS[mode]


def _lowered(recipe: Recipe, decoder: ImageDecoder, channels: int) -> OpGraph:
    source, gives_bytes = decoder.source, recipe.dtype == torch.uint8
    if decoder.spec.dense and gives_bytes:
        raise OptionError(f"{source.title} holds dense values, which uint8 cannot hold.")
    stored = replace(
        decoder.spec,
        white=255 if gives_bytes else 1,
        has_boxes=bool(recipe.targets.objects),
        has_spatial_targets=bool(recipe.targets.spatial),
        flip_order=flip_order_of(recipe.targets.spatial),
    )
    has_windows = WINDOW in source.columns
    if has_windows:
        stored = replace(stored, size=None, smallest=(1, 1))
    transforms = list(recipe.transforms)
    if isinstance(source, LiveSource):
        example = source.form.image
        if transforms:
            example = replace(example, is_finished=False)
        transforms.insert(0, LiveItem(source.fetch, f"{source.title}.__getitem__", example))
    output = ops.Normalize(dtype=_GRAPH_TYPES[recipe.dtype], channels_last=recipe.channels_last)
    graph = lower(transforms, stored, decoder.sideways, channels, output, recipe.arrivals)
    return with_windows(graph) if has_windows else graph


def _pipeline(
    section: Section,
    decoder: ImageDecoder,
    recipe: Recipe,
    whole: OpGraph,
    rasters: Mapping[str, CompiledPipeline],
) -> CompiledPipeline:
    """`decoder` reads the store. `whole` has the operations of all sections."""
    targets, is_live = recipe.targets, isinstance(decoder.source, LiveSource)
    masks = _masks(decoder.source, recipe, whole)
    tiling = recipe.parts if isinstance(recipe.parts, Tiling) else None
    crowd_column = _crowd_column(recipe)
    reading = StoreReading(decoder, masks, targets.spatial, crowd_column, targets.instances, tiling)
    if section.runs:
        decoder = ArrivalDecoder(decoder, section.graph.input, decoder.backend)
        masks = [replace(mask, is_handed_over=True) for mask in masks]
        reading = StoreReading(decoder, masks, (), instances=targets.instances)
    elif is_live:  # there is nothing to read
        reading = StoreReading(decoder, (), ())
    graph = _optimized(with_partners(section.graph), decoder)
    mix = first_op(whole, ops.Mix)
    return CompiledPipeline(reading, graph, recipe.parts, recipe.seed, rasters, mix)


def _masks(source: DataSource, recipe: Recipe, graph: OpGraph) -> list[MaskDecoder]:
    """The maps of ids that pass through the graph."""
    unpacked = _unpacked(source, recipe)
    masks = [
        replace(mask, unpacked=unpacked) if type(mask) is MaskDecoder else mask
        for mask in recipe.targets.masks
    ]
    if first_op(graph, ops.Mosaic) or first_op(graph, ops.Paste):  # several images share one map
        masks = [replace(mask, widened=mask.is_regions) for mask in masks]
    if isinstance(source, LiveSource) or first_op(graph, ops.JointPython):  # which give any ids
        masks = [replace(mask, widened=True) for mask in masks]
    if first_op(graph, ops.Blend):
        masks += [replace(mask, field=layer_name(mask.field, 1), layer=1) for mask in masks]
    return masks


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
