"""The `profile` command."""

import math
import sys
import time
from pathlib import Path
from typing import Annotated

from typer import Option

from dali_pipes.aliases import Keywords
from dali_pipes.cli.output import AsJson, Device, print_json
from dali_pipes.cli.recipes import Targets, Train, Transforms, recipe_for
from dali_pipes.cli.stores import StorePath, Stream
from dali_pipes.errors import plain


def profile(
    store: StorePath,
    transforms: Transforms = None,
    batch_size: Annotated[int | None, Option(min=1, help="Default: 64, and 8 for video.")] = None,
    train: Train = True,
    target: Targets = None,
    num_threads: Annotated[int | None, Option(min=1, help="Default: one a core.")] = None,
    prefetch: Annotated[int, Option(min=1, help="Finished batches kept ready.")] = 2,
    step_ms: Annotated[
        float | None, Option(min=0, help="Stand in for a training step that takes this long.")
    ] = None,
    batches: Annotated[int | None, Option(min=1, help="How many to time; default: 30.")] = None,
    tune: Annotated[bool, Option("--tune", help="Try settings, and print the best.")] = False,
    html: Annotated[Path | None, Option(help="Also write a report with charts.")] = None,
    trace: Annotated[Path | None, Option(help="Also write a trace for Perfetto.")] = None,
    stream: Stream = False,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Time each stage of loading a store, name the bottleneck, and say what to change."""
    import dali_pipes as dp

    opened = dp.Store(store, stream=stream)
    images = opened.manifest.images
    options: Keywords = {
        "transforms": recipe_for(opened, transforms, train),
        "target": tuple(target) if target else None,
        "num_threads": num_threads,
        "prefetch": prefetch,
    }
    size = batch_size or (8 if images.is_video else 64)
    options["repeats"] = math.ceil(size / len(opened))  # so that a small store fills a batch
    step = None if step_ms is None else lambda batch: time.sleep(step_ms / 1000)
    with dp.Loader(opened, size, train=train, device=device, **options) as loader:
        result = dp.profile(loader, step, batches=batches, tune=tune)
    if as_json:
        print_json(result.to_dict())
    else:
        print(result)
    for path, save in ((html, result.save_html), (trace, result.save_trace)):
        if path:
            save(path)
            print(f"Saved {plain(path)}", file=sys.stderr)
