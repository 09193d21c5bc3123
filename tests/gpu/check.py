"""`make gpu-check`: the doctor, the GPU tests, training and the benchmarks, into one JSON file.

python -m tests.gpu.check [OUT.json [STEP ...]]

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

from dali_pipes.tools.doctor.machine import complaint

REPO = Path(__file__).parents[2]
#: The seconds for everything, and the most that the tests may take of them.
BUDGET, TESTS_BUDGET = 570, 240
#: For an H100 with 16 cores: (workload, contender, figure, at least).
AIMS = [
    ("imagenet-train", "dali-pipes", "samples_per_second", 20_000),
    ("imagenet-train", "dataloader", "ratio", 3),
    ("timm", "dali-pipes", "samples_per_second", 30_000),
    ("cifar", "dali-pipes", "samples_per_second", 500_000),
]
RACES = {
    "imagenet-train": ["dataloader", "raw-dali"],
    "cifar": ["dataloader"],
    "timm": ["dataloader"],
    "simclr": ["dataloader"],
    "augmix-3-views": ["dataloader"],
    "coco-masks": ["dataloader"],
    "video-source": ["dataloader"],
    "video-frames": ["dataloader"],
    "video-vp9": ["dataloader"],
}
#: These take a GPU where there is one, and otherwise rehearse its paths in `make test`.
LADDER = [
    "tests/wrappers/test_ladder.py",
    "tests/graph/test_programs.py::test_the_kernel_and_the_interpreter_agree_on_any_recipe",
    "tests/graph/test_programs.py::test_uint8_comes_out_rounded_and_clipped",
    "tests/graph/test_programs.py::test_a_flip_in_a_program_moves_masks_boxes_and_points",
]
STEPS = ("kernel", "ladder", "tests", "resnet50", "sweep", *RACES)


def run(arguments, seconds, **variables):
    """A module's standard output, and what went wrong, if anything did."""
    variables["DALI_PIPES_GPU_PATH"] = "kernel"  # whatever this shell has set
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
    ending = ending or complaint(out + err)
    return out, f"{ending}: {out[-4000:]}{err[-4000:]}" if ending else None


def answer(arguments, seconds):
    """The JSON that a module prints, with an `error` if anything went wrong."""
    out, error = run(arguments, seconds)
    try:
        return json.loads(out) | ({"error": error} if error else {})
    except ValueError:
        return {"error": error or f"not JSON: {out[-4000:]}"}


def tests(device, seconds, *selection):
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.xml")
        arguments = ["pytest", *selection, "-v", "--tb=short", "--junitxml", report]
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
        for result in races.get(workload, {}).get("results", ()):
            value = result["contenders"][contender][figure]
            names = {"workload": workload, "contender": contender, "figure": figure}
            found.append({**names, "aim": least, "measured": value, "met": value >= least})
    return found


def step(name, device, seconds):
    if name == "kernel":
        return answer(["tests.kernel.check", device], seconds)
    if name == "ladder":
        return tests(device, seconds, *LADDER)
    if name == "tests":
        return tests(device, min(seconds, TESTS_BUDGET), "tests/gpu")
    if name not in RACES:
        return answer(["tests.gpu.measure", name, device], seconds)
    arguments = ["bench", "--workload", name, "--rounds", 3, "--seconds", 1, "--device", device]
    arguments += [word for contender in RACES[name] for word in ("--contender", contender)]
    return answer(["dali_pipes", *arguments, "--json"], seconds)


def main(out="gpu-check.json", *steps):
    if unknown := set(steps) - set(STEPS):
        sys.exit(f"There is no step {min(unknown)}; the steps are {', '.join(STEPS)}.")
    start, pending, failed = time.monotonic(), ["doctor", *(steps or STEPS)], []
    report = {"device": "cpu", "benchmarks": {}}
    while pending:
        name, spent = pending.pop(0), time.monotonic() - start
        print(f"[{spent:3.0f} s] {name} ...", flush=True)
        if name == "doctor":
            result = answer(["dali_pipes", "doctor", "--json"], 180)
            if "a batch on cuda" in {check["name"] for check in result.get("checks", ())}:
                report["device"] = "cuda"
        else:
            result = step(name, report["device"], BUDGET - spent)
        (report["benchmarks"] if name in RACES else report)[name] = result
        failed += [name] * ("error" in result)
        rehearsal = report["device"] == "cpu"
        report |= {
            "ok": not (failed or pending),
            "failed": failed,
            "pending": pending,
            "rehearsal": rehearsal,
            "seconds": time.monotonic() - start,
            "aims": None if rehearsal else aims(report["benchmarks"]),
        }
        # After each step, and whole or not at all, so that a run cut short keeps its results.
        Path(f"{out}.part").write_text(json.dumps(report, indent=2) + "\n")
        os.replace(f"{out}.part", out)
    print(f"Wrote {out}. " + (f"FAILED: {', '.join(failed)}." if failed else "No step failed."))
    if rehearsal:
        print("No GPU was found, so none of this is a GPU result.")
    return len(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
