"""Which columns of a table hold its labels, and what their cells mean."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from dali_pipes.converters.discovery.classes import (
    MAX_LABEL,
    Labelling,
    class_names,
    names_by_label,
    normalized,
)
from dali_pipes.converters.formats import delimited
from dali_pipes.converters.formats.delimited import Table
from dali_pipes.converters.formats.tables import values_of
from dali_pipes.errors import SourceError, listing, warn
from dali_pipes.fields import Field

_LABELS = ("label", "labels", "class", "classname", "classid", "category", "target", "tags")
_TEXTS = ("caption", "captions", "text", "prompt", "description", "sentence", "transcription")
_BOOKKEEPING = ("split", "id", "index", "unnamed0", "")
_BLANK = ("", "nan", "n/a", "#n/a", "null")
_FLAGS = {"0": 0, "0.0": 0, "": 0, "false": 0, "no": 0, "1": 1, "1.0": 1, "true": 1, "yes": 1}


def main_columns(
    table: Table, given: Any, files: int, kinds: Mapping[int, str], has_classes: bool
) -> tuple[list[int], list[int]]:
    """The columns that make the label, or else those that are the main target as they stand.

    `kinds` are the declared ones by column. `has_classes` is set if an option is about classes.
    """
    if given is None:
        given = [at for at, kind in kinds.items() if kind == "label"][:1] or None
    labels = _label_columns(table, given, files, kinds)
    if len(labels) == 1 and not has_classes:
        (at,) = labels
        kind = kinds.get(at) or ("array" if _holds_no_classes(table, at) else "label")
        return (labels, []) if kind == "label" else ([], labels)
    if labels:
        return labels, []
    main = [at for at, name in enumerate(table.titles) if at != files and name not in _BOOKKEEPING]
    if main and has_classes:
        raise SourceError(
            f"No column of {table.path} is known to hold classes; pass label_column=."
        )
    return [], main


def _label_columns(table: Table, given: Any, files: int, declared: Collection[int]) -> list[int]:
    """The column of classes, or those with a flag for each class. There may be none."""
    if given is not None:
        names = given if isinstance(given, list | tuple) else [given]
        return [table.column(name) for name in names]
    others = [
        at
        for at, name in enumerate(table.titles)
        if at != files and at not in declared and name not in _BOOKKEEPING
    ]
    named = [at for at in others if table.titles[at] in _LABELS]
    if len(named) == 1:
        return named
    if len(others) > 1 and all(
        cells[at].lower() in _FLAGS for _, cells in table.rows for at in others
    ):
        return others
    if declared or any(table.titles[at] in _TEXTS or _holds_no_classes(table, at) for at in others):
        others = named
    if len(others) > 1:
        raise SourceError(
            f"{table.path} has the columns {listing(table.names, 20)}; choose with label_column=, "
            "or pass label_column=[] if none holds classes."
        )
    return others


def _holds_no_classes(table: Table, column: int) -> bool:
    """Whether a column has fractions, arrays or nested objects."""

    def is_no_class(value: Any) -> bool:
        if isinstance(value, list):
            return not all(isinstance(item, str) for item in value)
        return isinstance(value, dict) or (isinstance(value, float) and value % 1 > 0)

    return any(map(is_no_class, values_of(table, column)))


def flags(table: Table, columns: list[int]) -> tuple[Field, Any]:
    """Read labels that have a column for each class, with its flag or its share."""
    values = np.empty((len(table.rows), len(columns)), np.float32)
    for place, at in enumerate(columns):
        numbers = values_of(table, at, as_numbers=True)
        for row, ((number, cells), value) in enumerate(zip(table.rows, numbers, strict=True)):
            value = _FLAGS.get(cells[at].lower(), value)
            if not isinstance(value, int | float):
                raise SourceError(
                    f"{table.place(number)} holds {cells[at]!r}, not 0, 1 or a share."
                )
            values[row, place] = value
    return _multi_hot(tuple(table.names[at] for at in columns)), values


def _multi_hot(classes: tuple[str, ...]) -> Field:
    return Field("array", classes, dtype="float32", shape=(len(classes),))


def classes(
    table: Table,
    columns: list[int],
    separator: str | None,
    labelling: Labelling,
    training: Table | None,
) -> tuple[Field, Any]:
    """One column of class names or numbers, with several in a cell if there is a `separator`."""
    if table.values and any(
        isinstance(value, list) for at in columns for value in table.values[at]
    ):
        separator = "\n"  # by which the cell of a list joins its names

    def names_in(of: Table) -> list[list[str]]:
        cells = [cells[columns[0]] if columns else "" for _, cells in of.rows]
        parts = [cell.split(separator) if separator else [cell] for cell in cells]
        return [
            [_name(part) for part in own if part.strip().lower() not in _BLANK] for own in parts
        ]

    rows = names_in(table)
    found, trained = (
        {name for row in part for name in row}
        for part in (rows, names_in(training) if training else [])
    )
    if labelling.class_map is None and all(re.fullmatch(r"-1|\d{1,8}", name) for name in found):
        labels = {
            name: int(name) for name in sorted(found | trained) if re.fullmatch(r"-1|\d{1,8}", name)
        }
    else:
        labels = labelling.class_map or labelling.labels(found, trained)
        _warn_of_twins(table, found)
    for (number, _), row in zip(table.rows, rows, strict=True):
        for name in row:
            if labels.get(name, MAX_LABEL + 1) > MAX_LABEL:
                raise SourceError(
                    f"{table.place(number)} has the class {name!r}; add it to a class_map."
                )
            if not separator and labelling.class_map is None and re.search(r"[;|]", name):
                raise SourceError(
                    f"{table.place(number)} has the label {name!r}; pass label_separator= "
                    "if that is several, or class_map= if it is one."
                )
    names = class_names(names_by_label(labels))
    if not separator:
        return Field("label", names), [labels[row[0]] if row else -1 for row in rows]
    hot = np.zeros((len(rows), len(names)), np.uint8)
    for own, row in zip(hot, rows, strict=True):
        own[[labels[name] for name in row if labels[name] >= 0]] = 1
    return _multi_hot(names), hot


def _warn_of_twins(table: Table, names: set[str]) -> None:
    spellings: dict[str, str] = {}
    for name in sorted(names):
        twin = spellings.setdefault(
            delimited.title(unicodedata.normalize("NFKC", name)) or name, name
        )
        if twin != name:
            warn(f"{table.path} has both {twin!r} and {name!r}, which count as two classes.")
            return


def _name(cell: str) -> str:
    """A cell as a class name. Spreadsheets and data frames write the label 3 as 3.0."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", normalized(cell.strip()))
