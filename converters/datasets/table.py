"""A CSV file of image paths and their labels."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dali_pipes.converters.discovery import layouts, splits
from dali_pipes.converters.discovery.classes import (
    MAX_LABEL,
    Labelling,
    class_names,
    names_by_label,
    normalized,
)
from dali_pipes.converters.formats import delimited
from dali_pipes.converters.formats.delimited import Table
from dali_pipes.converters.source import Request, Source
from dali_pipes.converters.writing.images import is_image_name
from dali_pipes.errors import SourceError, listing, one_of, warn
from dali_pipes.fields import Field

_PATHS = ("path", "filepath", "filename", "file", "imagepath", "imagename", "image", "img")
_LABELS = ("label", "labels", "class", "classname", "classid", "category", "target", "tags")
_BLANK = ("", "nan", "n/a", "#n/a", "null")
_FLAGS = {"0": 0, "0.0": 0, "": 0, "false": 0, "no": 0, "1": 1, "1.0": 1, "true": 1, "yes": 1}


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
    """A table of image paths with one label each, or several."""
    root, path = _locate(request, annotations)
    known = (delimited.title(path_column),) if isinstance(path_column, str) else _PATHS
    table = delimited.read(
        path,
        lambda titles: bool(set(known) & set(titles)),
        lambda cells: any(map(is_image_name, cells)),
    )
    if not table.rows:
        raise SourceError(f"{path} is empty: it lists no image.")
    files = _path_column(table) if path_column is None else table.column(path_column)
    columns = _label_columns(table, label_column, files)
    labelling = Labelling.of(class_map, class_order)
    if len(columns) > 1:
        field, values = _flags(table, columns)
    else:
        field, values = _named(
            table, columns, label_separator, labelling, _training(path, table, columns)
        )
    rows = list(zip(table.rows, values, strict=True))
    split = request.split
    if split is not None and "split" in table.titles:
        at = table.column("split")
        split = splits.canonical(splits.choose(split, {cells[at] for _, cells in table.rows}, path))
        rows = [row for row in rows if splits.canonical(row[0][1][at]) == split]
    samples = []
    for (number, cells), value in rows:
        if not cells[files]:
            raise SourceError(f"{path}, line {number}, names no image.")
        image = root / cells[files]
        samples.append(
            (image if image.suffix else layouts.image_file(root, cells[files]), {"label": value})
        )
    reuse_key = {
        "file": path.name,
        "columns": [files, *columns],
        "separator": label_separator,
        **labelling.reuse_key,
    }
    exif = one_of("exif", exif, ("apply", "ignore"))
    return layouts.files_source(
        root, split, {"label": field}, samples, [path], exif=exif, **reuse_key
    )


def _locate(request: Request, given: Any) -> tuple[Path, Path]:
    """The folder that paths start from, and the table."""
    root = request.existing_root()
    if given is not None:
        path = Path(given).expanduser()
        return root, (path if path.exists() else root / path).absolute()
    if root.is_file():
        return root.parent, root
    found = {path.stem: path for path in sorted(root.glob("[!.]*.[cCtT][sS][vV]"))}
    if len(found) == 1 and splits.canonical(*found) not in ("train", "val", "test"):
        return root, next(iter(found.values()))
    return root, found[splits.choose(request.split, found, f"{root}, by its CSV files,")]


def _path_column(table: Table) -> int:
    by_content = [at for at, cell in enumerate(table.rows[0][1]) if is_image_name(cell)]
    by_title = [table.titles.index(name) for name in _PATHS if name in table.titles]
    if (
        len(candidates := [at for at in by_title if at in by_content] or by_content or by_title)
        != 1
    ):
        raise SourceError(
            f"{table.path} has the columns {listing(table.names, 20)}; choose with path_column=."
        )
    return candidates[0]


def _label_columns(table: Table, given: Any, files: int) -> list[int]:
    if given is not None:
        return [
            table.column(name) for name in (given if isinstance(given, list | tuple) else [given])
        ]
    others = [
        at
        for at, name in enumerate(table.titles)
        if at != files and name not in ("split", "id", "index", "unnamed0", "")
    ]
    named = [at for at in others if table.titles[at] in _LABELS]
    if len(named) == 1:
        return named
    if len(others) > 1 and not all(
        cells[at].lower() in _FLAGS for _, cells in table.rows for at in others
    ):
        raise SourceError(
            f"{table.path} has the columns {listing(table.names, 20)}; choose with label_column=."
        )
    return others


def _flags(table: Table, columns: list[int]) -> tuple[Field, Any]:
    """Read labels that have one column of flags for each class."""
    for number, cells in table.rows:
        if wrong := [cells[at] for at in columns if cells[at].lower() not in _FLAGS]:
            raise SourceError(f"{table.path}, line {number}, holds {wrong[0]!r}, not 0 or 1.")
    values = [[_FLAGS[cells[at].lower()] for at in columns] for _, cells in table.rows]
    return _multi_hot(tuple(table.names[at] for at in columns)), values


def _multi_hot(classes: tuple[str, ...]) -> Field:
    return Field("array", classes, dtype="float32", shape=(len(classes),))


def _training(path: Path, table: Table, columns: list[int]) -> Table | None:
    """The training table beside a validation or test table, whose classes that one shares."""
    sibling = path.with_stem("train")
    if splits.canonical(path.stem) not in ("val", "test") or not sibling.exists() or not columns:
        return None
    found = delimited.read(
        sibling, table.titles.__eq__, lambda cells: any(map(is_image_name, cells))
    )
    return found if found.titles == table.titles else None


def _named(
    table: Table,
    columns: list[int],
    separator: str | None,
    labelling: Labelling,
    training: Table | None,
) -> tuple[Field, Any]:
    """One column of class names or numbers, with several in a cell if there is a `separator`."""

    def names_in(of: Table) -> list[list[str]]:
        cells = [cells[columns[0]] if columns else "" for _, cells in of.rows]
        parts = [cell.split(separator) if separator else [cell] for cell in cells]
        return [
            [_name(part) for part in own if part.strip().lower() not in _BLANK] for own in parts
        ]

    rows = names_in(table)
    found, trained = (
        {name for row in part for name in row}
        for part in (rows, names_in(training) if training else [])
    )
    if labelling.class_map is None and all(re.fullmatch(r"-1|\d{1,8}", name) for name in found):
        labels = {
            name: int(name) for name in sorted(found | trained) if re.fullmatch(r"-1|\d{1,8}", name)
        }
    else:
        labels = labelling.class_map or labelling.labels(found, trained)
        _warn_of_twins(table, found)
    for (number, _), row in zip(table.rows, rows, strict=True):
        for name in row:
            if labels.get(name, MAX_LABEL + 1) > MAX_LABEL:
                raise SourceError(
                    f"{table.path}, line {number}, has the class {name!r}; add it to a class_map."
                )
            if not separator and labelling.class_map is None and re.search(r"[;|]", name):
                raise SourceError(
                    f"{table.path}, line {number}, has the label {name!r}; pass label_separator= "
                    "if that is several, or class_map= if it is one."
                )
    classes = class_names(names_by_label(labels))
    if not separator:
        return Field("label", classes), [labels[row[0]] if row else -1 for row in rows]
    hot = np.zeros((len(rows), len(classes)), np.uint8)
    for flags, row in zip(hot, rows, strict=True):
        flags[[labels[name] for name in row if labels[name] >= 0]] = 1
    return _multi_hot(classes), hot


def _warn_of_twins(table: Table, names: set[str]) -> None:
    spellings: dict[str, str] = {}
    for name in sorted(names):
        twin = spellings.setdefault(
            delimited.title(unicodedata.normalize("NFKC", name)) or name, name
        )
        if twin != name:
            warn(f"{table.path} has both {twin!r} and {name!r}, which count as two classes.")
            return


def _name(cell: str) -> str:
    """A cell as a class name. Spreadsheets and data frames write the label 3 as 3.0."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", normalized(cell.strip()))
