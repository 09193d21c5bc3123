"""Class ids from mask files that hold indices, gray values, a palette or colours."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from dali_pipes.aliases import JsonObject
from dali_pipes.converters import limits
from dali_pipes.converters.formats import delimited, text
from dali_pipes.converters.remarks import REMARKS, claim
from dali_pipes.converters.source import Span, Stated
from dali_pipes.converters.writing import pixels
from dali_pipes.errors import OptionError, SourceError, listing
from dali_pipes.fields import Size
from dali_pipes.fields.doubts import some_rows
from dali_pipes.fields.masks import MAX_ID

Colour = tuple[int, int, int]
#: `mask_map`: a class id for each value or RGB triple.
MaskMap = Mapping[int | Colour | str, int]
_MOST_COLOURS = 4096
_LABEL_MAPS = ("labelmap.txt", "class_dict.csv", "label_class_dict.csv")


@dataclass(frozen=True)
class MaskReader:
    """`ids` maps values and colours. Other values stay, or are errors if it is `complete`."""

    ids: Mapping[int | Colour, int]
    complete: bool = False

    @classmethod
    def of(cls, mask_map: object) -> "MaskReader":
        """From the user's option. On the command line, a key is text such as "255" or "0,0,128"."""
        ids: dict[Any, int] = {}
        pairs = mask_map.items() if isinstance(mask_map, Mapping) else [("", mask_map)]
        for key, value in pairs:
            numbers = tuple(map(int, re.findall(r"-?\b\d+\b", str(key))))
            most = 255 if len(numbers) == 3 else MAX_ID
            is_key = len(numbers) in (1, 3) and 0 <= min(numbers) <= max(numbers) <= most
            if not (is_key and str(value).isdecimal() and int(str(value)) <= MAX_ID):
                raise OptionError(
                    f"mask_map has {key!r}: {value!r:.60}; it must map values or RGB triples to "
                    "ids, as {255: 1} and {(128, 0, 0): 1} do."
                )
            ids[numbers if len(numbers) == 3 else numbers[0]] = int(str(value))
        return cls(ids)

    @property
    def reuse_key(self) -> JsonObject:
        return {"mask_map": sorted(map(str, self.ids.items()))} if self.ids else {}

    def targets(self, *paths: Path) -> Stated:
        """Several files are merged."""
        return Stated(partial(_size, paths[0]), str(paths[0]), partial(self._targets, paths), False)

    def read(self, path: Path, remarks: list[str] | None = None) -> np.ndarray:
        """The ids. `remarks` gets what a palette claims."""
        try:
            image = pixels.decode(Span(str(path)).read())
            has_colours = any(isinstance(key, tuple) for key in self.ids)
            if image.mode in ("RGB", "RGBA", "LA") or (has_colours and image.mode in ("P", "L")):
                return self._by_colour(image, has_colours)
            values = np.asarray(image)
            if remarks is not None:
                remarks += palette_claims(image, values, "mask")
            return self._by_value(values.astype(np.uint8) if image.mode == "1" else values)
        except (OSError, SourceError, SyntaxError) as error:
            raise SourceError(f"{path}: {getattr(error, 'strerror', None) or error}") from None

    def _targets(self, paths: Sequence[Path], size: Size) -> dict[str, object]:
        masks = []
        remarks = ["merged masks"] if len(paths) > 1 else []
        for path in paths:
            ids = self.read(path, remarks)
            if ids.shape != size:
                raise SourceError(
                    f"{path}: the mask has shape {ids.shape}, but the image is {size}"
                )
            masks.append(ids)
        return {"mask": reduce(np.maximum, masks), REMARKS: remarks}

    def _by_value(self, values: np.ndarray) -> np.ndarray:
        mapped = {key: label for key, label in self.ids.items() if isinstance(key, int)}
        if not mapped:
            return values
        if values.dtype.kind == "f" or values.min() < 0 or values.max() > MAX_ID:  # refused later
            return values
        table = np.full(MAX_ID + 1, -1) if self.complete else np.arange(MAX_ID + 1)
        table[list(mapped)] = list(mapped.values())
        ids = table[values]
        if ids.min() < 0:
            raise SourceError(
                f"it has the value {values[ids < 0][0]}, but the other masks have only "
                f"{listing(mapped)}; say what each means with mask_map="
            )
        return np.asarray(ids)

    def _by_colour(self, image: Image.Image, has_colours: bool) -> np.ndarray:
        rgb, alpha = image.convert("RGB"), pixels.transparency(image)
        if alpha is not None and rgb.getcolors(1):  # drawn in the alpha channel alone
            return self._by_value(alpha)
        found: Any = rgb.getcolors(_MOST_COLOURS)
        if not found:
            raise SourceError("it has the colours of a photo or a JPEG, not one for each class")
        colours, values = sorted(colour for _, colour in found), np.asarray(rgb)
        grays = [colour for colour in colours if len(set(colour)) == 1]
        if grays == colours:
            has_unmapped_gray = image.mode == "L" and not set(colours[1:]) <= self.ids.keys()
            if not has_colours or has_unmapped_gray:
                return self._by_value(values[..., 0])

        known: dict[int | Colour, int] = {(0, 0, 0): 0}
        known |= {gray: self.ids[gray[0]] for gray in grays if gray[0] in self.ids}
        known |= self.ids
        if unknown := [colour for colour in colours if colour not in known]:
            raise SourceError(
                f"it has the colours {listing(unknown)}; give each its id, as in "
                f"mask_map={{{unknown[0]}: 1}}"
            )
        weights = np.array([65536, 256, 1], np.int32)
        indices = np.searchsorted(np.array(colours) @ weights, values @ weights)
        return np.asarray(np.array([known[colour] for colour in colours])[indices])


