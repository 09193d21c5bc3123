"""Opening and reading a store."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dali_pipes.errors import OptionError, StoreError, listing
from dali_pipes.store import manifest
from dali_pipes.store.manifest import Field, Skipped
from dali_pipes.store.mapped import Ragged, Shards, map_column
from dali_pipes.store.remote import Remote, is_url

CHANNELS = {"L": 1, "RGB": 3}


class Store:
    """A converted dataset. Opening it maps its files and makes no object per sample.

    A store at an fsspec URL is first fetched into the cache, and `path` is then that copy.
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
        self._manifest = manifest.read(self.path)
        self._check_sizes()
        # All is mapped now, so that an open store stays whole when its folder is replaced.
        self._shards = Shards([self._file(name) for name in self._manifest.shards])
        self._columns = {
            name.removesuffix(".npy"): map_column(self._file(name), self._rows_of(name))
            for name in self._manifest.files
            if name.endswith(".npy")
        }

    def __len__(self) -> int:
        return self._manifest.length

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r}, {len(self):,} samples, fields={list(self.fields)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.path,)

    @property
    def fields(self) -> dict[str, Field]:
        """The parts of a sample by name, each with its `kind` and `classes`."""
        return dict(self._manifest.fields)

    @property
    def classes(self) -> list[str]:
        """Class names by label, of the main target."""
        return list(self._manifest.fields[self._manifest.target[0]].classes)

    @property
    def labels(self) -> np.ndarray:
        """Each sample's int64 label, read-only; -1 where unlabelled."""
        return self._columns.get("label", np.broadcast_to(np.int64(-1), len(self)))

    @property
    def input_shape(self) -> tuple[int, int, int] | None:
        """The upright (channels, height, width), or None where images differ in size."""
        images = self._manifest.images
        return (CHANNELS[images.mode], *images.size) if images.size else None

    @property
    def skipped(self) -> list[Skipped]:
        """The samples that conversion left out, each with `filename` and `reason`."""
        return list(self._manifest.skipped)

    def filename(self, i: int, basename: bool = False, absolute: bool = False) -> str:
        """The source of sample `i`, relative to the converted folder."""
        name = os.fsdecode(self._ragged("filename")[self._row(i)].tobytes())
        if basename:
            return os.path.basename(name)
        return os.path.join(self._manifest.source.root, name) if absolute else name

    def filenames(self, basename: bool = False, absolute: bool = False) -> list[str]:
        return [self.filename(i, basename, absolute) for i in range(len(self))]

    def verify(self) -> None:
        """Check every file's checksum, and raise an error that names the damaged ones."""
        self._check_sizes()
        damaged = [
            name
            for name, expected in self._manifest.files.items()
            if manifest.checksum(self._file(name)) != expected
        ]
        if damaged:
            raise StoreError(
                f"{self.path} is damaged: the checksum differs for {listing(damaged, 100)}. "
                "Copy the store again, or convert with overwrite=True."
            )

    # What follows serves the package's own loaders and is not public.

    def _file(self, name: str) -> Path:
        return self.path / self._manifest.place(name)

    def _row(self, i: int) -> int:
        if not -len(self) <= i < len(self):
            raise IndexError(f"Sample {i} is outside a store of {len(self):,} samples.")
        return int(i) % len(self)

    def _column(self, name: str) -> np.ndarray:
        if name not in self._columns:
            raise StoreError(f"{self.path} has no column {name!r}.")
        return self._columns[name]

    def _ragged(self, name: str) -> Ragged:
        return Ragged(self._column(f"{name}.values"), self._column(f"{name}.offsets"))

    def _members(self, field: str, rows: np.ndarray) -> list[np.ndarray]:
        """The bytes that the shards hold for a field."""
        return self._shards.members(self._column(f"{field}.place")[rows])

    def _sizes(self, rows: np.ndarray) -> np.ndarray:
        """Upright (height, width) of each row."""
        if size := self._manifest.images.size:
            return np.full((len(rows), 2), size, np.int64)
        return self._column("image.size")[rows].astype(np.int64)

    def _rows_of(self, name: str) -> int | None:
        if name.endswith(".values.npy"):
            return None
        return len(self) + name.endswith(".offsets.npy")

    def _check_sizes(self) -> None:
        """Refuse cut files now: reading past the end of a memory map is a bus error."""
        for name, expected in self._manifest.files.items():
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
