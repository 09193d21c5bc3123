"""`make gpu-check`: the doctor, the GPU tests and the benchmark, into one JSON file.

python -m tests.gpu.check [OUT.json]

Without a GPU it is a rehearsal: the same steps run on the CPU, which shows only that they run.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

REPO = Path(__file__).parents[2]
#: The seconds for everything, and the most that the tests may take of them.
BUDGET, TESTS_BUDGET = 465, 290
#: For an H100 with 16 cores: (workload, contender, figure, at least).
AIMS = [
    ("imagenet-train", "dali-pipes", "samples_per_second", 20_000),
    ("imagenet-train", "dataloader", "ratio", 3),
    ("cifar", "dali-pipes", "samples_per_second", 500_000),
]
RACES = {"imagenet-train": ["dataloader", "raw-dali"], "cifar": ["dataloader"]}


def run(arguments, seconds, **variables):
    """A module's standard output, and what went wrong, if anything did."""
    options = {"cwd": REPO, "env": os.environ | variables, "start_new_session": True}
    command = [sys.executable, "-m", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "errors": "replace"}
    with subprocess.Popen(command, **pipes, **options) as process:
        try:
            out, err = process.communicate(timeout=max(seconds, 0))
            ending = process.returncode and f"exit status {process.returncode}"
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
            os.killpg(process.pid, signal.SIGKILL)  # with its contenders and their workers
            if isinstance(stop, KeyboardInterrupt):
                raise
            (out, err), ending = process.communicate(), "out of time"
    return out, f"{ending}: {out[-4000:]}{err[-4000:]}" if ending else None


def cli(arguments, seconds):
    out, error = run(["dali_pipes", *arguments, "--json"], seconds)
    try:
        return json.loads(out)
    except ValueError:
        return {"error": error or f"not JSON: {out[-4000:]}"}


def tests(device, seconds, selection="tests/gpu"):
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.xml")
        arguments = ["pytest", selection, "-v", "--tb=short", "--junitxml", report]
        _, error = run(arguments, seconds, DALI_PIPES_TEST_DEVICE=device)
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    result = {"passed": 0, "skipped": {}, "failed": {}}
    for case in cases:
        outcome = next((c for c in case if c.tag in ("skipped", "failure", "error")), None)
        if outcome is None:
            result["passed"] += 1
        else:
            kind = "skipped" if outcome.tag == "skipped" else "failed"
            result[kind][case.get("name")] = outcome.get("message")
    return result | ({"error": error or "no test ran"} if error or not result["passed"] else {})


def aims(races):
    found = []
    for workload, contender, figure, least in AIMS:
        for result in races[workload].get("results", ()):
            value = result["contenders"][contender][figure]
            names = {"workload": workload, "contender": contender, "figure": figure}
            found.append({**names, "aim": least, "measured": value, "met": value >= least})
    return found


def main(out="gpu-check.json"):
    start = time.monotonic()

    def left(doing):
        print(f"[{time.monotonic() - start:3.0f} s] {doing} ...", flush=True)
        return start + BUDGET - time.monotonic()

    doctor = cli(["doctor"], min(left("The doctor"), 60))
    trials = {check["name"] for check in doctor.get("checks", ())}
    device = "cuda" if "a batch on cuda" in trials else "cpu"
    tested = tests(device, min(left(f"The GPU tests, on {device}"), TESTS_BUDGET))
    races = {}
    for workload, names in RACES.items():
        arguments = ["bench", "--workload", workload, "--rounds", 3, "--device", device]
        arguments += [word for name in names for word in ("--contender", name)]
        races[workload] = cli(arguments, left(f"The benchmark {workload}"))

    parts = {"doctor": doctor, "tests": tested, **races}
    failed = [name for name, part in parts.items() if "error" in part or part.get("ok") is False]
    report = {
        "ok": not failed,
        "device": device,
        "rehearsal": device == "cpu",
        "seconds": time.monotonic() - start,
        "aims": aims(races) if device == "cuda" else None,
        "doctor": doctor,
        "tests": tested,
        "benchmarks": races,
    }
    Path(out).write_text(json.dumps(report, indent=2) + "\n")
    print(", ".join([f"{tested['passed']} tests passed", *(f"{name} FAILED" for name in failed)]))
    print(
        f"Wrote {out}." + " No GPU was found, so none of this is a GPU result." * (device == "cpu")
    )
    return len(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
