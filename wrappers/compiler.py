"""Compiling a recipe for a data source and a back end. It needs no loader, and starts nothing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from dali_pipes.errors import OptionError, one_of
from dali_pipes.fields import Raster
from dali_pipes.graph.arrivals import ArrivalDecoder
from dali_pipes.graph.backends.base import Backend
from dali_pipes.graph.custom import check_keeps_pixels_in_place
from dali_pipes.graph.decoding import ImageDecoder, decoder_for
from dali_pipes.graph.pipeline import CompiledPipeline
from dali_pipes.graph.reading import StoreReading
from dali_pipes.ir import ImageSpec, Node, OpGraph, OpType, ops, walk, with_partners, without
from dali_pipes.ir.rasters import graph_for_raster
from dali_pipes.ir.sections import PythonRun, Section, sections_of
from dali_pipes.sampling import Clips, Parts, Tiling
from dali_pipes.sampling.clips import ClipOptions
from dali_pipes.store import CHANNELS, DataSource
from dali_pipes.transforms.base import Transform
from dali_pipes.transforms.compat.recipes import translated
from dali_pipes.transforms.fitting import box_format_of, check_targets
from dali_pipes.transforms.lowering import lower
from dali_pipes.transforms.python import LiveItem, name_of
from dali_pipes.transforms.windows import tiling_of
from dali_pipes.video.tracks import need_pyav
from dali_pipes.wrappers.python_steps.live import LiveSource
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
    tv_tensors: bool = False
    #: What Python steps have been seen to give, by the names of their nodes.
    arrivals: Mapping[str, ImageSpec] = field(default_factory=dict)

    @property
    def clips(self) -> Clips | None:
        return self.parts if isinstance(self.parts, Clips) else None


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
    channels = _channels(source, recipe)
    decoder = decoder_for(source, channels, backend)
    operations = _lowered(recipe, decoder, channels)
    if isinstance(source, LiveSource):
        recipe = _for_live_targets(recipe, operations)
    _check_targets(source, recipe, operations, backend)
    box_style = replace(recipe.boxes, format=box_format_of(operations, recipe.boxes.format))

    graph = operations
    if not recipe.mixing:
        graph = without(without(graph, ops.Mix), ops.Blend)
    *earlier_sections, last = sections_of(graph)
    earlier: tuple[CompiledRecipe, ...] = ()
    for section in earlier_sections:
        decodes = section.graph.input.is_encoded if section.runs else decoder.form.is_encoded
        stored = decoder_for(source, channels, backend.before_python(decodes))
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
            decoder_for(source, channels, backend, kind), kind, recipe, graph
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
    if tiles:
        return Tiling(source.read_sizes(), *tiles)
    return None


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
    )
    transforms = list(recipe.transforms)
    if isinstance(source, LiveSource):
        example = source.form.image
        if transforms:
            example = replace(example, is_finished=False)
        transforms.insert(0, LiveItem(source.fetch, f"{source.title}.__getitem__", example))
    output = ops.Normalize(dtype=_GRAPH_TYPES[recipe.dtype], channels_last=recipe.channels_last)
    return lower(transforms, stored, decoder.sideways, channels, output, recipe.arrivals)


def _check_targets(source: DataSource, recipe: Recipe, graph: OpGraph, backend: Backend) -> None:
    """Refuse a recipe after which some target would no longer fit its image."""
    targets = recipe.targets
    if recipe.boxes != BoxStyle() and not any(kind.has_boxes for kind in targets.kinds):
        raise OptionError(
            "box_format, normalize_boxes, max_objects and keep_crowd need the target 'objects'."
        )
    annotated = [kind for kind in targets.kinds if kind.field.annotated]
    check_targets(graph, annotated, whole_images=recipe.parts is None)
    if recipe.clips and (joint := _first_op(graph, ops.JointPython)):
        raise OptionError(
            f"{name_of(joint.function)} would get each frame with its clip's target; "
            "use target_transform or batch_transform."
        )
    if targets.spatial:
        for node in walk(graph.nodes):
            check_keeps_pixels_in_place(node, backend.device)
    if mix := _first_op(graph, ops.Mix):
        targets_to_blend(targets.kinds, mix, source, bool(targets.transform))


def _for_live_targets(recipe: Recipe, graph: OpGraph) -> Recipe:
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


def _pipeline(
    section: Section,
    decoder: ImageDecoder,
    recipe: Recipe,
    whole: OpGraph,
    rasters: Mapping[str, CompiledPipeline],
) -> CompiledPipeline:
    """`decoder` reads the store. `whole` has the operations of all sections."""
    targets, is_live = recipe.targets, isinstance(decoder.source, LiveSource)
    masks = targets.masks
    if _first_op(whole, ops.Mosaic):  # the ids of its four images share one map
        masks = [replace(mask, widened=mask.is_regions) for mask in masks]
    if is_live or _first_op(whole, ops.JointPython):  # which may give any ids
        masks = [replace(mask, widened=True) for mask in masks]

    reading = StoreReading(decoder, masks, targets.spatial, _crowd_column(recipe))
    if section.runs:
        decoder = ArrivalDecoder(decoder, section.graph.input, decoder.backend)
        masks = [replace(mask, is_handed_over=True) for mask in masks]
        reading = StoreReading(decoder, masks, ())
    elif is_live:  # there is nothing to read
        reading = StoreReading(decoder, (), ())
    graph = _optimized(with_partners(section.graph), decoder)
    mix = _first_op(whole, ops.Mix)
    return CompiledPipeline(reading, graph, recipe.parts, recipe.seed, rasters, mix)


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
