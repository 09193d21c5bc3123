"""A CSV, Parquet or JSON Lines table of image paths, with their labels and further columns."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dali_pipes.converters.columns import FILE_KINDS, ColumnType, free_names, stored_value
from dali_pipes.converters.discovery import layouts, splits, table_labels
from dali_pipes.converters.discovery.classes import Labelling
from dali_pipes.converters.discovery.spelling import on_disk
from dali_pipes.converters.formats import delimited, tables
from dali_pipes.converters.formats.delimited import Table
from dali_pipes.converters.source import Request, Source
from dali_pipes.errors import SourceError, listing, one_of, warn
from dali_pipes.fields import Field

_PATHS = ("path", "filepath", "filename", "file", "imagepath", "imagename", "image", "img")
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
    exif: str = "apply",
) -> Source:
    """A CSV, Parquet or JSON Lines table of image paths, labels and any further columns."""
    root, path = _locate(request, annotations)
    known = (delimited.title(path_column),) if isinstance(path_column, str) else _PATHS
    table = _read(path, lambda titles: bool(set(known) & set(titles)), request)
    if not table.rows:
        raise SourceError(f"{path} is empty: it lists no image.")
    declared = {table.column(name): name for name in request.fields if name != "image"}
    files = (
        _path_column(table, declared, request) if path_column is None else table.column(path_column)
    )
    kinds = {at: request.fields[name] for at, name in declared.items()}
    has_classes = class_map is not None or bool(label_separator)
    labels, main = table_labels.main_columns(table, label_column, files, kinds, has_classes)
    labelling = Labelling.of(class_map, class_order)
    training = _training(table, request) if labels else None
    columns: dict[str, Column] = {}
    if len(labels) > 1:
        columns["label"] = table_labels.flags(table, labels)
    elif not main:
        columns["label"] = table_labels.classes(table, labels, label_separator, labelling, training)

    names = _further_columns(table, [files, *labels], declared, columns)
    for at, name in names.items():
        if kinds.get(at) == "label":
            own = Labelling.of(None, class_order)
            columns[name] = table_labels.classes(table, [at], None, own, training)
        else:
            columns[name] = _column(table, at, kinds.get(at), root)
    if len(labels) == 1 and labels[0] in declared:
        columns[declared[labels[0]]] = columns["label"]

    split, rows = _split(table, request.split)
    samples = []
    for row in rows:
        number, cells = table.rows[row]
        if not cells[files]:
            raise SourceError(f"{table.place(number)} names no image.")
        image = root / cells[files]
        image = image if image.suffix else layouts.image_file(root, cells[files])
        samples.append((image, {name: values[row] for name, (_, values) in columns.items()}))
    further = [value for _, own in samples for value in own.values() if isinstance(value, Path)]
    reuse_key: dict[str, Any] = {
        "file": path.name,
        "columns": [files, *labels],
        "separator": label_separator,
    }
    source = layouts.files_source(
        root,
        split,
        {name: field for name, (field, _) in columns.items()},
        samples,
        [path, *further],
        [names[at] for at in main],
        exif=one_of("exif", exif, ("apply", "ignore")),
        **reuse_key,
        **labelling.reuse_key,
    )
    alias = table.names[labels[0]] if len(labels) == 1 else "label"
    return replace(source, label_column=None if alias == "label" else alias, columns=list(columns))


def _read(path: Path, is_header: Callable[[list[str]], bool], request: Request) -> Table:
    if path.suffix.lower() in tables.TYPED_SUFFIXES:
        return tables.read_typed(path)
    return delimited.read(path, is_header, lambda cells: any(map(request.is_image, cells)))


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


def _column(table: Table, at: int, kind: str | None, root: Path) -> Column:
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
        warn(
            f"{table.place(odd[0])} has {odd[1]!r} among the numbers of {table.names[at]!r}, so "
            "that column is kept as text. Mend the cell, or call it 'text' in fields=."
        )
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


def _locate(request: Request, given: Any) -> tuple[Path, Path]:
    """The folder that paths start from, and the table."""
    root = request.existing_root()
    if given is not None:
        path = Path(given).expanduser()
        return root, (path if path.exists() else root / path).absolute()
    if root.is_file():
        return root.parent, root
    suffixes = {"csv": (".csv", ".tsv"), "parquet": (".parquet",), "jsonl": (".jsonl", ".ndjson")}
    found: dict[str, Path] = {}
    for wanted in (suffixes[request.name], *suffixes.values()):  # the named format comes first
        paths = (path for path in sorted(root.glob("[!.]*")) if path.suffix.lower() in wanted)
        found = found or {path.stem: path for path in paths}
    if len(found) == 1 and splits.canonical(*found) not in ("train", "val", "test"):
        return root, next(iter(found.values()))
    return root, found[splits.choose(request.split, found, f"{root}, by its tables,")]


def _path_column(table: Table, declared: Collection[int], request: Request) -> int:
    by_content = [
        at
        for at, cell in enumerate(table.rows[0][1])
        if request.is_image(cell) and at not in declared
    ]
    by_title = [table.titles.index(name) for name in _PATHS if name in table.titles]
    if (
        len(candidates := [at for at in by_title if at in by_content] or by_content or by_title)
        != 1
    ):
        raise SourceError(
            f"{table.path} has the columns {listing(table.names, 20)}; choose with path_column=."
        )
    return candidates[0]


def _training(table: Table, request: Request) -> Table | None:
    """The training table beside a validation or test table, whose classes that one shares."""
    sibling = table.path.with_stem("train")
    if splits.canonical(table.path.stem) not in ("val", "test") or not sibling.exists():
        return None
    found = _read(sibling, table.titles.__eq__, request)
    return found if found.titles == table.titles else None
