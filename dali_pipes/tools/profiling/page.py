"""A profile as one HTML file, with its charts inline and no script."""

from html import escape

from dali_pipes.errors import plain
from dali_pipes.tools import charts, pages
from dali_pipes.tools.profiling import sheets
from dali_pipes.tools.profiling.figures import Figures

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
        pages.title("dali-pipes profile", plain(sheets.heading(profile)), "h1"),
        f"<section><p><b>{escape(verdict.summary)}</b></p><ul>{advice}</ul></section>",
        pages.title("Stages", "Each is timed alone. In the loader they overlap."),
        charts.bars("Milliseconds a batch for each stage", stages),
        pages.table(sheets.stages(profile), sheets.STAGES),
        pages.title(
            "Batch by batch", "Milliseconds, as the loop that takes the batches spends them."
        ),
        charts.columns("Milliseconds for each batch", _timeline(profile)),
        pages.table(sheets.totals(profile)),
    ]
    if tuning := profile.tuning:
        trials = []
        for trial, (name, rate) in zip(tuning.trials, sheets.trials(tuning), strict=True):
            is_best = tuning.best[trial.setting] == trial.value
            trials.append(charts.Bar(name, trial.samples_per_second, rate, is_best))
        body.append(pages.title("Tuning, in samples a second", sheets.best(tuning)))
        body.append(charts.bars("Samples a second for each setting", trials))
    return pages.document("dali-pipes profile", body)


def _timeline(profile: Figures) -> dict[str, list[float]]:
    names = ["waiting for data", "step"] if profile.training else ["waiting for data"]
    timed = [span for span in profile.events if span.start >= profile.timed_from]
    return {
        name: [span.seconds * 1000 for span in timed if span.name == name][:_MOST_COLUMNS]
        for name in names
    }
