"""A table of masks as run lengths, as Kaggle's competitions have them."""

import re
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from dali_pipes.converters.annotations import objects_field
from dali_pipes.converters.discovery import layouts, listed_files
from dali_pipes.converters.discovery.classes import (
    Labelling,
    class_names,
    names_by_label,
    normalized,
    numbered_classes,
    with_background,
)
from dali_pipes.converters.discovery.table_fields import ListedFiles, split_rows
from dali_pipes.converters.formats import text
from dali_pipes.converters.formats.delimited import ColumnChoice, ColumnName, Table
from dali_pipes.converters.remarks import REMARKS, Tally
from dali_pipes.converters.source import Request, SampleTargets, Source
from dali_pipes.errors import OptionError, SourceError, one_of
from dali_pipes.fields import Field, Size
from dali_pipes.fields.regions import Extent, Regions

_CLASS_TITLES = ("classid", "class", "label", "category", "categoryid", "classname")
#: How tables write a row without a mask.
_NO_MASK = ("", "-1", "nan", "none")


class _Mask(NamedTuple):
    where: str
    runs: str
    #: None where `class_map` leaves its class out.
    label: int | None


def run_lengths(
    request: Request,
    listed: ListedFiles,
    rle_column: ColumnName,
    rle_order: str,
    label_column: ColumnChoice,
    labelling: Labelling,
    exif: str,
) -> Source:
    """Each row is one object of its image, or marks an image that has none."""
    one_of("rle_order", rle_order, ("columns", "rows"))
    table, runs = listed.table, listed.table.column(rle_column)
    class_column = _class_column(table, label_column)
    labels, classes = _labels(listed, class_column, labelling)
    split, rows = split_rows(table, request.split)

    by_image: dict[str, list[_Mask]] = {}
    for line, cells in (table.rows[row] for row in rows):
        masks = by_image.setdefault(cells[listed.files], [])
        if cells[runs].lower() in _NO_MASK:
            continue
        if class_column is not None and not cells[class_column]:
            raise SourceError(f"{table.where(line)} has a mask, but no class.")
        label = 1 if class_column is None else labels.get(normalized(cells[class_column]))
        masks.append(_Mask(table.where(line), cells[runs], label))
    images = listed_files.located(list(by_image), listed.root, table.path, split, request.is_image)
    readers = [partial(_objects, masks, rle_order) for masks in by_image.values()]

    remarks, used = Tally(), [listed.files, runs, class_column]
    others = [name for column, name in enumerate(table.names) if column not in used]
    remarks.add(table.path.name, [f"the column {name!r}" for name in others if name != "split"])
    return layouts.files_source(
        listed.root,
        split,
        {"objects": objects_field(classes, masks=Field("planes"))},
        list(zip(images, readers, strict=True)),
        [table.path],
        remarks=remarks,
        exif=one_of("exif", exif, ("apply", "ignore")),
        file=table.path.name,
        columns=used,
        rle_order=rle_order,
        **labelling.reuse_key,
    )


def _class_column(table: Table, given: ColumnChoice) -> int | None:
    if given is None:
        return next((table.titles.index(one) for one in _CLASS_TITLES if one in table.titles), None)
    columns = table.columns(given)
    if len(columns) > 1:
        raise OptionError("With rle_column, label_column names one column.")
    return columns[0] if columns else None


def _labels(
    listed: ListedFiles, column: int | None, labelling: Labelling
) -> tuple[dict[str, int], tuple[str, ...]]:
    """The label of each cell, and the classes. Numbers stay, and names count from 1."""
    if column is None:
        return {}, ("__background__", "object")
    labels = labelling.class_map
    if labels is None:
        found = set(map(normalized, listed.table.cells(column))) - {""}
        trained = set(map(normalized, listed.training.cells(column))) if listed.training else set()
        if all(re.fullmatch(r"\d+(\.0*)?", cell) for cell in found):
            labels = {cell: int(float(cell)) for cell in (found | trained) - {""}}
            names = {label: str(label) for label in labels.values()}
            return labels, numbered_classes(names, listed.table.path)
        labels = with_background(labelling.labels(found, trained - {""}), listed.table.path)
    return labels, class_names(names_by_label(labels))


def _objects(masks: Sequence[_Mask], order: str, size: Size) -> SampleTargets:
    kept = [mask for mask in masks if mask.label is not None]
    remarks = ["objects of the classes that class_map omits"] * (len(masks) - len(kept))
    extents: list[Extent] = []
    regions = Regions.of_masks(
        (_decoded(mask, order, size, remarks) for mask in kept), size, extents
    )
    objects = {"boxes": extents, "labels": [mask.label for mask in kept], "masks": regions}
    return {"objects": objects, REMARKS: remarks}


def _decoded(mask: _Mask, order: str, size: Size, remarks: list[str]) -> np.ndarray:
    """From pairs of a start, which counts from 1, and a length."""
    cells = re.split(r"[\s,]+", mask.runs.strip("[] "))
    numbers = text.integers(cells, len(cells) // 2 * 2, f"{mask.where} as run lengths,")
    starts, lengths = np.reshape(np.clip(numbers, -1, 2**40), (-1, 2)).astype(np.int64).T
    starts, area = starts - 1, size[0] * size[1]
    if starts.min() < 0 or lengths.min() < 0 or (starts + lengths).max() > area:
        raise SourceError(
            f"{mask.where} has runs outside the image's pixels, which count from 1 to {area:,}"
        )
    changes = np.zeros(area + 1, np.int16)
    np.add.at(changes, starts, 1)
    np.add.at(changes, starts + lengths, -1)
    line = changes[:-1].cumsum(dtype=np.int16) > 0
    by_columns, by_rows = line.reshape(size[::-1]), line.reshape(size)
    chosen, other = (by_columns, by_rows) if order == "columns" else (by_rows, by_columns)
    # In the wrong order, a shape falls apart into stripes. In a square it is only mirrored.
    overlaps = [np.count_nonzero(lines[1:] & lines[:-1]) for lines in (chosen, other)]
    remarks.append("run lengths")
    if overlaps[1] > 1.2 * overlaps[0] + 2:
        remarks.append("striped mask")
    return np.asarray(chosen.T if order == "columns" else chosen)
