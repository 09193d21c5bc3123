"""The one reader behind all text inputs."""

import codecs
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from dali_pipes.converters import limits
from dali_pipes.errors import SourceError


def decode(data: bytes, name: object) -> str:
    """UTF-8, or the UTF-16 that a byte order mark announces."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        content = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SourceError(f"{name}, line {line}, is not UTF-8 text; save it as UTF-8.") from None
    if "\0" in content:
        raise SourceError(f"{name} holds zero bytes, so it is not UTF-8 text; save it as UTF-8.")
    return content


def lines(data: bytes, name: object) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    stripped = (line.strip() for line in decode(data, name).splitlines())
    return [(number, line) for number, line in enumerate(stripped, 1) if line]


def parse_json(data: bytes, name: object) -> Any:
    try:
        return json.loads(decode(data, name))
    except (ValueError, RecursionError) as error:
        raise SourceError(f"{name} is not valid JSON: {error}.") from None


def read(path: Path, most: int | None = None) -> bytes:
    try:
        limits.check_size(path, limits.file_size(path, path), most)
        return path.read_bytes()
    except OSError as error:
        raise SourceError(f"{path} cannot be read: {error.strerror}") from None


def rows(path: Path) -> list[tuple[int, list[str]]]:
    """The words of each line that is not blank."""
    return [(number, line.split()) for number, line in lines(read(path), path)]


def numbers(cells: Sequence[Any], count: int, where: str) -> list[float]:
    """Exactly `count` finite numbers. `where` names the file and the entry."""
    try:
        values = [float(cell) for cell in cells]
    except (OverflowError, TypeError, ValueError):
        values = []
    if len(values) != count or not all(map(math.isfinite, values)):
        wanted = "a number" if count == 1 else f"{count} numbers"
        raise SourceError(f"{where} holds {cells!r:.100}, not {wanted}")
    return values


def integers(cells: Sequence[object], count: int, where: str) -> list[int]:
    values = numbers(cells, count, where)
    if any(value % 1 for value in values):
        raise SourceError(f"{where} holds {cells!r:.100}, not whole numbers")
    return [
        cell if isinstance(cell, int) else int(v) for cell, v in zip(cells, values, strict=True)
    ]


def parse_xml(path: Path) -> ElementTree.Element:
    """Parse XML. The parser reads the declared encoding, and limits entity expansion."""
    try:
        return ElementTree.fromstring(read(path).lstrip(b" \t\r\n"))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise SourceError(f"{path} is not valid XML: {error}") from None
