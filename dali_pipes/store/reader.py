"""Opening and reading a store."""

import os
from collections.abc import Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np

from dali_pipes.errors import OptionError, StoreError, listing
from dali_pipes.fields import Field
from dali_pipes.store import manifest
from dali_pipes.store.manifest import Skipped
from dali_pipes.store.mapped import Shards, map_column, spans
from dali_pipes.store.remote import Remote, is_url

CHANNELS = {"L": 1, "RGB": 3}


class Store:
    """A converted dataset. Opening it maps its files and makes no object per sample.

    Args:
        path: The store's folder. A store at an fsspec URL is first fetched into the cache, and
            the attribute `path` is then that copy.
        storage_options: For fsspec, where `path` is a URL.

    Example:
        >>> store = dp.Store("stores/train")
        >>> len(store), store.classes[store.labels[0]], store.filename(0)
    """

    def __init__(
        self, path: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise OptionError(
                f"A store or its path is needed, not a {type(path).__name__}; "
                "make one with dali_pipes.convert."
            )
        if is_url(path):
            try:
                path = Remote(str(path), storage_options).fetch()
            except OSError as error:
                raise StoreError(f"{path} cannot be copied into the cache: {error}.") from error
        self.path = Path(path).expanduser().absolute()
        self.manifest = manifest.read(self.path)
        self.images, self.default_target = self.manifest.images, self.manifest.target
        self.refused_targets = self.manifest.refused
        self._check_sizes()
        # Everything is mapped now, so that an open store stays whole if its folder is replaced.
        self._shards = Shards([self._file(name) for name in self.manifest.shards])
        self._columns = {
            name.removesuffix(".npy"): map_column(self._file(name), self._rows_of(name))
            for name in self.manifest.files
            if name.endswith(".npy")
        }

    def __len__(self) -> int:
        return self.manifest.length

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r}, {len(self):,} samples, fields={list(self.fields)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.path,)

    @property
    def fields(self) -> dict[str, Field]:
        """The parts of a sample by name, each with its `kind` and `classes`."""
        return dict(self.manifest.fields)

    @property
    def classes(self) -> list[str]:
        """Class names by label, of the main target."""
        return list(self.manifest.fields[self.manifest.target[0]].classes)

    @property
    def labels(self) -> np.ndarray:
        """Each sample's int64 label, read-only; -1 where unlabelled."""
        return self._columns.get(manifest.LABEL, np.broadcast_to(np.int64(-1), len(self)))

    @property
    def input_shape(self) -> tuple[int, int, int] | None:
        """The upright (channels, height, width), or None where images differ in size."""
        images = self.manifest.images
        return (CHANNELS[images.mode], *images.size) if images.size else None

    @property
    def skipped(self) -> list[Skipped]:
        """The samples that conversion left out, each with `filename` and `reason`."""
        return list(self.manifest.skipped)

    def filename(self, i: int, basename: bool = False, absolute: bool = False) -> str:
        """The file that a sample came from, relative to the converted folder.

        Args:
            i: The sample's row. A negative one counts from the end.
            basename: Give only the file's own name.
            absolute: Give its whole path, as it was at conversion.
        """
        name = os.fsdecode(self.read_row("filename", row_in(self, i)).tobytes())
        if basename:
            return os.path.basename(name)
        return os.path.join(self.manifest.source.root, name) if absolute else name

    def filenames(self, basename: bool = False, absolute: bool = False) -> list[str]:
        """The `filename` of every sample.

        Args:
            basename: Give only each file's own name.
            absolute: Give whole paths.
        """
        return [self.filename(i, basename, absolute) for i in range(len(self))]

    def verify(self) -> None:
        """Check every file's checksum, and raise an error that names the damaged ones."""
        self._check_sizes()
        damaged = [
            name
            for name, expected in self.manifest.files.items()
            if manifest.checksum(self._file(name)) != expected
        ]
        if damaged:
            raise StoreError(
                f"{self.path} is damaged: the checksum differs for {listing(damaged, 100)}. "
                "Copy the store again, or convert with overwrite=True."
            )

    # The rest of `DataSource`, which documents these. They serve dali-pipes' own loaders.

    @property
    def identity(self) -> str:
        return self.manifest.identity

    def read_column(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        if name not in self._columns:
            raise StoreError(f"{self.path} has no column {name!r}.")
        return self._columns[name] if rows is None else self._columns[name].take(rows, 0)

    def read_ragged(self, name: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        places, lengths = spans(self.read_column(f"{name}.offsets"), rows)
        return self.read_column(f"{name}.values", places), lengths

    def read_row(self, name: str, row: int) -> np.ndarray:
        start, stop = self.read_column(f"{name}.offsets")[row : row + 2]
        return self.read_column(f"{name}.values")[start:stop]

    def read_bytes(self, places: np.ndarray) -> list[np.ndarray]:
        return self._shards.read(places)

    def read_files(self, field: str, rows: np.ndarray) -> list[np.ndarray]:
        return self.read_bytes(self.read_column(f"{field}.place", rows))

    def read_sizes(self, rows: np.ndarray | None = None) -> np.ndarray:
        if size := self.images.size:
            sizes = np.broadcast_to(size, (len(self if rows is None else rows), 2))
        else:
            sizes = self.read_column("image.size", rows)
        return sizes if rows is None else sizes.astype(np.int64, order="C")

    def _file(self, name: str) -> Path:
        return self.path / self.manifest.place(name)

    def _rows_of(self, name: str) -> int | None:
        if name.endswith(".values.npy"):
            return None
        return len(self) + name.endswith(".offsets.npy")

    def _check_sizes(self) -> None:
        """Refuse cut files now: reading past the end of a memory map is a bus error."""
        for name, expected in self.manifest.files.items():
            try:
                size = (self._file(name)).stat().st_size
            except OSError as error:
                raise StoreError(
                    f"{self._file(name)} is missing ({error.strerror}); copy the store again."
                ) from None
            if size != expected.size:
                raise StoreError(
                    f"{self._file(name)} has {size:,} bytes but should have {expected.size:,}; "
                    "copy the store again, or convert with overwrite=True."
                )


def as_store(store: Store | str | os.PathLike[str]) -> Store:
    return store if isinstance(store, Store) else Store(store)


def row_in(source: Sized, i: int) -> int:
    """The row that an index means, where a negative one counts from the end."""
    if not -len(source) <= i < len(source):
        raise IndexError(f"Sample {i} is outside a store of {len(source):,} samples.")
    return int(i) % len(source)
