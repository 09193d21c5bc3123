"""The targets that are made of a store's objects, in the forms that segmentation models take."""

from collections.abc import Mapping, Sequence
from types import ModuleType

import numpy as np

from dali_pipes.aliases import Tensor
from dali_pipes.errors import OptionError
from dali_pipes.fields.base import Batch, Canvas, Field, Kind, MaskPart, Size, Tensors, as_array
from dali_pipes.fields.instances import InstanceMasks
from dali_pipes.fields.masks import Mask
from dali_pipes.fields.object_keys import by_sample
from dali_pipes.fields.objects import Objects

OBJECTS = "objects"


class _OfObjects(Kind):
    is_spatial, object_keys = True, ("masks",)

    def __init__(self, name: str, objects: Field) -> None:
        super().__init__(name, Field("mask", objects.classes, objects.annotated))
        self._objects = Objects(OBJECTS, objects, self.object_keys)

    @property
    def _instances(self) -> InstanceMasks:
        assert self._objects.instances
        return self._objects.instances

    def can_join(self, blends: bool) -> bool:
        return True

    def _labels(self, batch: Batch) -> np.ndarray:
        return batch.source.read_ragged(f"{self._objects.stem}.labels", batch.coordinates.rows)[0]


class SemanticMask(_OfObjects):
    """Each pixel has its object's label, or 0. Where classes overlap it has `ignore_index`."""

    def __init__(self, name: str, objects: Field) -> None:
        super().__init__(name, objects)
        first = objects.classes[0] if objects.classes else "0"
        if first.strip("_").lower() not in ("0", "background"):
            raise OptionError(
                f"A mask made of objects has 0 for the background, but that is the class "
                f"{first!r}; number the classes from 1 with store.with_objects(class_map=...)."
            )

    def masks(self, ignore_index: int) -> list[MaskPart]:
        """A mask of ones tells the background from padding."""
        return [MaskPart(self.name, self.stem, 0)]

    def can_join(self, blends: bool) -> bool:
        return not blends

    def read(self, batch: Batch) -> Tensors:
        labels, values = self._labels(batch), []
        for objects, table, _ in self._instances.instances(
            batch.source, batch.coordinates, len(batch.rows)
        ):
            by_id = np.broadcast_to(labels[objects, None], table.shape)
            highest = by_id.max(0, initial=0, where=table != 0)
            is_disputed = ((by_id != highest) & (table != 0)).any(0)
            values.append(np.where(is_disputed, batch.ignore_index, highest))
        return batch.painted(self._instances.map_name, values, image_mask=self.name)

    def to_tv_tensors(
        self, value: Tensors, sizes: Sequence[Size], tv_tensors: ModuleType
    ) -> Tensors:
        return Mask(self.name, self.field).to_tv_tensors(value, sizes, tv_tensors)

    def draw(self, value: Tensor, canvas: Canvas) -> None:
        Mask(self.name, self.field).draw(value, canvas)


class MaskLabels(_OfObjects):
    """The objects' masks as a list of floats, which Hugging Face's Mask2Former takes."""

    def read(self, batch: Batch) -> list[Tensor]:
        return [masks.float() for masks in self._instances.read(batch)]

    def draw(self, value: Tensor, canvas: Canvas) -> None:
        self._instances.draw(value, canvas)


class ClassLabels(_OfObjects):
    """The objects' labels as a list, to go with `MaskLabels`."""

    def read(self, batch: Batch) -> list[Tensor]:
        return by_sample(self._labels(batch), batch)

    def draw(self, value: Tensor, canvas: Canvas) -> None:
        canvas.caption(", ".join(map(self.class_name, as_array(value).tolist())))


_KINDS = {"mask": SemanticMask, "mask_labels": MaskLabels, "class_labels": ClassLabels}


def derived_kind(name: str, fields: Mapping[str, Field]) -> Kind | None:
    """The target of this name, if these fields have objects with masks to make it of."""
    objects = fields.get(OBJECTS)
    has_masks = objects and "masks" in objects.keys and objects.keys["masks"].kind == "planes"
    return _KINDS[name](name, objects) if objects and has_masks and name in _KINDS else None
