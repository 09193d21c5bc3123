"""Tables of objects: those with a row for each box, and those with a column of lists of boxes."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dali_pipes.converters.annotations import stated_size
from dali_pipes.converters.box_records import BOX_KEYS, WHERE, Records, records_in
from dali_pipes.converters.discovery.table_classes import class_name
from dali_pipes.converters.discovery.table_labels import titled_label
from dali_pipes.converters.formats.delimited import Table
from dali_pipes.converters.formats.tables import values_of
from dali_pipes.errors import OptionError, SourceError, listing, warn
from dali_pipes.fields import Size

#: The titles of a box's columns, after any `bbox` or `box`, and the format that they state.
_COLUMNS = {
    ("xmin", "ymin", "xmax", "ymax"): "xyxy",
    ("x1", "y1", "x2", "y2"): "xyxy",
    ("x0", "y0", "x1", "y1"): "xyxy",
    ("left", "top", "right", "bottom"): "xyxy",
    **{
        (x, y, *sides): form
        for sides in (("w", "h"), ("width", "height"))
        for x, y, form in [
            ("xcenter", "ycenter", "cxcywh"),
            ("cx", "cy", "cxcywh"),
            ("xmin", "ymin", "xywh"),
            ("left", "top", "xywh"),
            ("x", "y", None),
        ]
    },
}
_OF_A_BOX = re.compile(
    r"is(crowd|occluded|truncated|groupof|depiction|inside)|area|difficult|occluded|truncated|confidence|score"
)


@dataclass(frozen=True)
class BoxTable:
    """`images` has a row for each image, and `used` are the columns that are not about that."""

    images: Table
    records: list[Records]
    used: list[int]
    #: Where the titles tell it.
    box_format: str | None = None
    sizes: Sequence[Size | None] = ()


def find(
    table: Table, files: int, given: Any, label: Any, asked: bool, declared: Collection[int]
) -> BoxTable | None:
    """`given` and `label` name the columns of the box and its class. `asked` is set by an option.

    Unless asked, one box for each image is taken as a classification table's further columns.
    """
    for at in set(range(len(table.names))) - set(declared) if table.values else ():
        found = [records_in([] if v is None else v) for v in values_of(table, at)]
        if any(found) and None not in found:
            return BoxTable(table, [records or [] for records in found], [at])
    columns, form = box_columns(table, given, declared)
    if not columns:
        if asked:
            raise SourceError(f"{table.path} has {listing(table.names, 20)}; pass box_columns=.")
        return None
    if not asked and len(set(table.cells(files))) == len(table.rows):
        warn(
            f"{table.path} has one box for each image, which is kept as columns that transforms do "
            f"not move. For detection, pass box_format={form or 'xywh'!r}."
        )
        return None
    rest = [at for at in range(len(table.names)) if at not in (files, *columns, *declared)]
    labels = (
        titled_label(table, rest) if label is None else [table.column(label)] if label != [] else []
    )
    texts = [at for at in rest if table.titles[at] == "name" or len(rest) == 1]
    return _grouped(
        table, files, columns, form, (labels or (texts if label is None else []))[:1], rest
    )


def box_columns(
    table: Table, given: Any, declared: Collection[int]
) -> tuple[list[int], str | None]:
    """The columns of a box, if there are any, and the format that their titles state."""
    if given is not None:
        names = given if isinstance(given, list | tuple) else [given]
        if len(names) not in (1, 4):
            raise OptionError(f"box_columns is {given!r}; name four columns, or one of lists.")
        return [table.column(name) for name in names], None
    free = [(at, name) for at, name in enumerate(table.titles) if at not in declared]
    places = {name: at for at, name in free}
    places |= {short: at for at, name in free if (short := re.sub("^b?box", "", name)) != name}
    for titles, form in _COLUMNS.items():
        if all(name in places for name in titles):
            return [places[name] for name in titles], form
    return [places[name] for name in BOX_KEYS if name in places][:1], None


def _grouped(
    table: Table,
    files: int,
    columns: list[int],
    form: str | None,
    label: list[int],
    rest: list[int],
) -> BoxTable:
    groups: dict[str, list[int]] = {}
    for row, name in enumerate(table.cells(files)):
        groups.setdefault(name, []).append(row)

    def is_of_boxes(at: int) -> bool:
        cells = table.cells(at)
        varies = any(len({cells[row] for row in rows}) > 1 for rows in groups.values())
        return varies or bool(_OF_A_BOX.fullmatch(table.titles[at]))

    further = [at for at in rest if at not in label and is_of_boxes(at)]
    values = {at: values_of(table, at, as_numbers=at in columns) for at in (*columns, *further)}

    def record(row: int) -> Mapping[str, Any] | None:
        number, cells = table.rows[row]
        box = [values[at][row] for at in columns]
        if all(value is None for value in box):  # an image without objects
            return None
        own = {table.names[at]: values[at][row] for at in further}
        for name in filter(None, (class_name(cells[at]) for at in label)):
            own["category"] = int(name) if re.fullmatch(r"\d{1,18}", name) else name
        return {**own, "bbox": box if len(box) > 1 else box[0], WHERE: table.place(number)}

    firsts = [rows[0] for rows in groups.values()]
    images = table._replace(
        rows=[table.rows[row] for row in firsts],
        values=table.values and [[own[row] for row in firsts] for own in table.values],
    )
    records: list[Records] = [list(filter(None, map(record, rows))) for rows in groups.values()]
    of_images = [at for at in rest if at not in further]
    return BoxTable(images, records, [*columns, *label, *further], form, _sizes(images, of_images))


def _sizes(table: Table, among: list[int]) -> list[Size | None]:
    places = {re.sub("^(image|img)", "", table.titles[at]): at for at in among}
    if not {"height", "width"} <= places.keys():
        return []
    sides = (values_of(table, places[side], as_numbers=True) for side in ("height", "width"))
    return list(map(stated_size, *sides))
