"""Printing tables and JSON."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

from dali_pipes.errors import plain as plain

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Device = Annotated[str, typer.Option(help="auto, cpu or cuda.")]


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    from rich.console import Console

    from dali_pipes.text_tables import as_text, table

    console = Console()
    if console.is_terminal:
        console.print(table(rows, header))
    else:
        print(as_text(rows, header))
