"""Filling a folder with a dataset's shards, columns and manifest."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from dali_pipes.converters import workers
from dali_pipes.converters.annotations import Encoded
from dali_pipes.converters.columns import Columns
from dali_pipes.converters.images import Prepared, Settings, shrunk_size
from dali_pipes.converters.progress import progress
from dali_pipes.converters.shards import ShardWriter
from dali_pipes.converters.source import Block, Contents, Sample
from dali_pipes.errors import SourceError
from dali_pipes.store import manifest
from dali_pipes.store.manifest import Field, Images, Manifest, Origin, Skipped

MAX_FAILURES_IN_A_ROW = 50
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Job:
    """How to convert, as opposed to what."""

    settings: Settings
    on_error: str
    workers: int | None
    executor: Executor | None


def write(
    folder: Path, contents: Contents, job: Job, origin: Origin, options: dict[str, Any]
) -> Manifest:
    with ExitStack() as stack:
        writer = _Writer(folder, stack, contents, job)
        advance = stack.enter_context(progress(f"Converting {origin.name}", contents.length))
        for done in writer.run():
            advance(done)
        return writer.finish(origin, options)


class _Writer:
    """Sample by sample, tiny images go to both an array and the shards.

    Only the last image shows whether all have one size; the form that is not needed then goes.
    """

    def __init__(self, folder: Path, stack: ExitStack, contents: Contents, job: Job) -> None:
        self.folder, self.contents, self.job = folder, contents, job
        self.columns = Columns(folder, stack)
        self.shards = ShardWriter(folder)
        stack.callback(self.shards.close)
        self.length = 0
        self.axes: Literal["HWC", "WHC"] = "HWC"
        self.sizes: set[tuple[int, int]] = set()
        self.array_shape: tuple[int, ...] | None = None
        self.counts: Counter[str] = Counter()
        self.wide: set[str] = set()
        self.skipped: list[Skipped] = []

    def run(self) -> Iterator[int]:
        """Write everything, and yield how many samples each step has dealt with."""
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
        in_a_row = 0
        for sample, result in workers.prepared(
            samples,
            self.contents.fields,
            self.contents.length,
            settings,
            self.job.workers,
            self.job.executor,
        ):
            if isinstance(result, str):
                in_a_row += 1
                self._skip(sample.name, result, in_a_row)
            else:
                in_a_row = 0
                self._add_sample(sample.name, *result)
            yield 1

    def finish(self, origin: Origin, options: dict[str, Any]) -> Manifest:
        if not self.length:
            where = origin.root or origin.name
            if self.skipped:
                first = self.skipped[0]
                raise SourceError(
                    f"None of the {len(self.skipped)} samples in {where} can be read. "
                    f"The first is {first.filename}: {first.reason}."
                )
            raise SourceError(f"{where} is empty: there is no sample to convert.")
        storage: Literal["array", "encoded", "raw"] = "array"
        if self.array_shape:
            self.shards.discard()
            self.columns.discard("image.place")
            self.columns.discard("image.size")
            del self.counts["encoded_anew"]
        else:
            storage = "raw" if self.job.settings.encoding == "raw" else "encoded"
        self.shards.finish()
        self.columns.finish()
        heights, widths = zip(*self.sizes, strict=True)
        smallest, largest = (min(heights), min(widths)), (max(heights), max(widths))
        fields = {
            name: msgspec.structs.replace(field, wide=name in self.wide)
            for name, field in self.contents.fields.items()
        }
        written = Manifest(
            length=self.length,
            fields={"image": Field("image"), **fields},
            target=list(self.contents.target) or list(fields)[:1],
            refused=dict(self.contents.refused),
            images=Images(storage, self.axes, self.contents.mode, smallest, largest),
            source=origin,
            options=options,
            counts=dict(sorted(self.counts.items())),
            skipped=self.skipped,
            shards=list(self.shards.checksums),
            files={
                path.name: self.shards.checksums.get(path.name) or manifest.checksum(path)
                for path in sorted(self.folder.iterdir())
            },
        )
        manifest.write(self.folder, written)
        return written

    def _skip(self, name: str, reason: str, in_a_row: int) -> None:
        if self.job.on_error == "raise":
            raise SourceError(f"{name} cannot be read: {reason}. on_error='skip' leaves it out.")
        if in_a_row >= MAX_FAILURES_IN_A_ROW:
            raise SourceError(
                f"{in_a_row} samples in a row cannot be read, so the source itself looks broken. "
                f"The last is {name}: {reason}."
            )
        self.skipped.append(Skipped(name, reason))

    def _add_sample(self, filename: str, image: Prepared, targets: Encoded) -> None:
        extensions = {"image": image.extension, **{name: f"{name}.png" for name in targets.members}}
        members = dict(
            zip(extensions.values(), [image.data, *targets.members.values()], strict=True)
        )
        if "label" in targets.fixed and not targets.fixed["label"].ndim:
            members["cls"] = str(targets.fixed["label"]).encode()
        places = self.shards.add(self.length, members)
        for name, extension in extensions.items():
            self.columns.extend(f"{name}.place", np.array([places[extension]], np.int64))
        self.columns.extend("image.size", np.array([image.size], np.int32))
        self.columns.extend_bytes("filename", [os.fsencode(filename)])
        for name, value in targets.fixed.items():
            self.columns.extend(name, value[None])
        for name, values in targets.ragged.items():
            self.columns.extend_ragged(name, values, [len(values)])
        self._add_pixels(None if targets.members else image.pixels)  # masks need the shards
        self.sizes.add(image.size)
        self.wide |= targets.wide
        self.counts.update([*image.notes, *targets.notes])
        self.length += 1

    def _add_pixels(self, pixels: np.ndarray | None) -> None:
        if not self.length and pixels is not None:
            self.array_shape = pixels.shape
        if self.array_shape is None:
            return
        height, width, channels = self.array_shape
        if pixels is not None and pixels.shape in ((height, width, channels), (height, width, 1)):
            self.columns.extend("image", np.broadcast_to(pixels, (1, *self.array_shape)))
        else:
            self.array_shape = None
            self.columns.discard("image")

    def _add_block(self, block: Block) -> Iterator[int]:
        self.axes, self.array_shape = self.contents.axes, block.images.shape[1:]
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
