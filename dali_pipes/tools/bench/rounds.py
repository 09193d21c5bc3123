"""Running contenders in processes of their own, and timing them in turns."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from dali_pipes.aliases import JsonObject
from dali_pipes.errors import DaliPipesError
from dali_pipes.tools.bench.workloads import LIMIT, OPTIONAL, OURS

Process = subprocess.Popen[bytes]


def race(job: JsonObject, names: Sequence[str], rounds: int) -> dict[str, JsonObject]:
    """Each contender's figures. One that is optional and does not start gets an `error` instead."""
    with ExitStack() as stack:
        results: dict[str, JsonObject] = {}
        running = {name: stack.enter_context(_start(name, job)) for name in names}
        for name in names:
            try:
                results[name] = _ask(name, running[name])
            except DaliPipesError as error:
                if name not in OPTIONAL:
                    raise
                results[name] = {"error": str(error)}
                del running[name]
        kinds = {name: results[name].pop("batch") for name in running}
        if len({kind for name, kind in kinds.items() if name != LIMIT}) != 1:
            raise DaliPipesError(f"The contenders deliver different batches: {kinds}.")
        turns: dict[str, list[dict[str, float]]] = {name: [] for name in running}
        for _ in range(rounds):
            for name, process in running.items():
                if job["cold"]:
                    _evict([Path(job["root"]), Path(job["scratch"])])
                turns[name].append(_ask(name, process))
    for name, timings in turns.items():
        results[name] |= _summary(timings, turns[OURS])
    return results


def _summary(theirs: list[dict[str, float]], ours: list[dict[str, float]]) -> JsonObject:
    """Medians. The ratio is taken within each round, because a machine's speed drifts."""
    rates = [turn["samples_per_second"] for turn in theirs]
    ratios = [turn["samples_per_second"] / rate for turn, rate in zip(ours, rates, strict=True)]
    medians = {key: statistics.median(turn[key] for turn in theirs) for key in theirs[0]}
    return {**medians, "ratio": statistics.median(ratios), "turns": rates}


def _start(name: str, job: JsonObject) -> Process:
    command = [
        sys.executable,
        "-m",
        "dali_pipes.tools.bench.contender_process",
        name,
        json.dumps(job),
    ]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)


def _ask(name: str, process: Process) -> JsonObject:
    assert process.stdin and process.stdout
    with suppress(BrokenPipeError):
        process.stdin.write(b"\n")
    answer = process.stdout.readline()
    if not answer:
        raise DaliPipesError(f"The contender {name} stopped; its error is printed above.")
    return dict(json.loads(answer))


def _evict(folders: Iterable[Path]) -> None:
    """Drop the folders' files from the page cache, which needs no privilege."""
    os.sync()  # pages that are not yet written would stay
    for path in (path for folder in folders for path in folder.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