def palette_claims(image: Image.Image, indices: np.ndarray, name: str) -> list[str]:
    """Indices are class ids only if each has one colour in all masks, and each colour one index."""
    if image.mode != "P":
        return []
    palette = image.getpalette() or []
    used = np.flatnonzero(np.bincount(some_rows(indices).ravel())).tolist()
    colours = {index: tuple(palette[3 * index : 3 * index + 3]) for index in used}
    uses, claims = Counter(colours.values()), []
    for index, colour in colours.items():
        claims.append(claim("palette", f"in {name!r}, the index {index}", colour))
        if uses[colour] == 1:
            claims.append(claim("palette", f"in {name!r}, the colour {colour}", index))
    return claims


class LabelMap(NamedTuple):
    path: Path
    #: The names in label order.
    classes: list[str]
    colours: dict[int | Colour, int]


def label_map(folder: Path) -> LabelMap | None:
    """CVAT's `labelmap.txt` or a table of `name,r,g,b`, with its classes and their colours."""
    path = next(filter(Path.is_file, (folder / name for name in _LABEL_MAPS)), None)
    if path is None:
        return None
    rows = _colour_table(path) if path.suffix == ".csv" else _cvat_label_map(path)
    rows.sort(key=lambda row: row[1] != "background")
    colours: dict[Any, int] = {}
    for label, (number, _, cells) in enumerate(rows):
        colour = tuple(text.integers(cells, 3, f"{path}, line {number},")) if cells else None
        if colour and colours.setdefault(colour, label) != label:
            raise SourceError(f"{path}, line {number}, gives a second class the colour {colour}.")
    return LabelMap(path, [name.strip() for _, name, _ in rows], colours)


def _colour_table(path: Path) -> list[tuple[int, str, list[str]]]:
    """Each class's line, its name, and the cells of its colour."""
    table = delimited.read(path, ["r"])
    channels = [table.column(channel) for channel in "rgb"]
    name_column = min({0, 1, 2, 3} - set(channels))
    return [
        (line, cells[name_column], [cells[column] for column in channels])
        for line, cells in table.rows
    ]


def _cvat_label_map(path: Path) -> list[tuple[int, str, list[str]]]:
    """The same from lines of `name:r,g,b::`, or from lines that all have only a name."""
    lines = [(number, line) for number, line in text.lines(text.read(path), path) if line[0] != "#"]
    without_colour = [number for number, line in lines if ":" not in line]
    if 0 < len(without_colour) < len(lines):
        raise SourceError(f"{path}, line {without_colour[0]}, is not of the form name:r,g,b::.")
    rows = []
    for number, line in lines:
        name, rgb, *_ = f"{line}:".split(":")
        rows.append((number, name, re.findall(r"[^, ]+", rgb)))
    return rows


def _size(path: Path) -> Size | None:
    with suppress(OSError, SourceError, SyntaxError, ValueError):
        limits.file_size(path, path)
        with Image.open(path) as image:
            return image.height, image.width
    return None
