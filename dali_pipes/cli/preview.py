"""The `preview` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from dali_pipes.cli.output import Device
from dali_pipes.cli.recipes import USUAL, Targets, parse_recipe
from dali_pipes.cli.stores import StorePath, Stream
from dali_pipes.errors import plain


def preview(
    store: StorePath,
    out: Annotated[Path, Option("--out", "-o", help="The picture to write.")] = Path("preview.png"),
    count: Annotated[int, Option(min=1, help="How many samples to show.")] = 16,
    transforms: Annotated[str, Option(help=f"A recipe, such as '{USUAL}'.")] = "",
    target: Targets = None,
    seed: Annotated[int, Option(help="Chooses the samples and the random parameters.")] = 0,
    stream: Stream = False,
    device: Device = "auto",
) -> None:
    """Save a grid of samples with their targets, as the loader delivers them."""
    from dali_pipes.store import Store

    opened, recipe = Store(store, stream=stream), parse_recipe(transforms)
    from dali_pipes.tools.preview.grid import save_preview

    save_preview(opened, out, count, target, transforms=recipe, seed=seed, device=device)
    print(f"Saved {plain(out)}")
