"""`Store` and `concat`: what users hold."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence, Sized
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dali_pipes.aliases import StrPath
from dali_pipes.errors import OptionError, warn, whole_number
from dali_pipes.fields import Array, Field, kind_of
from dali_pipes.store import objects as object_views
from dali_pipes.store import segments, splitting
from dali_pipes.store.concatenation import Concatenation
from dali_pipes.store.manifest import LABEL, Manifest, Skipped
from dali_pipes.store.reader import StoreReader
from dali_pipes.store.remote import Remote, is_url
from dali_pipes.store.source import DataSource, kind_in
from dali_pipes.store.stream import DEFAULT_LIMIT, StreamReader
from dali_pipes.store.views import Rows, Selection
from dali_pipes.store.with_columns import WithColumns

CHANNELS = {"L": 1, "RGB": 3}
SHARD_SIZE = 256 << 20


class Store:
    """A converted dataset. Opening it maps its files and makes no object per sample.

    `select`, `split`, `folds`, `with_columns`, `with_objects`, `per_object` and `dp.concat` give
    views. A view is a `Store` too, numbers its own rows from 0, and copies no image.

    Args:
        path: The store's folder, or an fsspec URL. Without `stream`, a store at a URL is first
            fetched whole into the cache.
        storage_options: For fsspec, where `path` is a URL.
        check_reads: Check each sample's bytes against their checksums whenever they are read.
        stream: Fetch only the columns now, and each sample's bytes shortly before they are needed.
        cache_limit: The most bytes that streaming keeps on this machine's disk; 20 GiB by default.
        root: Where the source lies now, if it has moved and its images are read in place.

    Examples:
        >>> store = dp.Store("stores/train")
        >>> len(store), store.classes[store.labels[0]], store.filename(0)
    """

    def __init__(
        self,
        path: StrPath,
        *,
        storage_options: Mapping[str, Any] | None = None,
        check_reads: bool = False,
        stream: bool = False,
        cache_limit: int | None = None,
        root: StrPath | None = None,
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise OptionError(
                f"A store or its path is needed, not a {type(path).__name__}; "
                "make one with dali_pipes.convert."
            )
        if cache_limit is not None and not stream:
            raise OptionError("cache_limit is for streaming; pass stream=True too.")
        if root is not None and is_url(path):
            raise OptionError("root is for a store in a folder, not for one at a URL.")
        if stream:
            if not is_url(path):
                raise OptionError(
                    f"stream=True needs a URL, not {path}; for a folder, use file://."
                )
            limit = DEFAULT_LIMIT if cache_limit is None else cache_limit
            limit = whole_number("cache_limit", int(limit) if isinstance(limit, float) else limit)
            reader: StoreReader = StreamReader(Remote(str(path), storage_options), limit)
        elif is_url(path):
            remote = Remote(str(path), storage_options)
            reader = fetched(remote, remote.opened(), bool(check_reads))
        else:
            root = None if root is None else os.path.abspath(os.path.expanduser(root))
            reader = StoreReader(path, bool(check_reads), root=root)
        #: What loaders read, and the stores behind it. They serve dali-pipes itself.
        self.source: DataSource = reader
        self.readers, self.manifest = [reader], reader.manifest

    def __len__(self) -> int:
        return len(self.source)

    def __repr__(self) -> str:
        return f"Store({self.source.title!r}, {len(self):,} samples, fields={list(self.fields)})"

    @cached_property
    def path(self) -> Path:
        """The folder; for a view, its first store's. For a URL it is the copy in the cache.

        Of a streamed store, that holds only the columns.
        """
        return self.readers[0].path

    @property
    def fields(self) -> dict[str, Field]:
        """The parts of a sample by name, each with its `kind` and `classes`."""
        return dict(self.source.fields)

    @property
    def classes(self) -> list[str]:
        """Class names by label, of the main target."""
        return list(self.source.fields[self.source.default_target[0]].classes)

    @property
    def labels(self) -> np.ndarray:
        """Each sample's int64 label, read-only; -1 where unlabelled."""
        field = self.source.fields.get(LABEL)
        if field and field.annotated and isinstance(kind_of(LABEL, field), Array):
            return self.source.read_column(LABEL)
        return np.broadcast_to(np.int64(-1), len(self))

    @property
    def sizes(self) -> np.ndarray:
        """Each stored image's upright (height, width), as a read-only `N×2` array."""
        if object_views.WINDOW in self.source.columns:
            return self.source.read_column(object_views.WINDOW)[:, 2:]
        return self.source.read_sizes()

    @property
    def input_shape(self) -> tuple[int, int, int] | None:
        """The upright (channels, height, width), or None where images differ in size."""
        images = self.source.images
        (channels,) = self.source.fields[images.field].shape or (CHANNELS[images.mode],)
        is_per_object = object_views.WINDOW in self.source.columns
        if not images.size or is_per_object:
            return None
        return channels, *images.size

    @property
    def skipped(self) -> list[Skipped]:
        """The samples that conversion left out, each with `filename` and `reason`."""
        return [entry for reader in self.readers for entry in reader.manifest.skipped]

    def filename(self, i: int, basename: bool = False, absolute: bool = False) -> str:
        """The file that a sample came from, relative to the converted folder.

        Args:
            i: The sample's row. A negative one counts from the end.
            basename: Give only the file's own name.
            absolute: Give its whole path, as it was at conversion.
        """
        name = self.source.filename(row_in(self, i), absolute)
        return os.path.basename(name) if basename else name

    def filenames(self, basename: bool = False, absolute: bool = False) -> list[str]:
        """The `filename` of every sample.

        Args:
            basename: Give only each file's own name.
            absolute: Give whole paths.
        """
        return [self.filename(i, basename, absolute) for i in range(len(self))]

    def column(self, name: str) -> np.ndarray:
        """A field's value for every sample, without decoding any image.

        Args:
            name: A field of labels, arrays or text, or `"filename"`, `"original_size"` or
                `"index"`. Text comes as an array of Python strings. `"objects"` comes as an
                array of dicts, with NumPy arrays for all keys but the masks.

        Examples:
            >>> sharp = store.select(store.column("similarity") > 0.3)
        """
        kind = kind_in(self.source, name)
        if not kind.field.annotated:
            raise OptionError(f"{self.source.title} has no data for {name!r}.")
        return kind.column(self.source, np.arange(len(self)))

    def class_counts(self, name: str | None = None) -> np.ndarray:
        """How many samples each class has, by label. Unlabelled samples are not counted.

        Args:
            name: A field of labels, or of flags for each class. By default the main target.
        """
        kind = kind_in(self.source, self.source.default_target[0] if name is None else name)
        if not (kind.is_class or (isinstance(kind, Array) and kind.field.classes)):
            raise OptionError(f"{kind.name!r} of {self.source.title} does not hold labels.")
        values = self.column(kind.name)
        if not kind.is_class:
            return np.count_nonzero(values > 0, axis=0)
        return np.bincount(values[values >= 0], minlength=len(kind.field.classes))

    def select(self, rows: Rows | slice) -> "Store":
        """A view of some samples.

        Args:
            rows: Row numbers, which may repeat, or a boolean for each row.
        """
        return _view(Selection(self.source, rows), [self])

    def split(
        self,
        fraction: float,
        stratify: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        seed: int = 0,
        *,
        stable: bool = False,
    ) -> tuple["Store", "Store"]:
        """Two views, `(rest, part)`, that share out the samples at random and keep their order.

        Args:
            fraction: The part's share of the samples, or of the groups where those are given.
            stratify: A field's name, or a value for each row. Each value gets that share.
            groups: A field's name, or a value for each row. Rows with one value stay together.
            seed: Chooses the part.
            stable: A sample's side follows from its file name, or from its group, so that it stays
                there as the data grows. The shares are then only right on average.

        Examples:
            >>> train, val = store.split(0.1, stratify="label", groups="patient")
        """
        if stable:
            return self._pair(splitting.stable_part(self._lots(stratify, groups, seed), fraction))
        return self._pair(splitting.part(self._units(stratify, groups, seed), fraction))

    def folds(
        self,
        count: int = 5,
        stratify: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        seed: int = 0,
        *,
        stable: bool = False,
    ) -> list[tuple["Store", "Store"]]:
        """Pairs `(rest, part)` for cross-validation. Each sample is in exactly one part.

        Args:
            count: How many pairs.
            stratify: As for `split`.
            groups: As for `split`.
            seed: Chooses the parts.
            stable: As for `split`.
        """
        if stable:
            folds = splitting.stable_folds(self._lots(stratify, groups, seed), count)
        else:
            folds = splitting.folds(self._units(stratify, groups, seed), count)
        return [self._pair(folds == fold) for fold in range(count)]

    def with_columns(self, /, **columns: object) -> "Store":
        """A view with columns replaced or added. The store on disk stays as it is.

        Args:
            **columns: Under each name, a number, an array or a string for each row, or None to
                leave that field out. Labels may be numbers or class names.

        Examples:
            >>> fixed = store.labels.copy()
            >>> fixed[[3, 17]] = 2
            >>> store = store.with_columns(label=fixed, weight=np.ones(len(store)))
        """
        return _view(WithColumns(self.source, columns), [self])

    def with_objects(
        self,
        objects: Iterable[Any] | None = None,
        class_map: object_views.ClassMap | None = None,
        drop_empty: bool = False,
    ) -> "Store":
        """A view with other objects, or with their classes kept, merged and renumbered.

        Args:
            objects: For each row, a dict as `column("objects")` gives it, with XYXY `boxes` in the
                stored image's pixels and `labels`. Or for each row a boolean for each of its
                objects, which says whether that stays, with its mask.
            class_map: Takes names to new labels, and drops the classes that it leaves out. A list
                of names numbers them from 0, and `"contiguous"` so numbers all that have a name.
            drop_empty: Leave out the images that have no object left.

        Examples:
            >>> people = store.with_objects(class_map={"person": 1}, drop_empty=True)
        """
        return _view(object_views.with_objects(self.source, objects, class_map, drop_empty), [self])

    def per_object(self, padding: float = 1.25, aspect: float | None = None) -> "Store":
        """A view with a sample for each object, which is cut from its image at load time.

        Each has that one object, and its class as the field `label`.

        Args:
            padding: The sample's sides, as a multiple of those of the object's box.
            aspect: Widen or heighten each sample to this width divided by its height.

        Examples:
            >>> poses = store.per_object(aspect=192 / 256)
        """
        return _view(object_views.per_object(self.source, padding, aspect), [self])

    def save(
        self,
        out: StrPath,
        shuffle: bool = False,
        *,
        seed: int = 0,
        overwrite: bool = False,
        shard_size: int = SHARD_SIZE,
        storage_options: Mapping[str, Any] | None = None,
    ) -> "Store":
        """Write a store or a view as a store of its own, and open that. Nothing is decoded.

        Args:
            out: A folder, or an fsspec URL.
            shuffle: Put the samples in a random order, as suits streaming.
            seed: Chooses that order.
            overwrite: Replace a store that is there.
            shard_size: In bytes.
            storage_options: For fsspec, where `out` is a URL.

        Examples:
            >>> store.save("s3://bucket/train", shuffle=True)
        """
        from dali_pipes.converters.writing.saving import save

        view = self
        if shuffle:
            random = np.random.RandomState(whole_number("seed", seed, 0) % 2**32)
            view = self.select(random.permutation(len(self)))
        shard_size = whole_number("shard_size", shard_size)
        return save(view, location_of(out, storage_options), overwrite, shard_size)

    def reclaim(self) -> int:
        """Delete the files that updates have left unused, and give their size in bytes.

        Loaders on this machine keep their snapshot. Those that stream an earlier one, or read it
        over NFS, get an error.
        """
        return sum(segments.reclaim(reader.location) for reader in self.readers)

    def verify(self) -> None:
        """Check every file's checksum, and raise an error that names the damaged ones."""
        for reader in self.readers:
            reader.verify()

    def _pair(self, chosen: np.ndarray) -> tuple["Store", "Store"]:
        return self.select(~chosen), self.select(chosen)

    def _lots(self, stratify: ArrayLike | None, groups: ArrayLike | None, seed: int) -> np.ndarray:
        if stratify is not None:
            warn("With stable=True, each stratum gets its share only on average; drop stratify.")
        key = "filename" if groups is None else groups
        return splitting.lots(self.column(key) if isinstance(key, str) else key, len(self), seed)

    def _units(
        self, stratify: ArrayLike | None, groups: ArrayLike | None, seed: int
    ) -> splitting.Units:
        columns = (self.column(key) if isinstance(key, str) else key for key in (stratify, groups))
        return splitting.units(len(self), *columns, seed=seed)


