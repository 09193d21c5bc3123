"""The commands that describe and verify a store."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from dali_pipes.aliases import JsonObject
from dali_pipes.cli.output import AsJson, print_json, print_table
from dali_pipes.errors import listing, plain

if TYPE_CHECKING:
    from dali_pipes.fields import Field
    from dali_pipes.store import Store

StorePath = Annotated[str, Argument(help="The store's folder or URL.")]
Stream = Annotated[bool, Option("--stream", help="Fetch only what is needed from a URL.")]
_SKIPPED_SHOWN = 10


def info(
    store: StorePath,
    quick: Annotated[
        bool, Option("--quick", help="Do not count boxes and pixels, which reads every mask.")
    ] = False,
    stream: Stream = False,
    as_json: AsJson = False,
) -> None:
    """Describe a store, and count its samples, boxes and pixels by class."""
    from dali_pipes.store import Store
    from dali_pipes.tools.class_counts import by_class

    opened = Store(store, stream=stream)
    describe(opened, as_json, {} if quick else by_class(opened.source))


def verify(store: StorePath, stream: Stream = False) -> None:
    """Check the checksum of every file in a store."""
    from dali_pipes.store import Store

    opened = Store(store, stream=stream)
    opened.verify()
    print(f"All {len(opened.manifest.files)} files of {plain(opened.source.title)} are intact.")


def describe(store: "Store", as_json: bool, tables: dict[str, list[JsonObject]]) -> None:
    """`tables` has, for some fields, a row of counts for each class."""
    from dali_pipes.store import kind_in

    main = kind_in(store.source, store.manifest.target[0])
    counts = store.class_counts().tolist() if main.can_mix and store.classes else None
    if as_json:
        return print_json(_as_json(store, counts, tables))
    print_table(_rows(store, counts))
    for name, table in tables.items():
        if table:
            print(f"\n{plain(name)}")
            cells = [[_cell(value) for value in row.values()] for row in table]
            print_table(cells, [key.capitalize() for key in table[0]])


def _as_json(
    store: "Store", counts: list[int] | None, tables: dict[str, list[JsonObject]]
) -> JsonObject:
    manifest = store.manifest
    return {
        "path": store.source.title,
        "format_version": manifest.version,
        "source": manifest.source.name,
        "split": manifest.source.split,
        "samples": len(store),
        "input_shape": store.input_shape,
        "storage": manifest.images.storage,
        "bytes": _size(store),
        "fields": {name: field.kind for name, field in store.fields.items()},
        "classes": store.classes,
        "class_counts": counts,
        "by_class": tables,
        "counts": manifest.counts,
        "skipped": [
            {"filename": entry.filename, "reason": entry.reason} for entry in store.skipped
        ],
    }


def _rows(store: "Store", counts: list[int] | None) -> Iterator[tuple[str, str]]:
    from rich.filesize import decimal

    manifest, images = store.manifest, store.manifest.images
    yield "Store", store.source.title
    yield "Source", " ".join(filter(None, [manifest.source.name, manifest.source.split]))
    yield "Samples", f"{len(store):,}"

    smallest, largest = ("×".join(map(str, size)) for size in (images.smallest, images.largest))
    sizes = smallest if smallest == largest else f"{smallest} to {largest}"
    bands = store.fields[images.field].shape
    channels = f"{bands[0]} channels" if bands else images.mode
    yield "Frames" if images.is_video else "Images", f"{channels}, {sizes}, {images.storage}"

    yield "Fields", ", ".join(_field(name, field) for name, field in store.fields.items())
    yield "Classes", f"{len(store.classes):,}: {listing(store.classes)}" if store.classes else "0"
    if counts:
        by_size = sorted(zip(counts, store.classes, strict=False), key=lambda pair: -pair[0])
        tallies = [f"{count:,} {name}" for count, name in by_size]
        if len(tallies) > 8:
            tallies = [*tallies[:4], "...", *tallies[-3:]]
        yield "By class", ", ".join(tallies)
    yield "Size", decimal(_size(store))
    for key, count in manifest.counts.items():
        yield key.replace("_", " ").capitalize(), f"{count:,}"

    yield "Skipped", f"{len(store.skipped):,}"
    for entry in store.skipped[:_SKIPPED_SHOWN]:
        yield "", f"{entry.filename}: {entry.reason}"
    if len(store.skipped) > _SKIPPED_SHOWN:
        yield "", "--json lists the rest"


def _size(store: "Store") -> int:
    return sum(file.size for file in store.manifest.files.values())


def _cell(value: object) -> object:
    return f"{value:,}" if isinstance(value, int) else value


def _field(name: str, field: "Field") -> str:
    details = []
    if field.kind != name:
        details.append(field.kind)
    if field.dtype:
        details.append(field.dtype)
    if field.shape:
        details.append("×".join(map(str, field.shape)))
    if field.scale > 1:
        details.append(f"at {field.scale}×")
    return f"{name} ({' '.join(details)})" if details else name
