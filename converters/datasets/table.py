"""A CSV, Parquet or JSON Lines table of image paths, with their labels and further columns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from dali_pipes.converters import box_records
from dali_pipes.converters.columns import (
    FILE_KINDS,
    LOOK_AHEAD,
    ColumnType,
    free_names,
    stored_value,
)
from dali_pipes.converters.discovery import (
    layouts,
    listed_files,
    splits,
    table_boxes,
    table_classes,
    table_files,
    table_labels,
)
from dali_pipes.converters.discovery.classes import (
    Labelling,
    class_names,
    names_by_label,
    with_background,
)
from dali_pipes.converters.discovery.spelling import on_disk
from dali_pipes.converters.discovery.table_boxes import BoxTable
from dali_pipes.converters.formats import tables
from dali_pipes.converters.formats.delimited import Table
from dali_pipes.converters.source import Request, Source, Span, Stated
from dali_pipes.converters.writing.field_files import size_of
from dali_pipes.errors import SourceError, one_of, warn
from dali_pipes.fields import Field

#: A field, with its value in each row.
Column = tuple[Field, Any]


def csv(
    request: Request,
    *,
    annotations: Any = None,
    path_column: str | int | None = None,
    label_column: str | int | Sequence[str | int] | None = None,
    label_separator: str | None = None,
    class_map: Any = None,
    class_order: str | None = None,
    missing: Any = (),
    box_columns: Any = None,
    box_format: str | None = None,
    check_sizes: bool = True,
    exif: str = "apply",
) -> Source:
    """A CSV, Parquet or JSON Lines table of image paths, with labels, boxes or other columns."""
    root, path = table_files.locate(request, annotations)
    missing = sorted(map(str, missing if isinstance(missing, list | tuple | set) else [missing]))
    table = table_files.read(path, request, path_column, missing)
    if not table.rows:
        raise SourceError(f"{path} is empty: it lists no image.")
    declared = {table.column(name): name for name in request.fields if name != "image"}
    kinds = {at: request.fields[name] for at, name in declared.items()}
    if path_column is None:
        files = table_files.path_column(table, declared, request)
    else:
        files = table.column(path_column)
    for number, cells in table.rows:
        if not cells[files]:
            raise SourceError(f"{table.place(number)} names no image.")
    training = cache(partial(_training, table, request, path_column, missing))
    labelling = Labelling.of(class_map, class_order)

    asked = box_columns is not None or box_format is not None
    boxes = table_boxes.find(table, files, box_columns, label_column, asked, declared)
    columns: dict[str, Column] = {}
    labels: list[int] = []
    main: list[int] = []
    if boxes:
        table = boxes.images
    else:
        has_classes = class_map is not None or bool(label_separator)
        labels, main = table_labels.main_columns(table, label_column, files, kinds, has_classes)
        if len(labels) > 1:
            columns["label"] = table_classes.flags(table, labels)
        elif labels:
            _check_label(table, files, labels[0])
            columns["label"] = table_classes.classes(
                table, labels[0], label_separator, labelling, training(), labels[0] in declared
            )
        elif not main:
            columns["label"] = (
                Field("label", class_names(names_by_label(labelling.labels(())))),
                [-1] * len(table.rows),
            )

    used = [files, *labels, *(boxes.used if boxes else ())]
    names = _further_columns(table, used, declared, ["objects"] if boxes else columns)
    for at, name in names.items():
        if kinds.get(at) == "label":
            own = Labelling.of(None, class_order)
            columns[name] = table_classes.classes(table, at, None, own, training(), True)
        else:
            columns[name] = _column(table, at, kinds.get(at), root, at in main)
    if len(labels) == 1 and labels[0] in declared:
        columns[declared[labels[0]]] = columns["label"]

    split, rows = _split(table, request.split)
    listed = [table.rows[row][1][files] for row in rows]
    images = listed_files.located(listed, root, path, split, request.is_image)
    fields = {name: field for name, (field, _) in columns.items()}
    targets: list[Any] = [{name: own[row] for name, (_, own) in columns.items()} for row in rows]
    further = [value for own in targets for value in own.values() if isinstance(value, Path)]
    if boxes:
        sibling = training()
        trained = sibling and table_boxes.find(
            sibling, files, box_columns, label_column, True, declared
        )
        reader = _box_reader(
            boxes, trained or None, dict(zip(rows, images, strict=True)), box_format, labelling
        )
        fields = {"objects": reader.field, **fields}
        targets = [
            Stated(
                boxes.sizes[row] if boxes.sizes else None,
                table.place(table.rows[row][0]),
                partial(reader.read, boxes.records[row], own),
            )
            for row, own in zip(rows, targets, strict=True)
        ]
    reuse_key: dict[str, Any] = {"file": path.name, "columns": used, "separator": label_separator}
    reuse_key |= {k: v for k, v in {"missing": missing, "box_format": box_format}.items() if v}
    source = layouts.files_source(
        root,
        split,
        fields,
        list(zip(images, targets, strict=True)),
        [path, *further],
        [names[at] for at in main],
        **layouts.size_options(one_of("exif", exif, ("apply", "ignore")), check_sizes),
        **reuse_key,
        **labelling.reuse_key,
    )
    alias = table.names[labels[0]] if len(labels) == 1 else "label"
    return replace(source, label_column=None if alias == "label" else alias, columns=list(fields))


def _training(
    table: Table, request: Request, path_column: Any, missing: Collection[str]
) -> Table | None:
    """The training table beside this one. Only a table with classes needs it."""
    path = table_files.training_path(table.path)
    found = path and table_files.read(path, request, path_column, missing)
    return found if found and found.titles == table.titles else None


def _check_label(table: Table, files: int, at: int) -> None:
    if not any(table.cells(at)):
        warn(f"The column {table.names[at]!r} of {table.path} is empty, so every label is -1.")
    first: dict[str, str] = {}
    for number, cells in table.rows:
        if first.setdefault(cells[files], cells[at]) != cells[at]:
            return warn(
                f"{table.place(number)} lists {cells[files]} again with another label, and each "
                "row is a sample. For several labels, join them in one cell and pass "
                "label_separator=; for boxes, pass box_columns=."
            )


def _box_reader(
    boxes: BoxTable,
    training: BoxTable | None,
    images: Mapping[int, Path],
    box_format: str | None,
    labelling: Labelling,
) -> box_records.BoxReader:
    """`images` are the split's, by row. A split has the classes of the training table too."""
    where, form = boxes.images.path, box_format or boxes.box_format
    if form is None:
        rows = [row for row in images if boxes.records[row]][:LOOK_AHEAD]
        samples = [(boxes.records[row], size_of(Span(str(on_disk(images[row]))))) for row in rows]
        form = box_records.format_of(samples, where)
    own, trained = (
        box_records.classes_in(part.records) if part else set() for part in (boxes, training)
    )
    labels = labelling.class_map
    if labels is None and any(isinstance(name, str) for name in own | trained):
        names = labelling.labels(set(map(str, own)), set(map(str, trained)))
        labels = with_background(names, where)
    records = (record for image in boxes.records for record in image)
    return box_records.BoxReader.like(records, form, where, labels, trained)


