"""A table of files, whose other columns become fields."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from dali_pipes.converters.columns import (
    FILE_KINDS,
    ColumnType,
    free_names,
    stored_value,
)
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
from dali_pipes.converters.formats.delimited import Table
from dali_pipes.converters.source import Request
from dali_pipes.errors import SourceError, warn
from dali_pipes.fields import Field

#: A field, with its value in each row.
Column = tuple[Field, Any]


class ListedFiles:
    """`files` is the column of paths, which start from `root`. The arguments are `csv`'s."""

    def __init__(self, request: Request, annotations: Any, path_column: Any, missing: Any) -> None:
        self.root, path = table_files.locate(request, annotations)
        missing = missing if isinstance(missing, list | tuple | set) else [missing]
        self.missing = sorted(map(str, missing))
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
        self.kinds = {at: request.fields[name] for at, name in self.declared.items()}
        if path_column is None:
            self.files = table_files.path_column(table, self.declared, request)
        else:
            self.files = table.column(path_column)
        for number, cells in table.rows:
            if not cells[self.files]:
                raise SourceError(f"{table.place(number)} names no {medium}.")

    @cached_property
    def training(self) -> Table | None:
        """The training table beside this one. Only a table with classes needs it."""
        path = table_files.training_path(self.table.path)
        found = path and self._read(path)
        return found if found and found.titles == self.table.titles else None

    def main_columns(
        self,
        label_column: Any,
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
        if len(labels) > 1:
            label = table_classes.flags(table, labels)
        elif labels:
            (at,) = labels
            _check_label(table, [self.files, *apart], at, self._of_videos)
            is_declared = at in self.declared
            if not (is_declared or has_classes) and 2 * len(set(table.cells(at))) > len(table.rows):
                _warn_of_written_numbers(table, at)
            label = table_classes.classes(
                table, at, separator, labelling, self.training, is_declared
            )
        elif not main:
            names = class_names(names_by_label(labelling.labels(())))
            label = Field("label", names), [-1] * len(table.rows)
        else:
            return {}, labels, main
        return {"label": label}, labels, main

    def further_columns(
        self, used: list[int], taken: Collection[str], main: list[int], class_order: str | None
    ) -> tuple[dict[str, Column], list[str]]:
        """All but the `used` columns, under other names than those `taken`, and the main names."""
        names, columns = _further_names(self.table, used, self.declared, taken), {}
        for at, name in names.items():
            if self.kinds.get(at) == "label":
                own = Labelling.of(None, class_order)
                columns[name] = table_classes.classes(
                    self.table, at, None, own, self.training, True
                )
            else:
                columns[name] = _column(self.table, at, self.kinds.get(at), self.root, at in main)
        return columns, [names[at] for at in main]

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
    at = table.column("split")
    cells = [cells[at] for _, cells in table.rows]
    split = splits.canonical(splits.choose(split, set(cells), table.path))
    return split, [row for row, cell in enumerate(cells) if splits.canonical(cell) == split]


def _check_label(table: Table, keys: list[int], at: int, of_videos: bool) -> None:
    if not any(table.cells(at)):
        warn(f"The column {table.names[at]!r} of {table.path} is empty, so every label is -1.")
    other = "stretches, pass time_columns=" if of_videos else "boxes, pass box_columns="
    first: dict[tuple[str, ...], str] = {}
    for number, cells in table.rows:
        if first.setdefault(tuple(cells[key] for key in keys), cells[at]) != cells[at]:
            return warn(
                f"{table.place(number)} lists {cells[keys[0]]} again with another label, and each "
                "row is a sample. For several labels, join them in one cell and pass "
                f"label_separator=; for {other}."
            )


def _further_names(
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
    elif field.kind == "text" and kind is None:
        _warn_of_written_numbers(table, at)
    values = cells if field.kind == "text" and not table.values else values
    return field, [stored_value(value, field) for value in values]


def _warn_of_written_numbers(table: Table, at: int) -> None:
    if example := tables.written_number(table, at):
        name = table.names[at]
        warn(
            f"The column {name!r} of {table.path} has numbers such as {example!r}, which are kept "
            f"as text. Write them bare, as in 1000.5, or pass fields={{{name!r}: 'text'}}."
        )
