"""Tables of objects: those with a row for each box, and those with a column of lists of boxes."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import cast

from dali_pipes.aliases import JsonObject
from dali_pipes.converters.annotations import stated_size
from dali_pipes.converters.box_records import BOX_KEYS, WHERE, Records, records_in
from dali_pipes.converters.discovery.table_classes import class_name
from dali_pipes.converters.discovery.table_labels import titled_label
from dali_pipes.converters.formats.delimited import ColumnChoice, ColumnName, Table
from dali_pipes.converters.formats.tables import values_of
from dali_pipes.errors import OptionError, SourceError, listing, warn
from dali_pipes.fields import Size

#: The titles of a box's columns, after any `bbox` or `box`, and the format that they state.
_COLUMNS: dict[tuple[str, ...], str | None] = {
    ("xmin", "ymin", "xmax", "ymax"): "xyxy",
    ("x1", "y1", "x2", "y2"): "xyxy",
    ("x0", "y0", "x1", "y1"): "xyxy",
    ("left", "top", "right", "bottom"): "xyxy",
    ("xcenter", "ycenter", "w", "h"): "cxcywh",
    ("cx", "cy", "w", "h"): "cxcywh",
    ("xmin", "ymin", "w", "h"): "xywh",
    ("left", "top", "w", "h"): "xywh",
    ("x", "y", "w", "h"): None,
    ("xcenter", "ycenter", "width", "height"): "cxcywh",
    ("cx", "cy", "width", "height"): "cxcywh",
    ("xmin", "ymin", "width", "height"): "xywh",
    ("left", "top", "width", "height"): "xywh",
    ("x", "y", "width", "height"): None,
}
#: The titles of columns that describe a box, even where all boxes of an image agree on them.
_OF_A_BOX = re.compile(
    r"is(crowd|occluded|truncated|groupof|depiction|inside)|area|difficult|occluded|truncated|confidence|score"
)


@dataclass(frozen=True)
class BoxTable:
    """A table's objects, grouped by image."""

    #: A row for each image.
    images: Table
    #: Each image's objects.
    records: list[Records]
    #: The columns that describe objects, and so are not fields of the image.
    used: list[int]
    #: Where the titles tell it.
    box_format: str | None = None
    sizes: Sequence[Size | None] = ()


def find(
    table: Table,
    file_column: int,
    given_columns: ColumnChoice,
    label_column: ColumnChoice,
    asked: bool,
    declared: Collection[int],
) -> BoxTable | None:
    """The table's objects, or None if it has none.

    `given_columns` and `label_column` are the user's options, and `asked` is set if any option is
    about boxes. Otherwise one box for each image counts as a classification table's further
    columns. The columns that `fields=` has `declared` are left alone.
    """
    if nested := _nested_objects(table, declared):
        return nested

    columns, box_format = box_columns(table, given_columns, declared)
    if not columns:
        if asked:
            raise SourceError(f"{table.path} has {listing(table.names, 20)}; pass box_columns=.")
        return None
    has_one_row_an_image = len(set(table.cells(file_column))) == len(table.rows)
    if has_one_row_an_image and not asked:
        warn(
            f"{table.path} has one box for each image, which is kept as columns that transforms do "
            f"not move. For detection, pass box_format={box_format or 'xywh'!r}."
        )
        return None

    taken = {file_column, *columns, *declared}
    others = [column for column in range(len(table.names)) if column not in taken]
    class_column = _class_column(table, label_column, others)
    return _grouped(table, file_column, columns, box_format, class_column, others)


