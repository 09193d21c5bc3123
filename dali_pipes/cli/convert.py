"""The commands `convert` and `list`."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from dali_pipes.aliases import JsonObject, Keywords
from dali_pipes.cli.output import AsJson, print_json, print_table
from dali_pipes.cli.stores import describe
from dali_pipes.errors import OptionError


def list_catalog(as_json: AsJson = False) -> None:
    """List the datasets that convert by name."""
    from dali_pipes.converters.catalog import CATALOG, defaults

    entries: list[JsonObject] = [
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
    alpha: Annotated[str | None, Option(help="For transparency: white or drop.")] = None,
    workers: Annotated[int | None, Option(help="Default: one for each core.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing store.")] = False,
    copy: Annotated[bool, Option(help="Store the images, or read them where they lie.")] = True,
    update: Annotated[bool, Option("--update", help="Read only what has changed.")] = False,
    max_pixels: Annotated[int | None, Option(help="In one image; default: 175 million.")] = None,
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
    named: Keywords = {"variant": variant, "class_map": class_map}
    options = {key: value for key, value in named.items() if value is not None}
    options |= dict(map(_key_and_value, option or []))
    kinds = dict(map(_name_and_kind, field or []))
    fields = options.pop("fields", None) or kinds
    common: Keywords = {
        "split": split,
        "fields": fields if fields else None,
        "download": download,
        "on_error": on_error,
        "short_side": short_side,
        "encoding": encoding,
        "quality": quality,
        "alpha": alpha,
        "workers": workers,
        "overwrite": overwrite,
        "shard_size": shard_size,
        # A registered converter's own options may have these names.
        "copy": options.pop("copy", copy),
        "update": options.pop("update", update),
        "max_pixels": options.pop("max_pixels", max_pixels),
    }
    catalog.check_options(name, catalog.CATALOG[catalog.lookup(name)], options)
    with ExitStack() as stack:
        if dask:
            client = stack.enter_context(_dask_client(dask))
            common["executor"] = client.get_executor(pure=False)
            cluster_threads = sum(client.nthreads().values())
            if not workers:
                common["workers"] = cluster_threads or None
        describe(run(name, root, store or out, **common, **options), as_json, {})


def _dask_client(address: str) -> Any:
    try:
        from distributed import Client
    except ModuleNotFoundError:
        raise OptionError("--dask needs Dask: install dali-pipes' extra 'dask'.") from None
    try:
        return Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise OptionError(f"No Dask scheduler answers at {address}: {error}") from None


def _name_and_kind(field: str) -> tuple[str, str]:
    name, _, kind = field.rpartition("=")
    if not name:
        raise OptionError(f"--field takes NAME=KIND, not {kind!r}.")
    return name, kind


def _key_and_value(option: str) -> tuple[str, object]:
    key, equals, value = option.partition("=")
    if not equals:
        raise OptionError(f"--option takes KEY=VALUE, not {option!r}.")
    try:
        parsed = json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        parsed = value
    return key.replace("-", "_"), parsed
