"""The table and the chart of the docs, from several runs of `dali-pipes bench --json`.

python -m dali_pipes.tools.bench.summary CHART.svg RUN.json ...
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

from dali_pipes.text_tables import as_text
from dali_pipes.tools import charts
from dali_pipes.tools.bench.workloads import BASELINE, OURS

HEADER = ("Workload", "Contender", "Its rate", OURS, "Ratio", "Range", "Conversion", "Store/source")
CHARTED = "imagenet-train"


def main(chart: str, *runs: str) -> None:
    races = defaultdict(list)
    for run in runs:
        for result in json.loads(Path(run).read_text())["results"]:
            for name in result["contenders"].keys() - {OURS}:
                races[result["workload"], name].append(result)
    rows, ratios = [], {}
    for (workload, name), results in races.items():
        results.sort(key=lambda result: result["contenders"][name]["ratio"])
        low, middle, high = (results[at] for at in (0, (len(results) - 1) // 2, -1))
        ours, theirs = middle["contenders"][OURS], middle["contenders"][name]
        ratios[workload, name] = theirs["ratio"]
        stores = [side for side in (ours, theirs) if "store_bytes" in side]
        rows.append(
            [
                workload,
                name,
                *(f"{side['samples_per_second']:,.0f}" for side in (theirs, ours)),
                f"{theirs['ratio']:.2f}×",
                " to ".join(f"{end['contenders'][name]['ratio']:.2f}" for end in (low, high)),
                ", ".join(f"{side['conversion_seconds']:.1f} s" for side in stores),
                ", ".join(f"{side['store_bytes'] / middle['source_bytes']:.2f}" for side in stores),
            ]
        )
    print(as_text(rows, HEADER))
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
