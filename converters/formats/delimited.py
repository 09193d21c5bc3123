"""CSV files as spreadsheets and scripts save them. Python's `csv` parses them."""

import csv
import itertools
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from dali_pipes.converters import limits
from dali_pipes.converters.formats import text
from dali_pipes.errors import SourceError, listing

#: How far down the header, or the first record, may stand.
_MOST_TITLE_ROWS = 30
#: A space is the delimiter of Caffe's lists, whose lines start with the file.
_DELIMITERS = ",;\t| "
Row = tuple[int, list[str]]
#: A column as a user names it: by its title, or by its index.
ColumnName = str | int
#: One column or several. None leaves the choice to the converter.
ColumnChoice = ColumnName | Sequence[ColumnName] | None


class Table(NamedTuple):
    """`titles` are folded by `title`. Each row has its line number, and a cell for each title."""

    path: Path
    titles: list[str]
    rows: list[Row]
    #: The titles as written.
    names: list[str]
    delimiter: str = ""
    #: Each column's values, where the file gives them types.
    values: list[list[Any]] | None = None

    def where(self, line: int) -> str:
        """Names a row in a message."""
        unit = "row" if self.path.suffix.lower() == ".parquet" else "line"
        return f"{self.path}, {unit} {line},"

    def column(self, name: ColumnName) -> int:
        """The index of the column that a user has named."""
        if isinstance(name, int) and 0 <= name < len(self.titles):
            return name
        if self.names.count(str(name)) == 1:
            return self.names.index(str(name))
        if self.titles.count(title(str(name))) != 1:
            raise SourceError(
                f"{self.path} needs one column {name!r}; it has {listing(self.names, 20)}."
            )
        return self.titles.index(title(str(name)))

    def columns(self, names: ColumnChoice) -> list[int]:
        if names is None:
            return []
        if isinstance(names, list | tuple):
            return [self.column(name) for name in names]
        return [self.column(cast(ColumnName, names))]

    def cells(self, column: int) -> list[str]:
        return [cells[column] for _, cells in self.rows]


class _Start(NamedTuple):
    """A row at which the table may start, if it has this delimiter. The lowest one wins."""

    line: int
    is_space: bool
    #: Where the cell that tells it ends in the line, and how long that cell is.
    cell_end: int
    cell_length: int
    delimiter_index: int
    #: The row itself if it is a header, and otherwise the row above it.
    names: list[str]
    is_header: bool


def title(cell: str) -> str:
    return "".join(filter(str.isalnum, cell.casefold()))


def read(
    path: Path, key_titles: Collection[str], is_key: Callable[[str], bool] = lambda cell: False
) -> Table:
    """The table from the first row that has one of `key_titles`, or a key such as a path.

    The delimiter is the one that cuts that cell out soonest. A guess by the number of columns
    would take the commas in captions, class names or decimals for delimiters.
    """
    content = text.decode(text.read(path, limits.TABLE_BYTES), path)
    csv.field_size_limit(max(csv.field_size_limit(), len(content)))
    lines = re.findall(r".*\n|.+", re.sub(r"\r\n?", "\n", content))
    starts = [
        start
        for delimiter in _DELIMITERS
        for start in _possible_starts(lines, delimiter, key_titles, is_key)
    ]
    if not starts:
        raise SourceError(f"{path} has no header with the expected columns in its first lines.")
    start = min(starts)
    delimiter, names = _DELIMITERS[start.delimiter_index], start.names
    rows = _valid_rows(path, lines, delimiter, start.line)
    # A row of the same length above the first record is a header with unknown titles.
    if not start.is_header and len(names) != len(rows[0][1]):
        names = [f"column {number}" for number in range(len(rows[0][1]))]
    for number, cells in rows:
        if any(cells[len(names) :]):
            raise SourceError(
                f"{path}, line {number}, has {len(cells)} cells, but the table has "
                f"{len(names)} columns; quote cells that hold {delimiter!r}."
            )
        cells[len(names) :] = []
        cells += [""] * (len(names) - len(cells))
    rows = [row for row in rows if row[1] != names]
    return Table(path, list(map(title, names)), rows, names, delimiter)


def _possible_starts(
    lines: list[str], delimiter: str, key_titles: Collection[str], is_key: Callable[[str], bool]
) -> Iterator[_Start]:
    is_space, row_above = delimiter == " ", list[str]()
    for line, cells in itertools.islice(_rows(lines, delimiter), _MOST_TITLE_ROWS):
        candidates = cells[:1] if is_space else cells
        for column, cell in enumerate(candidates):
            is_header = not is_space and title(cell) in key_titles
            if is_header or is_key(cell):
                cell_end = len(delimiter.join(cells[: column + 1]))
                names = cells if is_header else row_above
                index = _DELIMITERS.index(delimiter)
                yield _Start(line, is_space, cell_end, len(cell), index, names, is_header)
        row_above = cells


def _valid_rows(path: Path, lines: list[str], delimiter: str, first: int) -> list[Row]:
    """Spaces may follow a closing quote, as in aligned columns, though CSV does not allow it."""
    rows: list[Row] = []
    padding = re.compile(f'(?<=") +(?=[{delimiter}]|$)')
    for spelling in (iter(lines), (padding.sub("", line) for line in lines)):
        rows.clear()
        try:
            rows.extend(_rows(spelling, delimiter, first, strict=True))
        except csv.Error:
            continue
        return rows
    bad_line = rows[-1][0] + 1 if rows else first
    raise SourceError(
        f"{path}, at or after line {bad_line}, is not valid CSV. A cell that holds {delimiter!r} "
        "needs quotes, one that starts with a quote must end with one, and a quote inside is "
        'written "".'
    )


def _rows(
    lines: Iterable[str], delimiter: str, first: int = 1, strict: bool = False
) -> Iterator[Row]:
    """The rows that are not blank from the line `first` on, each with its own first line."""
    rest = itertools.islice(lines, first - 1, None)
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=strict)
    number = first
    for row in reader:
        cells = [sys.intern(cell.strip()) for cell in row]
        if any(cells):
            yield number, cells
        number = first + reader.line_num
