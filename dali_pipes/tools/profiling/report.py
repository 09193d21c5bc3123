"""The profiler's result, and the forms that it can take."""

import json
import os
import textwrap
from dataclasses import asdict, dataclass, replace

from dali_pipes.aliases import JsonObject
from dali_pipes.errors import plain
from dali_pipes.text_tables import as_text
from dali_pipes.tools import pages
from dali_pipes.tools.profiling import page, sheets
from dali_pipes.tools.profiling.figures import Figures


@dataclass(frozen=True, repr=False)
class Profile(Figures):
    """What `profile` measured. It prints as a table.

    Attributes:
        loader: The loader's pace alone.
        training: Its pace with the step, if one was given.
        wait_fraction: The share of training's time spent waiting for a batch.
        step_ms: The step's time with the loader stopped.
        speedup: How much faster that is than training.
        stages: Each stage's time, alone.
        host_ceiling: The samples a second that one core could feed to a GPU, for a native recipe.
        memory_mb: The memory in use, and the loader's part of it.
        verdict: The bottleneck, with advice.
        tuning: With `tune=True`, each trial and the best settings.
    """

    def to_dict(self) -> JsonObject:
        """Every figure, as JSON can hold it."""
        figures = asdict(replace(self, events=[]))
        return {key: value for key, value in figures.items() if key not in ("events", "timed_from")}

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write a report with charts, as one file that loads nothing else.

        Args:
            path: The file. Its folder is made if needed.
        """
        pages.write(path, page.html(self))

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write what each thread did when, as JSON for Perfetto.

        Args:
            path: The file. Its folder is made if needed.
        """
        names = dict.fromkeys(span.thread for span in self.events)
        threads = {name: {"pid": 1, "tid": number} for number, name in enumerate(names, 1)}
        events: list[JsonObject] = [
            {"ph": "M", "name": "thread_name", "args": {"name": name}, **ids}
            for name, ids in threads.items()
        ]
        origin = min(span.start for span in self.events)
        for name, thread, start, seconds in sorted(self.events, key=lambda span: span.start):
            times = {"ts": (start - origin) * 1e6, "dur": seconds * 1e6}
            events.append({"ph": "X", "name": name, **times, **threads[thread]})
        pages.write(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))

    def __repr__(self) -> str:
        advice = (
            textwrap.fill(line, 100, initial_indent="- ", subsequent_indent="  ")
            for line in self.verdict.advice
        )
        blocks = [
            plain(sheets.heading(self)),
            as_text(sheets.stages(self), sheets.STAGES),
            as_text(sheets.totals(self)),
            "\n".join([textwrap.fill(self.verdict.summary, 100), *advice]),
        ]
        if self.tuning:
            blocks += [as_text(sheets.trials(self.tuning), sheets.TRIALS), sheets.best(self.tuning)]
        return "\n\n".join(blocks)
