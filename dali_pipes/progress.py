"""Progress bars on standard error, drawn only in terminals and notebooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console


@contextmanager
def progress(
    title: str, total: int | None, in_bytes: bool = False
) -> Iterator[Callable[..., None]]:
    """Yields a function of the amount just done and, optionally, a newly known total."""
    console = Console(stderr=True)
    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.DownloadColumn() if in_bytes else bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not _is_watched(console),
    ) as bar:
        task = bar.add_task(title, total=total)
        yield lambda amount, total=None: bar.update(task, advance=amount, total=total)


def tell(message: str) -> None:
    console = Console(stderr=True)
    if _is_watched(console):
        console.print(message, markup=False, highlight=False)


def _is_watched(console: Console) -> bool:
    return console.is_terminal or console.is_jupyter
