"""The one reader behind all text inputs."""

import codecs
import json
from typing import Any

from dali_pipes.errors import SourceError


def decode(data: bytes, name: object) -> str:
    """UTF-8, or the UTF-16 that a byte order mark announces."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SourceError(f"{name}, line {line}, is not UTF-8 text; save it as UTF-8.") from None


def lines(data: bytes, name: object) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    stripped = (line.strip() for line in decode(data, name).splitlines())
    return [(number, line) for number, line in enumerate(stripped, 1) if line]


def parse_json(data: bytes, name: object) -> Any:
    try:
        return json.loads(decode(data, name))
    except (ValueError, RecursionError) as error:
        raise SourceError(f"{name} is not valid JSON: {error}.") from None
