"""Getting at a dataset object's own samples without changing it."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from dali_pipes.errors import SourceError, is_bug

_TRANSFORMS = ("transform", "target_transform", "transforms")


def is_a(value: Any, name: str) -> bool:
    """`isinstance` by class name, so that torch need not be imported."""
    return any(cls.__name__ == name for cls in type(value).__mro__)


def is_map_style(dataset: Any) -> bool:
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return indexed and not is_a(dataset, "IterableDataset")


def parts(dataset: Any) -> list[tuple[Any, Sequence[int] | None]]:
    """The datasets inside torch's `Subset` and `ConcatDataset`, each with the rows it gives."""
    indexing = getattr(getattr(type(dataset), "__getitem__", None), "__qualname__", "")
    if indexing == "ConcatDataset.__getitem__":
        return [part for inner in dataset.datasets for part in parts(inner)]
    if indexing != "Subset.__getitem__":
        return [(dataset, range(len(dataset)) if is_map_style(dataset) else None)]
    pool = [(inner, row) for inner, rows in parts(dataset.dataset) for row in rows or ()]
    found: list[tuple[Any, Any]] = []
    for index in map(int, dataset.indices):
        if not -len(pool) <= index < len(pool):
            raise SourceError(
                f"The Subset has the index {index:,}, but only {len(pool):,} samples."
            )
        inner, row = pool[index]
        if not found or found[-1][0] is not inner:
            found.append((inner, []))
        found[-1][1].append(row)
    return found


def without_transforms(dataset: Any) -> Any:
    """A shallow copy that gives untransformed samples; the user's object stays as it is."""
    own = getattr(dataset, "__dict__", {})
    changes: dict[str, Any] = {name: _identity for name in _TRANSFORMS if callable(own.get(name))}
    if is_a(dataset, "Subset"):
        changes["dataset"] = without_transforms(dataset.dataset)
    if not changes:
        return dataset
    forwards = "__getattr__" in dir(dataset)  # such wrappers recurse for ever when `copy` probes
    bare = object.__new__(type(dataset)) if forwards else copy.copy(dataset)
    vars(bare).update(own | changes)
    return bare


def items(dataset: Any, rows: Sequence[int] | None) -> Iterator[tuple[int, Any]]:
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


def _identity(*values: Any, **named: Any) -> Any:
    """A transform that does nothing. Some datasets would crash on None in its place."""
    return named or (values[0] if len(values) == 1 else values)
