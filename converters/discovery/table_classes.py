"""What the cells of a table's label columns mean."""

import re
from collections import Counter
from collections.abc import Mapping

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
#: The class names in each row of a table.
_Names = list[list[str]]


def flags(table: Table, columns: list[int]) -> tuple[Field, np.ndarray]:
    """Read labels that have a column for each class, with its flag or its share."""
    values = np.empty((len(table.rows), len(columns)), np.float32)
    for index, column in enumerate(columns):
        numbers = values_of(table, column, as_numbers=True)
        for row, ((line, cells), value) in enumerate(zip(table.rows, numbers, strict=True)):
            value = FLAGS.get(cells[column].lower(), value)
            if not isinstance(value, int | float):
                raise SourceError(
                    f"{table.where(line)} holds {cells[column]!r}, not 0, 1 or a share."
                )
            values[row, index] = value
    return _multi_hot(tuple(table.names[column] for column in columns)), values


def classes(
    table: Table,
    column: int,
    separator: str | None,
    labelling: Labelling,
    training: Table | None,
    declared: bool,
) -> tuple[Field, list[int] | np.ndarray]:
    """One column of class names or numbers. A cell holds several as a list, or by `separator`.

    A column that is `declared` a label is taken at the user's word. Classes get the labels that
    they have in the `training` table.
    """
    has_lists = any(isinstance(value, list) for value in values_of(table, column, as_numbers=True))
    is_multi_label = bool(separator) or has_lists
    rows = _names_in(table, column, separator)
    training_rows = _names_in(training, column, separator) if training else []

    blanks = _blanks(_distinct(rows + training_rows), labelling)
    if blanks:
        warn(
            f"{table.path} has {listing(map(repr, sorted(blanks)))} as its "
            f"{table.names[column]!r}, which stands for no class. If it is one, list it in "
            "class_map=."
        )
    counts = Counter(name for row in rows + training_rows for name in row)
    rows, training_rows = _without(rows, blanks), _without(training_rows, blanks)
    found, trained = _distinct(rows), _distinct(training_rows)
    words = {name for name in found | trained if not _WHOLE.fullmatch(name)}

    if labelling.class_map is None and not words:  # the numbers are the labels
        labels = {name: int(name) for name in sorted(found | trained)}
        names = numbered_classes(names_by_label(labels), table.path)
    else:
        if labelling.class_map is None:
            if words != found | trained:
                _check_odd_cells(table, column, rows, counts, words)
            if not (is_multi_label or declared):
                _check_not_tags(table, column, rows, found)
            labelling.check(found, trained)
        labels = labelling.labels(found, trained)
        names = class_names(names_by_label(labels))
        warn_of_twins(found, table.path)

    _check_all_have_labels(table, rows, labels, len(names) if is_multi_label else None)
    if is_multi_label:
        return _multi_hot(names), _flags_of(rows, labels, len(names))
    if words and not declared and len(found) > max(0.9 * len(rows), 50):
        warn(
            f"{table.path} has {len(found):,} classes in {len(rows):,} rows; if they are text, "
            f"pass fields={{{table.names[column]!r}: 'text'}}."
        )
    return Field("label", names), [labels[row[0]] if row else -1 for row in rows]


def class_name(cell: str) -> str:
    """A cell as a class name. Spreadsheets write the label 3 as 3.0, and NumPy as 3.0e+00."""
    name = normalized(cell.strip())
    if re.fullmatch(r"-?\d\.\d+e\+\d\d", name, re.A | re.I) and float(name).is_integer():
        return str(int(float(name)))
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", name)


def _multi_hot(names: tuple[str, ...]) -> Field:
    return Field("array", names, dtype="float32", shape=(len(names),))


def _names_in(table: Table, column: int, separator: str | None) -> _Names:
    rows = []
    values = values_of(table, column, as_numbers=True)
    for cell, value in zip(table.cells(column), values, strict=True):
        if isinstance(value, list):
            items = value
        elif separator:
            items = cell.split(separator)
        else:
            items = [cell]
        names = [class_name(str(item)) for item in items]
        rows.append([name for name in names if name])
    return rows


def _distinct(rows: _Names) -> set[str]:
    return {name for row in rows for name in row}


