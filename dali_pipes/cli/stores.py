"""The commands that make and describe stores."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from dali_pipes.cli.output import AsJson, plain, print_json, print_table
from dali_pipes.errors import OptionError, listing

if TYPE_CHECKING:
    from dali_pipes.fields import Field
    from dali_pipes.store import Store

StorePath = Annotated[str, Argument(help="The store's folder or URL.")]
Stream = Annotated[bool, Option("--stream", help="Fetch only what is needed from a URL.")]
_SKIPPED_SHOWN = 10


def list_catalog(as_json: AsJson = False) -> None:
    """List the datasets that convert by name."""
    from dali_pipes.converters.catalog import CATALOG, defaults

    entries: list[dict[str, Any]] = [
        {
            "name": name,
            "description": (converter.__doc__ or "").partition("\n")[0],
            "options": list(defaults(converter)),
        }
        for name, converter in sorted(CATALOG.items())
    ]
    if as_json:
        return print_json(entries)
    rows = [(entry["name"], entry["description"], ", ".join(entry["options"])) for entry in entries]
    print_table(rows, ("Name", "Holds", "Options"))


def convert(
    name: Annotated[str, Argument(help="A name from 'dali-pipes list'.")],
    root: Annotated[Path | None, Argument(help="The folder with the dataset's files.")] = None,
    store: Annotated[str | None, Argument(help="The store's folder; default: the cache.")] = None,
    out: Annotated[str | None, Option(help="The store's folder, given as an option.")] = None,
    split: Annotated[str | None, Option(help="Such as train, val or test.")] = None,
    field: Annotated[
        list[str] | None, Option(metavar="NAME=KIND", help="A column's kind; repeatable.")
    ] = None,
    download: Annotated[bool, Option("--download", help="Fetch missing files.")] = False,
    on_error: Annotated[str, Option(help="For unreadable samples: skip or raise.")] = "skip",
    short_side: Annotated[int | None, Option(help="Shrink larger images to this.")] = None,
    encoding: Annotated[str, Option(help="auto, jpeg or raw.")] = "auto",
    quality: Annotated[int | None, Option(help="Compress JPEGs and frames to this.")] = None,
    workers: Annotated[int | None, Option(help="Default: one for each core.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing store.")] = False,
    shard_size: Annotated[int, Option(help="In bytes.")] = 256 << 20,
    dask: Annotated[str | None, Option(help="A Dask scheduler's address, to work there.")] = None,
    variant: Annotated[str | None, Option(help="EMNIST's variant.")] = None,
    class_map: Annotated[Path | None, Option(help="A .txt, .json or .pkl class list.")] = None,
    option: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="Any option of the dataset; repeatable.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Convert a dataset into a store."""
    from dali_pipes.converters import catalog
    from dali_pipes.converters.convert import convert as run

    if store and out:
        raise OptionError(f"The store's folder is given twice, as {store} and as --out {out}.")
    named: dict[str, Any] = {"variant": variant, "class_map": class_map}
    options = {key: value for key, value in named.items() if value is not None}
    options |= dict(map(_key_and_value, option or []))
    kinds = {own.rpartition("=")[0]: own.rpartition("=")[2] for own in field or ()}
    if "" in kinds:
        raise OptionError(f"--field takes NAME=KIND, not {kinds['']!r}.")
    fields = options.pop("fields", None) or kinds or None
    catalog.check_options(name, catalog.CATALOG[catalog.lookup(name)], options)
    common: dict[str, Any] = {
        "split": split,
        "fields": fields,
        "download": download,
        "on_error": on_error,
        "short_side": short_side,
        "encoding": encoding,
        "quality": quality,
        "workers": workers,
        "overwrite": overwrite,
        "shard_size": shard_size,
    }
    with ExitStack() as stack:
        if dask:
            client = stack.enter_context(_dask_client(dask))
            common["executor"] = client.get_executor(pure=False)
            common["workers"] = workers or sum(client.nthreads().values()) or None
        _describe(run(name, root, store or out, **common, **options), as_json, {})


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
    _describe(opened, as_json, {} if quick else by_class(opened.source))


def verify(store: StorePath, stream: Stream = False) -> None:
    """Check the checksum of every file in a store."""
    from dali_pipes.store import Store

    opened = Store(store, stream=stream)
    opened.verify()
    print(f"All {len(opened.manifest.files)} files of {plain(opened.source.title)} are intact.")


def _dask_client(address: str) -> Any:
    try:
        from distributed import Client
    except ModuleNotFoundError:
        raise OptionError("--dask needs Dask: install dali-pipes' extra 'dask'.") from None
    try:
        return Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise OptionError(f"No Dask scheduler answers at {address}: {error}") from None


def _key_and_value(option: str) -> tuple[str, Any]:
    key, equals, value = option.partition("=")
    if not equals:
        raise OptionError(f"--option takes KEY=VALUE, not {option!r}.")
    try:
        parsed = json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        parsed = value
    return key.replace("-", "_"), parsed


def _describe(store: "Store", as_json: bool, tables: dict[str, list[dict[str, Any]]]) -> None:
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
