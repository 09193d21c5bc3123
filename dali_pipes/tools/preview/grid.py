"""Drawing a batch as a grid of labelled images."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw

from dali_pipes.fields import Raster
from dali_pipes.graph.pipeline import CompiledPipeline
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
    further_fields = [name for name in source.fields if name != source.images.field]
    rasters = [name for name in further_fields if isinstance(kind_in(source, name), Raster)]
    names = tuple(target or dict.fromkeys([*source.default_target, *rasters]))
    has_keys = any(kind.known_keys for kind in Targets(source, names, None, None).kinds)
    options |= {"target": names, "target_keys": "all" if has_keys else None}
    if source.images.is_video:  # a strip of frames for each
        options |= {"frames_per_clip": 8, "frame_stride": 4}
    with Loader(store, count, train=True, **options) as loader:
        save_batch(loader, out)


def save_batch(loader: Loader, out: Path) -> None:
    """Draw the loader's next batch, with any normalization undone."""
    images, batch_targets = next(iter(loader))
    pipeline, targets = loader.compiled_recipe.pipeline, loader.frozen_config.recipe.targets
    views = images if isinstance(images, tuple) else (images,)
    sample_count, tiles = len(views[0]), []
    for sample in range(sample_count):
        for number, view in enumerate(views):
            pixels = _denormalized(view[sample], pipeline, number)
            frames = pixels.reshape(-1, *pixels.shape[-3:])
            strip = [Tile(picture(frame, pipeline.decoder.spec.dense)) for frame in frames]
            for kind, values in zip(targets.kinds, targets.parts(batch_targets), strict=True):
                if raster := pipeline.rasters.get(kind.name):
                    kind.draw(_denormalized(values[sample], raster, 0), strip[0])
                elif kind.field.annotated:
                    kind.draw(values[sample], strip[0])
                else:
                    strip[0].caption("not annotated")
            tiles += [*strip, *strip[0].beside]
    out.parent.mkdir(parents=True, exist_ok=True)
    sheet = grid(tiles, len(tiles) // sample_count)
    sheet.save(out, "JPEG" if out.suffix.lower() in (".jpg", ".jpeg") else "PNG")


def _denormalized(image: torch.Tensor, pipeline: CompiledPipeline, view: int) -> np.ndarray:
    mean, std = pipeline.normalization(view)
    return np.asarray(image.float().cpu().numpy() * std + mean)


def grid(tiles: Sequence[Tile], group: int = 1) -> Image.Image:
    """Each run of `group` tiles stays in one row."""
    texts, fonts = zip(*(legible("; ".join(tile.words)) for tile in tiles), strict=True)
    needs_room = any(tile.marked for tile in tiles) or max(map(len, texts)) > 40
    longest_side = max(max(tile.size) for tile in tiles)
    side = min(max(longest_side, 112), 384 if needs_room else 256)
    images = [tile.drawn(side) for tile in tiles]
    captions = [textwrap.wrap(text, side // 7, max_lines=3) for text in texts]
    columns = max(round(math.sqrt(len(tiles)) / group), 1) * group
    height = max(image.height for image in images)
    across, down = side + _GAP, height + _LINE * max(map(len, captions)) + _GAP
    size = (columns * across + _GAP, math.ceil(len(tiles) / columns) * down + _GAP)
    sheet = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(sheet)
    for number, (image, lines) in enumerate(zip(images, captions, strict=True)):
        row, column = divmod(number, columns)
        left, bottom = _GAP + column * across, _GAP + row * down + height
        sheet.paste(image, (left + (side - image.width) // 2, bottom - image.height))
        for line_number, line in enumerate(lines):
            position = left + side // 2, bottom + 2 + line_number * _LINE
            pen.text(position, line, "black", fonts[number], anchor="ma")
    return sheet
