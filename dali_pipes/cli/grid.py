"""Drawing labelled images in a grid."""

import math
import textwrap
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from dali_pipes.cli.output import plain
from dali_pipes.cli.overlays import FONT, Tile

_GAP, _LINE = 6, 16


def picture(pixels: np.ndarray) -> Image.Image:
    """A `C×H×W` array in [0, 1] as an RGB image."""
    rgb = np.broadcast_to(pixels, (3, *pixels.shape[1:])).transpose(1, 2, 0)
    return Image.fromarray(np.rint(rgb.clip(0, 1) * 255).astype(np.uint8))


def grid(tiles: Sequence[Tile], group: int = 1) -> Image.Image:
    """Each run of `group` tiles stays in one row."""
    largest = 384 if any(tile.overlays or len(tile.caption) > 40 for tile in tiles) else 256
    side = min(max(max(max(tile.image.size) for tile in tiles), 112), largest)
    images = [tile.drawn(side) for tile in tiles]
    captions = [textwrap.wrap(plain(tile.caption), side // 7, max_lines=3) for tile in tiles]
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
            pen.text((left + side // 2, top + 2 + row * _LINE), line, "black", FONT, anchor="ma")
    return sheet