def concat(stores: Sequence[Store | StrPath], weights: ArrayLike | None = None) -> Store:
    """A view of several stores, one after the other.

    It has the fields that all share. Classes are matched by name, and those of the first store
    keep their labels.

    Args:
        stores: Stores, views or paths.
        weights: Each one's share of a training epoch. By default its share of the samples.

    Examples:
        >>> mix = dp.concat([web, curated], weights=[0.7, 0.3])
    """
    if not isinstance(stores, list | tuple) or not stores:
        raise OptionError(f"concat takes a list of stores, not {stores!r:.80}.")
    parts = list(map(as_store, stores))
    joined = Concatenation([part.source for part in parts], weights)
    return _view(joined, parts)


def location_of(out: StrPath, storage_options: Mapping[str, Any] | None) -> Path | Remote:
    if is_url(out):
        return Remote(str(out), storage_options)
    return Path(os.path.abspath(os.path.expanduser(out)))


def fetched(remote: Remote, found: Manifest, check_reads: bool = False) -> StoreReader:
    """A reader of the cache's copy of a store at a URL."""
    reader = StoreReader(remote.fetch(found), check_reads)
    reader.location = remote
    return reader


def store_of(reader: StoreReader) -> Store:
    store = Store.__new__(Store)
    store.source, store.readers, store.manifest = reader, [reader], reader.manifest
    return store


def as_store(store: Store | StrPath) -> Store:
    return store if isinstance(store, Store) else Store(store)


def row_in(source: Sized, i: int) -> int:
    """The row that an index means, where a negative one counts from the end."""
    if not -len(source) <= i < len(source):
        raise IndexError(f"Sample {i} is outside a store of {len(source):,} samples.")
    return int(i) % len(source)


def _view(source: DataSource, stores: Sequence[Store]) -> Store:
    view = copy.copy(stores[0])
    view.source = source
    readers = (reader for store in stores for reader in store.readers)
    distinct = {(type(reader), reader.title): reader for reader in readers}
    view.readers = list(distinct.values())
    return view
