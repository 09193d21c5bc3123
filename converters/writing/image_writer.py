"""Writing a store of images."""

import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from dali_pipes.converters.source import Block, Sample
from dali_pipes.converters.writing.images import Prepared, Settings, prepare, shrunk_size
from dali_pipes.converters.writing.writer import Writer
from dali_pipes.fields import EncodedSample, Field, kind_of
from dali_pipes.store.manifest import Storage

_ROWS_AT_ONCE = 4096


class ImageWriter(Writer):
    """Tiny images are written both to an array and to the shards.

    Only at the end is it known whether all have one size. The needless form is then deleted.
    """

    def _run(self) -> Generator[int, None, None]:
        settings = replace(self.job.settings, exif=self.contents.exif)
        samples: Iterable[Sample] = self.contents.samples
        if blocks := list(self.contents.blocks):
            height, width = blocks[0].images.shape[1:3]
            if settings.encoding != "jpeg" and not shrunk_size(
                (height, width), settings.short_side
            ):
                for block in blocks:
                    yield from self._add_block(block)
                return
            samples = _unpacked(blocks, self.contents.axes)
        yield from self._each(
            samples, partial(_prepare, self.contents.fields, settings), self._add_sample
        )

    def _settle(self) -> Storage:
        if not self.columns.row_of("image"):
            return "raw" if self.job.settings.encoding == "raw" else "encoded"
        self.shards.discard()
        self.columns.discard("image.place")
        self.columns.discard("image.size")
        del self.counts["encoded_anew"]
        return "array"

    def _add_sample(self, sample: Sample, result: tuple[Prepared, EncodedSample]) -> None:
        image, targets = result
        self._add_pixels(None if targets.files else image.pixels)  # masks need the shards
        extensions = {"image": image.extension, **{name: f"{name}.png" for name in targets.files}}
        members = dict(zip(extensions.values(), [image.data, *targets.files.values()], strict=True))
        places = self._add_row(sample.name, image.size, members, targets.fixed)
        for name, extension in extensions.items():
            self.columns.extend(f"{name}.place", np.array([places[extension]], np.int64))
        for name, values in targets.ragged.items():
            self.columns.extend_ragged(name, values, [len(values)])
        self.wide |= targets.wide
        self.counts.update([*image.notes, *targets.notes])

    def _add_pixels(self, pixels: np.ndarray | None) -> None:
        first = None if self.length or pixels is None else pixels.shape
        if (shape := self.columns.row_of("image") or first) is None:
            return
        if pixels is not None and pixels.shape in (shape, (*shape[:2], 1)):
            self.columns.extend("image", np.broadcast_to(pixels, (1, *shape)))
        else:
            self.columns.discard("image")

    def _add_block(self, block: Block) -> Iterator[int]:
        self.axes = self.contents.axes
        first, second = block.images.shape[1:3]
        self.sizes.add((first, second) if self.axes == "HWC" else (second, first))
        prefix = os.fsencode(block.name)
        for start in range(0, len(block.images), _ROWS_AT_ONCE):
            rows = range(start, min(start + _ROWS_AT_ONCE, len(block.images)))
            self.columns.extend("image", block.images[start : rows.stop])
            for name, values in block.targets.items():
                self.columns.extend(name, values[start : rows.stop].astype(np.int64))
            self.columns.extend_bytes("filename", [b"%s#%d" % (prefix, row) for row in rows])
            self.length += len(rows)
            yield len(rows)


def _unpacked(blocks: list[Block], axes: str) -> Iterator[Sample]:
    """Blocks as upright single samples, for when each must be resized or encoded."""
    for block in blocks:
        for row, pixels in enumerate(block.images):
            upright = pixels if axes == "HWC" else pixels.swapaxes(0, 1)
            targets = {name: values[row] for name, values in block.targets.items()}
            yield Sample(f"{block.name}#{row}", upright, targets)


def _prepare(
    fields: Mapping[str, Field], settings: Settings, sample: Sample
) -> tuple[Prepared, EncodedSample]:
    image, targets = prepare(sample.image, settings), sample.targets
    if isinstance(targets, Exception):
        raise targets
    kinds = [kind_of(name, field) for name, field in fields.items() if field.annotated]
    if callable(targets) and kinds:
        targets = targets(image.original)
    encoded = EncodedSample(image.original, image.size)
    for kind in kinds:
        kind.write(targets[kind.name], encoded)
    return image, encoded
