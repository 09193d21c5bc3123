"""Drawing labelled images in a grid."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dali_pipes.cli.output import plain

_GAP, _LINE = 6, 18


def picture(pixels: np.ndarray) -> Image.Image:
    """A `C×H×W` array in [0, 1] as an RGB image."""
    rgb = np.broadcast_to(pixels, (3, *pixels.shape[1:])).transpose(1, 2, 0)
    return Image.fromarray(np.rint(rgb.clip(0, 1) * 255).astype(np.uint8))


def grid(images: Sequence[Image.Image], labels: Sequence[str], group: int = 1) -> Image.Image:
    """Each run of `group` images stays in one row."""
    side = min(max(max(max(image.size) for image in images), 112), 256)
    columns = math.ceil(math.sqrt(len(images)) / group) * group
    across, down = side + _GAP, side + _LINE + _GAP
    size = (columns * across + _GAP, math.ceil(len(images) / columns) * down + _GAP)
    sheet = Image.new("RGB", size, "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        left, top = _GAP + number % columns * across, _GAP + number // columns * down
        scale = side / max(image.size)
        fitted = (max(round(image.width * scale), 1), max(round(image.height * scale), 1))
        shown = image.resize(fitted, Image.Resampling.NEAREST if scale > 1 else None)
        sheet.paste(shown, (left + (side - shown.width) // 2, top + side - shown.height))
        text = plain(label)
        while pen.textlength(text, font) > side:
            text = text[:-4] + "..."
        pen.text((left + side // 2, top + side + 2), text, "black", font, anchor="ma")
    return sheet
