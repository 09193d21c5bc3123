"""The `dali-pipes` command. Each subcommand imports what it needs, so `--help` is quick."""

import io
import logging
import sys
import warnings

import typer

from dali_pipes.cli import (
    audit,
    bench,
    cache,
    convert,
    demo,
    doctor,
    explain,
    preview,
    profile,
    stores,
)
from dali_pipes.errors import DaliPipesError, plain

app = typer.Typer(
    help="Convert image datasets, and load them for PyTorch through NVIDIA DALI.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(demo.demo)
app.command("list")(convert.list_catalog)
app.command()(convert.convert)
app.command()(stores.info)
app.command()(stores.verify)
app.command()(audit.audit)
app.command()(cache.cache)
app.command()(cache.reclaim)
app.command()(preview.preview)
app.command()(profile.profile)
app.command()(explain.explain)
app.command()(bench.bench)
app.command()(doctor.doctor)


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {plain(message)}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):  # names need not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("dali_pipes").setLevel(logging.INFO)
    try:
        app(prog_name="dali-pipes")
    except (DaliPipesError, OSError) as error:
        sys.exit(f"error: {plain(error)}")
