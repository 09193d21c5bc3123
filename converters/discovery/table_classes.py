"""What the cells of a table's label columns mean."""

import re
from collections import Counter
from typing import Any

import numpy as np

from dali_pipes.converters.discovery.classes import (
    Labelling,
    class_names,
    names_by_label,
    normalized,
    numbered_classes,
    warn_of_twins,
)
from dali_pipes.converters.discovery.table_labels import FLAGS, NO_CLASS
from dali_pipes.converters.formats.delimited import Table
from dali_pipes.converters.formats.tables import MISSING, values_of
from dali_pipes.errors import SourceError, listing, warn
from dali_pipes.fields import Field

#: Cells that stand for no class. Among numbers, so do the others in `MISSING`.
_BLANK = ("", "nan", "n/a", "#n/a", "null")
_WHOLE = re.compile(r"-?\d{1,18}", re.A)
_PLACEHOLDER = re.compile(r"[?.\-–—]+|#.*")


def flags(table: Table, columns: list[int]) -> tuple[Field, Any]:
    """Read labels that have a column for each class, with its flag or its share."""
    values = np.empty((len(table.rows), len(columns)), np.float32)
    for place, at in enumerate(columns):
        numbers = values_of(table, at, as_numbers=True)
        for row, ((number, cells), value) in enumerate(zip(table.rows, numbers, strict=True)):
            value = FLAGS.get(cells[at].lower(), value)
            if not isinstance(value, int | float):
                raise SourceError(
                    f"{table.place(number)} holds {cells[at]!r}, not 0, 1 or a share."
                )
            values[row, place] = value
    return _multi_hot(tuple(table.names[at] for at in columns)), values


def classes(
    table: Table,
    at: int,
    separator: str | None,
    labelling: Labelling,
    training: Table | None,
    declared: bool,
) -> tuple[Field, Any]:
    """One column of class names or numbers. A cell holds several as a list, or by `separator`.

    A column that is `declared` a label is taken at the user's word.
    """
    several = bool(separator) or any(isinstance(v, list) for v in values_of(table, at, True))
    rows, trained_rows = (_names_in(own, at, separator) if own else [] for own in (table, training))
    tally = Counter(name for row in (*rows, *trained_rows) for name in row)
    blank = {name for name in tally if name.lower() in _BLANK} - set(labelling.class_map or ())
    words = {name for name in tally if not _WHOLE.fullmatch(name)} - blank
    numbers = tally.keys() - words - blank
    if labelling.class_map is None and numbers and all(name.lower() in MISSING for name in words):
        blank, words = blank | words, set()
    if blank:
        warn(
            f"{table.path} has {listing(map(repr, sorted(blank)))} as its {table.names[at]!r}, "
            "which stands for no class. If it is one, list it in class_map=."
        )
        rows, trained_rows = (
            [[n for n in row if n not in blank] for row in part] for part in (rows, trained_rows)
        )
    found, trained = ({name for row in part for name in row} for part in (rows, trained_rows))
    if labelling.class_map is None and not words:
        labels = {name: int(name) for name in sorted(found | trained)}
        names = numbered_classes(names_by_label(labels), table.path)
    else:
        if labelling.class_map is None:
            if numbers:
                _check_odd_cells(table, at, rows, tally, words)
            if not (several or declared):
                _check_not_tags(table, at, rows, found)
            labelling.check(found, trained)
        labels = labelling.labels(found, trained)
        names = class_names(names_by_label(labels))
        warn_of_twins(found, table.path)
    for (number, _), row in zip(table.rows, rows, strict=True):
        for name in row:
            label = labels.get(name, -2)
            if (label < 0 and label not in NO_CLASS) or (several and label >= len(names)):
                raise SourceError(
                    f"{table.place(number)} has the class {name!r}; add it to a class_map."
                )
    if not several:
        if len(found) > max(0.9 * len(rows), 50) and words and not declared:
            warn(
                f"{table.path} has {len(found):,} classes in {len(rows):,} rows; if they are text, "
                f"pass fields={{{table.names[at]!r}: 'text'}}."
            )
        return Field("label", names), [labels[row[0]] if row else -1 for row in rows]
    hot = np.zeros((len(rows), len(names)), np.uint8)
    for own, row in zip(hot, rows, strict=True):
        own[[labels[name] for name in row if labels[name] >= 0]] = 1
    return _multi_hot(names), hot


def class_name(cell: str) -> str:
    """A cell as a class name. Spreadsheets write the label 3 as 3.0, and NumPy as 3.0e+00."""
    name = normalized(cell.strip())
    if re.fullmatch(r"-?\d\.\d+e\+\d\d", name, re.A | re.I) and float(name).is_integer():
        return str(int(float(name)))
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", name)


def _multi_hot(names: tuple[str, ...]) -> Field:
    return Field("array", names, dtype="float32", shape=(len(names),))


def _names_in(table: Table, at: int, separator: str | None) -> list[list[str]]:
    rows = []
    for cell, value in zip(table.cells(at), values_of(table, at, True), strict=True):
        parts = value if isinstance(value, list) else cell.split(separator) if separator else [cell]
        rows.append([name for part in parts if (name := class_name(str(part)))])
    return rows


def _first(table: Table, rows: list[list[str]], names: set[str]) -> tuple[str, str]:
    """The place of the first of these names, and that name."""
    for (number, _), row in zip(table.rows, rows, strict=True):
        for name in names.intersection(row):
            return table.place(number), name
    return f"The training table beside {table.path}", min(names)


def _check_odd_cells(
    table: Table, at: int, rows: list[list[str]], tally: Counter[str], words: set[str]
) -> None:
    """A stray word among numbers would turn them all into names, and renumber them."""
    count, total = sum(tally[name] for name in words), sum(tally.values())
    if 2 * count > total or any(re.fullmatch(r"\d+([ ,;|]+\d+)+", name) for name in words):
        return
    place, name = _first(table, rows, words)
    found = f"{place} has {name!r} among the numbers of {table.names[at]!r}"
    if count <= max(1, total // 100) or all(map(_PLACEHOLDER.fullmatch, words)):
        raise SourceError(
            f"{found}. Mend it, pass missing=[{name!r}] if it stands for no label, or list all "
            "classes in class_map= if they are names."
        )
    warn(f"{found}, so all are taken as names and numbered anew; class_map= sets their labels.")


def _check_not_tags(table: Table, at: int, rows: list[list[str]], found: set[str]) -> None:
    for separator in ";|, ":
        parts = {n: [p.strip() for p in n.split(separator) if p.strip()] for n in found}
        uses = Counter(part for own in parts.values() for part in set(own))
        split = {name for name in found if separator in name}
        # Class names have commas and spaces too, but their parts do not recur in many mixes.
        mixed = {n for n in split if all(uses[p] > 1 or p.isdecimal() for p in parts[n])}
        recur = any(uses[part] > 1 for name in split for part in parts[name])
        is_plural = table.titles[at] == "tags" or (table.titles[at] == "labels" and recur)
        alone = any(uses[name] > 1 for name in found - split) or all(map(str.isdecimal, uses))
        if split and (separator in ";|" or is_plural or (alone and 2 * len(mixed) >= len(split))):
            place, name = _first(table, rows, split)
            raise SourceError(
                f"{place} has the label {name!r}; pass label_separator={separator!r} if that is "
                f"several, or fields={{{table.names[at]!r}: 'label'}} if it is one."
            )
