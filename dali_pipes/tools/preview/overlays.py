"""The canvas on which each kind of field draws a sample's target."""

import colorsys
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw

from dali_pipes.tools.preview.fonts import legible


class Tile:
    """One image with its targets. Implements `fields.base.Canvas`."""

    def __init__(self, image: Image.Image) -> None:
        self.size, self._pixels = image.size, np.array(image)
        #: What to write below it, and whether anything is drawn on it.
        self.words: list[str] = []
        self.marked = False
        #: The tiles of its further images and dense fields.
        self.beside: list[Tile] = []
        #: Lines are drawn after resizing, to stay sharp. Each takes a pen and the scale.
        self._lines: list[Callable[[ImageDraw.ImageDraw, float], None]] = []

    def caption(self, text: str) -> None:
        self.words.append(text)

    def tint(self, area: np.ndarray, number: int | None) -> None:
        colour = np.array((255,) * 3 if number is None else _colour(number), np.uint8)
        self._pixels[area] = self._pixels[area] // 2 + colour // 2
        self.marked = True

    def blend(self, colours: np.ndarray) -> None:
        self._pixels = self._pixels // 2 + colours // 2
        self.marked = True

    def box(self, corners: list[float], number: int, name: str) -> None:
        def draw(pen: ImageDraw.ImageDraw, scale: float) -> None:
            box = [value * scale for value in corners]
            pen.rectangle(box, outline=_colour(number), width=2)
            position = box[0] + 3, box[1] + 1
            text, font = legible(name)
            pen.text(position, text, "white", font, stroke_width=1, stroke_fill="black")

        self._add(draw)

    def polygon(self, points: list[list[float]], number: int) -> None:
        flat, colour = np.ravel(points), _colour(number)
        if len(points) > 1:
            self._add(lambda pen, scale: pen.polygon((flat * scale).tolist(), outline=colour))

    def dots(self, points: list[list[float]]) -> None:
        def draw(pen: ImageDraw.ImageDraw, scale: float) -> None:
            for x, y in points:
                pen.circle((x * scale, y * scale), 2.5, "yellow", "black")

        self._add(draw)

    def picture(self, name: str, pixels: np.ndarray, stretch: bool) -> None:
        self.beside.append(Tile(picture(pixels, stretch)))
        self.beside[-1].caption(name)

    def drawn(self, side: int) -> Image.Image:
        """The finished picture, with its longer side at `side`."""
        scale = side / max(self.size)
        width, height = (max(round(length * scale), 1) for length in self.size)
        resample = Image.Resampling.NEAREST if scale > 1 else None
        image = Image.fromarray(self._pixels).resize((width, height), resample)
        for draw in self._lines:
            draw(ImageDraw.Draw(image), scale)
        return image

    def _add(self, draw: Callable[[ImageDraw.ImageDraw, float], None]) -> None:
        self._lines.append(draw)
        self.marked = True


def picture(pixels: np.ndarray, stretch: bool = False) -> Image.Image:
    """A `C×H×W` array in [0, 1] as an RGB image. NaN, which pads dense fields, is magenta.

    With `stretch` the values may be any. The first three channels are shown, each over its range.
    """
    rgb = np.resize(pixels, (3, *pixels.shape[1:])).transpose(1, 2, 0).astype(float)
    known = np.isfinite(rgb).all(2)
    if stretch and known.any():
        low, high = np.percentile(rgb[known], (1, 99), axis=0)
        rgb = (rgb - low) / np.where(high > low, high - low, 1)
    rgb[~known] = 1, 0, 1
    return Image.fromarray(np.rint(rgb.clip(0, 1) * 255).astype(np.uint8))


def _colour(number: int) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(number * 0.618 % 1, 0.85, 1))
