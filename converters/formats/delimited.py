"""CSV files as spreadsheets and scripts save them."""

import csv
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from dali_pipes.converters.formats import text
from dali_pipes.errors import SourceError, listing

#: How far down the header, or the first record, may stand.
_MOST_TITLE_ROWS = 30


class Table(NamedTuple):
    """`titles` are folded by `title`. Each row has its line number, and a cell for each title."""

    path: Path
    titles: list[str]
    rows: list[tuple[int, list[str]]]
    #: The titles as written.
    names: list[str]
    delimiter: str = ""
    #: Each column's values, where the file gives them types.
    values: list[list[Any]] | None = None

    def place(self, number: int) -> str:
        """Names a row in a message."""
        return (
            f"{self.path}, {'row' if self.path.suffix.lower() == '.parquet' else 'line'} {number},"
        )

    def column(self, name: str | int) -> int:
        if isinstance(name, int) and 0 <= name < len(self.titles):
            return name
        if self.names.count(str(name)) == 1:
            return self.names.index(str(name))
        if self.titles.count(title(str(name))) != 1:
            raise SourceError(
                f"{self.path} needs one column {name!r}; it has {listing(self.names, 20)}."
            )
        return self.titles.index(title(str(name)))


def title(cell: str) -> str:
    return "".join(filter(str.isalnum, cell.casefold()))


def read(
    path: Path,
    is_header: Callable[[list[str]], bool],
    is_record: Callable[[list[str]], bool] | None = None,
) -> Table:
    """The table that starts at the first header or, in a file without one, at the first record.

    The delimiter is the one under which that row has the most cells.
    """
    content = text.decode(text.read(path), path)
    best: tuple[int, int, str] | None = None
    for delimiter in ",;\t|":
        head = _rows(content[:100_000], delimiter, path, strict=False)[:_MOST_TITLE_ROWS]
        for at, (_, cells) in enumerate(head):
            if is_header(list(map(title, cells))) or (is_record and is_record(cells)):
                best = max(best or (0, 0, ""), (len(cells), -at, delimiter))
                break
    if best is None:
        raise SourceError(f"{path} has no header with the expected columns in its first lines.")
    rows = _rows(content, best[2], path, strict=True)
    at, names = -best[1], rows[-best[1]][1]
    if is_header(list(map(title, names))):
        rows = rows[at + 1 :]
    else:  # a header of unknown titles stands just above the first record
        above = rows[at - 1][1] if at else []
        names = above if len(above) == len(names) else [f"column {i}" for i in range(len(names))]
        rows = rows[at:]
    for number, cells in rows:
        if any(cells[len(names) :]):
            raise SourceError(
                f"{path}, line {number}, has {len(cells)} cells, but the table has "
                f"{len(names)} columns; quote cells that hold {best[2]!r}."
            )
    padded = [
        (number, (cells + [""] * len(names))[: len(names)])
        for number, cells in rows
        if cells != names
    ]
    return Table(path, list(map(title, names)), padded, names, best[2])


def _rows(content: str, delimiter: str, path: Path, strict: bool) -> list[tuple[int, list[str]]]:
    reader = csv.reader(
        io.StringIO(content, newline=None), delimiter=delimiter, skipinitialspace=True
    )
    rows = []
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                rows.append((reader.line_num, cells))
    except csv.Error as error:
        if strict:
            raise SourceError(
                f"{path}, line {reader.line_num}, is not valid CSV: {error}."
            ) from None
    return rows
