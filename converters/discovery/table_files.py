"""Finding a dataset's table, the training table beside it, and their column of images."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from dali_pipes.converters.discovery import layouts, splits, trees
from dali_pipes.converters.discovery.spelling import on_disk
from dali_pipes.converters.formats import delimited, tables
from dali_pipes.converters.formats.delimited import Table
from dali_pipes.converters.source import Request
from dali_pipes.errors import SourceError, listing

_PATHS = ("path", "filepath", "filename", "file", "imagepath", "imagename", "image", "img")
_VIDEO_PATHS = (*_PATHS[:4], "videopath", "videoname", "video", "videoid", "clip", "framedir")
_IDS = ("imageid", "imgid", "idcode", "id")
_SUFFIXES = {"csv": (".csv", ".tsv"), "parquet": (".parquet",), "jsonl": (".jsonl", ".ndjson")}


def locate(request: Request, given: Any) -> tuple[Path, Path]:
    """The folder that paths start from, and the table."""
    root = request.existing_root()
    if given is not None:
        return root, layouts.given_file(root, given)
    if root.is_file():
        return root.parent, root
    found = _tables_in(root, request.name)
    if not found and (name := splits.match(request.split or "train", trees.subfolders(root))):
        root, found = root / name, _tables_in(root / name, request.name)
    if len(found) == 1 and (not splits.is_split(*found) or splits.is_split(root.name)):
        return root, next(iter(found.values()))
    if not any(map(splits.is_split, found)) and not splits.match(request.split or "", found):
        names = listing(path.name for path in found.values()) or "no table"
        raise splits.NoSplitError(f"{root} holds {names}; name the table with annotations=.")
    return root, found[splits.choose(request.split, found, f"{root}, by its tables,")]


def read(path: Path, request: Request, path_column: Any, missing: Collection[str]) -> Table:
    """The table, in which the `missing` cells are empty."""
    if path.suffix.lower() in tables.TYPED_SUFFIXES:
        table = tables.read_typed(path)
    elif isinstance(path_column, str):
        table = delimited.read(path, [delimited.title(path_column)], request.is_image)
    else:
        table = delimited.read(path, _titles(request) + _IDS, request.is_image)
    for row, (_, cells) in enumerate(table.rows if missing else ()):
        for at in [at for at, cell in enumerate(cells) if cell in missing]:
            cells[at] = ""
            if table.values:
                table.values[at][row] = None
    return table


def path_column(table: Table, declared: Collection[int], request: Request) -> int:
    first = enumerate(table.rows[0][1])
    by_content = [at for at, cell in first if request.is_image(cell) and at not in declared]
    by_title, by_id = (
        [table.titles.index(n) for n in own if n in table.titles]
        for own in (_titles(request), _IDS)
    )
    both = [at for at in by_title if at in by_content]
    if len(candidates := both or by_content or by_title or by_id[:1]) != 1:
        raise SourceError(
            f"{table.path} has the columns {listing(table.names, 20)}; choose with path_column=."
        )
    return candidates[0]


def training_path(path: Path) -> Path | None:
    """The training table beside a validation or test table, whose classes that one shares."""
    for own in ("validation", "valid", "val", "testing", "test"):
        if own in (stem := path.stem.lower()).replace("-", "_").split("_"):
            places = [path.with_stem(stem.replace(own, name)) for name in ("train", "training")]
        elif path.parent.name.lower() == own:
            places = [path.parent.with_name(name) / path.name for name in ("train", "training")]
        else:
            continue
        return next(filter(Path.is_file, map(on_disk, places)), None)
    return None


def _titles(request: Request) -> tuple[str, ...]:
    return _VIDEO_PATHS if request.of_videos else _PATHS


def _tables_in(folder: Path, name: str) -> dict[str, Path]:
    files = [
        p for p in sorted(folder.glob("[!.]*")) if p.suffix.lower() in sum(_SUFFIXES.values(), ())
    ]
    files = [path for path in files if "submission" not in path.name.lower()] or files
    for wanted in (_SUFFIXES.get(name, ()), *_SUFFIXES.values()):  # the named format comes first
        if found := {path.stem: path for path in files if path.suffix.lower() in wanted}:
            return found
    return {}
