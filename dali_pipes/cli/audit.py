"""The command `audit`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dali_pipes.cli.output import AsJson, print_json
from dali_pipes.cli.stores import Stream


def audit(
    stores: Annotated[list[str], Argument(help="A store's folder or URL, and any other splits'.")],
    html: Annotated[Path | None, Option(help="Write a page that shows the pictures.")] = None,
    stream: Stream = False,
    as_json: AsJson = False,
) -> None:
    """Report statistics, duplicates, conflicting labels and leaks between splits."""
    from dali_pipes.store import Store
    from dali_pipes.tools.audit.run import audit as run

    report = run(*(Store(store, stream=stream) for store in stores))
    if html:
        report.save_html(html)
    if as_json:
        return print_json(report.to_dict())
    print(report)
