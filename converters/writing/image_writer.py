"""Writing a store of images."""

import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from dali_pipes.converters.columns import RECORD
from dali_pipes.converters.remarks import REMARKS
from dali_pipes.converters.source import Block, KnownImage, Sample, Span, Stated
from dali_pipes.converters.writing import records
from dali_pipes.converters.writing.field_files import FieldFiles, naming
from dali_pipes.converters.writing.images import Prepared, Settings, prepare, shrunk_size
from dali_pipes.converters.writing.pixels import same_shape
from dali_pipes.converters.writing.shared_destination import Spool
from dali_pipes.converters.writing.writer import Writer
from dali_pipes.errors import SourceError, warn
from dali_pipes.fields import Dense, EncodedSample, Field, Size, kind_of
from dali_pipes.store import forms, manifest

_ROWS_AT_ONCE = 4096


class ImageWriter(Writer):
    """Tiny images are written both to an array and to the shards.

    Only at the end is it known whether all have one size. The needless form is then deleted.
    """

    def _run(self) -> Generator[int, None, None]:
        alpha = self.job.settings.alpha or self.contents.alpha
        settings = replace(self.job.settings, exif=self.contents.exif, alpha=alpha)
        samples: Iterable[Sample] = self.contents.samples
        if blocks := list(self.contents.blocks):
            height, width = blocks[0].images.shape[1:3]
            shrinks = shrunk_size((height, width), settings.short_side)
            if settings.encoding != "jpeg" and not (shrinks or settings.dense):
                for block in blocks:
                    yield from self._add_block(block)
                return
            samples = _unpacked(blocks, self.contents.axes)
        yield from self._each(
            samples, partial(_prepare, self.contents.fields, settings), self._add_sample
        )

    def _settle(self) -> forms.Form:
        if self.job.settings.in_place and not (self.counts["in_place"] or self.job.is_update):
            warn(
                "Despite copy=False, the store holds all images. Only JPEG and PNG files that need "
                "no change stay in place, by themselves or in an uncompressed tar."
            )
        if self.job.settings.dense:
            return forms.DenseFiles()
        if not self.columns.row_of("image"):
            return forms.RawFiles() if self.job.settings.encoding == "raw" else forms.EncodedFiles()
        self.shards.discard()
        self.columns.discard("image.place")
        self.columns.discard("image.size")
        del self.counts["encoded_anew"]
        return forms.PixelArray()

    def _add_sample(self, sample: Sample, result: tuple[Prepared, EncodedSample]) -> str | None:
        image, targets = result
        for name, traits in targets.traits.items():
            field = msgspec.structs.replace(self.fields[name], **traits)
            if self.length and field != self.fields[name]:
                this, first = _traits(field), _traits(self.fields[name])
                return f"its {name} has {this}, but the first sample's has {first}"
            self.fields[name] = field
        may_be_array = self.job.may_be_array and not targets.files  # masks need the shards
        self._add_pixels(image.pixels if may_be_array else None)
        members, member_names = {}, {}
        if (place := self._place_outside_shards(image)) is not None:
            self.columns.extend("image.place", np.array([place]))
        else:
            members, member_names = {image.extension: image.data}, {"image": image.extension}
        for stem, (extension, data) in targets.files.items():
            member_names[stem] = f"{stem}.{extension}"
            members[member_names[stem]] = data
        places = self._add_row(sample, image.size, image.original, members, targets.fixed)
        places_by_column = {
            f"{stem}.place": np.array(places[member]) for stem, member in member_names.items()
        }
        self.columns.add_row(places_by_column, targets.ragged)
        self.wide |= targets.wide
        self.counts.update([*image.notes, *targets.notes])
        self.remarks.add(sample.name, [*image.remarks, *targets.remarks])
        return None

    def _place_outside_shards(self, image: Prepared) -> tuple[int, int, int] | None:
        """The place of an image that is not written: one that stays in place, or a known one."""
        place = None if image.extension else (0, 0, 0)
        if not self.job.settings.in_place:
            return place
        path, crc, file = "", 0, image.data
        if isinstance(file, Span) and image.crc is not None and self._is_source_file(file.path):
            path = file.path.removeprefix(f"{self.root}/") if self.root else file.path
            crc, place = image.crc, (-1 - self.length, file.offset, file.length)
            self.counts["in_place"] += 1
        self.columns.extend_bytes(manifest.PATH, [os.fsencode(path)])
        self.columns.extend(manifest.CRC, np.array([crc], np.uint32))
        return place

    def _is_source_file(self, path: str) -> bool:
        """Those in the scratch folder were unpacked, and a spool file has no absolute path."""
        return os.path.isabs(path) and not path.startswith(f"{self.scratch}/")

    def _add_pixels(self, pixels: np.ndarray | None) -> None:
        """Add a tiny image to the array, or give that up if this one does not fit."""
        shape = self.columns.row_of("image")
        if shape is None and self.length == 0 and pixels is not None:
            shape = pixels.shape
        if shape is None:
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
    fields: Mapping[str, Field], settings: Settings, sample: Sample, spool: Spool
) -> tuple[Prepared, EncodedSample]:
    files, targets, stated = FieldFiles(settings), sample.targets, None
    if isinstance(targets, Stated):
        stated = targets.size() if callable(targets.size) else targets.size
        targets = targets.targets
    image, encoded = _prepare_image(sample.image, settings, stated, files)
    if stated and sample.targets.rescales and np.abs(np.subtract(stated, image.original)).max() > 1:
        if not same_shape(stated, image.original):
            raise SourceError(
                f"{sample.targets.where} gives its height and width as {stated}, but the file has "
                f"{image.original}; check_sizes=False takes the annotations as they are"
            )
        image, encoded.original = image._replace(original=stated), stated
        encoded.remarks.append("rescaled")
    if isinstance(targets, Exception):
        raise targets
    kinds = [kind_of(name, field) for name, field in fields.items() if field.annotated]
    if callable(targets) and kinds:
        targets = targets(image.original)
    for kind in kinds:
        value = targets[kind.name]
        with naming(kind.name, value) if kind.is_spatial else nullcontext():
            kind.write(kind.load(value, files, encoded), encoded)
    encoded.remarks += files.remarks
    if isinstance(targets, Mapping):
        encoded.remarks += targets.get(REMARKS, ())
        if RECORD in targets:
            records.add(targets[RECORD], encoded)
    encoded.files = {stem: (form, spool.keep(data)) for stem, (form, data) in encoded.files.items()}
    return image._replace(data=spool.keep(image.data)), encoded


