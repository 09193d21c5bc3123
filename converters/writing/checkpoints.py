"""A conversion's state at the end of a shard, from which it goes on after a crash."""

import json
from collections.abc import Mapping
from pathlib import Path

import msgspec

from dali_pipes.cache import flush
from dali_pipes.converters.remarks import Tally
from dali_pipes.converters.writing.columns import ColumnState
from dali_pipes.fields import Field
from dali_pipes.store.manifest import Checksum, Skipped


class Checkpoint(msgspec.Struct):
    """`key` stands for the source and the options. `taken` counts skipped samples too."""

    key: str
    taken: int
    length: int
    sizes: set[tuple[int, int]]
    counts: dict[str, int]
    wide: set[str]
    skipped: list[Skipped]
    shards: dict[str, Checksum]
    columns: dict[str, ColumnState]
    #: The fields, with what the first sample has settled about them.
    settled: dict[str, Field] = {}
    remarks: Tally = msgspec.field(default_factory=Tally)
    indexes: dict[str, Checksum] = {}


def path_for(folder: Path) -> Path:
    return folder.with_name("checkpoint.json")


def save(folder: Path, checkpoint: Checkpoint) -> None:
    newest = Path(max(checkpoint.shards))
    for path in (*folder.glob("*.npy"), *folder.glob(f"{newest.stem}.*"), folder):
        flush(path)
    arriving = path_for(folder).with_suffix(".new")
    arriving.write_text(json.dumps(msgspec.to_builtins(checkpoint)))
    flush(arriving)
    arriving.replace(path_for(folder))


def restore(folder: Path, key: str | None, elsewhere: Mapping[str, int]) -> Checkpoint | None:
    """The checkpoint for `key`, if its files are there. All other files in `folder` go.

    `elsewhere` holds the sizes of files that workers have written to a URL.
    """
    try:
        found = msgspec.convert(json.loads(path_for(folder).read_text()), Checkpoint)
        if not (folder / "image.npy").exists():  # the images have turned out to differ in size
            found.columns.pop("image", None)
        least = {f"{name}.npy": state.end for name, state in found.columns.items()}
        for name, shard in found.shards.items():
            least[name] = shard.size
            for suffix in (".idx", ".crc"):
                least[name.removesuffix(".tar") + suffix] = 1
        fits = found.key == key and all(
            (elsewhere.get(name) or (folder / name).stat().st_size) >= size
            for name, size in least.items()
        )
    except (OSError, ValueError, msgspec.ValidationError):
        fits = False
    if not fits:
        path_for(folder).unlink(missing_ok=True)
    for path in folder.iterdir():
        if not fits or path.name not in least:
            path.unlink()
    return found if fits else None
