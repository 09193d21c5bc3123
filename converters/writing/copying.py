"""Writing the rows of data sources into a store's files, without decoding anything."""

import tarfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dali_pipes.converters.writing.columns import Columns
from dali_pipes.converters.writing.shards import ShardWriter, finished_files
from dali_pipes.progress import progress
from dali_pipes.store import DataSource
from dali_pipes.store.forms import VideoForm
from dali_pipes.store.manifest import LABEL, ORIGINAL_SIZE, Checksum

#: How many rows of the columns, and of the bytes, are read at once.
_ROWS_AT_ONCE, _FILES_AT_ONCE = 4096, 64
_EXTENSIONS = {b"\xff": "jpg", b"\x89": "png", b"P": "ppm", b"\x93": "npy"}
#: Takes some places and the row of each. It gives which of them need not be copied, and the places
#: that those have in the new store.
Keep = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


class ColumnOrigin(NamedTuple):
    source: DataSource
    is_ragged: bool


def keep_nothing(places: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.zeros(len(places), bool), np.zeros_like(places)


def columns_of(source: DataSource, has_original_sizes: bool) -> dict[str, ColumnOrigin]:
    """The columns of a store that holds its own copy of this source."""
    names = {
        name: is_ragged
        for name, is_ragged in source.columns.items()
        if name.partition(".")[0] != "image"
    }
    if source.images.form.is_array:
        names["image"] = False
    else:
        names["image.size"] = False
        if not source.images.is_video:
            names["image.place"] = False
    if has_original_sizes:
        names[ORIGINAL_SIZE] = False
    return {name: ColumnOrigin(source, is_ragged) for name, is_ragged in names.items()}


def read_column(name: str, origin: ColumnOrigin, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows' values, and how many each row has."""
    if origin.is_ragged:
        return origin.source.read_ragged(name, rows)
    if name == "image.size":
        values = origin.source.read_sizes(rows).astype(np.int32)
    elif name == ORIGINAL_SIZE:
        values = origin.source.read_original_sizes(rows).astype(np.int32)
    else:
        values = origin.source.read_column(name, rows)
    return values, np.ones(len(rows), np.int64)


class _Member(NamedTuple):
    """A file for the shards, which holds some of a column's places."""

    name: str
    data: np.ndarray
    #: Those places in the new store: a view that is filled in once the file has been written.
    places: np.ndarray
    #: The (offset, length) of each within the file.
    spans: np.ndarray


class _PlaceColumn:
    """A column of places for some rows. `final` has those in the new store."""

    def __init__(self, name: str, origin: ColumnOrigin, rows: np.ndarray, keep: Keep) -> None:
        self._stem, self._source, self._rows = name.removesuffix(".place"), origin.source, rows
        self._places, self.counts = read_column(name, origin, rows)
        self._starts = np.append(0, self.counts.cumsum())
        stays, self.final = keep(self._places, rows.repeat(self.counts))
        #: For each row, whether it has bytes to copy. A silent video's sound has none.
        self.moves = (~stays & (self._places[:, 2] > 0))[self._starts[:-1]]

    def members(self, indices: np.ndarray) -> dict[int, list[_Member]]:
        """Those of the rows at these indices."""
        indices = indices[self.moves[indices]]
        if self._source.images.is_video:
            return {index: self._of_video(index) for index in indices.tolist()}
        if not len(indices):
            return {}
        prefix = "" if self._stem == "image" else f"{self._stem}."
        files = self._source.read_files(self._stem, self._rows[indices])
        return {
            index: [self._whole(prefix + _EXTENSIONS.get(file[:1].tobytes(), "bin"), file, index)]
            for index, file in zip(indices.tolist(), files, strict=True)
        }

    def _whole(self, name: str, file: np.ndarray, place: int) -> _Member:
        return _Member(name, file, self.final[place : place + 1], np.array([[0, len(file)]]))

    def _of_video(self, index: int) -> list[_Member]:
        first, stop = self._starts[index : index + 2]
        places, form = self._places[first:stop], self._source.images.form
        assert isinstance(form, VideoForm)
        if self._stem == "video" and not form.is_coded_video:
            frames = enumerate(self._source.read_bytes(places))
            return [
                self._whole(f"{number:06d}.{form.extension}", frame, first + number)
                for number, frame in frames
            ]
        # The places leave out the file's own short header. A member starts with a block of the tar.
        start = places[:, 1].min() // tarfile.BLOCKSIZE * tarfile.BLOCKSIZE
        length = places[:, 1:].sum(1).max() - start
        (file,) = self._source.read_bytes(np.array([[places[0, 0], start, length]]))
        name = form.extension
        if self._stem != "video":
            name = "wav" if self._source.fields[self._stem].kind == "audio" else "audio"
        return [_Member(name, file, self.final[first:stop], places[:, 1:] - (start, 0))]


class Copier:
    """Fills a folder with columns, and with shards that count from `first_shard`."""

    def __init__(self, folder: Path, shard_size: int, first_shard: int = 0) -> None:
        self._folder, self._shard_size = folder, shard_size
        self._shards = ShardWriter(folder, first_shard)

    @property
    def shards(self) -> list[str]:
        return list(self._shards.checksums)

    def copy(
        self,
        origins: Mapping[str, ColumnOrigin],
        given: Mapping[str, np.ndarray],
        keep: Keep = keep_nothing,
    ) -> dict[str, Checksum]:
        """Write the columns of `origins` and those that are `given`, and list the files."""
        length = len(origins["filename"].source)
        with ExitStack() as stack:
            stack.callback(self._shards.close)
            columns = Columns(self._folder, stack)
            advance = stack.enter_context(progress("Writing", length))
            for name, values in given.items():
                columns.extend(name, values)
            for start in range(0, length, _ROWS_AT_ONCE):
                rows = np.arange(start, min(start + _ROWS_AT_ONCE, length))
                self._copy_rows(columns, origins, rows, keep)
                origins["filename"].source.check_unchanged(every_file=True)
                advance(len(rows))
            self._shards.finish()
            columns.finish()
        return finished_files(self._folder, self._shards)

    def _copy_rows(
        self, columns: Columns, origins: Mapping[str, ColumnOrigin], rows: np.ndarray, keep: Keep
    ) -> None:
        placed = {
            name: _PlaceColumn(name, origin, rows, keep)
            for name, origin in origins.items()
            if name.endswith(".place")
        }
        read = {
            name: read_column(name, origin, rows)
            for name, origin in origins.items()
            if name not in placed
        }
        labels = read[LABEL][0] if LABEL in read and not origins[LABEL].is_ragged else None
        moving = np.flatnonzero(np.any([column.moves for column in placed.values()], 0))
        for start in range(0, len(moving), _FILES_AT_ONCE):
            indices = moving[start : start + _FILES_AT_ONCE]
            by_column = [column.members(indices) for column in placed.values()]
            for index in indices.tolist():
                members = [member for found in by_column for member in found.get(index, ())]
                self._add(rows[index], members, None if labels is None else labels[index])

        read |= {name: (column.final, column.counts) for name, column in placed.items()}
        for name, (values, counts) in read.items():
            if origins[name].is_ragged:
                columns.extend_ragged(name, values, counts.tolist())
            else:
                columns.extend(name, values)

    def _add(self, row: int, members: list[_Member], label: np.ndarray | None) -> None:
        files = {member.name: member.data.tobytes() for member in members}
        if label is not None and not label.ndim:
            files["cls"] = str(label).encode()
        written = self._shards.add(row, files)
        for member in members:
            shard, offset, _ = written[member.name]
            member.places[:, 0] = shard
            member.places[:, 1:] = np.add(member.spans, (offset, 0))
        if self._shards.size >= self._shard_size:
            self._shards.finish()
