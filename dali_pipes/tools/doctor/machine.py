"""Finding out what is installed, without importing DALI or torch, which may be what is broken."""

import ctypes
import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dali_pipes.aliases import JsonObject
from dali_pipes.cuda_libraries import Library, dali_builds, loaded, missing_files
from dali_pipes.errors import STEP_DOWN

_TRIAL_SECONDS = 120
#: Where the trial on a GPU fails, these are tried in turn until one works. Each is a fix, with the
#: trial's decoding and its GPU path.
WORKAROUNDS = {
    "give each Loader region_decoding=False": ("whole", "kernel"),
    "set DALI_PIPES_GPU_PATH=operators": ("region", "operators"),
    "set DALI_PIPES_GPU_PATH=whole-images": ("region", "whole-images"),
    "set DALI_PIPES_GPU_PATH=cpu": ("region", "cpu"),
}


class Driver(NamedTuple):
    """`cuda` is the newest major version that it runs, and `error` what `cuInit` returned."""

    version: str
    cuda: int
    gpus: list[str]
    error: int
    decodes_video: bool


@dataclass(frozen=True)
class Machine:
    """`dali` holds each installed build's version, and `trials` each device's error or None."""

    driver: Driver | None
    dali: dict[str, str]
    torch: JsonObject
    missing: dict[Library, list[str]]
    trials: dict[str, str | None]
    #: The first of `WORKAROUNDS` with which a failing GPU works.
    workaround: str | None = None


def examined() -> Machine:
    torch = _ask("torch")
    devices = ["cpu", "cuda"] if torch.get("gpus") else ["cpu"]
    trials = {device: _ask(device).get("error") for device in devices}
    workaround = _first_workaround() if trials.get("cuda") else None
    versions = {name: build.version for name, build in dali_builds().items()}
    return Machine(_driver(), versions, torch, missing_files(), trials, workaround)


def _first_workaround() -> str | None:
    for fix, (decoding, path) in WORKAROUNDS.items():
        if "error" not in _ask("cuda", decoding, path):
            return fix
    return None


def _driver() -> Driver | None:
    cuda = loaded("libcuda.so.1")
    if cuda is None:
        return None
    newest, count, device = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    cuda.cuDriverGetVersion(ctypes.byref(newest))
    error = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
    gpus, name = [], ctypes.create_string_buffer(256)
    for number in range(count.value):
        cuda.cuDeviceGet(ctypes.byref(device), number)
        cuda.cuDeviceGetName(name, len(name), device)
        gpus.append(name.value.decode(errors="replace"))
    module = Path("/sys/module/nvidia/version")
    version = module.read_text().strip() if module.exists() else ""
    return Driver(version, newest.value // 1000, gpus, error, bool(loaded("libnvcuvid.so.1")))


def complaint(log: str) -> str | None:
    """The first sign in a log of a loader's step down, a decoder's warning or CPU decoding."""
    if step_down := re.search(f"{STEP_DOWN}.*", log):
        return f"{step_down[0]:.600}"
    lines = re.sub(r"\x1b\[[0-9;]*m", "", log).splitlines()
    if warning := next((line for line in lines if re.search(r"\[(WARNING|ERROR)\]", line)), None):
        return f"the decoder complains: {warning:.600}"
    if decoder := re.search(r"(libjpeg_turbo|opencv_jpeg)_decoder(?= process #)", log):
        return f"JPEGs fell back to the CPU's {decoder[0]}"
    return None


def _ask(question: str, decoding: str = "region", path: str = "kernel") -> JsonObject:
    """Run `trial` in a process of its own, which may safely crash or hang."""
    command = [sys.executable, "-m", "dali_pipes.tools.doctor.trial", question, decoding]
    env = os.environ | {"DALI_NVIMGCODEC_LOG_LEVEL": "3"}  # which names each image's decoder
    env["DALI_PIPES_GPU_PATH"] = path
    try:
        ended = subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            env=env,
            timeout=_TRIAL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return {"error": f"no answer in {_TRIAL_SECONDS} seconds"}
    if ended.returncode < 0:
        return {"error": f"the process died ({signal.strsignal(-ended.returncode)})"}
    if ended.returncode:
        return {"error": (ended.stderr.strip() or "it failed silently").splitlines()[-1]}
    answer = dict(json.loads(ended.stdout.splitlines()[-1]))
    decodes_on_gpu = question == "cuda" and path != "cpu"
    if decodes_on_gpu and (error := complaint(ended.stdout + ended.stderr)):
        answer.setdefault("error", error)
    return answer
