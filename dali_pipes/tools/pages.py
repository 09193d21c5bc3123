"""What the HTML reports have in common. Each is one file that has no script and loads nothing."""

from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from dali_pipes.aliases import StrPath
from dali_pipes.tools import charts

_STYLE = f"""
body {{ font: 15px/1.5 system-ui, sans-serif; color: #1f2933; background: white;
        max-width: 54rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }}
h1 {{ margin-bottom: 0 }}
h2 {{ margin: 2rem 0 .3rem; font-size: 1.2rem }}
p.note {{ color: #52606d; margin-top: 0 }}
section {{ border-left: 4px solid {charts.STRONG}; background: #fdf4ee; padding: .1rem 1rem }}
svg {{ max-width: 100%; height: auto }}
table {{ border-collapse: collapse; display: block; overflow-x: auto; margin-top: .8rem }}
td, th {{ padding: .2rem 1.2rem .2rem 0; text-align: left; border-bottom: 1px solid #e4e7eb;
          white-space: pre-wrap; font-variant-numeric: tabular-nums }}
table.figures :is(td, th):is(:nth-child(2), :nth-child(3), :nth-child(4)) {{ text-align: right }}
div.group {{ display: flex; flex-wrap: wrap; gap: 1rem; padding: .8rem 0;
             border-bottom: 1px solid #e4e7eb }}
figure {{ margin: 0; width: 10rem; font-size: .8rem }}
figure img {{ width: 10rem; height: 8rem; object-fit: contain; background: #f5f7fa }}
"""


def document(name: str, body: Iterable[str]) -> str:
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(name)}</title><style>{_STYLE}</style></head>"
        f"<body>{''.join(body)}</body></html>\n"
    )


def title(text: str, note: str, tag: str = "h2") -> str:
    return f'<{tag}>{escape(text)}</{tag}><p class="note">{escape(note)}</p>'


def table(rows: Iterable[Sequence[str]], header: Sequence[str] = ()) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    start = f'<table class="figures">{line("th", header)}' if header else "<table>"
    return f"{start}{''.join(line('td', row) for row in rows)}</table>"


def write(path: StrPath, text: str) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")
