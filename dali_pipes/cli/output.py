"""Printing tables and JSON."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

from dali_pipes.errors import plain as plain

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Device = Annotated[str, typer.Option(help="auto, cpu or cuda.")]


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    cells = [[Text(plain(cell)) for cell in row] for row in rows]
    columns = (Column(title, overflow="fold") for title in header or [""] * len(cells[0]))
    table = Table(*columns, show_header=bool(header), box=None, pad_edge=False)
    for row in cells:
        table.add_row(*row)
    console = Console()
    (console if console.is_terminal else Console(width=1000)).print(table)
