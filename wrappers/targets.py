"""The targets that a loader was asked for."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from dali_pipes.errors import OptionError, listing, whole_number
from dali_pipes.graph.followers import Followers, Map
from dali_pipes.graph.stage import Plan
from dali_pipes.store.reader import Store
from dali_pipes.transforms.mixing import Mixer
from dali_pipes.wrappers.records import Maps, Records
from dali_pipes.wrappers.soft_labels import softened
from dali_pipes.wrappers.transfer import map_tensors

_ALWAYS = ("boxes", "labels", "image_id")


class Targets:
    """The fields that `target` names, as one value or as a tuple."""

    def __init__(
        self,
        store: Store,
        target: str | Sequence[str] | None,
        target_keys: Sequence[str] | None,
        transform: Callable[[Any], Any] | None,
        ignore_index: int = 255,
    ) -> None:
        self.store, self.transform = store, transform
        default = store._manifest.target
        target = (default if len(default) > 1 else default[0]) if target is None else target
        self.single = not isinstance(target, tuple | list)
        self.names: list[Any] = list(target) if isinstance(target, tuple | list) else [target]
        known = [name for name in store.fields if name not in ("image", "video")] + ["index"]
        if unknown := [name for name in self.names if name not in known]:
            raise OptionError(
                store._manifest.refused.get(str(unknown[0]))
                or f"{store.path} has no target {unknown[0]!r}; it has {listing(known, 100)}."
            )
        if transform is not None and not callable(transform):
            raise OptionError(f"target_transform is {transform!r}; use a function.")
        self.fields = {name: store.fields[name] for name in self.names if name != "index"}
        self.keys = self._checked_keys(target_keys)
        self.ignore_index = whole_number("ignore_index", ignore_index, 0)
        if self.ignore_index > 255:
            raise OptionError(f"ignore_index is {ignore_index}; it must be at most 255.")

    @property
    def followers(self) -> Followers:
        maps, points, objects = [], [], None
        for name, field in self.fields.items():
            if not field.annotated:
                continue
            if field.kind == "mask":
                maps.append(Map(name, self.ignore_index, field.wide))
            elif field.kind == "planes" or (field.kind == "objects" and "masks" in self.keys):
                maps.append(Map(name, 0, field.wide))
            if field.kind in ("points", "polygons"):
                points.append(name)
            objects = name if field.kind == "objects" else objects
        return Followers(maps, objects, bool(objects) and "keypoints" in self.keys, points)

    def read(self, records: Records) -> Any:
        values = [records.read(name) for name in self.names]
        return values[0] if self.single else tuple(values)

    def batch(self, plan: Plan, maps: Maps, mixers: Sequence[Mixer]) -> Any:
        if self.transform:  # which sees the CPU's tensors on any device, as in torchvision
            maps = map_tensors(maps, torch.Tensor.cpu)
        targets = self.read(
            Records(self.store, plan.sample_rows, plan.marks, maps, self.keys, plan.frames)
        )
        if self.transform:
            samples = [
                self.transform(self.sample(targets, i)) for i in range(len(plan.sample_rows))
            ]
            targets = _collated(samples, targets)
        if not mixers:
            return targets
        values = [targets] if self.single else list(targets)
        for at, name in enumerate(self.names):
            if name not in ("index", "audio", "sample_rate", "captions"):
                values[at] = softened(values[at], plan, mixers, self.store, name)
        return values[0] if self.single else tuple(values)

    def sample(self, targets: Any, place: int) -> Any:
        """One sample's part of a batch, with labels as plain numbers as in torchvision."""
        if isinstance(targets, tuple):
            return tuple(self.sample(part, place) for part in targets)
        value = targets[place]
        return value.item() if isinstance(value, torch.Tensor) and not value.ndim else value

    def _checked_keys(self, given: Any) -> list[str]:
        objects = [field for field in self.fields.values() if field.kind == "objects"]
        if len(objects) > 1:
            raise OptionError("A loader gives one target of objects at most.")
        if given is None:
            return []
        if not objects:
            raise OptionError("target_keys chooses among the keys of the target 'objects' only.")
        known = list(dict.fromkeys([*_ALWAYS, *objects[0].keys, "original_size"]))
        keys = known if given == "all" else [given] if isinstance(given, str) else list(given)
        if (unknown := [key for key in keys if key not in known]) and objects[0].annotated:
            raise OptionError(
                f"The objects of {self.store.path} have no key {unknown[0]!r}; "
                f"they have {listing(known, 100)}."
            )
        return keys


def _collated(samples: list[Any], like: Any) -> Any:
    """Transformed targets as a batch: what came as a list stays one, and the rest is stacked."""
    if isinstance(like, tuple):
        if isinstance(samples[0], tuple) and len(samples[0]) == len(like):
            return tuple(map(_collated, map(list, zip(*samples, strict=True)), like))
        like = next((part for part in like if isinstance(part, list)), None)
    return samples if isinstance(like, list) else default_collate(samples)
