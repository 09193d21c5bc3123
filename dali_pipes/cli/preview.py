"""The `preview` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from dali_pipes.cli.output import Device, plain
from dali_pipes.cli.recipes import USUAL, Targets, parse_recipe
from dali_pipes.cli.stores import StorePath

if TYPE_CHECKING:
    from dali_pipes.wrappers.loader import Loader


def preview(
    store: StorePath,
    out: Annotated[Path, Option("--out", "-o", help="The picture to write.")] = Path("preview.png"),
    count: Annotated[int, Option(min=1, help="How many samples to show.")] = 16,
    transforms: Annotated[str, Option(help=f"A recipe, such as '{USUAL}'.")] = "",
    target: Targets = None,
    seed: Annotated[int, Option(help="Chooses the samples and the random parameters.")] = 0,
    device: Device = "auto",
) -> None:
    """Save a grid of samples with their targets, as the loader delivers them."""
    from dali_pipes.store.reader import Store

    opened, recipe = Store(store), parse_recipe(transforms)
    from dali_pipes.wrappers.loader import Loader

    names = tuple(target or opened._manifest.target)
    objects = any(field.kind == "objects" for name, field in opened.fields.items() if name in names)
    options: dict[str, Any] = {"target": names, "target_keys": "all" if objects else None}
    if opened._manifest.images.is_video:  # a strip of frames for each
        options |= {"frames_per_clip": 8, "frame_stride": 4}
    with Loader(
        opened, count, train=True, transforms=recipe, seed=seed, device=device, **options
    ) as loader:
        save_batch(loader, out)
    print(f"Saved {plain(out)}")


def save_batch(loader: "Loader", out: Path) -> None:
    """Draw the loader's next batch, with any normalization undone."""
    from dali_pipes.cli.grid import grid, picture
    from dali_pipes.cli.overlays import Tile

    images, targets = next(iter(loader))
    views = images if isinstance(images, tuple) else (images,)
    scales = [loader._program.normalization(view) for view in range(len(views))]
    named = dict(
        zip(loader._targets.names, [targets] if loader._targets.single else targets, strict=True)
    )
    tiles = []
    for sample in range(len(views[0])):
        for view, (mean, std) in zip(views, scales, strict=True):
            pixels = view[sample].float().cpu().numpy() * std + mean
            strip = [Tile(picture(frame)) for frame in pixels.reshape(-1, *pixels.shape[-3:])]
            for name, field in loader._targets.fields.items():
                strip[0].add(field, named[name][sample])
            tiles += strip
    out.parent.mkdir(parents=True, exist_ok=True)
    sheet = grid(tiles, len(tiles) // len(views[0]))
    sheet.save(out, "JPEG" if out.suffix.lower() in (".jpg", ".jpeg") else "PNG")
