"""A CSV, Parquet or JSON Lines table of image paths, with their labels and further columns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from dali_pipes.aliases import Keywords, StrPath
from dali_pipes.converters import box_records
from dali_pipes.converters.columns import (
    LOOK_AHEAD,
)
from dali_pipes.converters.datasets.run_lengths import run_lengths
from dali_pipes.converters.discovery import (
    layouts,
    listed_files,
    table_boxes,
)
from dali_pipes.converters.discovery.classes import (
    ClassMap,
    Labelling,
    with_background,
)
from dali_pipes.converters.discovery.spelling import on_disk
from dali_pipes.converters.discovery.table_boxes import BoxTable
from dali_pipes.converters.discovery.table_fields import Column, ListedFiles, split_rows
from dali_pipes.converters.formats.delimited import ColumnChoice, ColumnName, Table
from dali_pipes.converters.formats.names import is_video_name
from dali_pipes.converters.source import Request, SampleTargets, Source, Span, Stated
from dali_pipes.converters.writing.field_files import size_of
from dali_pipes.errors import OptionError, SourceError, one_of


def csv(
    request: Request,
    *,
    annotations: StrPath | None = None,
    path_column: ColumnName | None = None,
    label_column: ColumnChoice = None,
    label_separator: str | None = None,
    class_map: ClassMap | None = None,
    class_order: str | None = None,
    missing: str | Collection[str] = (),
    box_columns: ColumnChoice = None,
    box_format: str | None = None,
    rle_column: ColumnName | None = None,
    rle_order: str = "columns",
    check_sizes: bool = True,
    exif: str = "apply",
) -> Source:
    """A CSV, Parquet or JSON Lines table of image paths, with labels, boxes, masks or more."""
    listed = ListedFiles(request, annotations, path_column, missing)
    labelling = Labelling.of(class_map, class_order)
    path, first_file = listed.table.path, listed.table.rows[0][1][listed.files]
    if is_video_name(first_file):
        raise SourceError(
            f"{path} lists videos, such as {first_file}; convert it as 'video-table'."
        )

    if rle_column is not None:
        if request.fields or box_columns or box_format or label_separator:
            raise OptionError(
                "With rle_column, boxes come from the masks, and no other field is kept."
            )
        return run_lengths(request, listed, rle_column, rle_order, label_column, labelling, exif)

    def find_boxes(table: Table, asked: bool) -> BoxTable | None:
        return table_boxes.find(
            table, listed.files, box_columns, label_column, asked, listed.declared
        )

    # The main target: objects, a label, or the `main` columns as they stand.
    boxes = find_boxes(listed.table, asked=box_columns is not None or box_format is not None)
    columns: dict[str, Column] = {}
    labels: list[int] = []
    main: list[int] = []
    if boxes:
        listed.table = boxes.images
        used, taken = [listed.files, *boxes.used], ["objects"]
    else:
        columns, labels, main = listed.main_columns(label_column, label_separator, labelling)
        used, taken = [listed.files, *labels], list(columns)
    further_columns, target = listed.further_columns(used, taken, main, class_order)
    columns |= further_columns
    alias = listed.with_alias(columns, labels)

    split, rows = split_rows(listed.table, request.split)
    names = listed.table.cells(listed.files)
    images = listed_files.located(
        [names[row] for row in rows], listed.root, path, split, request.is_image
    )
    fields = {name: field for name, (field, _) in columns.items()}
    values = [{name: column[row] for name, (_, column) in columns.items()} for row in rows]
    further_files = [cell for row in values for cell in row.values() if isinstance(cell, Path)]
    targets: Sequence[object] = values
    if boxes:
        trained = find_boxes(listed.training, asked=True) if listed.training else None
        images_by_row = dict(zip(rows, images, strict=True))
        reader = _box_reader(boxes, trained, images_by_row, box_format, labelling)
        fields = {"objects": reader.field, **fields}
        targets = [
            _with_objects(boxes, reader, row, row_values)
            for row, row_values in zip(rows, values, strict=True)
        ]

    reuse_key: Keywords = {"file": path.name, "columns": used, "separator": label_separator}
    if listed.missing:
        reuse_key["missing"] = listed.missing
    if box_format:
        reuse_key["box_format"] = box_format
    source = layouts.files_source(
        listed.root,
        split,
        fields,
        list(zip(images, targets, strict=True)),
        [path, *further_files],
        target,
        **layouts.size_options(one_of("exif", exif, ("apply", "ignore")), check_sizes),
        **reuse_key,
        **labelling.reuse_key,
    )
    return replace(source, label_column=alias, columns=list(fields))


def _with_objects(
    boxes: BoxTable, reader: box_records.BoxReader, row: int, other_targets: SampleTargets
) -> Stated:
    line, _ = boxes.images.rows[row]
    size = boxes.sizes[row] if boxes.sizes else None
    read = partial(reader.read, boxes.records[row], other_targets)
    return Stated(size, boxes.images.where(line), read)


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
    found = box_records.classes_in(boxes.records)
    trained = box_records.classes_in(training.records) if training else set()
    labels = labelling.class_map
    if labels is None and any(isinstance(name, str) for name in found | trained):
        names = labelling.labels(set(map(str, found)), set(map(str, trained)))
        labels = with_background(names, where)
    records = (record for image in boxes.records for record in image)
    return box_records.BoxReader.like(records, form, where, labels, trained)
