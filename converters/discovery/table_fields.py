"""A table of files, whose other columns become fields."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from dali_pipes.aliases import StrPath
from dali_pipes.converters.columns import ColumnType, free_names
from dali_pipes.converters.discovery import (
    splits,
    table_classes,
    table_files,
    table_labels,
)
from dali_pipes.converters.discovery.classes import (
    Labelling,
    class_names,
    names_by_label,
)
from dali_pipes.converters.discovery.spelling import on_disk
from dali_pipes.converters.formats import tables
from dali_pipes.converters.formats.delimited import ColumnChoice, ColumnName, Table
from dali_pipes.converters.source import Request
from dali_pipes.errors import SourceError, warn
from dali_pipes.fields import Field, kind_of, kinds_given_as

#: A field, with its value in each row.
Column = tuple[Field, Sequence[object] | np.ndarray]


class ListedFiles:
    """`files` is the column of paths, which start from `root`. The arguments are `csv`'s."""

    def __init__(
        self,
        request: Request,
        annotations: StrPath | None,
        path_column: ColumnName | None,
        missing: object,
    ) -> None:
        self.root, path = table_files.locate(request, annotations)
        markers = missing if isinstance(missing, list | tuple | set) else [missing]
        self.missing = sorted(map(str, markers))
        self._read = partial(
            table_files.read, request=request, path_column=path_column, missing=self.missing
        )
        self.table = table = self._read(path)
        medium = "video" if request.of_videos else "image"
        if not table.rows:
            raise SourceError(f"{path} is empty: it lists no {medium}.")
        self._of_videos = request.of_videos
        #: By column: the name and the kind that `fields=` gives it.
        self.declared = {table.column(name): name for name in request.fields if name != "image"}
        self.kinds = {column: request.fields[name] for column, name in self.declared.items()}
        if path_column is None:
            self.files = table_files.path_column(table, self.declared, request)
        else:
            self.files = table.column(path_column)
        for number, cells in table.rows:
            if not cells[self.files]:
                raise SourceError(f"{table.where(number)} names no {medium}.")

    @cached_property
    def training(self) -> Table | None:
        """The training table beside this one. Only a table with classes needs it."""
        path = table_files.training_path(self.table.path)
        if path is None:
            return None
        training = self._read(path)
        return training if training.titles == self.table.titles else None

    def main_columns(
        self,
        label_column: ColumnChoice,
        separator: str | None,
        labelling: Labelling,
        apart: Sequence[int] = (),
    ) -> tuple[dict[str, Column], list[int], list[int]]:
        """The label if there is one, the columns that make it, and else those of the main target.

        The columns `apart` tell which part of its file a row is.
        """
        table, has_classes = self.table, labelling.class_map is not None or bool(separator)
        labels, main = table_labels.main_columns(
            table, label_column, [self.files, *apart], self.kinds, has_classes
        )
        label: Column
        if len(labels) > 1:
            label = table_classes.flags(table, labels)
        elif labels:
            (column,) = labels
            _check_label(table, [self.files, *apart], column, self._of_videos)
            is_declared = column in self.declared
            mostly_differ = 2 * len(set(table.cells(column))) > len(table.rows)
            if mostly_differ and not is_declared and not has_classes:
                _warn_of_written_numbers(table, column)
            label = table_classes.classes(
                table, column, separator, labelling, self.training, is_declared
            )
        elif main:
            return {}, labels, main
        else:  # the table only lists files
            names = class_names(names_by_label(labelling.labels(())))
            label = Field("label", names), [-1] * len(table.rows)
        return {"label": label}, labels, main

    def further_columns(
        self, used: list[int], taken: Collection[str], main: list[int], class_order: str | None
    ) -> tuple[dict[str, Column], list[str]]:
        """All but the `used` columns, under other names than those `taken`, and the main names."""
        names = _further_names(self.table, used, self.declared, taken)
        columns: dict[str, Column] = {}
        for column, name in names.items():
            kind = self.kinds.get(column)
            if kind == "label":
                labelling = Labelling.of(None, class_order)
                columns[name] = table_classes.classes(
                    self.table, column, None, labelling, self.training, declared=True
                )
            else:
                columns[name] = _column(self.table, column, kind, self.root, column in main)
        return columns, [names[column] for column in main]

    def with_alias(self, columns: dict[str, Column], labels: list[int]) -> str | None:
        """What the table calls the label. Where `fields=` names it, that becomes a field too."""
        if len(labels) == 1 and labels[0] in self.declared:
            columns[self.declared[labels[0]]] = columns["label"]
        alias = self.table.names[labels[0]] if len(labels) == 1 else "label"
        return None if alias == "label" else alias