def _without(rows: _Names, unwanted: set[str]) -> _Names:
    if not unwanted:
        return rows
    return [[name for name in row if name not in unwanted] for row in rows]


def _blanks(names: set[str], labelling: Labelling) -> set[str]:
    """Those of a column's names that stand for no class."""
    blanks = {name for name in names if name.lower() in _BLANK}
    if labelling.class_map is not None:
        return blanks - labelling.class_map.keys()
    numbers = {name for name in names if _WHOLE.fullmatch(name)}
    words = names - numbers - blanks
    if numbers and all(word.lower() in MISSING for word in words):
        return blanks | words
    return blanks


def _check_all_have_labels(
    table: Table, rows: _Names, labels: Mapping[str, int], flag_count: int | None
) -> None:
    """With a `flag_count`, each label must also have a flag among that many."""
    for (line, _), row in zip(table.rows, rows, strict=True):
        for name in row:
            label = labels.get(name)
            if label is None or label < 0:
                is_valid = label in NO_CLASS
            else:
                is_valid = flag_count is None or label < flag_count
            if not is_valid:
                raise SourceError(
                    f"{table.where(line)} has the class {name!r}; add it to a class_map."
                )


def _flags_of(rows: _Names, labels: Mapping[str, int], count: int) -> np.ndarray:
    all_flags = np.zeros((len(rows), count), np.uint8)
    for row_flags, row in zip(all_flags, rows, strict=True):
        row_flags[[labels[name] for name in row if labels[name] >= 0]] = 1
    return all_flags


def _first(table: Table, rows: _Names, names: set[str]) -> tuple[str, str]:
    """Where the first of these names stands, and that name."""
    for (number, _), row in zip(table.rows, rows, strict=True):
        for name in names.intersection(row):
            return table.where(number), name
    return f"The training table beside {table.path}", min(names)


def _check_odd_cells(
    table: Table, column: int, rows: _Names, counts: Counter[str], words: set[str]
) -> None:
    """A stray word among numbers would turn them all into names, and renumber them."""
    count, total = sum(counts[name] for name in words), sum(counts.values())
    if 2 * count > total or any(re.fullmatch(r"\d+([ ,;|]+\d+)+", name) for name in words):
        return
    where, name = _first(table, rows, words)
    found = f"{where} has {name!r} among the numbers of {table.names[column]!r}"
    if count <= max(1, total // 100) or all(map(_PLACEHOLDER.fullmatch, words)):
        raise SourceError(
            f"{found}. Mend it, pass missing=[{name!r}] if it stands for no label, or list all "
            "classes in class_map= if they are names."
        )
    warn(f"{found}, so all are taken as names and numbered anew; class_map= sets their labels.")


def _check_not_tags(table: Table, column: int, rows: _Names, found: set[str]) -> None:
    """Refuse cells such as `cat;dog`, which would each become a class of its own."""
    for separator in ";|, ":
        joined = {name for name in found if separator in name}
        if not joined:
            continue
        if separator in ";|" or _look_like_tags(found, joined, separator, table.titles[column]):
            where, name = _first(table, rows, joined)
            raise SourceError(
                f"{where} has the label {name!r}; pass label_separator={separator!r} if that is "
                f"several, or fields={{{table.names[column]!r}: 'label'}} if it is one."
            )


def _look_like_tags(names: set[str], joined: set[str], separator: str, title: str) -> bool:
    """Class names have commas and spaces too, but their words do not recur in many mixes.

    `joined` are the `names` that hold the separator.
    """
    tags = {name: [tag.strip() for tag in name.split(separator) if tag.strip()] for name in names}
    uses = Counter(tag for name_tags in tags.values() for tag in set(name_tags))
    if title == "tags":
        return True
    if title == "labels" and any(uses[tag] > 1 for name in joined for tag in tags[name]):
        return True
    some_stand_alone = any(uses[name] > 1 for name in names - joined)
    if not some_stand_alone and not all(map(str.isdecimal, uses)):
        return False
    mixes = [name for name in joined if all(uses[tag] > 1 or tag.isdecimal() for tag in tags[name])]
    return 2 * len(mixes) >= len(joined)
