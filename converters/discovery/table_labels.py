"""Which columns of a table hold its labels."""

import re
from collections.abc import Collection, Mapping

from dali_pipes.converters.formats.delimited import ColumnChoice, Table
from dali_pipes.converters.formats.tables import values_of
from dali_pipes.errors import SourceError, listing

FLAGS = {"0": 0, "0.0": 0, "": 0, "false": 0, "no": 0, "1": 1, "1.0": 1, "true": 1, "yes": 1}
#: PyTorch's losses ignore -100.
NO_CLASS = (-1, -100)
_LABELS = ("label", "labels", "class", "classname", "classid", "category", "target", "tags")
_OTHER_LABELS = ("choice", "labelname", "categoryname", "categoryid")
_TEXTS = ("caption", "captions", "text", "prompt", "description", "sentence", "transcription")
_BOOKKEEPING = re.compile(
    r"split|id|index|unnamed0|k?fold|(is)?(train|val|valid|validation|test)set|is(train|val|valid|validation|test)|"
)


def main_columns(
    table: Table, given: ColumnChoice, keys: list[int], kinds: Mapping[int, str], has_classes: bool
) -> tuple[list[int], list[int]]:
    """The columns that make the label, or else those that are the main target as they stand.

    `keys` are the columns that name a row's file, and `kinds` the declared ones by column.
    `has_classes` is set if an option is about classes.
    """
    if given is None:
        declared_labels = [column for column, kind in kinds.items() if kind == "label"]
        if declared_labels:
            given = declared_labels[0]
    labels = _label_columns(table, given, keys, kinds, has_classes)
    if len(labels) == 1 and not has_classes:
        (column,) = labels
        kind = kinds.get(column) or _inferred_kind(table, column)
        return (labels, []) if kind == "label" else ([], labels)
    if labels:
        return labels, []
    main = _candidates(table, keys)
    if main and has_classes:
        raise SourceError(
            f"No column of {table.path} is known to hold classes; pass label_column=."
        )
    return [], main


def titled_label(table: Table, among: Collection[int]) -> list[int]:
    """The columns whose titles say that they hold classes."""
    for titles in (_LABELS, _OTHER_LABELS):
        if columns := [column for column in among if table.titles[column] in titles]:
            return columns
    return []


def _inferred_kind(table: Table, column: int) -> str:
    """Whether the one column of targets is a `label` or an `array`."""
    if line := _free_text(table, column):
        name = table.names[column]
        raise SourceError(
            f"{table.where(line)} has a sentence as its {name!r}, and hardly two rows agree; "
            f"pass fields={{{name!r}: 'text'}} for text, or 'label' for classes."
        )
    return "array" if _holds_no_classes(table, column) else "label"


def _candidates(table: Table, taken: Collection[int]) -> list[int]:
    titles = enumerate(table.titles)
    return [
        column
        for column, title in titles
        if column not in taken and not _BOOKKEEPING.fullmatch(title)
    ]


def _label_columns(
    table: Table, given: ColumnChoice, keys: list[int], declared: Collection[int], has_classes: bool
) -> list[int]:
    """The column of classes, or those with a flag or a share for each class. There may be none."""
    if given is not None:
        return table.columns(given)
    others = _candidates(table, [*keys, *declared])
    named = titled_label(table, others)
    if len(named) == 1:
        return named
    if len(others) > 1 and _are_flags(table, others):
        return others

    def is_no_label(column: int) -> bool:
        is_text = not has_classes and (table.titles[column] in _TEXTS or _free_text(table, column))
        return bool(is_text) or _holds_no_classes(table, column)

    if declared or any(map(is_no_label, others)):
        others = named
    if len(others) > 1:
        raise SourceError(
            f"{table.path} has the columns {listing(table.names, 20)}; choose with label_column=, "
            "which takes a list for a column a class, or [] if none holds classes."
        )
    return others


def _are_flags(table: Table, columns: list[int]) -> bool:
    """Whether all are 0, 1, -1 for uncertain, or soft labels rather than measurements."""
    values = []
    for column in columns:
        pairs = zip(table.cells(column), values_of(table, column, as_numbers=True), strict=True)
        column_values = [FLAGS.get(cell.lower(), value) for cell, value in pairs]
        if not all(map(_is_flag_or_share, column_values)):
            return False
        values.append(column_values)
    rows = list(zip(*values, strict=True))
    whole_numbers = sum(value % 1 == 0 for row in rows for value in row)
    if 3 * whole_numbers >= len(rows) * len(columns):
        return True
    return all(abs(sum(row) - 1) < 0.02 for row in rows)


def _is_flag_or_share(value: object) -> bool:
    return isinstance(value, int | float) and (value == -1 or 0 <= value <= 1)


def _holds_no_classes(table: Table, column: int) -> bool:
    """Whether a column has fractions, negative numbers, arrays or nested objects."""

    def is_no_class(value: object) -> bool:
        if isinstance(value, list):
            return not all(isinstance(item, str) for item in value)
        if isinstance(value, int | float):
            return bool(value % 1 > 0 or (value < 0 and value not in NO_CLASS))
        return isinstance(value, dict)

    values = [value for value in values_of(table, column, as_numbers=True) if value is not None]
    is_mostly_text = 2 * sum(isinstance(value, str) for value in values) > len(values)
    return not is_mostly_text and any(map(is_no_class, values))


def _free_text(table: Table, column: int) -> int | None:
    """The first line of a column whose cells are several words long, and hardly ever the same."""
    values = zip(table.rows, values_of(table, column), strict=True)
    texts = [(line, value) for (line, _), value in values if value and isinstance(value, str)]
    # Chinese and Japanese have no spaces, and about two characters to a word.
    words = sum(len(re.findall(r"[\u3040-\u9fff]{2}|\S+", value)) for _, value in texts)
    are_long = words >= 4 * len(texts)
    mostly_differ = len({value for _, value in texts}) > 0.8 * len(texts)
    return texts[0][0] if len(texts) > 1 and are_long and mostly_differ else None
