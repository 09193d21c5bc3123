"""The targets that a loader was asked for."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from types import ModuleType
from typing import Any

import torch
from torch.utils.data import default_collate

from dali_pipes.errors import OptionError, listing, whole_number
from dali_pipes.fields import Kind, Objects, Raster, Size
from dali_pipes.fields.base import SampleObjects, Target, Tensors
from dali_pipes.fields.derived import OBJECTS
from dali_pipes.fields.instances import InstanceMasks
from dali_pipes.graph.decoding import MaskDecoder, OnesDecoder
from dali_pipes.graph.stage import BatchParams, FromPython
from dali_pipes.ir.ops import Mix
from dali_pipes.store import DataSource, kind_in
from dali_pipes.wrappers.python_steps.collating import collated
from dali_pipes.wrappers.python_steps.layout import TargetLayout
from dali_pipes.wrappers.python_steps.live import LiveSource
from dali_pipes.wrappers.python_steps.moved import with_wanted_keys_only
from dali_pipes.wrappers.runtime.boxes import BoxStyle
from dali_pipes.wrappers.runtime.soft_labels import softened, targets_to_blend
from dali_pipes.wrappers.runtime.target_reader import TargetReader
from dali_pipes.wrappers.runtime.transfer import map_tensors


class Targets:
    """The fields that `target` names. A batch has one value for one name, and else a tuple."""

    def __init__(
        self,
        source: DataSource,
        target: str | Sequence[str] | None,
        target_keys: Sequence[str] | Mapping[str, str] | None,
        transform: Callable[[Any], Any] | None,
        ignore_index: int = 255,
    ) -> None:
        self.source, self.transform = source, transform
        if target is None:
            default = source.default_target
            target = default[0] if len(default) == 1 else default
        self._single = not isinstance(target, tuple | list)
        names: Sequence[object] = target if isinstance(target, tuple | list) else [target]
        distinct = _distinct(kind_in(source, name) for name in names)
        if transform is not None and not callable(transform):
            raise OptionError(f"target_transform is {transform!r}; use a function.")
        self.names, self.keys = target, self._checked_keys(target_keys, distinct)
        #: Other names for keys of the objects, each with the name that the store has for it.
        self.renamed = dict(target_keys) if isinstance(target_keys, Mapping) else {}
        self.kinds = [kind_in(source, name, self.keys) for name in names]
        self.ignore_index = whole_number("ignore_index", ignore_index, 0)
        if self.ignore_index > 255:
            raise OptionError(f"ignore_index is {ignore_index}; it must be at most 255.")
        self._load([key for kind in self.kinds for key in kind.object_keys])

    def _load(self, further_keys: Sequence[str]) -> None:
        """Work out what is loaded. It includes these keys of the objects, also if unasked."""
        source, keys = self.source, [*self.keys, *further_keys]
        #: Keys that are loaded, but not delivered.
        self.hidden_keys = [key for key in dict.fromkeys(further_keys) if key not in self.keys]
        self.kinds = [kind_in(source, kind.name, keys) for kind in self.kinds]
        loaded = list(self.kinds)
        if any(kind.object_keys for kind in loaded) and not any(kind.has_boxes for kind in loaded):
            loaded.append(kind_in(source, OBJECTS, keys))
        #: What geometry must move, and those of them that DALI moves: as masks, or as images.
        self.spatial = _distinct(
            kind for kind in loaded if kind.is_spatial and kind.field.annotated
        )
        self.masks: list[MaskDecoder] = []
        for kind in self.spatial:
            decoder = MaskDecoder if kind.name in source.fields else OnesDecoder
            self.masks += [
                decoder(*part, kind.field.wide) for part in kind.masks(self.ignore_index)
            ]
        self.rasters = [kind for kind in self.spatial if isinstance(kind, Raster)]
        self.objects = next((kind for kind in self.spatial if kind.has_boxes), None)

    @property
    def instances(self) -> InstanceMasks | None:
        """The objects' masks, if those are loaded."""
        return self.objects.instances if isinstance(self.objects, Objects) else None

    def loading(self, keys: Sequence[str]) -> "Targets":
        """The same targets, for transforms that need these keys of the objects."""
        targets = copy.copy(self)
        vars(targets).pop("moved_kinds", None)
        targets._load([*self.hidden_keys, *keys])  # noqa: SLF001 (it is a copy of this object)
        return targets

    @property
    def layout(self) -> TargetLayout:
        names = tuple((kind.name, kind.name) for kind in self.kinds)
        return TargetLayout("one" if self._single else "tuple", names)

    @cached_property
    def moved_kinds(self) -> list[Kind]:
        """The spatial kinds, as they write and read what Python has made."""
        return [with_wanted_keys_only(kind) for kind in self.spatial]

    def unmoved(self) -> "Targets":
        """The same targets, none of which is moved. They come as Python gives them."""
        targets = copy.copy(self)
        targets.spatial, targets.masks, targets.rasters, targets.moved_kinds = [], [], [], []
        return targets

    def read(self, reader: TargetReader, from_python: FromPython | None = None) -> Target:
        """A batch's targets, as their kinds give them."""
        values: list[Target] = []
        from_python = from_python or FromPython()
        self._settle(reader, from_python)
        for kind in self.kinds:
            value = self._read_kind(kind, reader, from_python)
            if kind.has_boxes and kind.field.annotated and (self.renamed or self.hidden_keys):
                value = [self._with_new_keys(objects) for objects in value]
            values.append(value)
        return self._joined(values)

    def by_sample(
        self, params: BatchParams, outputs: Mapping[str, Tensors]
    ) -> list[dict[str, Any]]:
        """Each sample's targets by their names, for a Python step."""
        reader, from_python = self._reader(params, outputs, BoxStyle()), params.from_python
        columns = dict(from_python.targets)
        self._settle(reader, from_python)
        for kind in self.kinds:
            if not self._is_as_python_gave(kind, from_python):
                value = self._read_kind(kind, reader, from_python)
                columns[kind.name] = [sample_of(value, i) for i in range(len(reader.rows))]
        return [
            {name: values[i] for name, values in columns.items()} for i in range(len(reader.rows))
        ]

    def batch(
        self, params: BatchParams, outputs: Mapping[str, Tensors], mix: Mix | None, style: BoxStyle
    ) -> Target:
        """A batch's targets, after `target_transform`, padding and mixing."""
        if self.transform:  # which sees tensors on the CPU on any device, as in torchvision
            outputs = map_tensors(outputs, torch.Tensor.cpu)
        targets = self.read(self._reader(params, outputs, style), params.from_python)
        if self.transform:
            if params.from_python.targets:  # which may have been collated in any way
                samples = list(map(self.layout.pack, self.by_sample(params, outputs)))
            else:
                samples = [sample_of(targets, i) for i in range(len(params.sample_rows))]
            targets = _collated(list(map(self.transform, samples)), targets)
        if style.max_objects:
            targets = self._padded(targets, style)
        if mix:
            targets = self._mixed(targets, params, mix)
        return targets

    def to_tv_tensors(
        self, targets: Target, sizes: Sequence[Size], tv_tensors: ModuleType
    ) -> Target:
        values = [
            kind.to_tv_tensors(value, sizes, tv_tensors) if kind.field.annotated else value
            for kind, value in zip(self.kinds, self.parts(targets), strict=True)
        ]
        return self._joined(values)

    def parts(self, targets: Target) -> list[Target]:
        """A batch's targets, as one value for each of `kinds`."""
        return [targets] if self._single else list(targets)

    def _reader(
        self, params: BatchParams, outputs: Mapping[str, Tensors], style: BoxStyle
    ) -> TargetReader:
        frame_sizes = params.sizes if params.unpadded is None else params.unpadded
        sizes = frame_sizes[:: params.clip_length]
        return TargetReader(
            self.source,
            params.sample_rows,
            params.coordinates,
            outputs,
            sizes,
            params.frames,
            style,
            self.ignore_index,
        )

    def _settle(self, reader: TargetReader, from_python: FromPython) -> None:
        if self.objects and self.objects in self.spatial:
            self.objects.settle(_where_moved(reader, from_python), reader.style.refit)

    def _is_as_python_gave(self, kind: Kind, from_python: FromPython) -> bool:
        """Built-in targets, such as `size`, are worked out anew after a Python step."""
        is_moved = any(kind.name == moved.name for moved in self.spatial)
        return kind.name in from_python.targets and kind.name in self.source.fields and not is_moved

    def _read_kind(self, kind: Kind, reader: TargetReader, from_python: FromPython) -> Target:
        if not kind.field.annotated:
            return [None] * len(reader.rows)
        if self._is_as_python_gave(kind, from_python):
            values = from_python.targets[kind.name]
            is_list = kind.has_boxes or (
                kind.field.kind == "texts" and not isinstance(self.source, LiveSource)
            )
            return list(values) if is_list else collated(values)
        if not (kind.is_spatial and from_python.moved):
            return kind.read(reader)

        value = with_wanted_keys_only(kind).read(_where_moved(reader, from_python))
        if not kind.has_boxes:
            return value
        for objects, staying in zip(value, from_python.targets[kind.name], strict=True):
            del objects["image_id"]  # which is a row in memory here
            objects |= staying
        return value

    def _with_new_keys(self, objects: SampleObjects) -> SampleObjects:
        """A renamed or hidden key goes, except for the two that every detector needs."""
        replaced = {*self.renamed.values(), *self.hidden_keys} - {"boxes", "labels"}
        kept = {key: value for key, value in objects.items() if key not in replaced}
        return kept | {name: objects[key] for name, key in self.renamed.items()}

    def _padded(self, targets: Target, style: BoxStyle) -> Target:
        label_keys = ["labels"] + [name for name, key in self.renamed.items() if key == "labels"]
        values = self.parts(targets)
        for index, kind in enumerate(self.kinds):
            if kind.has_boxes and kind.field.annotated:
                values[index] = style.padded(values[index], label_keys)
        return self._joined(values)

    def _mixed(self, targets: Target, params: BatchParams, mix: Mix) -> Target:
        names = targets_to_blend(self.kinds, mix, self.source, bool(self.transform))
        values = self.parts(targets)
        for index, kind in enumerate(self.kinds):
            if kind.name in names:
                values[index] = softened(values[index], params, mix, self.source, kind)
        return self._joined(values)

    def _joined(self, values: list[Target]) -> Target:
        return values[0] if self._single else tuple(values)

    def _checked_keys(
        self, given: Sequence[str] | Mapping[str, str] | None, kinds: list[Kind]
    ) -> list[str]:
        objects = [kind for kind in kinds if kind.known_keys]
        if len(objects) > 1:
            raise OptionError("A loader gives one target of objects at most.")
        if given is None:
            return []
        if not objects:
            raise OptionError("target_keys chooses among the keys of the target 'objects' only.")
        known = objects[0].known_keys
        if isinstance(given, Mapping):
            keys = list(given.values())
        elif isinstance(given, str):
            keys = known if given == "all" else [given]
        else:
            keys = list(given)
        unknown = [key for key in keys if key not in known]
        if unknown and objects[0].field.annotated:
            raise OptionError(
                f"The objects of {self.source.title} have no key {unknown[0]!r}; "
                f"they have {listing(known, 100)}."
            )
        return keys


