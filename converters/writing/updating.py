"""Bringing a store up to date with its source.

The samples that have changed are converted into a small store of their own. The old store and that
one are then joined as by `concat`, and the result is written as a segment: all columns anew, and
only those bytes that the old shards lack. So an updated store is read like any other.
"""

import copy
import itertools
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from dali_pipes.aliases import JsonObject
from dali_pipes.converters import remarks
from dali_pipes.converters.source import Contents, KnownImage, Sample
from dali_pipes.converters.writing import segment, writer
from dali_pipes.converters.writing.staging import Workspace
from dali_pipes.converters.writing.stamps import UNKNOWN, Stamper
from dali_pipes.converters.writing.writer import Job, NoSamplesError
from dali_pipes.errors import OptionError, SourceError, listing, warn
from dali_pipes.fields import Field
from dali_pipes.fields.regions import SPARSE_TABLES
from dali_pipes.progress import tell
from dali_pipes.store import DataSource, manifest
from dali_pipes.store.concatenation import Concatenation
from dali_pipes.store.manifest import ORIGINAL_SIZE, STAMPS, Manifest, Origin, Skipped
from dali_pipes.store.reader import StoreReader
from dali_pipes.store.views import View

_ABSENT = -1


class _Comparison:
    """Sorts a source's samples into those that the old store has, and those to convert."""

    def __init__(self, old: StoreReader, stamper: Stamper) -> None:
        self._old, self._stamper = old, stamper
        self._by_image: dict[int, int] = {}
        self._by_sample: dict[int, int] = {}
        if STAMPS in old.columns:
            images, samples = old.read_column(STAMPS).T.tolist()
            self._by_image, self._by_sample = _rows_by_stamp(images), _rows_by_stamp(samples)
        #: For each sample that is unchanged: its position in the source, and its old row.
        self.positions, self.rows = array("q"), array("q")

    def changed(self, contents: Contents) -> Iterator[Sample]:
        """Their stamps are followed by their position, and the old row that has their image."""
        for position, sample in enumerate(contents.samples):
            of_image, of_sample = self._stamper.stamps(sample)
            if of_sample in self._by_sample:
                self.positions.append(position)
                self.rows.append(self._by_sample[of_sample])
                continue
            row = self._by_image.get(of_image, _ABSENT)
            if row != _ABSENT and not (self._old.images.is_video or self._old.images.form.is_array):
                sample = sample._replace(image=self._known(row, sample))
            yield sample._replace(stamps=(of_image, of_sample, position, row))

    def _known(self, row: int, sample: Sample) -> KnownImage:
        height, width = self._old.read_sizes(np.array([row]))[0].tolist()
        size = original = height, width
        if ORIGINAL_SIZE in self._old.columns:
            height, width = self._old.read_column(ORIGINAL_SIZE)[row].tolist()
            original = height, width
        return KnownImage(size, original, sample.image)


class _OnlyImages(View):
    """An old store of which no target is kept. It has the new fields, with its own classes."""

    def __init__(self, old: StoreReader, changes: StoreReader) -> None:
        super().__init__(old)
        self._columns, self.default_target = changes.columns, changes.default_target
        self.fields = {
            name: _with_earlier_classes(field, old.fields.get(name))
            for name, field in changes.fields.items()
        }

    @property
    def columns(self) -> dict[str, bool]:
        return self._columns


