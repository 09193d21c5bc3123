"""The `demo` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from dali_pipes.cli.output import AsJson, Device, print_json
from dali_pipes.errors import plain


def demo(
    out: Annotated[Path, Option(help="The folder for the picture.")] = Path("dali-pipes-demo"),
    epochs: Annotated[int, Option(min=1, help="How long to train.")] = 5,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Generate a small dataset, convert it, and train a model on it. Needs no network."""
    from dali_pipes.tools.demo import run

    def say(line: str) -> None:
        if not as_json:
            print(line, flush=True)

    picture = out / "batch.png"
    result = run(picture, epochs, device, say)
    if as_json:
        return print_json({"data": "generated", **result._asdict(), "picture": str(picture)})
    say(f"Validation accuracy: {result.accuracy:.1%}")
    say(f"Training: {result.images_per_second:,.0f} images/s")
    say(f"The loader alone: {result.loader_images_per_second:,.0f} images/s")
    say(f"Saved a picture of a batch to {plain(picture)}")