def _prepare_image(
    source: Any, settings: Settings, stated: Size | None, files: FieldFiles
) -> tuple[Prepared, EncodedSample]:
    if isinstance(source, KnownImage):
        if not settings.dense and stated in (None, source.original):
            known = Prepared("", b"", source.size, None, (), source.original)
            return known, EncodedSample(source.original, source.size)
        source = source.source
    if settings.dense:
        return _prepare_dense(files.values(source, None), settings.short_side)
    image = prepare(source, settings, stated=stated)
    return image, EncodedSample(image.original, image.size)


def _prepare_dense(values: np.ndarray, short_side: int | None) -> tuple[Prepared, EncodedSample]:
    original = values.shape[0], values.shape[1]
    size = shrunk_size(original, short_side) or original
    if size != original:  # bilinear, which stays within the values' range
        planes = (Image.fromarray(plane.astype(np.float32)) for plane in values.transpose(2, 0, 1))
        resized = (plane.resize(size[::-1], Image.Resampling.BILINEAR) for plane in planes)
        values = np.dstack(list(map(np.asarray, resized)))
    written, encoded = EncodedSample(size, size), EncodedSample(original, size)
    Dense("image", Field("dense")).write(values, written)
    encoded.traits, encoded.wide = written.traits, written.wide
    notes = ("resized",) if size != original else ()
    return Prepared(*written.files["image"], size, None, notes, original), encoded


def _traits(field: Field) -> str:
    """What all samples of a raster must agree on, in words."""
    traits = [f"{count} channels" for count in field.shape]
    if field.scale > 1 or not traits:
        traits.append(f"{field.scale} times the image's size")
    return " and ".join(traits)
