"""Tables for the terminal."""

import io
import re
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from dali_pipes.errors import plain

_FIGURE = re.compile(r"([\d,.]+ ?(%|×|s)?)?")


def table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> Table:
    """Columns of figures are set flush right."""
    cells = [[plain(cell) for cell in row] for row in rows]
    columns = []
    for index, title in enumerate(header or [""] * len(cells[0])):
        figures = title and all(_FIGURE.fullmatch(row[index]) for row in cells)
        columns.append(Column(title, overflow="fold", justify="right" if figures else "left"))
    made = Table(*columns, show_header=bool(header), box=None, pad_edge=False)
    for row in cells:
        made.add_row(*map(Text, row))
    return made


def as_text(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> str:
    text = io.StringIO()
    Console(file=text, width=1000, color_system=None, force_jupyter=False).print(
        table(rows, header)
    )
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
