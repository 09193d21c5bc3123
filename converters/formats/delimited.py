"""CSV files as spreadsheets and scripts save them. DuckDB parses them."""

import itertools
import re
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dali_pipes.converters import limits
from dali_pipes.converters.formats import text
from dali_pipes.errors import SourceError, listing

#: How far down the header, or the first record, may stand.
_MOST_TITLE_ROWS = 30
#: Stands for nothing that a user writes.
_NEVER = "\x01end\x01"
_QUERY = """
    FROM read_csv($file, delim = $delimiter, columns = $columns, nullstr = $null, quote = '"',
        escape = '"', header = false, auto_detect = false, strict_mode = true, null_padding = true,
        parallel = false)
"""
#: Columns beyond the first row's, in which cells that are too many show.
_SPARE_COLUMNS = 8
Row = tuple[int, list[str]]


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

    def cells(self, column: int) -> list[str]:
        return [cells[column] for _, cells in self.rows]


def title(cell: str) -> str:
    return "".join(filter(str.isalnum, cell.casefold()))


def database() -> Any:
    """A DuckDB connection that never goes to the network."""
    import duckdb

    connection = duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1})
    return connection.execute("SET enable_progress_bar = false")


def read(
    path: Path, key_titles: Collection[str], is_key: Callable[[str], bool] = lambda cell: False
) -> Table:
    """The table from the first line that has one of `key_titles`, or a key such as a path.

    The delimiter is the character beside that cell. DuckDB's own guess goes by the number of
    columns, and so takes the commas in captions, class names or decimals for delimiters.
    """
    content = re.sub(r"\r\n?", "\n", text.decode(text.read(path, limits.TABLE_BYTES), path))
    lines = list(itertools.islice(re.finditer(r"^.*\S.*$", content, re.M), _MOST_TITLE_ROWS))
    for at, line in enumerate(lines):
        parts = re.split(r"([,;\t|])", line[0])
        for place in range(0, len(parts), 2):
            is_header = title(parts[place]) in key_titles
            if is_header or is_key(parts[place].strip(' "')):
                delimiter = [*parts[place + 1 :], *parts[-2:-1], ","][0]
                return _table(path, content, delimiter, lines[: at + 1], is_header)
        if len(parts) == 1 and is_key(line[0].split()[0]):  # as in Caffe's lists
            return _table(path, content, " ", lines[: at + 1], False)
    raise SourceError(f"{path} has no header with the expected columns in its first lines.")


def _table(
    path: Path, content: str, delimiter: str, head: list[re.Match[str]], has_header: bool
) -> Table:
    def rows_from(line: re.Match[str], end: int | None = None) -> list[Row]:
        first = content.count("\n", 0, line.start()) + 1
        return list(_rows(path, content[line.start() : end], delimiter, first))

    rows = rows_from(head[-1])
    names = rows[0][1]
    if not has_header:  # a header of unknown titles stands just above the first record
        above = [line for line in head[:-1] if line[0].strip(f"{delimiter} ")][-1:]
        found = rows_from(above[0], above[0].end())[0][1] if above else []
        names = found if len(found) == len(names) else [f"column {i}" for i in range(len(names))]
    for number, cells in rows:
        if any(cells[len(names) :]):
            raise SourceError(
                f"{path}, line {number}, has {len(cells)} cells, but the table has "
                f"{len(names)} columns; quote cells that hold {delimiter!r}."
            )
    rows = [row for row in rows if row[1] != names]
    for _, cells in rows:
        cells[len(names) :] = []
        cells += [""] * (len(names) - len(cells))
    return Table(path, list(map(title, names)), rows, names, delimiter)


def _rows(path: Path, content: str, delimiter: str, first: int) -> Iterator[Row]:
    """The rows that are not blank, each with the number of its first line."""
    import duckdb

    content = re.sub(f'(?<=[{delimiter}])  +"(?!")', '"', content)  # aligned columns
    is_blank = [not line for line in content.split("\n")]
    at = following = 0  # the latest row's first line, and the line after its last
    width = content.partition("\n")[0].count(delimiter) + _SPARE_COLUMNS
    columns = {f"c{number}": "VARCHAR" for number in range(width)}
    with database() as connection, tempfile.NamedTemporaryFile() as file:
        # An open quote swallows the rest in silence, and with it this added line.
        Path(file.name).write_bytes(f"{content}\n{_NEVER}\n".encode())
        given = {"file": file.name, "delimiter": delimiter, "columns": columns, "null": _NEVER[1:]}
        try:
            connection.execute(_QUERY, given)
            while batch := connection.fetchmany(10_000):
                for row in batch:
                    if row[0] == _NEVER:
                        return
                    at = is_blank.index(False, following)  # DuckDB skips blank lines
                    written = [cell for cell in row if cell is not None]
                    if _NEVER in written[-1]:
                        raise _invalid(path, first + at, delimiter)
                    if any(cells := [sys.intern(cell.strip()) for cell in written]):
                        yield first + at, cells
                    following = at + 1 + "".join(written).count("\n")
        except duckdb.Error as error:
            found = re.search(r"Line: (\d+)", str(error))
            odd = (n for n, line in enumerate(content.split("\n")) if line.count('"') % 2)
            at = min(int(found[1]) - 1, next(odd, len(is_blank))) if found else at
    raise _invalid(path, first + at, delimiter)


def _invalid(path: Path, line: int, delimiter: str) -> SourceError:
    return SourceError(
        f"{path}, at or after line {line}, is not valid CSV. A cell that holds {delimiter!r} needs "
        'quotes, one that starts with a quote must end with one, and a quote inside is written "".'
    )