class Update(NamedTuple):
    """One call of `convert` with `update=True`, on the store `old`."""

    old: StoreReader
    job: Job
    origin: Origin
    options: JsonObject

    def write(
        self, space: Workspace, contents: Contents, kind: type[writer.Writer]
    ) -> Manifest | None:
        """Fill `space.built` with the new segment. None means that the store is up to date."""
        old = self.old
        if contents.blocks:
            raise OptionError(f"{self.origin.name} is converted whole; pass overwrite=True.")
        old.check_columns()  # damage must not get new checksums
        comparison = _Comparison(old, Stamper.of(contents, self.origin.root))
        changes, skipped = self._convert_changes(space, contents, kind, comparison)
        if changes is None and not comparison.rows:
            cause = f", such as {skipped[0].filename}: {skipped[0].reason}" if skipped else ""
            raise SourceError(f"The source has no sample that can be read{cause}; nothing changes.")

        joined = self._joined(changes, keeps_targets=bool(comparison.rows))
        rows = _rows_in(old, changes, comparison)
        new = segment.write(space.built, old, joined, rows, self.job.shard_size)
        counts = Counter(changes.manifest.counts if changes else {})
        counts[SPARSE_TABLES] += old.manifest.counts.get(SPARSE_TABLES, 0)
        described = changes.manifest if changes else old.manifest
        new = msgspec.structs.replace(
            new,
            target=described.target,
            refused=described.refused,
            source=self.origin,
            options=self.options,
            counts=dict(sorted((+counts).items())),
            skipped=list(skipped),
        )
        if _contents(new) == _contents(old.manifest):
            return None
        _tell_changes(old, rows)
        return manifest.with_version(new)

    def _convert_changes(
        self,
        space: Workspace,
        contents: Contents,
        kind: type[writer.Writer],
        comparison: _Comparison,
    ) -> tuple[StoreReader | None, Sequence[Skipped]]:
        """The store of the new and changed samples, if there are any."""
        aside = copy.copy(space)
        aside.built = space.scratch / "changes"
        aside.built.mkdir()
        changed = replace(contents, samples=comparison.changed(contents), length=None)
        if contents.length and self.origin.fingerprint:  # the samples are only names of files
            samples = list(changed.samples)
            changed = replace(changed, samples=samples, length=len(samples))
        job = replace(self.job, may_be_array=self.old.images.form.is_array, is_update=True)
        origin = msgspec.structs.replace(self.origin, fingerprint="")  # so it saves no checkpoint
        try:
            written = kind.write(aside, changed, job, origin, self.options)
        except NoSamplesError as error:
            remarks.report(contents.remarks, remarks.Tally())
            return None, error.skipped
        return StoreReader(aside.built), written.skipped

    def _joined(self, changes: StoreReader | None, keeps_targets: bool) -> Concatenation:
        """The old rows, and after them the changed ones. Classes keep their numbers."""
        if changes is None:
            return Concatenation([self.old, self.old], None)
        first: DataSource = self.old
        if not keeps_targets:  # so the fields may have changed
            first = _OnlyImages(self.old, changes)
        try:
            joined = Concatenation([first, changes], None)
        except OptionError as error:
            cause = str(error).partition("cannot be joined: ")[2]
            raise OptionError(
                f"{self.old.title} (the first) cannot be updated with the new samples (the "
                f"second): {cause} Pass overwrite=True to convert all anew."
            ) from None
        self._check_numbers(joined, changes)
        return joined

    def _check_numbers(self, joined: DataSource, changes: DataSource) -> None:
        for name, field in changes.fields.items():
            classes, before = joined.fields[name].classes, self.old.fields.get(name)
            if classes[: len(field.classes)] == field.classes:
                continue
            if self.options.get("class_map"):
                raise OptionError(
                    f"class_map numbers the classes {listing(field.classes)}, but {self.old.title} "
                    f"has {listing(classes)}; put new classes last, or pass overwrite=True."
                )
            if before and classes != before.classes:
                warn(
                    f"The classes {listing(classes[len(before.classes) :])} come last in "
                    f"{self.old.title}, so a fresh conversion would number {name!r} differently. "
                    "Update the other splits too, or convert them with class_map=store.classes."
                )


def _rows_by_stamp(stamps: list[int]) -> dict[int, int]:
    rows = {stamp: row for row, stamp in enumerate(stamps)}
    rows.pop(UNKNOWN, None)
    return rows


def _with_earlier_classes(field: Field, earlier: Field | None) -> Field:
    """The field, with the classes that it had, unless its own leave all their numbers alone."""
    if earlier is None or earlier.kind != field.kind or not field.classes:
        return field
    are_numbers_kept = len(field.classes) >= len(earlier.classes) and all(
        was in (now, str(label))  # a number that was not in use is its own name
        for label, (was, now) in enumerate(zip(earlier.classes, field.classes, strict=False))
    )
    if are_numbers_kept:
        return field
    has_value_per_class = field.shape == (len(field.classes),)
    shape = (len(earlier.classes),) if has_value_per_class else field.shape
    return msgspec.structs.replace(field, classes=earlier.classes, shape=shape)


def _rows_in(
    old: StoreReader, changes: StoreReader | None, comparison: _Comparison
) -> segment.Rows:
    """Where each sample is found, in the source's order."""
    rows = np.array(comparison.rows, np.int64)
    positions, images, namesakes = np.array(comparison.positions, np.int64), rows, rows
    stamps = old.read_column(STAMPS, rows) if len(rows) else np.zeros((0, 2), np.int64)
    if changes:
        noted = changes.read_column(STAMPS)
        own_rows = len(old) + np.arange(len(changes))
        by_name = {name: row for row, name in enumerate(_names(old))}
        found = [by_name.get(name, _ABSENT) for name in _names(changes)]
        is_known = changes.read_column("image.place")[:, 2] == 0
        images = np.append(rows, np.where(is_known, noted[:, 3], own_rows))
        namesakes = np.append(rows, np.where(noted[:, 3] == _ABSENT, found, noted[:, 3]))
        rows, positions = np.append(rows, own_rows), np.append(positions, noted[:, 2])
        stamps = np.concatenate([stamps, noted[:, :2]])
    order = positions.argsort()
    return segment.Rows(rows[order], images[order], namesakes[order], stamps[order])


def _names(store: StoreReader) -> list[bytes]:
    text = store.read_column("filename.values").tobytes()
    offsets = store.read_column("filename.offsets").tolist()
    return [text[start:stop] for start, stop in itertools.pairwise(offsets)]


def _contents(store: Manifest) -> tuple[object, ...]:
    return store.files, store.fields, store.source, store.options, store.skipped


def _tell_changes(old: StoreReader, rows: segment.Rows) -> None:
    added = np.count_nonzero(rows.namesakes == _ABSENT)
    removed = len(old) - len(np.unique(rows.namesakes[rows.namesakes != _ABSENT]))
    tell(
        f"Updated {old.title}: {added:,} added, {removed:,} removed, {len(rows.targets):,} in all."
    )
