"""The commands that free disk space: `cache` and `reclaim`."""

import time
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal
from typer import Option

from dali_pipes.cache import cache_folder
from dali_pipes.cli.output import AsJson, print_json, print_table
from dali_pipes.cli.stores import StorePath
from dali_pipes.errors import OptionError, plain

if TYPE_CHECKING:
    from dali_pipes.tools.cached import Entry

_DAY = 24 * 3600


def cache(
    prune: Annotated[
        bool, Option("--prune", help="Remove the stores that are not in use.")
    ] = False,
    older_than: Annotated[
        float, Option(metavar="DAYS", help="Only those written at least so long ago.")
    ] = 0,
    yes: Annotated[bool, Option("--yes", help="Prune without asking.")] = False,
    as_json: AsJson = False,
) -> None:
    """List what the default folder holds, or prune its stores."""
    from dali_pipes.tools import cached

    if as_json and prune:
        raise OptionError("--json only lists; drop it to prune.")
    if yes and not prune:
        raise OptionError("--yes is for --prune; pass that too.")
    entries = cached.entries()
    if older_than:
        entries = [entry for entry in entries if entry.written <= time.time() - older_than * _DAY]
    if as_json:
        return print_json([{**entry._asdict(), "path": str(entry.path)} for entry in entries])
    if not prune:
        return _show(entries, "holds")

    unused = [entry for entry in entries if entry.is_store and not entry.is_in_use]
    _show(unused, "can be pruned of")
    if unused and (yes or typer.confirm("Remove these stores?", abort=True)):
        removed = [entry for entry in unused if cached.remove(entry)]
        print(f"Removed {len(removed):,} of {len(unused):,}: {_total(removed)}.")


def reclaim(store: StorePath) -> None:
    """Delete the files that updates have left unused in a store."""
    from dali_pipes.store import segments
    from dali_pipes.store.store import location_of

    print(f"Freed {decimal(segments.reclaim(location_of(store, None)))}.")


def _show(entries: list["Entry"], verb: str) -> None:
    print(f"{plain(cache_folder())} {verb} {_total(entries)}.")
    rows = [
        (
            entry.path.relative_to(cache_folder()),
            decimal(entry.size),
            time.strftime("%Y-%m-%d", time.localtime(entry.written)),
            "yes" if entry.is_in_use else "",
            entry.source,
        )
        for entry in entries
    ]
    if rows:
        print_table(rows, ("Folder", "Size", "Written", "In use", "Source"))


def _total(entries: list["Entry"]) -> str:
    return decimal(sum(entry.size for entry in entries))
