"""Writing an update's segment, and making it the store's newest snapshot."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from dali_pipes.cache import flush
from dali_pipes.converters.writing.copying import ColumnOrigin, Copier, columns_of, read_column
from dali_pipes.converters.writing.shards import shard_files
from dali_pipes.store import in_place, manifest
from dali_pipes.store.concatenation import Concatenation
from dali_pipes.store.manifest import CRC, ORIGINAL_SIZE, PATH, SEGMENT, STAMPS, Manifest
from dali_pipes.store.reader import StoreReader
from dali_pipes.store.views import Selection

_COMPARED_AT_ONCE = 256


class Rows(NamedTuple):
    """For each row of the new snapshot, its rows in the old store joined with the changes."""

    targets: np.ndarray
    images: np.ndarray
    #: The old row of the same name, which may hold the same bytes; or -1.
    namesakes: np.ndarray
    stamps: np.ndarray


def write(
    folder: Path, old: StoreReader, joined: Concatenation, rows: Rows, shard_size: int
) -> Manifest:
    """Write the columns and the new bytes. The result's origin is still that of the old store."""
    origins = _origins(old, joined, rows)
    keeping = _Keeping(old, origins)
    copier = Copier(folder, shard_size, first_shard=len(keeping.shards))
    files = copier.copy(origins, {STAMPS: rows.stamps}, keeping)

    was, kept = old.manifest, {}
    for number, old_number in enumerate(keeping.shards):
        for name, old_name in zip(shard_files(number), shard_files(old_number), strict=True):
            if old_name in was.files:
                files[name], kept[name] = was.files[old_name], was.path_of(old_name).split("/")
    unused = {*map(was.path_of, was.files)} - {"/".join(parts) for parts in kept.values()}
    retired = [path.split("/") for path in sorted(unused) if not path.startswith(SEGMENT)]
    new = msgspec.structs.replace(
        was,
        length=len(rows.targets),
        fields=joined.fields,
        images=Selection(joined, rows.images).images,
        shards=[shard_files(number)[0] for number in range(len(keeping.shards))] + copier.shards,
        files=dict(sorted(files.items())),
        updates=was.updates + 1,
        kept=kept,
        retired=was.retired + retired,
    )
    return msgspec.structs.replace(new, folder=manifest.segment_prefix(new.updates) + new.identity)


def publish(built: Path, out: Path, old: StoreReader, new: Manifest) -> None:
    """Until the manifest is replaced, which is one step, the store is as it was."""
    assert new.folder
    (built / manifest.snapshot_name(old.digest)).write_bytes(manifest.dumps(old.manifest))
    for path in (*built.iterdir(), built):
        flush(path)
    for abandoned in out.glob(f"{manifest.segment_prefix(new.updates)}*"):
        shutil.rmtree(abandoned)
    shutil.move(built, out / new.folder)
    flush(out)
    manifest.write(out, new)
    flush(out)


def _origins(old: StoreReader, joined: Concatenation, rows: Rows) -> dict[str, ColumnOrigin]:
    """Where each column comes from."""
    targets, images = Selection(joined, rows.targets), Selection(joined, rows.images)
    origins = columns_of(targets, ORIGINAL_SIZE in joined.columns)
    if CRC in joined.columns:
        origins |= {CRC: ColumnOrigin(images, False), PATH: ColumnOrigin(images, True)}
    for name, origin in origins.items():
        chosen = rows.images if name.partition(".")[0] == "image" else rows.targets
        if name.endswith(".place") and name in old.columns and not old.images.is_video:
            chosen = _with_equal_files(old, joined, name, chosen, rows.namesakes)
        origins[name] = origin._replace(source=Selection(joined, chosen))
    return origins


def _with_equal_files(
    old: StoreReader, joined: Concatenation, column: str, rows: np.ndarray, namesakes: np.ndarray
) -> np.ndarray:
    """The rows, each replaced by its old namesake if the shards have the same bytes for that."""
    rows, stem = rows.copy(), column.removesuffix(".place")
    candidates = np.flatnonzero((rows >= len(old)) & (namesakes >= 0))
    for start in range(0, len(candidates), _COMPARED_AT_ONCE):
        some = candidates[start : start + _COMPARED_AT_ONCE]
        now, was = joined.read_column(column, rows[some]), old.read_column(column, namesakes[some])
        some = some[(now[:, 0] >= 0) & (was[:, 0] >= 0) & (now[:, 2] == was[:, 2])]
        new_files = joined.read_files(stem, rows[some])
        old_files = old.read_files(stem, namesakes[some])
        equal = some[np.fromiter(map(np.array_equal, new_files, old_files), bool)]
        rows[equal] = namesakes[equal]
    return rows


class _Keeping:
    """A `copying.Keep` that keeps the images in place, and whatever the old shards hold."""

    def __init__(self, old: StoreReader, origins: Mapping[str, ColumnOrigin]) -> None:
        self._has_shards = bool(old.manifest.shards)
        used: set[int] = set()
        for name, origin in origins.items():
            if name.endswith(".place"):
                places, _ = read_column(name, origin, np.arange(len(origin.source)))
                shards, is_old = self._in_old_store(places)
                used.update(np.unique(shards[is_old]).tolist())
        #: The old shards that are still needed. Each one's index here is its new number.
        self.shards = sorted(used)

    def __call__(self, places: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shards, is_old = self._in_old_store(places)
        is_in_place = shards < 0
        final = places.copy()
        final[:, 0] = 0
        final[is_old, 0] = np.searchsorted(self.shards, shards[is_old])
        final[is_in_place, 0] = in_place.shard_of(rows[is_in_place])
        return is_old | is_in_place, final

    def _in_old_store(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each place's shard in its own store, and whether that is one of the old store's."""
        shards, part = np.divmod(places[:, 0], 2)  # as a `Concatenation` of two numbers them
        return shards, (part == 0) & (shards >= 0) & (places[:, 2] > 0) & self._has_shards
