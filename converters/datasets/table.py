"""A CSV, Parquet or JSON Lines table of image paths, with their labels and further columns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dali_pipes.converters import box_records
from dali_pipes.converters.columns import (
    LOOK_AHEAD,
)
from dali_pipes.converters.discovery import (
    layouts,
    listed_files,
    table_boxes,
)
from dali_pipes.converters.discovery.classes import (
    Labelling,
    with_background,
)
from dali_pipes.converters.discovery.spelling import on_disk
from dali_pipes.converters.discovery.table_boxes import BoxTable
from dali_pipes.converters.discovery.table_fields import Column, ListedFiles, split_rows
from dali_pipes.converters.formats.names import is_video_name
from dali_pipes.converters.source import Request, Source, Span, Stated
from dali_pipes.converters.writing.field_files import size_of
from dali_pipes.errors import SourceError, one_of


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
    listed_in = ListedFiles(request, annotations, path_column, missing)
    root, table, files, declared = (
        listed_in.root,
        listed_in.table,
        listed_in.files,
        listed_in.declared,
    )
    path, labelling = table.path, Labelling.of(class_map, class_order)
    if is_video_name(first := table.rows[0][1][files]):
        raise SourceError(f"{path} lists videos, such as {first}; convert it as 'video-table'.")

    asked = box_columns is not None or box_format is not None
    boxes = table_boxes.find(table, files, box_columns, label_column, asked, declared)
    columns: dict[str, Column] = {}
    labels: list[int] = []
    main: list[int] = []
    if boxes:
        table = listed_in.table = boxes.images
    else:
        columns, labels, main = listed_in.main_columns(label_column, label_separator, labelling)
    used = [files, *labels, *(boxes.used if boxes else ())]
    taken = ["objects"] if boxes else list(columns)
    further_columns, target = listed_in.further_columns(used, taken, main, class_order)
    columns |= further_columns
    alias = listed_in.with_alias(columns, labels)

    split, rows = split_rows(table, request.split)
    listed = [table.rows[row][1][files] for row in rows]
    images = listed_files.located(listed, root, path, split, request.is_image)
    fields = {name: field for name, (field, _) in columns.items()}
    targets: list[Any] = [{name: own[row] for name, (_, own) in columns.items()} for row in rows]
    further = [value for own in targets for value in own.values() if isinstance(value, Path)]
    if boxes:
        sibling = listed_in.training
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
    optional = {"missing": listed_in.missing, "box_format": box_format}
    reuse_key |= {k: v for k, v in optional.items() if v}
    source = layouts.files_source(
        root,
        split,
        fields,
        list(zip(images, targets, strict=True)),
        [path, *further],
        target,
        **layouts.size_options(one_of("exif", exif, ("apply", "ignore")), check_sizes),
        **reuse_key,
        **labelling.reuse_key,
    )
    return replace(source, label_column=alias, columns=list(fields))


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
