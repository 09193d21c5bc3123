"""Two kinds of chart as SVG text, for the profiler's page and the benchmark."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

STRONG, CALM = "#d9631e", "#7c9cbf"
_WIDTH, _LINE, _LETTER = 840, 24, 7.4


class Bar(NamedTuple):
    name: str
    value: float
    label: str
    strong: bool = False


def bars(title: str, rows: Sequence[Bar]) -> str:
    """Horizontal bars from zero, each with its name before it and its label after."""
    names = [row.name if len(row.name) <= 52 else row.name[:51] + "…" for row in rows]
    left = _LETTER * max(map(len, names)) + 16
    room = _WIDTH - left - _LETTER * max(len(row.label) for row in rows) - 16
    longest = max(row.value for row in rows) or 1
    shapes = []
    for number, (name, row) in enumerate(zip(names, rows, strict=True)):
        top, length = number * _LINE + 6, max(room * row.value / longest, 1)
        shapes += [
            _text(left - 8, top + 13, name, "end"),
            _box(left, top, length, _LINE - 7, STRONG if row.strong else CALM),
            _text(left + length + 6, top + 13, row.label),
        ]
    return _svg(title, len(rows) * _LINE + 6, shapes)


def columns(title: str, series: Mapping[str, Sequence[float]]) -> str:
    """One or two series stacked in columns, the first at the bottom."""
    left, top, height = 60, 30, 150
    stacks = list(zip(*series.values(), strict=True))
    highest, pitch = max(map(sum, stacks)) or 1, (_WIDTH - left) / max(len(stacks), 20)
    shapes = []
    for share in (0, 0.5, 1):
        y = top + height * (1 - share)
        shapes.append(_box(left, y, _WIDTH - left, 1, "#d5dae0"))
        shapes.append(_text(left - 8, y + 4, f"{highest * share:.4g}", "end"))
    for number, (name, colour) in enumerate(zip(series, (STRONG, CALM), strict=False)):
        x = left + number * 160
        shapes += [_box(x, 4, 12, 12, colour), _text(x + 18, 15, name)]
    for number, stack in enumerate(stacks):
        y = top + height
        for value, colour in zip(stack, (STRONG, CALM), strict=False):
            box_height = height * value / highest
            y -= box_height
            shapes.append(_box(left + number * pitch, y, pitch * 0.8, box_height, colour))
    return _svg(title, top + height + 10, shapes)


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    size = f'width="{width:.1f}" height="{height:.1f}"'
    return f'<rect x="{x:.1f}" y="{y:.1f}" {size} fill="{colour}"/>'


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _svg(title: str, height: float, shapes: Sequence[str]) -> str:
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif" font-size="13" fill="#1f2933">'
    )
    paper = _box(0, 0, _WIDTH, height, "white")
    return "\n".join([start, f"<title>{escape(title)}</title>", paper, *shapes, "</svg>\n"])
