"""`Store.save`: a view, written as a store of its own."""

import shutil
import tempfile
from collections import Counter
from pathlib import Path

from dali_pipes.cache import cache_folder
from dali_pipes.converters.writing import staging
from dali_pipes.converters.writing.copying import Copier, columns_of
from dali_pipes.errors import OptionError, StoreError, warn
from dali_pipes.fields.regions import SPARSE_TABLES
from dali_pipes.store import Store, manifest
from dali_pipes.store.manifest import ORIGINAL_SIZE, REVISION, Manifest, Origin
from dali_pipes.store.objects import WINDOW
from dali_pipes.store.remote import Remote
from dali_pipes.store.store import fetched, store_of

#: The counts by which a reader knows something about the columns.
_TELLING_COUNTS = (SPARSE_TABLES, "resized")


def save(view: Store, out: Path | Remote, overwrite: bool, shard_size: int) -> Store:
    if WINDOW in view.source.columns:
        raise OptionError("per_object cuts at load time, so save the store before calling it.")
    if view.source.mixture():
        warn("A saved store has each sample once, and loses the weights that concat was given.")
    if isinstance(out, Remote):
        return _save_at_url(view, out, overwrite, shard_size)
    for reader in view.readers:
        root = reader.manifest.source.root
        if root and Path(root).is_relative_to(out):
            raise StoreError(f"out= ({out}) contains the source {root}; choose another.")
    try:
        with staging.workspace(out) as space:
            _check_may_write(out, staging.holds_store(out), overwrite)
            space.clear_built()
            _write(view, space.built, shard_size)
            space.publish(out)
    except OSError as error:
        raise StoreError(f"{out} cannot be written: {error.strerror or error}.") from error
    return Store(out)


def _save_at_url(view: Store, remote: Remote, overwrite: bool, shard_size: int) -> Store:
    """What is written for the upload stays as this machine's copy."""
    if (old := remote.manifest()) is None:
        remote.check_free()
    _check_may_write(remote.url, old is not None, overwrite)
    cache_folder().mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=".saving-", dir=cache_folder()))
    try:
        new = _write(view, folder, shard_size)
        remote.replace(folder, new, old)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    return store_of(fetched(remote, remote.opened()))


def _check_may_write(out: object, holds_store: bool, overwrite: bool) -> None:
    if holds_store and not overwrite:
        raise StoreError(f"{out} holds a store; pass overwrite=True to replace it.")


def _write(view: Store, folder: Path, shard_size: int) -> Manifest:
    source, first = view.source, view.manifest
    has_original_sizes = any(ORIGINAL_SIZE in reader.columns for reader in view.readers)
    copier = Copier(folder, shard_size)
    files = copier.copy(columns_of(source, has_original_sizes), {})

    roots = {reader.manifest.source.root for reader in view.readers}
    root = roots.pop() if len(roots) == 1 else ""
    alias = next(
        (name for name, to in source.aliases.items() if to == source.default_target[0]), None
    )
    counts = sum((Counter(reader.manifest.counts) for reader in view.readers), Counter())
    saved = Manifest(
        length=len(source),
        fields=dict(source.fields),
        target=list(source.default_target),
        refused=dict(source.refused_targets),
        images=source.images,
        # Without a fingerprint, `convert` never takes it for a store of the whole source.
        source=Origin(first.source.name, first.source.split, root, "", alias, revision=REVISION),
        options={key: value for key, value in first.options.items() if key != "copy"},
        counts={name: counts[name] for name in _TELLING_COUNTS if counts[name]},
        skipped=[],
        shards=copier.shards,
        files=files,
    )
    saved = manifest.with_version(saved)
    manifest.write(folder, saved)
    return saved
