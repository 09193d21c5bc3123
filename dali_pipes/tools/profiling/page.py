"""A profile as one HTML file, with its charts inline and no script."""

from collections.abc import Iterable, Sequence
from html import escape

from dali_pipes.errors import plain
from dali_pipes.tools import charts
from dali_pipes.tools.profiling import sheets
from dali_pipes.tools.profiling.figures import Figures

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
"""
_MOST_COLUMNS = 120


def html(profile: Figures) -> str:
    verdict = profile.verdict
    advice = "".join(f"<li>{escape(line)}</li>" for line in verdict.advice)
    stages = []
    for stage in profile.stages:
        label, is_bottleneck = f"{stage.ms_per_batch:,.2f} ms", stage.name == verdict.bottleneck
        stages.append(charts.Bar(stage.name, stage.ms_per_batch, label, is_bottleneck))
    if profile.step_ms is not None:
        label = f"{profile.step_ms:,.2f} ms"
        stages.append(charts.Bar("the step", profile.step_ms, label, verdict.kind == "model"))
    body = [
        _title("dali-pipes profile", plain(sheets.heading(profile)), "h1"),
        f"<section><p><b>{escape(verdict.summary)}</b></p><ul>{advice}</ul></section>",
        _title("Stages", "Each is timed alone. In the loader they overlap."),
        charts.bars("Milliseconds a batch for each stage", stages),
        _table(sheets.stages(profile), sheets.STAGES),
        _title("Batch by batch", "Milliseconds, as the loop that takes the batches spends them."),
        charts.columns("Milliseconds for each batch", _timeline(profile)),
        _table(sheets.totals(profile)),
    ]
    if tuning := profile.tuning:
        trials = []
        for trial, (name, rate) in zip(tuning.trials, sheets.trials(tuning), strict=True):
            is_best = tuning.best[trial.setting] == trial.value
            trials.append(charts.Bar(name, trial.samples_per_second, rate, is_best))
        body.append(_title("Tuning, in samples a second", sheets.best(tuning)))
        body.append(charts.bars("Samples a second for each setting", trials))
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>dali-pipes profile</title><style>{_STYLE}</style></head>"
        f"<body>{''.join(body)}</body></html>\n"
    )


def _timeline(profile: Figures) -> dict[str, list[float]]:
    names = ["waiting for data", "step"] if profile.training else ["waiting for data"]
    timed = [span for span in profile.events if span.start >= profile.timed_from]
    return {
        name: [span.seconds * 1000 for span in timed if span.name == name][:_MOST_COLUMNS]
        for name in names
    }


def _title(text: str, note: str, tag: str = "h2") -> str:
    return f'<{tag}>{escape(text)}</{tag}><p class="note">{escape(note)}</p>'


def _table(rows: Iterable[Sequence[str]], header: Sequence[str] = ()) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    start = f'<table class="figures">{line("th", header)}' if header else "<table>"
    return f"{start}{''.join(line('td', row) for row in rows)}</table>"
