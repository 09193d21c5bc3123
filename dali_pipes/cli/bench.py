"""The `bench` command."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Option

from dali_pipes.aliases import JsonObject
from dali_pipes.cli.output import AsJson, Device, print_json, print_table
from dali_pipes.tools.bench.workloads import BASELINE, OURS, PEERS, WORKLOADS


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
    from dali_pipes.tools.bench.benchmark import run

    roots = {"folder": photos, "coco": coco, "cityscapes": cityscapes, "video-folder": videos}
    rounds = rounds or (3 if cold else 5)
    report = run(
        workload, contender, roots, rounds, seconds, device=device, cold=cold, step_ms=step_ms
    )
    if as_json:
        return print_json(report)
    print(f"{report['device']}, {report['machine']['cores']} cores; medians of {rounds} turns")
    header = ["Workload", "Contender", "Samples/s", f"{OURS} is", "Conversion", "Store/source"]
    if step_ms:
        header.append("Waiting")
    if cold:
        header.append("Disk MB/s")
    print_table((row for result in report["results"] for row in _rows(result, header)), header)


def _rows(result: JsonObject, header: list[str]) -> Iterator[list[str]]:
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
