"""Parquet and JSON Lines files, and the values that a table's cells stand for."""

import ast
import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from dali_pipes.aliases import JsonObject, Keywords
from dali_pipes.converters.formats import text
from dali_pipes.converters.formats.delimited import Table, title
from dali_pipes.errors import SourceError

TYPED_SUFFIXES = (".parquet", ".jsonl", ".ndjson")
#: What tools write for a missing number.
MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none", "<na>")
_FLAGS = {"true": True, "false": False}
#: No leading zeros: 007 and 02134 are codes.
_NUMBER = re.compile(r"[+-]?((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[+-]?\d+)?|[+-]?inf", re.I | re.A)
#: A number with grouped digits, a decimal comma, a currency or a unit.
_WRITTEN_NUMBER = re.compile(
    r"[(+\-−]?([$€£¥₹]|[A-Z]{3} )? ?[+-]?"
    r"(0|[1-9]\d*|[1-9]\d{0,2}([,.' \xa0\u202f]\d{3})+)([.,]\d+)?"
    r"\s?([$€£¥₹%°]|°?[^\W\d_]{1,4}(/[a-z]{1,3})?[²³]?)?\)?"
)


def read_typed(path: Path) -> Table:
    records = _parquet(path) if path.suffix.lower() == ".parquet" else _json_lines(path)
    names = list(dict.fromkeys(name for _, record in records for name in record))
    values = [[record.get(name) for _, record in records] for name in names]
    rows = [(number, [_cell(record.get(name)) for name in names]) for number, record in records]
    return Table(path, list(map(title, names)), rows, names, values=values)


def values_of(table: Table, column: int, as_numbers: bool = False) -> list[Any]:
    """A column's values. Cells are read as numbers if all of them can be, or if `as_numbers`."""
    values = table.values[column] if table.values else table.cells(column)
    if table.values and not as_numbers:
        return values
    parsed = [
        _parsed(value, table.delimiter) if isinstance(value, str) else value for value in values
    ]
    if as_numbers:
        return parsed
    has_text = any(isinstance(value, str) for value in parsed)
    is_empty = all(value is None for value in parsed)
    return values if has_text or is_empty else parsed


def odd_among_numbers(table: Table, column: int) -> tuple[int, str] | None:
    """The first cell that is no number, with its line, where at least half of the cells are."""
    odd, numbers = [], 0
    for (line, _), value in zip(table.rows, values_of(table, column, as_numbers=True), strict=True):
        if isinstance(value, int | float):
            numbers += 1
        elif isinstance(value, str) and not value.isdecimal():
            odd.append((line, value))
    return odd[0] if 0 < len(odd) <= numbers else None


def written_number(table: Table, column: int) -> str | None:
    """An example from a column of numbers that are all written for the eye, such as 1,000.5."""
    cells = [cell for cell in table.cells(column) if cell.lower() not in MISSING]
    if not all(map(_WRITTEN_NUMBER.fullmatch, cells)):
        return None
    return next((cell for cell in cells if isinstance(_parsed(cell, table.delimiter), str)), None)


def _parsed(cell: str, delimiter: str) -> object:
    if cell.lower() in MISSING:
        return None
    # Spreadsheets that separate cells by semicolons write decimal commas.
    number = cell.replace(",", ".") if delimiter == ";" else cell
    if _NUMBER.fullmatch(number):
        is_whole = number.lstrip("+-").isdecimal() and len(number) < 99
        return int(number) if is_whole else float(number)
    if cell.startswith(("[", '{"choices":')):  # as JSON, pandas and Label Studio write lists
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = parse(cell)
                return value["choices"] if isinstance(value, dict) else value
    return _FLAGS.get(cell.lower(), cell)


def _cell(value: object) -> str:
    """A value as a CSV file would hold it. Arrays of numbers are only read through `values`."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list):
        return "\n".join(value) if all(isinstance(item, str) for item in value) else "[...]"
    return str(value).strip()


def _parquet(path: Path) -> list[tuple[int, JsonObject]]:
    import duckdb

    try:
        offline: Keywords = {"autoinstall_known_extensions": False, "threads": 1}
        with duckdb.connect(config=offline) as connection, path.open("rb") as file:
            connection.execute("SET enable_progress_bar = false")
            relation = connection.read_parquet(f"/proc/self/fd/{file.fileno()}")  # no wildcards
            columns = []
            for position, (name, kind) in enumerate(
                zip(relation.columns, relation.types, strict=True), 1
            ):
                if "BLOB" in str(kind):
                    raise SourceError(
                        f"{path} holds bytes in the column {name!r}, but a table names its images "
                        "by their paths. For images inside it, convert "
                        "datasets.Dataset.from_parquet(...)."
                    )
                plain = re.sub(r"DECIMAL\(.*?\)", "DOUBLE", str(kind))
                columns.append(
                    f"#{position}::{plain.replace('TIMESTAMP WITH TIME ZONE', 'TIMESTAMP')}"
                )
            rows = relation.project(", ".join(columns)).fetchall()
            return [
                (number, dict(zip(relation.columns, row, strict=True)))
                for number, row in enumerate(rows, 1)
            ]
    except (duckdb.Error, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise SourceError(f"{path} cannot be read as Parquet: {cause}") from None


def _json_lines(path: Path) -> list[tuple[int, JsonObject]]:
    records = []
    # Not `splitlines`, which also cuts at characters that may stand inside a JSON string.
    for number, line in enumerate(re.split(r"\r\n?|\n", text.decode(text.read(path), path)), 1):
        if line.strip():
            record = text.parse_json(line.encode(), f"{path}, line {number},")
            if not isinstance(record, dict):
                raise SourceError(f"{path}, line {number}, is not a JSON object.")
            records.append((number, record))
    return records
