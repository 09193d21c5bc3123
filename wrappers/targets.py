"""Reading the targets of a batch from a store."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import default_collate

from dali_pipes.errors import OptionError, listing
from dali_pipes.store.reader import Store
from dali_pipes.wrappers.soft_labels import softened

if TYPE_CHECKING:  # `Dataset` reads targets too, and needs no DALI
    from dali_pipes.graph.stage import Plan
    from dali_pipes.transforms.mixing import Mixer


class Targets:
    """The fields that `target` names, as one value or as a tuple."""

    def __init__(
        self,
        store: Store,
        target: str | Sequence[str] | None,
        target_keys: Sequence[str] | None,
        transform: Callable[[Any], Any] | None,
    ) -> None:
        self.store, self.transform = store, transform
        target = store._manifest.target if target is None else target
        self.single = not isinstance(target, tuple | list)
        self.names: list[Any] = list(target) if isinstance(target, tuple | list) else [target]
        known = [name for name in store.fields if name != "image"] + ["index"]
        if unknown := [name for name in self.names if name not in known]:
            raise OptionError(
                f"{store.path} has no target {unknown[0]!r}; it has {listing(known, 100)}."
            )
        if target_keys is not None:
            raise OptionError("target_keys chooses among the keys of the target 'objects' only.")
        if transform is not None and not callable(transform):
            raise OptionError(f"target_transform is {transform!r}; use a function.")

    def samples(self, rows: np.ndarray) -> list[Any]:
        """Each row's target as a torchvision dataset gives it, after `target_transform`."""
        columns = [values.tolist() for values in self._columns(rows)]
        plain = (
            columns[0] if self.single else [tuple(c[i] for c in columns) for i in range(len(rows))]
        )
        return list(map(self.transform, plain)) if self.transform else plain

    def batch(self, plan: "Plan", mixers: Sequence["Mixer"]) -> Any:
        targets = self._collated(plan.rows)
        if not mixers:
            return targets
        values = [targets] if self.single else list(targets)
        for at, name in enumerate(self.names):
            if name != "index":
                values[at] = softened(values[at], plan, mixers, self.store, name)
        return values[0] if self.single else tuple(values)

    def _collated(self, rows: np.ndarray) -> Any:
        if self.transform:
            collated = default_collate(self.samples(rows))
            return tuple(collated) if isinstance(collated, list) and not self.single else collated
        tensors = tuple(map(torch.from_numpy, self._columns(rows)))
        return tensors[0] if self.single else tensors

    def _columns(self, rows: np.ndarray) -> list[np.ndarray]:
        return [rows.copy() if n == "index" else self.store._column(n)[rows] for n in self.names]
