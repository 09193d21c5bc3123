"""What writing a store of images and one of videos have in common."""

import copy
import hashlib
import itertools
import logging
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeVar

import msgspec
import numpy as np

from dali_pipes.aliases import JsonObject
from dali_pipes.converters import remarks
from dali_pipes.converters.source import Contents, Sample, Span
from dali_pipes.converters.writing import checkpoints, records, workers
from dali_pipes.converters.writing.checkpoints import Checkpoint
from dali_pipes.converters.writing.columns import Columns
from dali_pipes.converters.writing.images import Settings
from dali_pipes.converters.writing.shards import ShardWriter, finished_files
from dali_pipes.converters.writing.shared_destination import SharedDestination, Spool, local_spool
from dali_pipes.converters.writing.staging import Workspace
from dali_pipes.converters.writing.stamps import Stamper
from dali_pipes.converters.writing.worker_shards import WorkerShards
from dali_pipes.cores import usable_cores
from dali_pipes.errors import SourceError
from dali_pipes.fields import Field
from dali_pipes.progress import progress
from dali_pipes.store import manifest
from dali_pipes.store.forms import Form
from dali_pipes.store.manifest import Images, Manifest, Origin, Skipped

MAX_FAILURES_IN_A_ROW = 50
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Job:
    """The options of `convert` that do not depend on the dataset."""

    settings: Settings
    on_error: str
    workers: int | None
    executor: Executor | None
    shard_size: int
    #: Set where the executor's workers write the shards.
    destination: SharedDestination | None = None
    #: Whether tiny images of one size may become an array.
    may_be_array: bool = True
    #: Set for the samples that an update adds. They may well all be the source's bad files.
    is_update: bool = False

    @property
    def at_once(self) -> int:
        return self.workers or max(usable_cores(), 16 if self.executor else 1)


class NoSamplesError(SourceError):
    """Nothing could be written."""

    def __init__(self, message: str, skipped: Sequence[Skipped] = ()) -> None:
        super().__init__(message)
        self.skipped = skipped


