"""Reading a store's folder."""

import hashlib
import math
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np

from dali_pipes.aliases import StrPath
from dali_pipes.errors import OptionError, StoreError, listing
from dali_pipes.store import bus_errors, manifest
from dali_pipes.store.in_place import FilesInPlace
from dali_pipes.store.manifest import Manifest
from dali_pipes.store.mapped import ADVICE, MappedFile, check_size, read_ahead, spans
from dali_pipes.store.remote import Remote

#: How many files are looked at for each batch, in turns.
_FILES_A_BATCH = 8
_VERIFIED_AT_ONCE = 256
#: WIDER FACE's last three attributes, with the names that revision 0 gave them by mistake.
_WIDER_FACE = {"invalid": "occlusion", "occlusion": "pose", "pose": "invalid"}


class StoreReader:
    """The `DataSource` of a store on disk. It maps the files, and makes no object per sample.

    A manifest that is `found` elsewhere takes the place of the folder's. It may be for a copy of
    only `some_files`. `root` is where the source lies now.
    """

    def __init__(
        self,
        path: StrPath,
        check_reads: bool = False,
        found: Manifest | None = None,
        some_files: Collection[str] = (),
        root: str | None = None,
    ) -> None:
        self._folder = Path(path).expanduser().absolute()
        self.manifest = found or manifest.read(self._folder)
        if root is not None:
            self.manifest = self.manifest.with_root(root)
        #: Where the store lies. The folder may be only a copy in the cache.
        self.location: Path | Remote = self._folder
        self._here, self._root = some_files or self.manifest.files, root
        self._layout = self.manifest.flat() if some_files else self.manifest
        self.images, self.default_target = self.manifest.images, self.manifest.target
        self.title, self.fields = str(self._folder), self.manifest.fields
        self.refused_targets, column = self.manifest.refused, self.manifest.source.label_column
        self.aliases = {column: self.default_target[0]} if column else {}
        self._check_sizes()
        # Everything is mapped now, so that an open store stays whole if its folder is replaced.
        suffixes = (".npy", ".tar", ".crc") if check_reads else (".npy", ".tar")
        files: dict[str, MappedFile] = {}
        for name in sorted(self._here, key=lambda name: not name.endswith(".crc")):  # those first
            if name.endswith(suffixes):
                sums = files.get(f"{name[:-4]}.crc")
                files[name] = MappedFile(self._file(name), self.manifest.files[name], sums)
        self._files, self._check_reads, self._turn = list(files.values()), check_reads, 0
        self._shards = [files[name] for name in self.manifest.sample_files if name in files]
        self._array = files.get("image.npy")
        self._in_place = None
        if self.manifest.is_in_place:
            self._in_place = FilesInPlace(self, self.manifest.source.root, self.title)
        if check_reads:
            self.check_columns()
        self._columns: dict[str, np.ndarray] = {}
        for name, file in files.items():
            if name.endswith(".npy"):
                self._columns[name.removesuffix(".npy")] = file.column(self._rows_of(name))
        if (self.manifest.source.name, self.manifest.source.revision) == ("widerface", 0):
            self._rename_wider_face_columns()

    def __len__(self) -> int:
        return self.manifest.length

    def __reduce__(self) -> tuple[object, ...]:
        return _reopened, (self.path, self._check_reads, self.digest, self._root)

    @property
    def path(self) -> Path:
        return self._folder

    @property
    def digest(self) -> str:
        """Like `identity`, but also of the fields and their classes."""
        return hashlib.sha256(ascii((self.identity, self.fields)).encode()).hexdigest()

    @property
    def columns(self) -> dict[str, bool]:
        stems = [name.removesuffix(".npy") for name in self.manifest.files if name.endswith(".npy")]
        return {
            stem.removesuffix(".offsets"): stem.endswith(".offsets")
            for stem in stems
            if not stem.endswith(".values")
        }

    def check_unchanged(self, every_file: bool = False) -> None:
        count = len(self._files)
        if every_file:
            bus_errors.renew()
        if not (every_file or bus_errors.cut):
            count = min(count, _FILES_A_BATCH)
        for _ in range(count):
            self._turn = (self._turn + 1) % len(self._files)
            self._files[self._turn].check_unchanged()

    def check_columns(self) -> None:
        """Raise if a column differs from its checksum. An array of images does not count."""
        for file in self._files:
            if file.path.suffix == ".npy" and file is not self._array:
                file.check_whole()

    def verify(self) -> None:
        if damaged := self._damaged():
            raise StoreError(
                f"{self.title} is damaged: the checksum differs for {listing(damaged, 100)}. "
                "Copy the store again, or convert with overwrite=True."
            )
        if self._in_place:
            self._verify_in_place(self._in_place)

    @cached_property
    def identity(self) -> str:
        return self.manifest.identity

    def mixture(self) -> None:
        return None

    def filename(self, row: int, absolute: bool = False) -> str:
        name = os.fsdecode(self.read_row("filename", row).tobytes())
        return os.path.join(self.manifest.source.root, name) if absolute else name

    def read_column(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        if name not in self._columns:
            if name == "image.place":
                return self._whole_places(rows)
            raise StoreError(f"{self.title} has no column {name!r}.")
        column = self._columns[name]
        if self._check_reads and self._array and name == "image" and rows is not None:
            self._array.check_bytes(self._whole_places(rows)[:, 1:].tolist())
        return column if rows is None else column.take(rows, 0)

    def read_ragged(self, name: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        offsets, values = self.read_column(f"{name}.offsets"), self.read_column(f"{name}.values")
        starts, stops = offsets[rows], offsets[rows + 1]
        if ((starts < 0) | (stops < starts) | (stops > len(values))).any():
            raise StoreError(f"{self.title}/{name}.offsets.npy is damaged; {ADVICE}.")
        indices, lengths = spans(offsets, rows)
        return values.take(indices, 0), lengths

    def read_row(self, name: str, row: int) -> np.ndarray:
        start, stop = self.read_column(f"{name}.offsets")[row : row + 2]
        return self.read_column(f"{name}.values")[start:stop]

    def read_lengths(self, name: str) -> np.ndarray:
        return np.diff(self.read_column(f"{name}.offsets"))

    def read_bytes(self, places: np.ndarray) -> list[np.ndarray]:
        if not self._in_place:
            return self._read_shards(places)
        is_in_place = places[:, 0] < 0
        stored = iter(self._read_shards(places[~is_in_place]))
        others = iter(self._in_place.read(places[is_in_place]))
        return [next(others if flag else stored) for flag in is_in_place.tolist()]

    def fetch_ahead(self, places: np.ndarray) -> object:
        return self._in_place.read_ahead(places[places[:, 0] < 0]) if self._in_place else None

    def read_files(self, stem: str, rows: np.ndarray) -> list[np.ndarray]:
        if stem != "image" or not self.images.form.is_array:
            return self.read_bytes(self.read_column(f"{stem}.place", rows))
        pixels = self.read_column("image", rows)
        pixels = pixels if self.images.axes == "HWC" else pixels.swapaxes(1, 2)
        _, height, width, channels = pixels.shape
        header = b"P%d %d %d 255\n" % (5 if channels == 1 else 6, width, height)
        return [np.frombuffer(header + image.tobytes(), np.uint8) for image in pixels]

    def read_sizes(self, rows: np.ndarray | None = None) -> np.ndarray:
        if size := self.images.size:
            sizes = np.broadcast_to(size, (len(self if rows is None else rows), 2))
        else:
            sizes = self.read_column("image.size", rows)
        return sizes if rows is None else sizes.astype(np.int64, order="C")

    def read_original_sizes(self, rows: np.ndarray) -> np.ndarray:
        for name in (manifest.ORIGINAL_SIZE, "objects.original_size"):
            if name in self._columns:
                return self.read_column(name, rows).astype(np.int64)
        shrunk = self.manifest.counts.get("resized") or self.images.is_video
        if shrunk and self.manifest.options.get("short_side"):
            raise OptionError(
                f"{self.title} was converted with short_side by a version that did not keep the "
                "original sizes; convert it again with overwrite=True."
            )
        return self.read_sizes(rows)

    @property
    def _array_shape(self) -> tuple[int, ...]:
        return self._columns["image"].shape

    def _read_shards(self, places: np.ndarray) -> list[np.ndarray]:
        files = read_ahead(self._shards, places)
        if self._check_reads:
            for shard, offset, length in places.tolist():
                self._shards[shard].check_bytes([(offset, length)])
        return files

    def _verify_in_place(self, in_place: FilesInPlace) -> None:
        places = self.read_column("image.place")
        places, errors = places[places[:, 0] < 0], []
        for start in range(0, len(places), _VERIFIED_AT_ONCE):
            files = in_place.read_or_error(places[start : start + _VERIFIED_AT_ONCE])
            errors += [str(file) for file in files if isinstance(file, StoreError)]
        if errors:
            first = "\n".join(errors[:20])
            raise StoreError(f"{len(errors):,} images in place have changed or gone:\n{first}")

    def _whole_places(self, rows: np.ndarray | None) -> np.ndarray:
        """Where all of each video lies, or each image of an array, whose file counts as shard 0."""
        rows = np.arange(len(self)) if rows is None else rows.astype(np.int64)
        if not self.images.is_video:
            length = math.prod(self._array_shape[1:])
            header = self.manifest.files["image.npy"].size - length * len(self)
            return np.asarray(rows[:, None] * [0, length, 0] + [0, header, length])
        offsets, frames = self._columns["video.place.offsets"], self._columns["video.place.values"]
        first, last = frames[offsets[rows]], frames[offsets[rows + 1] - 1]
        return np.column_stack([first[:, :2], last[:, 1:].sum(1) - first[:, 1]])

    def _rename_wider_face_columns(self) -> None:
        stored = dict(self._columns)
        for right, wrong in _WIDER_FACE.items():
            if f"objects.{wrong}.values" in stored:
                self._columns[f"objects.{right}.values"] = stored[f"objects.{wrong}.values"]

    def _damaged(self) -> list[str]:
        self._check_sizes()
        listed = self.manifest.files.items()
        return [name for name, right in listed if manifest.checksum(self._file(name)) != right]

    def _file(self, name: str) -> Path:
        return self._folder / self._layout.path_of(name)

    def _rows_of(self, name: str) -> int | None:
        if name.endswith(".values.npy"):
            return None
        return len(self) + 1 if name.endswith(".offsets.npy") else len(self)

    def _check_sizes(self) -> None:
        for name in self._here:
            try:
                size = (self._file(name)).stat().st_size
            except OSError as error:
                raise StoreError(
                    f"{self._file(name)} is missing ({error.strerror}); copy the store again."
                ) from None
            check_size(self._file(name), size, self.manifest.files[name])


@contextmanager
def naming_damage(readers: Iterable[StoreReader]) -> Iterator[None]:
    """A damaged column can cause any error, so after one the columns are checked."""
    try:
        yield
    except StoreError:
        raise
    except Exception:
        for reader in readers:
            reader.check_columns()
        raise


def check_same(reader: StoreReader, digest: str) -> StoreReader:
    """The reader that a pickle has opened again, if it has the same samples."""
    if reader.digest != digest:
        raise StoreError(
            f"{reader.title} has been replaced by a store with other contents since it was opened, "
            "so this pickle, or this worker process, cannot have the same samples; open the store "
            "anew."
        )
    return reader


def _reopened(path: Path, check_reads: bool, digest: str, root: str | None = None) -> StoreReader:
    """A pickle keeps its snapshot of a store that has been updated since."""
    reader = StoreReader(path, check_reads, root=root)
    if reader.digest != digest:
        for snapshot in sorted(path.glob(f"*/{manifest.snapshot_name(digest)}"))[-1:]:
            found = manifest.parse(snapshot.read_bytes(), path)
            reader = StoreReader(path, check_reads, found, root=root)
    return check_same(reader, digest)
