"""The `bench` command."""

import math
import os
import platform
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from dali_pipes.cli.output import AsJson, Device, print_json, print_table
from dali_pipes.cli.racing import race
from dali_pipes.errors import DaliPipesError, OptionError, one_of
from dali_pipes.wrappers.bench.workloads import BASELINE, LIMIT, OPTIONAL, OURS, PEERS, WORKLOADS

#: A cold run reads no file twice, so fewer photos than this are copied until there are enough.
_COLD_PHOTOS = 16_000


def bench(
    photos: Annotated[
        Path | None, Option(help="JPEGs in class folders; default: generated ones.")
    ] = None,
    coco: Annotated[
        Path | None, Option(help="COCO's root, with val2017; default: generated.")
    ] = None,
    cityscapes: Annotated[Path | None, Option(help="Its root; default: generated.")] = None,
    videos: Annotated[Path | None, Option(help="In class folders; default: generated.")] = None,
    workload: Annotated[
        list[str] | None, Option(help=f"Repeatable; default: all of {', '.join(WORKLOADS)}.")
    ] = None,
    contender: Annotated[
        list[str] | None,
        Option(
            help=f"Repeatable; default: {BASELINE}, and on imagenet-train also those that are "
            f"installed of {', '.join(PEERS)}."
        ),
    ] = None,
    rounds: Annotated[
        int | None, Option(min=1, help="Turns for each contender; default: 5, and 3 when cold.")
    ] = None,
    seconds: Annotated[float, Option(min=0.01, help="The length of a turn.")] = 2.0,
    cold: Annotated[
        bool, Option("--cold", help="Race on imagenet-train from an empty page cache.")
    ] = False,
    step_ms: Annotated[
        float, Option(min=0, help="Hold the GIL for this long after each batch.")
    ] = 0,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Time dali-pipes against other loaders, on the same files and cores."""
    known = ["imagenet-train"] if cold else list(WORKLOADS)
    names = [one_of("--workload", name, known) for name in workload or known]
    if "timm" in names and not find_spec("timm"):
        if workload:
            raise OptionError("The workload timm needs timm; install dali-pipes' extra 'bench'.")
        print("Leaving out the workload timm, as timm is not installed.", file=sys.stderr)
        names.remove("timm")
    fields = {name: _field(name, contender, cold) for name in names}
    rounds = rounds or (3 if cold else 5)
    if find_spec("torchvision") is None:
        raise DaliPipesError("The benchmark needs torchvision: install dali-pipes' extra 'bench'.")
    from dali_pipes.wrappers.devices import checked_device

    conditions = {"device": str(checked_device(device)), "cold": cold, "step_ms": step_ms}
    roots = {"folder": photos, "coco": coco, "cityscapes": cityscapes, "video-folder": videos}
    results = []
    with tempfile.TemporaryDirectory(prefix="dali-pipes-bench-") as scratch:
        for name in names:
            print(f"Timing {name} ...", file=sys.stderr, flush=True)
            given = roots.get(WORKLOADS[name].dataset)
            job, facts, conversion = _prepare(name, given, Path(scratch), cold)
            contenders = race({**job, **conditions, "seconds": seconds}, fields[name], rounds)
            contenders[OURS] |= conversion
            results.append({**facts, "contenders": contenders})
    machine = {
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        **{package: version(package) for package in ("torch", "torchvision", "pillow")},
    }
    if as_json:
        return print_json({"machine": machine, **conditions, "results": results})
    print(f"{conditions['device']}, {machine['cores']} cores; medians of {rounds} turns")
    header = ["Workload", "Contender", "Samples/s", f"{OURS} is", "Conversion", "Store/source"]
    header += ["Waiting"] * bool(step_ms) + ["Disk MB/s"] * cold
    print_table((row for result in results for row in _rows(result, header)), header)


def _field(workload: str, chosen: list[str] | None, cold: bool) -> list[str]:
    """Who races, in an order that puts dali-pipes between its two main rivals."""
    able = [BASELINE, *WORKLOADS[workload].peers]
    if cold and chosen is None:
        able.remove(LIMIT)  # it would run out of unread files
    for name in chosen or ():
        one_of("--contender", name, [OURS, BASELINE, *PEERS])
        if name in OPTIONAL and not find_spec(name):
            raise OptionError(f"{name} is not installed; install dali-pipes' extra {name!r}.")
    names = [name for name in able if chosen is None or name in chosen]
    names = [name for name in names if name not in OPTIONAL or find_spec(name)]
    return [*names[:1], OURS, *names[1:]]


def _rows(result: dict[str, Any], header: list[str]) -> Iterator[list[str]]:
    for name, figures in result["contenders"].items():
        cells = {"Workload": result["workload"], "Contender": name, "Samples/s": "failed"}
        if "error" not in figures:
            cells["Samples/s"] = f"{figures['samples_per_second']:,.0f}"
            cells[f"{OURS} is"] = "" if name == OURS else f"{figures['ratio']:.2f}×"
            cells["Waiting"] = f"{figures['wait_fraction']:.1%}"
            cells["Disk MB/s"] = f"{figures['disk_mb_per_second']:,.0f}"
        if "store_bytes" in figures:
            cells["Conversion"] = f"{figures['conversion_seconds']:.1f} s"
            cells["Store/source"] = f"{figures['store_bytes'] / result['source_bytes']:.2f}"
        yield [cells.get(column, "") for column in header]


def _prepare(
    name: str, given: Path | None, scratch: Path, cold: bool
) -> tuple[dict[str, Any], ...]:
    """Convert a workload's files. Gives the job, and facts about the data and the conversion."""
    from dali_pipes.converters.convert import convert

    work = WORKLOADS[name]
    root = given or _generated(work.dataset, scratch)
    if cold:
        root = _multiplied(root, scratch / "copies")
    start = time.perf_counter()
    options = {"exif": "ignore", "class_order": "sorted"} if work.dataset == "folder" else {}
    arguments: dict[str, Any] = {**options, **work.options}
    store = convert(
        work.dataset, root, scratch / "store", overwrite=True, on_error="raise", **arguments
    )
    conversion = {
        "conversion_seconds": time.perf_counter() - start,
        "store_bytes": sum(path.stat().st_size for path in store.path.iterdir()),
    }
    names = store.filenames(absolute=True)
    sources = {re.sub(r"#\d+$", "", file) for file in names}  # arrays name their rows
    facts = {
        "workload": name,
        "data": str(given or "generated"),
        "samples": len(store),
        "batch_size": work.batch_size,
        "source_bytes": sum(map(os.path.getsize, sources)),
    }
    job = {"workload": name, "root": str(root), "store": str(store.path), "scratch": str(scratch)}
    return job, facts, conversion


def _generated(dataset: str, scratch: Path) -> Path:
    from dali_pipes.cli import generated

    make, count = {
        "folder": (generated.photos, 120),
        "emnist": (generated.emnist, 112_800),
        "cifar10": (generated.cifar10, 50_000),
        "coco": (generated.coco, 40),
        "cityscapes": (generated.cityscapes, 4),
        "video-folder": (generated.videos, 4),
    }[dataset]
    if not (scratch / dataset).exists():
        make(scratch / dataset, count)
    return scratch / dataset


def _multiplied(root: Path, copies: Path) -> Path:
    files = [path for path in root.glob("*/*") if path.is_file()]
    if not 0 < len(files) < _COLD_PHOTOS:
        return root
    for path in files:
        (folder := copies / path.parent.name).mkdir(parents=True, exist_ok=True)
        for number in range(math.ceil(_COLD_PHOTOS / len(files))):
            shutil.copyfile(path, folder / f"{number}-{path.name}")
    return copies