class Writer(ABC):
    """Fills a folder with a dataset's shards, columns and manifest."""

    @classmethod
    def write(
        cls, space: Workspace, contents: Contents, job: Job, origin: Origin, options: JsonObject
    ) -> Manifest:
        with ExitStack() as stack:
            # Without a fingerprint the source may have changed, so a conversion cannot resume.
            asked = ascii(repr((origin, options, job.on_error, job.shard_size))).encode()
            key = hashlib.sha256(asked).hexdigest() if origin.fingerprint else None
            writer = cls(space, stack, contents, job, key, origin.root)
            advance = stack.enter_context(progress(f"Converting {origin.name}", contents.length))
            if not writer._resume():
                for name, reason in contents.left_out:
                    writer._skip(name, reason, 0)
            advance(writer.taken)
            steps = stack.enter_context(closing(writer._run()))  # which stops the workers
            for done in steps:
                advance(done)
            written = writer._finish(origin, options)
        remarks.report(contents.remarks, writer.remarks)
        return written

    def __init__(
        self,
        space: Workspace,
        stack: ExitStack,
        contents: Contents,
        job: Job,
        key: str | None,
        root: str,
    ) -> None:
        self.folder, self.scratch = space.built, space.scratch
        self.contents, self.job, self.key, self.root = contents, job, key, root
        self.columns = Columns(self.folder, stack)
        self.shards = ShardWriter(self.folder)
        if job.destination and job.executor:
            stack.enter_context(job.destination.opened())
            self.shards = WorkerShards(job.destination, job.executor, job.at_once)
        stack.callback(self.shards.close)
        self.length = self.taken = self._saved = 0
        self.axes: Literal["HWC", "WHC"] = "HWC"
        self.sizes: set[tuple[int, int]] = set()
        self.counts: Counter[str] = Counter()
        self.remarks = remarks.Tally()
        self.wide: set[str] = set()
        self.skipped: list[Skipped] = []
        medium = "video" if contents.video else "image"
        self.fields = {medium: Field("dense" if job.settings.dense else medium), **contents.fields}

    @abstractmethod
    def _run(self) -> Generator[int, None, None]:
        """Write everything, and yield how many samples each step has dealt with."""

    @abstractmethod
    def _settle(self) -> Form:
        """How the pixels have ended up being stored."""

    def _each(
        self,
        samples: Iterable[Sample],
        prepare: Callable[[Sample, Spool], _Result],
        add: Callable[[Sample, _Result], str | None],
    ) -> Iterator[int]:
        """`prepare` runs on the workers, and `add` here, in order. Either may refuse a sample."""
        in_a_row, job, contents = 0, self.job, self.contents
        stamper = Stamper.of(contents, self.root)
        samples = (
            sample._replace(stamps=sample.stamps or stamper.stamps(sample))
            for sample in itertools.islice(samples, self.taken, None)
        )
        spool = job.destination.spool if job.destination else partial(local_spool, self.scratch)
        are_videos = contents.video is not None
        results = workers.prepared(
            prepare, samples, contents.length, are_videos, job.at_once, job.executor, spool
        )
        for sample, result in results:
            reason = result if isinstance(result, str) else add(sample, result)
            in_a_row = in_a_row + 1 if reason else 0
            if reason:
                self._skip(sample.name, reason, in_a_row)
            self.taken += 1
            if self.shards.size >= job.shard_size:
                self._end_shard()
            yield 1

    def _end_shard(self) -> None:
        """A checkpoint lists all shards, so those of a very large store come 1% apart."""
        self.sizes, number = set(self._extremes()), self.shards.number
        if not self.key or (self.job.destination and number < 1.01 * self._saved):
            return self.shards.finish()
        self._saved = number
        state = Checkpoint(
            key=self.key,
            taken=self.taken,
            length=self.length,
            sizes=self.sizes,
            counts=self.counts,
            wide=self.wide,
            skipped=[],
            shards={},
            columns=self.columns.states(),
            settled=self.fields,
            remarks=self.remarks,
        )
        # It is saved once the shard is written, by when the conversion may have gone on.
        state, skipped = copy.deepcopy(state), len(self.skipped)

        def save() -> None:
            state.shards, state.indexes = self.shards.checksums, self.shards.indexes
            state.skipped = self.skipped[:skipped]
            checkpoints.save(self.folder, state)

        self.shards.finish(save)

    def _extremes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        heights, widths = zip(*self.sizes, strict=True)
        return (min(heights), min(widths)), (max(heights), max(widths))

    def _resume(self) -> bool:
        elsewhere = self.job.destination.sizes() if self.job.destination else {}
        state = checkpoints.restore(self.folder, self.key, elsewhere)
        if state is None:
            return False
        self.taken, self.length = state.taken, state.length
        self.sizes, self.wide = state.sizes, state.wide
        self.counts, self.skipped = Counter(state.counts), state.skipped
        self.shards.checksums, self.shards.indexes = state.shards, state.indexes
        self.fields |= state.settled
        self.remarks = state.remarks
        self.columns.reopen(state.columns)
        logging.getLogger("dali_pipes").info(
            "Continuing after %d finished shards.", len(state.shards)
        )
        return True

    def _add_row(
        self,
        sample: Sample,
        size: tuple[int, int],
        original: tuple[int, int],
        members: Mapping[str, bytes | Span],
        fixed: Mapping[str, np.ndarray],
    ) -> dict[str, tuple[int, int, int]]:
        """Write a sample's tar members and its fixed columns, and give the members' places."""
        label = fixed.get(manifest.LABEL)
        if members and label is not None and not label.ndim:
            members = {**members, "cls": str(label).encode()}
        places = self.shards.add(self.length, members) if members else {}
        self.columns.extend(manifest.STAMPS, np.array([sample.stamps], np.int64))
        self.columns.extend("image.size", np.array([size], np.int32))
        self.columns.extend_bytes("filename", [os.fsencode(sample.name)])
        if self.job.settings.short_side:
            self.columns.extend(manifest.ORIGINAL_SIZE, np.array([original], np.int32))
        self.columns.add_row(fixed, {})
        self.sizes.add(size)
        self.length += 1
        return places

    def _finish(self, origin: Origin, options: JsonObject) -> Manifest:
        if not self.length:
            where = origin.root or origin.name
            if self.skipped:
                first = self.skipped[0]
                raise NoSamplesError(
                    f"None of the {len(self.skipped)} samples in {where} can be read. "
                    f"The first is {first.filename}: {first.reason}.",
                    self.skipped,
                )
            raise NoSamplesError(f"{where} is empty: there is no sample to convert.")
        form = self._settle()
        self.shards.finish()
        self.shards.wait()
        if self.contents.records is not None:
            self.fields |= records.write_columns(
                self.columns, self.contents, self.length, self.remarks
            )
        self.columns.finish()
        fields = {
            name: msgspec.structs.replace(field, wide=name in self.wide)
            for name, field in self.fields.items()
        }
        images = Images(form.name, self.axes, self.contents.mode, *self._extremes())
        written = Manifest(
            length=self.length,
            fields=fields,
            target=list(self.contents.target) or list(fields)[1:2],
            refused=dict(self.contents.refused),
            images=images,
            source=origin,
            options=options,
            counts=dict(sorted(self.counts.items())),
            skipped=self.skipped,
            shards=list(self.shards.checksums),
            files=finished_files(self.folder, self.shards),
        )
        written = manifest.with_version(written)
        manifest.write(self.folder, written)
        return written

    def _skip(self, name: str, reason: str, in_a_row: int) -> None:
        if self.job.on_error == "raise":
            raise SourceError(f"{name} cannot be read: {reason}. on_error='skip' leaves it out.")
        if in_a_row >= MAX_FAILURES_IN_A_ROW and not self.job.is_update:
            raise SourceError(
                f"{in_a_row} samples in a row cannot be read, so the source itself looks broken. "
                f"The last is {name}: {reason}."
            )
        self.skipped.append(Skipped(name, reason))
