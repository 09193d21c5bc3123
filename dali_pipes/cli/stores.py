"""The commands that describe and verify a store."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from dali_pipes.cli.output import AsJson, plain, print_json, print_table
from dali_pipes.errors import listing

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


def describe(store: "Store", as_json: bool, tables: dict[str, list[dict[str, Any]]]) -> None:
    from rich.filesize import decimal

    from dali_pipes.store import kind_in

    manifest = store.manifest
    size = sum(file.size for file in manifest.files.values())
    main = kind_in(store.source, manifest.target[0])
    counts = store.class_counts().tolist() if main.can_mix and store.classes else None
    if as_json:
        return print_json(
            {
                "path": store.source.title,
                "format_version": manifest.version,
                "source": manifest.source.name,
                "split": manifest.source.split,
                "samples": len(store),
                "input_shape": store.input_shape,
                "storage": manifest.images.storage,
                "bytes": size,
                "fields": {name: field.kind for name, field in store.fields.items()},
                "classes": store.classes,
                "class_counts": counts,
                "by_class": tables,
                "counts": manifest.counts,
                "skipped": [{"filename": s.filename, "reason": s.reason} for s in store.skipped],
            }
        )
    low, high = ("×".join(map(str, s)) for s in (manifest.images.smallest, manifest.images.largest))
    sizes = low if low == high else f"{low} to {high}"
    bands = store.fields[manifest.images.field].shape
    channels = f"{bands[0]} channels" if bands else manifest.images.mode
    by_size = sorted(zip(counts or (), store.classes, strict=False), key=lambda pair: -pair[0])
    tallies = [f"{count:,} {name}" for count, name in by_size]
    tallies = [*tallies[:4], "...", *tallies[-3:]] if len(tallies) > 8 else tallies
    rows = [
        ("Store", store.source.title),
        ("Source", " ".join(filter(None, [manifest.source.name, manifest.source.split]))),
        ("Samples", f"{len(store):,}"),
        (
            "Frames" if manifest.images.is_video else "Images",
            f"{channels}, {sizes}, {manifest.images.storage}",
        ),
        ("Fields", ", ".join(_field(name, field) for name, field in store.fields.items())),
        (
            "Classes",
            f"{len(store.classes):,}: {listing(store.classes)}" if store.classes else 0,
        ),
        *[("By class", ", ".join(tallies))] * bool(tallies),
        ("Size", decimal(size)),
        *((key.replace("_", " ").capitalize(), f"{n:,}") for key, n in manifest.counts.items()),
        ("Skipped", f"{len(store.skipped):,}"),
        *(("", f"{s.filename}: {s.reason}") for s in store.skipped[:_SKIPPED_SHOWN]),
    ]
    if len(store.skipped) > _SKIPPED_SHOWN:
        rows.append(("", "--json lists the rest"))
    print_table(rows)
    for name, table in ((name, table) for name, table in tables.items() if table):
        print(f"\n{plain(name)}")
        cells = [[f"{v:,}" if isinstance(v, int) else v for v in row.values()] for row in table]
        print_table(cells, [key.capitalize() for key in table[0]])


def _field(name: str, field: "Field") -> str:
    shape = "×".join(map(str, field.shape))
    parts = [
        field.kind * (field.kind != name),
        field.dtype,
        shape,
        f"at {field.scale}×" * (field.scale > 1),
    ]
    return f"{name} ({details})" if (details := " ".join(filter(None, parts))) else name
