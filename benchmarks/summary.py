"""The docs' table and chart, from what `dali-pipes bench --json` printed.

python -m benchmarks.summary RUN.json [CHART.svg]
"""

import json
import sys
from pathlib import Path

from dali_pipes.text_tables import as_text
from dali_pipes.tools import charts
from dali_pipes.tools.bench.workloads import BASELINE, OURS

HEADER = ("Workload", "Contender", "Its rate", OURS, "Ratio", "Range", "Conversion", "Store/source")
CHARTED = "imagenet-train"


def main(run: str, chart: str | None = None) -> None:
    rows, ratios = [], {}
    for result in json.loads(Path(run).read_text())["results"]:
        workload, ours = result["workload"], result["contenders"].pop(OURS)
        for name, theirs in result["contenders"].items():
            ratios[workload, name] = theirs["ratio"]
            rounds = [a / b for a, b in zip(ours["turns"], theirs["turns"], strict=True)]
            stores = [side for side in (ours, theirs) if "store_bytes" in side]
            sizes = (side["store_bytes"] / result["source_bytes"] for side in stores)
            rows.append(
                [
                    workload,
                    name,
                    *(f"{side['samples_per_second']:,.0f}" for side in (theirs, ours)),
                    f"{theirs['ratio']:.2f}×",
                    f"{min(rounds):.2f} to {max(rounds):.2f}",
                    ", ".join(f"{side['conversion_seconds']:.1f} s" for side in stores),
                    ", ".join(f"{size:.2f}" for size in sizes),
                ]
            )
    print(as_text(rows, HEADER))
    if chart:
        Path(chart).write_text(_chart(ratios))


def _chart(ratios: dict[tuple[str, str], float]) -> str:
    """Every contender as a multiple of the baseline, by way of its ratio to dali-pipes."""
    ours = ratios[CHARTED, BASELINE]
    speeds = {name: ours / ratio for (work, name), ratio in ratios.items() if work == CHARTED}
    speeds[OURS] = ours
    speeds[f"{OURS}, quality=90"] = ratios[f"{CHARTED}-q90", BASELINE]
    speeds[f"{OURS}, short_side=256"] = ratios[f"{CHARTED}-256", BASELINE]
    bars = [
        charts.Bar(name, speed, f"{speed:.2f}×", name.startswith(OURS))
        for name, speed in sorted(speeds.items(), key=lambda item: -item[1])
    ]
    return charts.bars("ImageNet training on two cores, as multiples of the DataLoader", bars)


if __name__ == "__main__":
    main(*sys.argv[1:])