def box_columns(
    table: Table, given: ColumnChoice, declared: Collection[int]
) -> tuple[list[int], str | None]:
    """The columns of a box, if there are any, and the format that their titles state."""
    if given is not None:
        if isinstance(given, list | tuple) and len(given) not in (1, 4):
            raise OptionError(f"box_columns is {given!r}; name four columns, or one of lists.")
        return table.columns(given), None

    by_title = {
        title: column for column, title in enumerate(table.titles) if column not in declared
    }
    for title, column in list(by_title.items()):
        if title.startswith(("box", "bbox")):
            by_title[re.sub("^b?box", "", title)] = column
    for titles, box_format in _COLUMNS.items():
        if all(title in by_title for title in titles):
            return [by_title[title] for title in titles], box_format
    for title in BOX_KEYS:  # one column that holds all four numbers
        if title in by_title:
            return [by_title[title]], None
    return [], None


def _nested_objects(table: Table, declared: Collection[int]) -> BoxTable | None:
    """In Parquet or JSON Lines, one cell may hold all of an image's objects."""
    if not table.values:
        return None
    for column, values in enumerate(table.values):
        if column in declared:
            continue
        by_row = [records_in([] if value is None else value) for value in values]
        if any(by_row) and None not in by_row:
            return BoxTable(table, [records or [] for records in by_row], [column])
    return None


def _class_column(table: Table, given: ColumnChoice, among: list[int]) -> int | None:
    """The column that holds each box's class."""
    if given == []:
        return None
    if given is not None:
        return table.column(cast(ColumnName, given))
    if titled := titled_label(table, among):
        return titled[0]
    if len(among) == 1:
        return among[0]
    return next((column for column in among if table.titles[column] == "name"), None)


def _grouped(
    table: Table,
    file_column: int,
    columns: list[int],
    box_format: str | None,
    class_column: int | None,
    others: list[int],
) -> BoxTable:
    """From a row for each box. `columns` hold the box, and `others` describe it or its image."""
    rows_by_file: dict[str, list[int]] = {}
    for row, name in enumerate(table.cells(file_column)):
        rows_by_file.setdefault(name, []).append(row)
    groups = list(rows_by_file.values())

    attributes = [
        column
        for column in others
        if column != class_column and _describes_boxes(table, column, groups)
    ]
    box_values = [values_of(table, column, as_numbers=True) for column in columns]
    attribute_values = {table.names[column]: values_of(table, column) for column in attributes}

    def record(row: int) -> JsonObject | None:
        line, cells = table.rows[row]
        box = [values[row] for values in box_values]
        if all(value is None for value in box):  # an image without objects
            return None
        found = {name: values[row] for name, values in attribute_values.items()}
        if class_column is not None and (name := class_name(cells[class_column])):
            found["category"] = int(name) if re.fullmatch(r"\d{1,18}", name) else name
        found["bbox"] = box if len(box) > 1 else box[0]
        found[WHERE] = table.where(line)
        return found

    records: list[Records] = [list(filter(None, map(record, rows))) for rows in groups]
    images = _with_rows(table, [rows[0] for rows in groups])
    used = columns + attributes
    if class_column is not None:
        used.append(class_column)
    of_images = [column for column in others if column not in attributes]
    return BoxTable(images, records, used, box_format, _sizes(images, of_images))


def _describes_boxes(table: Table, column: int, rows_by_image: list[list[int]]) -> bool:
    if _OF_A_BOX.fullmatch(table.titles[column]):
        return True
    cells = table.cells(column)
    return any(len({cells[row] for row in rows}) > 1 for rows in rows_by_image)


def _with_rows(table: Table, rows: list[int]) -> Table:
    values = None
    if table.values:
        values = [[column[row] for row in rows] for column in table.values]
    return table._replace(rows=[table.rows[row] for row in rows], values=values)


def _sizes(table: Table, among: list[int]) -> list[Size | None]:
    """Each image's size, where two of these columns state it."""
    by_title = {re.sub("^(image|img)", "", table.titles[column]): column for column in among}
    if "height" not in by_title or "width" not in by_title:
        return []
    heights = values_of(table, by_title["height"], as_numbers=True)
    widths = values_of(table, by_title["width"], as_numbers=True)
    return list(map(stated_size, heights, widths))
