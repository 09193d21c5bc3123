"""Parquet and JSON Lines files, and the values that a table's cells stand for."""

import json
import math
import re
from pathlib import Path
from typing import Any

from dali_pipes.converters.formats import text
from dali_pipes.converters.formats.delimited import Table, title
from dali_pipes.errors import SourceError

TYPED_SUFFIXES = (".parquet", ".jsonl", ".ndjson")
#: What tools write for a missing number.
_MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none", "<na>")
_FLAGS = {"true": True, "false": False}
#: No leading zeros: 007 and 02134 are codes.
_NUMBER = re.compile(r"[+-]?((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[+-]?\d+)?|[+-]?inf", re.I | re.A)


def read_typed(path: Path) -> Table:
    records = _parquet(path) if path.suffix.lower() == ".parquet" else _json_lines(path)
    names = list(dict.fromkeys(name for _, record in records for name in record))
    values = [[record.get(name) for _, record in records] for name in names]
    rows = [(number, [_cell(record.get(name)) for name in names]) for number, record in records]
    return Table(path, list(map(title, names)), rows, names, values=values)


def values_of(table: Table, column: int, as_numbers: bool = False) -> list[Any]:
    """A column's values. Cells are read as numbers if all of them can be, or if `as_numbers`."""
    values = table.values[column] if table.values else [row[column] for _, row in table.rows]
    if table.values and not as_numbers:
        return values
    parsed = [_parsed(v, table.delimiter) if isinstance(v, str) else v for v in values]
    is_text = any(isinstance(v, str) for v in parsed) or all(v is None for v in parsed)
    return values if is_text and not as_numbers else parsed


def odd_among_numbers(table: Table, column: int) -> tuple[int, str] | None:
    """The first cell that is no number, with its line, where at least half of the cells are."""
    values = list(zip(table.rows, values_of(table, column, as_numbers=True), strict=True))
    odd = [(line, v) for (line, _), v in values if isinstance(v, str) and not v.isdecimal()]
    numbers = sum(isinstance(value, int | float) for _, value in values)
    return odd[0] if 0 < len(odd) <= numbers else None


def _parsed(cell: str, delimiter: str) -> Any:
    if cell.lower() in _MISSING:
        return None
    # Spreadsheets that separate cells by semicolons write decimal commas.
    number = cell.replace(",", ".") if delimiter == ";" else cell
    if _NUMBER.fullmatch(number):
        return (
            int(number) if number.lstrip("+-").isdecimal() and len(number) < 99 else float(number)
        )
    if cell.startswith("["):
        try:
            return json.loads(cell)
        except (ValueError, RecursionError):
            return cell
    return _FLAGS.get(cell.lower(), cell)


def _cell(value: Any) -> str:
    """A value as a CSV file would hold it. Arrays of numbers are only read through `values`."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list):
        return "\n".join(value) if all(isinstance(item, str) for item in value) else "[...]"
    return str(value).strip()


def _parquet(path: Path) -> list[tuple[int, dict[str, Any]]]:
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            reader = pyarrow.parquet.ParquetFile(file)
            if binary := [own.name for own in reader.schema_arrow if "binary" in str(own.type)]:
                raise SourceError(
                    f"{path} holds bytes in the column {binary[0]!r}, but a table names its "
                    "images by their paths. For images inside it, convert "
                    "datasets.Dataset.from_parquet(...)."
                )
            return list(enumerate(reader.read().to_pylist(), 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise SourceError(f"{path} cannot be read as Parquet: {error}") from None


def _json_lines(path: Path) -> list[tuple[int, dict[str, Any]]]:
    records = []
    # Not `splitlines`, which also cuts at characters that may stand inside a JSON string.
    for number, line in enumerate(re.split(r"\r\n?|\n", text.decode(text.read(path), path)), 1):
        if line.strip():
            record = text.parse_json(line.encode(), f"{path}, line {number},")
            if not isinstance(record, dict):
                raise SourceError(f"{path}, line {number}, is not a JSON object.")
            records.append((number, record))
    return records
