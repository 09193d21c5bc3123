"""Columns whose type only all samples together can tell, such as those of a WebDataset's JSON.

Each sample's values wait in one column of JSON. At the end they are typed, and written by name.
"""

import json
import os
from collections.abc import Iterator

import numpy as np

from dali_pipes.aliases import JsonObject, Record
from dali_pipes.converters.columns import ColumnType, free_names
from dali_pipes.converters.remarks import Tally
from dali_pipes.converters.source import Contents
from dali_pipes.converters.writing.columns import Columns
from dali_pipes.errors import SourceError
from dali_pipes.fields import EncodedSample, Field, as_array, kind_of

_COLUMN = "image.records"


def add(record: Record, sample: EncodedSample) -> None:
    sample.ragged[_COLUMN] = np.frombuffer(json.dumps(record, default=_plain).encode(), np.uint8)


def write_columns(
    columns: Columns, contents: Contents, length: int, remarks: Tally
) -> dict[str, Field]:
    """Replace the records by a column for each of their keys, and give those fields."""

    def records() -> Iterator[tuple[bytes, JsonObject]]:
        """Each with its sample's file name."""
        parsed = map(json.loads, columns.rows_of(_COLUMN))
        return zip(columns.rows_of("filename"), parsed, strict=True)

    kinds = contents.records or {}
    types = {name: ColumnType(name, kind) for name, kind in kinds.items()}
    for filename, record in records():
        for name, value in record.items():
            if name not in types:
                types[name] = ColumnType(name)
            types[name].observe(value, os.fsdecode(filename))
    names = free_names(types, contents.fields)
    fields = {
        key: kind_of(names[key], column_type.field(length)) for key, column_type in types.items()
    }
    if fields:
        for filename, record in records():
            sample = EncodedSample((1, 1), (1, 1))
            for key, kind in fields.items():
                try:
                    kind.write(kind.parse_cell(record.get(key)), sample)
                except SourceError as error:
                    raise SourceError(f"{os.fsdecode(filename)} cannot be read: {error}.") from None
            columns.add_row(sample.fixed, sample.ragged)
            remarks.add(os.fsdecode(filename), sample.remarks)
    for part in ("values", "offsets"):
        columns.discard(f"{_COLUMN}.{part}")
    return {kind.name: kind.field for kind in fields.values()}


def _plain(value: object) -> object:
    return as_array(value).tolist() if hasattr(value, "tolist") else str(value)
