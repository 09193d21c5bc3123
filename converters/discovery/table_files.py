"""Finding a dataset's table, the training table beside it, and their column of images."""

import itertools
import re
from collections.abc import Collection
from pathlib import Path

from dali_pipes.aliases import StrPath
from dali_pipes.converters.discovery import layouts, splits, trees
from dali_pipes.converters.discovery.spelling import on_disk
from dali_pipes.converters.formats import delimited, tables
from dali_pipes.converters.formats.delimited import ColumnName, Table
from dali_pipes.converters.source import Request
from dali_pipes.errors import SourceError, listing

_PATHS = ("path", "filepath", "filename", "file", "imagepath", "imagename", "image", "img")
_VIDEO_PATHS = (*_PATHS[:4], "videopath", "videoname", "video", "videoid", "clip", "framedir")
_IDS = ("imageid", "imgid", "idcode", "id")
_SUFFIXES = {"csv": (".csv", ".tsv"), "parquet": (".parquet",), "jsonl": (".jsonl", ".ndjson")}


def locate(request: Request, given: StrPath | None) -> tuple[Path, Path]:
    """The folder that paths start from, and the table."""
    root = request.existing_root()
    if given is not None:
        return root, layouts.given_file(root, given)
    if root.is_file():
        return root.parent, root
    found = _tables_in(root, request.name)
    if not found:
        subfolder = splits.match(request.split or "train", trees.subfolders(root))
        if subfolder:
            root = root / subfolder
            found = _tables_in(root, request.name)
    if len(found) == 1 and (not splits.is_split(*found) or splits.is_split(root.name)):
        return root, next(iter(found.values()))
    if not any(map(splits.is_split, found)) and not splits.match(request.split or "", found):
        names = listing(path.name for path in found.values()) or "no table"
        raise splits.NoSplitError(f"{root} holds {names}; name the table with annotations=.")
    return root, found[splits.choose(request.split, found, f"{root}, by its tables,")]


def read(
    path: Path, request: Request, path_column: ColumnName | None, missing: Collection[str]
) -> Table:
    """The table, in which the `missing` cells are empty."""
    if path.suffix.lower() in tables.TYPED_SUFFIXES:
        table = tables.read_typed(path)
    elif isinstance(path_column, str):
        table = delimited.read(path, [delimited.title(path_column)], request.is_image)
    else:
        table = delimited.read(path, _titles(request) + _IDS, request.is_image)
    if missing:
        _empty_cells(table, missing)
    return table


def _empty_cells(table: Table, unwanted: Collection[str]) -> None:
    for row, (_, cells) in enumerate(table.rows):
        for column, cell in enumerate(cells):
            if cell in unwanted:
                cells[column] = ""
                if table.values:
                    table.values[column][row] = None


def path_column(table: Table, declared: Collection[int], request: Request) -> int:
    """The one column that names the files, judged by its first cell and by its title."""
    _, first_row = table.rows[0]
    by_content = [
        column
        for column, cell in enumerate(first_row)
        if request.is_image(cell) and column not in declared
    ]
    by_title = [table.titles.index(title) for title in _titles(request) if title in table.titles]
    by_both = [column for column in by_title if column in by_content]
    ids = [table.titles.index(title) for title in _IDS if title in table.titles]

    from_best_to_worst = (by_both, by_content, by_title, ids[:1])
    candidates = next((columns for columns in from_best_to_worst if columns), [])
    if len(candidates) != 1:
        raise SourceError(
            f"{table.path} has the columns {listing(table.names, 20)}; choose with path_column=."
        )
    return candidates[0]


def training_path(path: Path) -> Path | None:
    """The training table beside a validation or test table, whose classes that one shares."""
    stem = path.stem.lower()
    for split in ("validation", "valid", "val", "testing", "test"):
        if split in re.split("[-_]", stem):
            paths = [path.with_stem(stem.replace(split, name)) for name in ("train", "training")]
        elif path.parent.name.lower() == split:
            paths = [path.parent.with_name(name) / path.name for name in ("train", "training")]
        else:
            continue
        return next(filter(Path.is_file, map(on_disk, paths)), None)
    return None


def _titles(request: Request) -> tuple[str, ...]:
    return _VIDEO_PATHS if request.of_videos else _PATHS


def _tables_in(folder: Path, name: str) -> dict[str, Path]:
    suffixes = list(itertools.chain(*_SUFFIXES.values()))
    files = [path for path in sorted(folder.glob("[!.]*")) if path.suffix.lower() in suffixes]
    files = [path for path in files if "submission" not in path.name.lower()] or files
    for wanted in (_SUFFIXES.get(name, ()), *_SUFFIXES.values()):  # the named format comes first
        if found := {path.stem: path for path in files if path.suffix.lower() in wanted}:
            return found
    return {}