def split_rows(table: Table, split: str | None) -> tuple[str | None, Sequence[int]]:
    """The split's name and its rows, where a column tells each row's split."""
    if split is None or "split" not in table.titles:
        return split, range(len(table.rows))
    column = table.column("split")
    cells = table.cells(column)
    split = splits.canonical(splits.choose(split, set(cells), table.path))
    return split, [row for row, cell in enumerate(cells) if splits.canonical(cell) == split]


def _check_label(table: Table, keys: list[int], column: int, of_videos: bool) -> None:
    """Warn of an empty column, and of rows that agree in the `keys` but not in their label."""
    if not any(table.cells(column)):
        warn(f"The column {table.names[column]!r} of {table.path} is empty, so every label is -1.")
    other = "stretches, pass time_columns=" if of_videos else "boxes, pass box_columns="
    first_labels: dict[tuple[str, ...], str] = {}
    for line, cells in table.rows:
        sample = tuple(cells[key] for key in keys)
        if first_labels.setdefault(sample, cells[column]) != cells[column]:
            warn(
                f"{table.where(line)} lists {sample[0]} again with another label, and each "
                "row is a sample. For several labels, join them in one cell and pass "
                f"label_separator=; for {other}."
            )
            return


def _further_names(
    table: Table, used: list[int], declared: Mapping[int, str], taken: Collection[str]
) -> dict[int, str]:
    """The field name of each other column that has a title or a value."""
    names = {}
    for column, title in enumerate(table.names):
        if column in used or not (title or any(table.cells(column))):
            continue
        names[column] = declared.get(column, title) or f"column {column}"

    free, seen = free_names(names.values(), taken), set()
    unique = {}
    for column, name in names.items():
        unique[column] = f"{name} {column}" if name in seen else free[name]
        seen.add(name)
    return unique


def _column(table: Table, column: int, kind: str | None, root: Path, is_main: bool) -> Column:
    """A column as a field. `kind` is the one that the user has declared, if any."""
    cells, name = table.cells(column), table.names[column]
    if kind in kinds_given_as("file"):
        absent = SourceError(f"{table.path} names no {name} for it")
        return Field(kind), [on_disk(root / cell) if cell else absent for cell in cells]

    values: Sequence[object] = cells
    if kind != "text" or table.values:
        values = tables.values_of(table, column, as_numbers=kind not in (None, "text"))
    column_type = ColumnType(name, kind)
    for (line, _), value in zip(table.rows, values, strict=True):
        column_type.observe(value, table.where(line))
    field = column_type.field(len(values))
    if field.kind == "text":
        if kind is None:
            _check_is_text(table, column, is_main)
        if not table.values:  # text stays as it was typed
            values = cells

    handler, parsed = kind_of(name, field), []
    for (line, _), value in zip(table.rows, values, strict=True):
        try:
            parsed.append(handler.parse_cell(value))
        except SourceError as error:
            raise SourceError(f"{table.where(line)} cannot be read: {error}.") from None
    return field, parsed


def _check_is_text(table: Table, column: int, is_main: bool) -> None:
    """A column that has turned out to be text may be one of numbers with a typing error."""
    odd = tables.odd_among_numbers(table, column)
    if odd is None:
        _warn_of_written_numbers(table, column)
        return
    line, cell = odd
    message = (
        f"{table.where(line)} has {cell!r} among the numbers of {table.names[column]!r}, which "
        "makes that column text. Mend the cell, list it in missing=, or call the column 'text' "
        "in fields=."
    )
    if is_main:
        raise SourceError(message)
    warn(message)


def _warn_of_written_numbers(table: Table, column: int) -> None:
    if example := tables.written_number(table, column):
        name = table.names[column]
        warn(
            f"The column {name!r} of {table.path} has numbers such as {example!r}, which are kept "
            f"as text. Write them bare, as in 1000.5, or pass fields={{{name!r}: 'text'}}."
        )