def targets_of_output(
    source: DataSource, output: object
) -> tuple[list[str], dict[str, int | None]]:
    """The targets that dict batches need, and each key's index among them: None for the image."""
    if not isinstance(output, Mapping) or not output:
        raise OptionError(
            f"output is {output!r:.80}; use a dict such as "
            f"{{'pixel_values': {source.images.field!r}, 'labels': 'label'}}."
        )
    keys = [key for key, name in output.items() if name != source.images.field]
    indices = {key: keys.index(key) if key in keys else None for key in output}
    return [output[key] for key in keys], indices


def sample_of(targets: Target, index: int) -> Target:
    """One sample's part of a batch, with labels as plain numbers as in torchvision."""
    if isinstance(targets, tuple):
        return tuple(sample_of(part, index) for part in targets)
    value = targets[index]
    return value.item() if isinstance(value, torch.Tensor) and not value.ndim else value


def _where_moved(reader: TargetReader, from_python: FromPython) -> TargetReader:
    """After a joint Python step, spatial targets are read from what that has made."""
    if from_python.moved is None or from_python.moved_rows is None:
        return reader
    return replace(reader, source=from_python.moved, rows=from_python.moved_rows)


def _collated(samples: list[Target], like: Target) -> Target:
    """Transformed targets as a batch: what came as a list stays one, and the rest is stacked."""
    if isinstance(like, tuple):
        if isinstance(samples[0], tuple) and len(samples[0]) == len(like):
            columns = zip(*samples, strict=True)
            return tuple(
                _collated(list(column), part) for column, part in zip(columns, like, strict=True)
            )
        like = next((part for part in like if isinstance(part, list)), None)
    return samples if isinstance(like, list) else default_collate(samples)


def _distinct(kinds: Iterable[Kind]) -> list[Kind]:
    """A target may be asked for twice."""
    return list({kind.name: kind for kind in kinds}.values())
