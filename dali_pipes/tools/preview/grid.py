"""Drawing a batch as a grid of labelled images."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from dali_pipes.fields import Raster
from dali_pipes.store import Store, kind_in
from dali_pipes.tools.preview.fonts import legible
from dali_pipes.tools.preview.overlays import Tile, picture
from dali_pipes.wrappers.loader import Loader
from dali_pipes.wrappers.runtime.targets import Targets

_GAP, _LINE = 6, 16


def save_preview(
    store: Store, out: Path, count: int, target: list[str] | None, **options: Any
) -> None:
    """Draw random samples with every part of their targets. `options` are for the `Loader`."""
    source = store.source
    rasters = [name for name in source.fields if name != source.images.field]
    rasters = [name for name in rasters if isinstance(kind_in(source, name), Raster)]
    names = tuple(target or dict.fromkeys([*source.default_target, *rasters]))
    has_keys = any(kind.known_keys for kind in Targets(source, names, None, None).kinds)
    options |= {"target": names, "target_keys": "all" if has_keys else None}
    if source.images.is_video:  # a strip of frames for each
        options |= {"frames_per_clip": 8, "frame_stride": 4}
    with Loader(store, count, train=True, **options) as loader:
        save_batch(loader, out)


def save_batch(loader: Loader, out: Path) -> None:
    """Draw the loader's next batch, with any normalization undone."""
    (images, targets), config = next(iter(loader)), loader.frozen_config
    views, tiles = images if isinstance(images, tuple) else (images,), []
    for sample in range(len(views[0])):
        for number, view in enumerate(views):
            mean, std = config.pipeline.normalization(number)
            pixels = view[sample].float().cpu().numpy() * std + mean
            dense = config.pipeline.decoder.spec.dense
            strip = [
                Tile(picture(frame, dense)) for frame in pixels.reshape(-1, *pixels.shape[-3:])
            ]
            for kind, values in zip(
                config.targets.kinds, config.targets.parts(targets), strict=True
            ):
                if raster := config.pipeline.rasters.get(kind.name):
                    own_mean, own_std = raster.normalization(0)
                    kind.draw(values[sample].float().cpu().numpy() * own_std + own_mean, strip[0])
                elif kind.field.annotated:
                    kind.draw(values[sample], strip[0])
                else:
                    strip[0].caption("not annotated")
            tiles += [*strip, *strip[0].beside]
    out.parent.mkdir(parents=True, exist_ok=True)
    sheet = grid(tiles, len(tiles) // len(views[0]))
    sheet.save(out, "JPEG" if out.suffix.lower() in (".jpg", ".jpeg") else "PNG")


def grid(tiles: Sequence[Tile], group: int = 1) -> Image.Image:
    """Each run of `group` tiles stays in one row."""
    texts, fonts = zip(*(legible("; ".join(tile.words)) for tile in tiles), strict=True)
    largest = 384 if any(tile.marked for tile in tiles) or max(map(len, texts)) > 40 else 256
    side = min(max(max(max(tile.size) for tile in tiles), 112), largest)
    images = [tile.drawn(side) for tile in tiles]
    captions = [textwrap.wrap(text, side // 7, max_lines=3) for text in texts]
    columns = max(round(math.sqrt(len(tiles)) / group), 1) * group
    height = max(image.height for image in images)
    across, down = side + _GAP, height + _LINE * max(map(len, captions)) + _GAP
    size = (columns * across + _GAP, math.ceil(len(tiles) / columns) * down + _GAP)
    sheet = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(sheet)
    for number, (image, lines) in enumerate(zip(images, captions, strict=True)):
        left, top = _GAP + number % columns * across, _GAP + number // columns * down + height
        sheet.paste(image, (left + (side - image.width) // 2, top - image.height))
        for row, line in enumerate(lines):
            pen.text(
                (left + side // 2, top + 2 + row * _LINE), line, "black", fonts[number], anchor="ma"
            )
    return sheet