def _further_columns(
    table: Table, used: list[int], declared: Mapping[int, str], taken: Collection[str]
) -> dict[int, str]:
    """The field name of each other column that has a title or a value."""
    names = {
        at: declared.get(at) or name or f"column {at}"
        for at, name in enumerate(table.names)
        if at not in used and (name or any(cells[at] for _, cells in table.rows))
    }
    free = free_names(names.values(), taken)
    # A title that stands twice is numbered by its place.
    firsts = {name: at for at, name in reversed(names.items())}
    return {at: free[name] if firsts[name] == at else f"{name} {at}" for at, name in names.items()}


def _column(table: Table, at: int, kind: str | None, root: Path, is_main: bool) -> Column:
    cells = [cells[at] for _, cells in table.rows]
    if kind in FILE_KINDS:
        absent = SourceError(f"{table.path} names no {table.names[at]} for it")
        return Field(kind), [on_disk(root / cell) if cell else absent for cell in cells]
    as_written = kind == "text" and not table.values
    values = cells if as_written else tables.values_of(table, at, as_numbers=kind == "array")
    found = ColumnType(table.names[at], kind)
    for (number, _), value in zip(table.rows, values, strict=True):
        found.observe(value, table.place(number))
    field = found.field(len(values))
    if field.kind == "text" and kind is None and (odd := tables.odd_among_numbers(table, at)):
        message = (
            f"{table.place(odd[0])} has {odd[1]!r} among the numbers of {table.names[at]!r}, which "
            "makes that column text. Mend the cell, list it in missing=, or call the column 'text' "
            "in fields=."
        )
        if is_main:
            raise SourceError(message)
        warn(message)
    values = cells if field.kind == "text" and not table.values else values
    return field, [stored_value(value, field) for value in values]


def _split(table: Table, split: str | None) -> tuple[str | None, Sequence[int]]:
    """The split's name and its rows, where a column tells each row's split."""
    if split is None or "split" not in table.titles:
        return split, range(len(table.rows))
    at = table.column("split")
    cells = [cells[at] for _, cells in table.rows]
    split = splits.canonical(splits.choose(split, set(cells), table.path))
    return split, [row for row, cell in enumerate(cells) if splits.canonical(cell) == split]
