"""Drawing a sample's targets on its image."""

import colorsys
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dali_pipes.cli.output import plain
from dali_pipes.store.manifest import Field

FONT = ImageFont.load_default(12)
_MOST_NAMED_BOXES = 25


class Tile:
    """An image, the targets to draw over it, and the words to write below it."""

    def __init__(self, image: Image.Image) -> None:
        self.image = image
        self.overlays: list[tuple[Field, Any]] = []
        self._words: list[str] = []

    @property
    def caption(self) -> str:
        return "; ".join(self._words)

    def add(self, field: Field, value: Any) -> None:
        if value is None:
            self._words.append("not annotated")
        elif field.kind == "audio":
            self._words.append(f"{value.shape[1]:,} samples of sound")
        elif field.kind == "texts":
            self._words += value[:1]
        elif field.kind in ("label", "array"):
            self._words.append(_words(field, value.tolist()))
        else:
            self.overlays.append((field, value))

    def drawn(self, side: int) -> Image.Image:
        """With the longer side at `side`. Lines are drawn after resizing, to stay sharp."""
        pixels = np.array(self.image)
        for field, value in self.overlays:
            _tint(pixels, field, value)
        scale = side / max(self.image.size)
        size = (max(round(self.image.width * scale), 1), max(round(self.image.height * scale), 1))
        image = Image.fromarray(pixels).resize(
            size, Image.Resampling.NEAREST if scale > 1 else None
        )
        for field, value in self.overlays:
            _outline(ImageDraw.Draw(image), field, value, scale)
        return image


def _name(field: Field, label: int) -> str:
    if label < 0:
        return "unlabelled"
    return field.classes[label] if label < len(field.classes) else str(label)


def _words(field: Field, value: Any) -> str:
    if field.kind == "array":
        if field.classes:
            return ", ".join(name for name, flag in zip(field.classes, value, strict=False) if flag)
        return str(np.round(value, 3))
    if isinstance(value, list):  # mixed: the two largest shares
        top = sorted(range(len(value)), key=value.__getitem__)[:-3:-1]
        return ", ".join(f"{value[i]:.0%} {_name(field, i)}" for i in top if value[i] >= 0.005)
    return _name(field, value)


def _colour(number: int) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(number * 0.618 % 1, 0.85, 1))


def _tint(pixels: np.ndarray, field: Field, value: Any) -> None:
    areas: list[tuple[Any, Any]] = []
    if field.kind == "mask":
        ids = value.cpu().numpy()
        areas = [
            (ids == i, (255,) * 3 if i == 255 else _colour(i)) for i in np.unique(ids[ids > 0])
        ]
    elif field.kind == "planes" and not field.classes:
        pixels[:] = pixels // 2 + value.cpu().numpy().transpose(1, 2, 0) // 2
    elif field.kind == "planes" or (field.kind == "objects" and "masks" in value):
        masks = value if field.kind == "planes" else value["masks"]
        areas = [(mask > 0, _colour(i)) for i, mask in enumerate(masks.cpu().numpy())]
    for area, colour in areas:
        pixels[area] = pixels[area] // 2 + np.uint8(colour) // 2


def _outline(pen: ImageDraw.ImageDraw, field: Field, value: Any, scale: float) -> None:
    dots = []
    if field.kind == "objects":
        boxes, labels = (value["boxes"] * scale).tolist(), value["labels"].tolist()
        for number, (box, label) in enumerate(zip(boxes, labels, strict=True)):
            pen.rectangle(box, outline=_colour(number), width=2)
            if len(boxes) <= _MOST_NAMED_BOXES:
                name = plain(_name(field, label))
                pen.text(
                    (box[0] + 3, box[1] + 1),
                    name,
                    "white",
                    FONT,
                    stroke_width=1,
                    stroke_fill="black",
                )
        if "keypoints" in value:
            dots = [point[:2] for one in value["keypoints"].tolist() for point in one if any(point)]
    elif field.kind == "points":
        dots = value.tolist()
    elif field.kind == "polygons":
        for number, part in enumerate(value):
            if len(part["polygon"]) > 1:
                pen.polygon((part["polygon"] * scale).flatten().tolist(), outline=_colour(number))
    for x, y in dots:
        pen.circle((x * scale, y * scale), 2.5, "yellow", "black")
