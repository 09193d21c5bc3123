"""What an audit has found, and its tables."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dali_pipes.aliases import JsonObject
from dali_pipes.store import Store, kind_in


class Picture(NamedTuple):
    """One sample of the audited stores, which count from 0."""

    store: int
    row: int
    filename: str
    #: The names of its classes. None where it has none.
    label: str | None


Group = list[Picture]


@dataclass(frozen=True, repr=False)
class Findings:
    stores: list[Store]
    mean: list[float]
    std: list[float]
    duplicates: list[Group]
    conflicts: list[Group]
    leaks: list[Group]
    flat: list[Picture]


class Section(NamedTuple):
    title: str
    meaning: str
    groups: list[Group]


def sections(findings: Findings) -> list[Section]:
    found = [
        Section("Conflicts", "One picture under different labels.", findings.conflicts),
        Section("Duplicates", "One picture several times in a store.", findings.duplicates),
    ]
    if len(findings.stores) > 1:
        found.insert(0, Section("Leaks", "One picture in different stores.", findings.leaks))
    return found


def classes_of(store: Store) -> dict[str, int]:
    """How many samples each class of the main target has. Empty where that holds no classes."""
    main = kind_in(store.source, store.source.default_target[0])
    has_flags = main.field.kind == "array" and main.field.classes
    if not (main.field.annotated and (main.is_class or has_flags)):
        return {}
    if main.is_class:
        labels, counts = np.unique(store.column(main.name), return_counts=True)
        pairs = [
            pair for pair in zip(labels.tolist(), counts.tolist(), strict=True) if pair[0] >= 0
        ]
    else:
        pairs = list(enumerate(store.class_counts().tolist()))
    by_name = dict.fromkeys(store.classes, 0)
    for label, count in pairs:
        name = store.classes[label] if store.classes else str(label)
        by_name[name] = by_name.get(name, 0) + count
    return by_name


def sizes_of(store: Store) -> JsonObject:
    """The smallest, the median and the largest of the stored heights and widths."""
    figures = np.percentile(store.sizes, [0, 50, 100], axis=0, method="lower")
    return dict(zip(("smallest", "median", "largest"), figures.astype(int).tolist(), strict=True))


def summary(findings: Findings) -> list[tuple[str, str]]:
    rows = []
    for number, store in enumerate(findings.stores, 1):
        rows.append((f"Store {number}", f"{store.source.title}: {len(store):,} samples"))
        sizes = (f"{name} {height}×{width}" for name, (height, width) in sizes_of(store).items())
        rows.append(("  Sizes", ", ".join(sizes)))
        if classes := classes_of(store):
            rows.append(("  Classes", _balance(classes)))
        if number == 1:
            rows.append(("  Mean", ", ".join(f"{value:.4f}" for value in findings.mean)))
            rows.append(("  Std", ", ".join(f"{value:.4f}" for value in findings.std)))
    for section in sections(findings):
        samples = sum(map(len, section.groups))
        rows.append((section.title, f"{len(section.groups):,}, with {samples:,} samples"))
    rows.append(("Flat images", f"{len(findings.flat):,}, which are not compared"))
    return rows


def _balance(classes: dict[str, int]) -> str:
    smallest, largest = min(classes, key=classes.__getitem__), max(classes, key=classes.__getitem__)
    return (
        f"{len(classes):,}, from {classes[smallest]:,} samples ({smallest}) "
        f"to {classes[largest]:,} ({largest})"
    )
