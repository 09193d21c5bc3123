"""The targets that a loader was asked for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from dali_pipes.errors import OptionError, listing, whole_number
from dali_pipes.fields import Kind, Raster, Size
from dali_pipes.graph.decoding import MaskDecoder, OnesDecoder
from dali_pipes.graph.stage import BatchParams
from dali_pipes.ir.ops import Mix
from dali_pipes.store import DataSource, kind_in
from dali_pipes.wrappers.runtime.boxes import BoxStyle
from dali_pipes.wrappers.runtime.soft_labels import blended, softened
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
        default = source.default_target
        target = (default if len(default) > 1 else default[0]) if target is None else target
        self._single = not isinstance(target, tuple | list)
        names: list[Any] = list(target) if isinstance(target, tuple | list) else [target]
        known = {kind.name: kind for kind in (kind_in(source, name) for name in names)}
        if transform is not None and not callable(transform):
            raise OptionError(f"target_transform is {transform!r}; use a function.")
        self.names, self.keys = target, self._checked_keys(target_keys, list(known.values()))
        #: Further names for keys of the objects, each with the key's own.
        self.renamed = dict(target_keys) if isinstance(target_keys, Mapping) else {}
        self.kinds = [kind_in(source, name, self.keys) for name in names]
        self.ignore_index = whole_number("ignore_index", ignore_index, 0)
        if self.ignore_index > 255:
            raise OptionError(f"ignore_index is {ignore_index}; it must be at most 255.")
        #: What geometry must move, and those of them that DALI moves: as masks, or as images.
        self.spatial = list(
            {k.name: k for k in self.kinds if k.is_spatial and k.field.annotated}.values()
        )
        self.masks = [
            (MaskDecoder if kind.name in source.fields else OnesDecoder)(*part, kind.field.wide)
            for kind in self.spatial
            for part in kind.masks(self.ignore_index)
        ]
        self.rasters = [kind for kind in self.spatial if isinstance(kind, Raster)]
        self.objects = next((kind for kind in self.spatial if kind.has_boxes), None)

    def read(self, reader: TargetReader) -> Any:
        absent = [None] * len(reader.rows)
        values: list[Any] = [k.read(reader) if k.field.annotated else [*absent] for k in self.kinds]
        for at in self._objects_at if self.renamed else ():
            values[at] = [
                {
                    key: own
                    for key, own in objects.items()
                    if key in ("boxes", "labels") or key not in self.renamed.values()
                }
                | {name: objects[key] for name, key in self.renamed.items()}
                for objects in values[at]
            ]
        return self._joined(values)

    def batch(
        self, params: BatchParams, outputs: Mapping[str, Any], mix: Mix | None, style: BoxStyle
    ) -> Any:
        """A batch's targets, after `target_transform` and mixing."""
        if self.transform:  # which sees tensors on the CPU on any device, as in torchvision
            outputs = map_tensors(outputs, torch.Tensor.cpu)
        rows = params.sample_rows
        sizes = (params.sizes if params.unpadded is None else params.unpadded)[
            :: params.clip_length
        ]
        targets = self.read(
            TargetReader(
                self.source, rows, params.coordinates, outputs, sizes, params.frames, style
            )
        )
        if self.transform:
            samples = [self.transform(sample_of(targets, i)) for i in range(len(rows))]
            targets = _collated(samples, targets)
        if mix is None and style.most is None:
            return targets
        values = self.parts(targets)
        labels = ["labels", *(name for name, key in self.renamed.items() if key == "labels")]
        for at in self._objects_at if style.most else ():
            values[at] = style.padded(values[at], labels)
        if mix is None:
            return self._joined(values)
        names = blended(self.kinds, mix, self.source, bool(self.transform))
        for at, kind in enumerate(self.kinds):
            if kind.name in names:
                values[at] = softened(values[at], params, mix, self.source, kind)
        return self._joined(values)

    def to_tv_tensors(self, targets: Any, sizes: Sequence[Size], tv_tensors: Any) -> Any:
        pairs = zip(self.kinds, self.parts(targets), strict=True)
        return self._joined(
            [k.to_tv_tensors(v, sizes, tv_tensors) if k.field.annotated else v for k, v in pairs]
        )

    def parts(self, targets: Any) -> list[Any]:
        """A batch's targets, as one value for each of `kinds`."""
        return [targets] if self._single else list(targets)

    @property
    def _objects_at(self) -> list[int]:
        return [at for at, kind in enumerate(self.kinds) if kind.has_boxes and kind.field.annotated]

    def _joined(self, values: list[Any]) -> Any:
        return values[0] if self._single else tuple(values)

    def _checked_keys(self, given: Any, kinds: list[Kind]) -> list[str]:
        objects = [kind for kind in kinds if kind.known_keys]
        if len(objects) > 1:
            raise OptionError("A loader gives one target of objects at most.")
        if given is None:
            return []
        if not objects:
            raise OptionError("target_keys chooses among the keys of the target 'objects' only.")
        known = objects[0].known_keys
        given = list(given.values()) if isinstance(given, Mapping) else given
        keys = known if given == "all" else [given] if isinstance(given, str) else list(given)
        if (unknown := [key for key in keys if key not in known]) and objects[0].field.annotated:
            raise OptionError(
                f"The objects of {self.source.title} have no key {unknown[0]!r}; "
                f"they have {listing(known, 100)}."
            )
        return keys


def output_places(source: DataSource, output: Any) -> tuple[list[str], dict[str, int | None]]:
    """The targets that dict batches need, and each key's place among them: None for the image."""
    if not isinstance(output, Mapping) or not output:
        raise OptionError(
            f"output is {output!r:.80}; use a dict such as "
            f"{{'pixel_values': {source.images.field!r}, 'labels': 'label'}}."
        )
    keys = [key for key, name in output.items() if name != source.images.field]
    places = {key: keys.index(key) if key in keys else None for key in output}
    return [output[key] for key in keys], places


def sample_of(targets: Any, place: int) -> Any:
    """One sample's part of a batch, with labels as plain numbers as in torchvision."""
    if isinstance(targets, tuple):
        return tuple(sample_of(part, place) for part in targets)
    value = targets[place]
    return value.item() if isinstance(value, torch.Tensor) and not value.ndim else value


def _collated(samples: list[Any], like: Any) -> Any:
    """Transformed targets as a batch: what came as a list stays one, and the rest is stacked."""
    if isinstance(like, tuple):
        if isinstance(samples[0], tuple) and len(samples[0]) == len(like):
            return tuple(map(_collated, map(list, zip(*samples, strict=True)), like))
        like = next((part for part in like if isinstance(part, list)), None)
    return samples if isinstance(like, list) else default_collate(samples)
