"""The `bench` command: contenders in processes of their own, timed in turns."""

import importlib.util
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from dali_pipes.cli.output import AsJson, Device, print_json, print_table
from dali_pipes.errors import DaliPipesError, one_of
from dali_pipes.wrappers.bench.workloads import WORKLOADS

OURS, BASELINE = "dali-pipes", "dataloader"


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
    rounds: Annotated[int, Option(min=1, help="Turns for each contender.")] = 5,
    seconds: Annotated[float, Option(min=0.01, help="The length of a turn.")] = 2.0,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Time dali-pipes against torchvision's DataLoader, on the same files and cores."""
    names = [one_of("--workload", name, WORKLOADS) for name in workload or WORKLOADS]
    if importlib.util.find_spec("torchvision") is None:
        raise DaliPipesError("The benchmark needs torchvision: install dali-pipes' extra 'bench'.")
    from dali_pipes.wrappers.devices import checked_device

    chosen = str(checked_device(device))
    roots = {"folder": photos, "coco": coco, "cityscapes": cityscapes, "video-folder": videos}
    results = []
    with tempfile.TemporaryDirectory(prefix="dali-pipes-bench-") as scratch:
        for name in names:
            print(f"Timing {name} ...", file=sys.stderr, flush=True)
            job, facts = _prepare(name, roots.get(WORKLOADS[name].dataset), Path(scratch))
            rates = _race({**job, "device": chosen, "seconds": seconds}, rounds)
            medians = {contender: statistics.median(turns) for contender, turns in rates.items()}
            ratio = medians[OURS] / medians[BASELINE]
            results.append({**facts, "images_per_second": medians, "ratio": ratio, "turns": rates})
    machine = {
        "device": chosen,
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        **{package: version(package) for package in ("torch", "torchvision", "pillow")},
    }
    if as_json:
        return print_json({"machine": machine, "results": results})
    print(f"{chosen}, {machine['cores']} cores; medians of {rounds} turns, in samples a second")
    header = ("Workload", "Data", "DataLoader", OURS, "Ratio", "Conversion", "Store/source")
    print_table(map(_row, results), header)


def _row(result: dict[str, Any]) -> tuple[str, ...]:
    rates = result["images_per_second"]
    return (
        *(result["workload"], result["data"]),
        *(f"{rates[BASELINE]:,.0f}", f"{rates[OURS]:,.0f}", f"{result['ratio']:.2f}×"),
        f"{result['conversion_seconds']:.1f} s",
        f"{result['store_bytes'] / result['source_bytes']:.3f}",
    )


def _prepare(name: str, given: Path | None, scratch: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Convert a workload's files. Gives the contenders' job, and facts for the report."""
    from dali_pipes.cli import generated
    from dali_pipes.converters.convert import convert

    work = WORKLOADS[name]
    root = given or scratch / work.dataset
    if not given and not root.exists():
        make, count = {
            "folder": (generated.photos, 120),
            "emnist": (generated.emnist, 112_800),
            "cifar10": (generated.cifar10, 50_000),
            "coco": (generated.coco, 40),
            "cityscapes": (generated.cityscapes, 4),
            "video-folder": (generated.videos, 4),
        }[work.dataset]
        make(root, count)
    start = time.perf_counter()
    options = {"exif": "ignore", "class_order": "sorted"} if work.dataset == "folder" else {}
    arguments: dict[str, Any] = {**options, **work.options}
    store = convert(
        work.dataset, root, scratch / "store", overwrite=True, on_error="raise", **arguments
    )
    took = time.perf_counter() - start
    names = store.filenames(absolute=True)
    sources = {re.sub(r"#\d+$", "", file) for file in names}  # arrays name their rows
    facts = {
        "workload": name,
        "data": str(given or "generated"),
        "samples": len(store),
        "batch_size": work.batch_size,
        "conversion_seconds": took,
        "source_bytes": sum(map(os.path.getsize, sources)),
        "store_bytes": sum(path.stat().st_size for path in store.path.iterdir()),
    }
    return {"workload": name, "root": str(root), "store": str(store.path)}, facts


def _race(job: dict[str, Any], rounds: int) -> dict[str, list[float]]:
    with ExitStack() as stack:
        processes = {}
        for contender in (BASELINE, OURS):
            command = [sys.executable, "-m", "dali_pipes.wrappers.bench.turns", contender]
            processes[contender] = stack.enter_context(
                subprocess.Popen(
                    [*command, json.dumps(job)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    bufsize=0,
                )
            )
        # The first turn only warms up, and shows that both sides deliver the same kind of batch.
        kinds = {name: _turn(name, process)["batch"] for name, process in processes.items()}
        if len(set(kinds.values())) != 1:
            raise DaliPipesError(f"The contenders deliver different batches: {kinds}.")
        rates: dict[str, list[float]] = {name: [] for name in processes}
        for _ in range(rounds):
            for name, process in processes.items():
                rates[name].append(_turn(name, process)["rate"])
        return rates


def _turn(name: str, process: subprocess.Popen[bytes]) -> Any:
    assert process.stdin and process.stdout
    with suppress(BrokenPipeError):
        process.stdin.write(b"\n")
    if not (answer := process.stdout.readline()):
        raise DaliPipesError(f"The contender {name} stopped; its error is printed above.")
    return json.loads(answer)
