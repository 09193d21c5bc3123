"""The benchmark: preparing each workload's data, and racing its contenders."""

import math
import os
import platform
import re
import shutil
import sys
import tempfile
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dali_pipes.aliases import JsonObject
from dali_pipes.cores import usable_cores
from dali_pipes.errors import DaliPipesError, OptionError, one_of
from dali_pipes.tools.bench.rounds import race
from dali_pipes.tools.bench.workloads import BASELINE, LIMIT, OPTIONAL, OURS, PEERS, WORKLOADS

#: A cold run reads no file twice, so fewer photos than this are copied until there are enough.
_COLD_PHOTOS = 16_000


def run(
    workload: list[str] | None,
    contender: list[str] | None,
    roots: dict[str, Path | None],
    rounds: int,
    seconds: float,
    **conditions: Any,
) -> JsonObject:
    """`roots` holds each dataset's folder. `conditions` are `device`, `cold` and `step_ms`."""
    cold = conditions["cold"]
    known = ["imagenet-train", "imagenet-train-in-place"] if cold else list(WORKLOADS)
    wanted = workload or (known[:1] if cold else known)
    names = [one_of("--workload", name, known) for name in wanted]
    for name in ("timm", "albumentations"):  # each is named after the package that it needs
        if name in names and not find_spec(name):
            if workload:
                raise OptionError(f"The workload needs {name}; install dali-pipes' extra 'bench'.")
            print(f"Leaving out the workload {name}, as that is not installed.", file=sys.stderr)
            names.remove(name)
    racing = {name: _contenders(name, contender, cold) for name in names}
    if find_spec("torchvision") is None:
        raise DaliPipesError("The benchmark needs torchvision: install dali-pipes' extra 'bench'.")
    from dali_pipes.wrappers.runtime.devices import checked_device

    conditions["device"] = str(checked_device(conditions["device"]))
    results = []
    with tempfile.TemporaryDirectory(prefix="dali-pipes-bench-") as scratch:
        for name in names:
            print(f"Timing {name} ...", file=sys.stderr, flush=True)
            given = roots.get(WORKLOADS[name].dataset)
            job, details, conversion = _prepare(name, given, Path(scratch), cold)
            contenders = race({**job, **conditions, "seconds": seconds}, racing[name], rounds)
            contenders[OURS] |= conversion
            results.append({**details, "contenders": contenders})
    machine = {
        "cores": usable_cores(),
        "python": platform.python_version(),
        **{package: version(package) for package in ("torch", "torchvision", "pillow")},
    }
    return {"machine": machine, **conditions, "results": results}


def _contenders(workload: str, chosen: list[str] | None, cold: bool) -> list[str]:
    """Who races, in an order that puts dali-pipes between its two main rivals."""
    able = [BASELINE, *WORKLOADS[workload].peers]
    if cold and chosen is None:
        able.remove(LIMIT)  # it would run out of unread files
    if chosen:
        _check_contenders(chosen)
    names = [name for name in able if chosen is None or name in chosen]
    names = [name for name in names if name not in OPTIONAL or find_spec(name)]
    return [*names[:1], OURS, *names[1:]]


def _check_contenders(names: list[str]) -> None:
    for name in names:
        one_of("--contender", name, [OURS, BASELINE, *PEERS])
        if name in OPTIONAL and not find_spec(name):
            raise OptionError(f"{name} is not installed; install dali-pipes' extra {name!r}.")


def _prepare(name: str, given: Path | None, scratch: Path, cold: bool) -> tuple[JsonObject, ...]:
    """Convert a workload's files. Gives the job, and details about the data and the conversion."""
    from dali_pipes.converters.convert import convert

    work = WORKLOADS[name]
    root = given or _generated(work.dataset, scratch)
    if cold:
        root = _multiplied(root, scratch / "copies")
    start = time.perf_counter()
    options = {"exif": "ignore", "class_order": "sorted"} if work.dataset == "folder" else {}
    arguments: JsonObject = {**options, **work.options}
    store = convert(
        work.dataset, root, scratch / "store", overwrite=True, on_error="raise", **arguments
    )
    conversion = {
        "conversion_seconds": time.perf_counter() - start,
        "store_bytes": sum(path.stat().st_size for path in store.path.iterdir()),
    }
    names = store.filenames(absolute=True)
    sources = {re.sub(r"#\d+$", "", file) for file in names}  # arrays name their rows
    details = {
        "workload": name,
        "data": str(given or "generated"),
        "samples": len(store),
        "batch_size": work.batch_size,
        "source_bytes": sum(map(os.path.getsize, sources)),
    }
    job = {"workload": name, "root": str(root), "store": str(store.path), "scratch": str(scratch)}
    return job, details, conversion


def _generated(dataset: str, scratch: Path) -> Path:
    from dali_pipes.tools import generated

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
        folder = copies / path.parent.name
        folder.mkdir(parents=True, exist_ok=True)
        for number in range(math.ceil(_COLD_PHOTOS / len(files))):
            shutil.copyfile(path, folder / f"{number}-{path.name}")
    return copies
