"""Reading a store's folder."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dali_pipes.errors import OptionError, StoreError, listing
from dali_pipes.store import manifest
from dali_pipes.store.mapped import Shards, map_column, spans
from dali_pipes.store.remote import Remote, is_url


class StoreReader:
    """The `DataSource` of a store on disk. It maps the files, and makes no object per sample."""

    def __init__(
        self, path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
    ) -> None:
        if is_url(path):
            try:
                path = Remote(str(path), storage_options).fetch()
            except OSError as error:
                raise StoreError(f"{path} cannot be copied into the cache: {error}.") from error
        self.path = Path(path).expanduser().absolute()
        self.manifest = manifest.read(self.path)
        self.images, self.default_target = self.manifest.images, self.manifest.target
        self.title, self.fields = str(self.path), self.manifest.fields
        self.refused_targets, column = self.manifest.refused, self.manifest.source.label_column
        self.aliases = {column: self.default_target[0]} if column else {}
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

    def __reduce__(self) -> tuple[Any, ...]:
        return StoreReader, (self.path,)

    def verify(self) -> None:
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

    @property
    def identity(self) -> str:
        return self.manifest.identity

    def mixture(self) -> None:
        return None

    def filename(self, row: int, absolute: bool = False) -> str:
        name = os.fsdecode(self.read_row("filename", row).tobytes())
        return os.path.join(self.manifest.source.root, name) if absolute else name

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

    def read_lengths(self, name: str) -> np.ndarray:
        return np.diff(self.read_column(f"{name}.offsets"))

    def read_bytes(self, places: np.ndarray) -> list[np.ndarray]:
        return self._shards.read(places)

    def read_files(self, stem: str, rows: np.ndarray) -> list[np.ndarray]:
        if stem != "image" or self.images.storage != "array":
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
                f"{self.path} was converted with short_side by a version that did not keep the "
                "original sizes; convert it again with overwrite=True."
            )
        return self.read_sizes(rows)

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
