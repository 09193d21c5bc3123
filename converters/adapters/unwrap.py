"""Getting at a dataset object's own samples without changing it."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from dali_pipes.errors import SourceError, is_bug

_TRANSFORMS = ("transform", "target_transform", "transforms")
#: A dataset object of the user's. What it has is found out at run time, as torch is not imported.
UserDataset: TypeAlias = Any
#: A dataset with the rows that it gives, or with None if it can only be iterated.
InnerDataset: TypeAlias = tuple[UserDataset, Sequence[int] | None]


def is_a(value: object, name: str) -> bool:
    """`isinstance` by class name, so that torch need not be imported."""
    return any(cls.__name__ == name for cls in type(value).__mro__)


def is_map_style(dataset: object) -> bool:
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return indexed and not is_a(dataset, "IterableDataset")


def inner_datasets(dataset: UserDataset) -> list[InnerDataset]:
    """The datasets inside torch's `Subset` and `ConcatDataset`, each with the rows it gives."""
    indexing = getattr(getattr(type(dataset), "__getitem__", None), "__qualname__", "")
    if indexing == "ConcatDataset.__getitem__":
        return [inner for joined in dataset.datasets for inner in inner_datasets(joined)]
    if indexing != "Subset.__getitem__":
        return [(dataset, range(len(dataset)) if is_map_style(dataset) else None)]
    pool = []
    for inner, rows in inner_datasets(dataset.dataset):
        if rows is not None:
            pool += [(inner, row) for row in rows]
    found: list[tuple[UserDataset, list[int]]] = []
    for index in map(int, dataset.indices):
        if not -len(pool) <= index < len(pool):
            raise SourceError(
                f"The Subset has the index {index:,}, but only {len(pool):,} samples."
            )
        inner, row = pool[index]
        if not found or found[-1][0] is not inner:
            found.append((inner, []))
        found[-1][1].append(row)
    return list(found)


def without_transforms(dataset: UserDataset) -> UserDataset:
    """A shallow copy that gives untransformed samples; the user's object stays as it is."""
    attributes = getattr(dataset, "__dict__", {})
    changes: dict[str, object] = {
        name: _identity for name in _TRANSFORMS if callable(attributes.get(name))
    }
    if is_a(dataset, "Subset"):
        changes["dataset"] = without_transforms(dataset.dataset)
    if not changes:
        return dataset
    forwards = "__getattr__" in dir(dataset)  # such wrappers recurse for ever when `copy` probes
    bare = object.__new__(type(dataset)) if forwards else copy.copy(dataset)
    vars(bare).update(attributes | changes)
    return bare


def items(dataset: UserDataset, rows: Sequence[int] | None) -> Iterator[tuple[int, object]]:
    """Each row with its item, or with the exception that fetching it raised."""
    if rows is not None:
        for row in rows:
            try:
                yield row, dataset[row]
            except Exception as error:
                if is_bug(error):
                    raise
                yield row, error
        return
    count = 0
    try:
        for item in dataset:
            yield count, item
            count += 1
    except Exception as error:  # an iterator cannot go on, so skipping would lose the rest
        raise SourceError(
            f"The {type(dataset).__name__} failed after {count:,} samples: {error!r}."
        ) from error


def _identity(*values: object, **named: object) -> object:
    """A transform that does nothing. Some datasets would crash on None in its place."""
    if named:
        return named
    return values[0] if len(values) == 1 else values
