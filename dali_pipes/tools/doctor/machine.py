"""Finding out what is installed, without importing DALI or torch, which may be what is broken."""

import ctypes
import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

_TRIAL_SECONDS = 120
#: The second trial on a GPU, which is made only if the first one fails.
WHOLE_IMAGES = "cuda with region_decoding=False"


class Library(NamedTuple):
    """What DALI loads at run time, with the package that has it and what it serves."""

    name: str
    files: tuple[str, ...]
    package: str
    serves: str
    needed: bool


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
    torch: dict[str, Any]
    missing: dict[Library, list[str]]
    trials: dict[str, str | None]


def examined() -> Machine:
    installed = {
        name: found
        for found in metadata.distributions()
        if re.fullmatch(r"nvidia-dali-.*cuda\d+", name := (found.name or "").replace("_", "-"))
    }
    missing = {}
    for name, found in list(installed.items())[:1]:
        wheels = Path(str(found.locate_file("nvidia")))
        for library in libraries(cuda_of(name)):
            missing[library] = [file for file in library.files if not _exists(file, wheels)]
    torch = _ask("torch")
    devices = ["cpu", *["cuda"] * bool(torch.get("gpus"))]
    trials = {device: _ask(device).get("error") for device in devices}
    if trials.get("cuda"):
        trials[WHOLE_IMAGES] = _ask("cuda", "whole").get("error")
    versions = {name: found.version for name, found in installed.items()}
    return Machine(_driver(), versions, torch, missing, trials)


def cuda_of(build: str) -> int:
    """12 for `nvidia-dali-cuda120`."""
    return int(build.rpartition("cuda")[2]) // 10


def libraries(cuda: int) -> list[Library]:
    suffix = f"-cu{cuda}" if cuda < 13 else ""
    npp = tuple(f"lib{name}.so.{cuda}" for name in ("nppc", "nppicc", "nppig"))
    fft = (f"libcufft.so.{cuda - 1}",)
    return [
        Library("nvJPEG", (f"libnvjpeg.so.{cuda}",), f"nvidia-nvjpeg{suffix}", "JPEGs", True),
        Library("NPP", npp, f"nvidia-npp{suffix}", "DALI's remap and debayer", False),
        Library("cuFFT", fft, f"nvidia-cufft{suffix}", "DALI's spectrograms", False),
    ]


def _exists(file: str, wheels: Path) -> bool:
    """Whether a library is where DALI looks: in NVIDIA's wheels, the toolkit or the system."""
    folders = [*wheels.glob("*/lib"), Path("/usr/local/cuda/lib64")]
    return any((folder / file).exists() for folder in folders) or _loaded(file) is not None


def _loaded(file: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(file)
    except OSError:
        return None


def _driver() -> Driver | None:
    if (cuda := _loaded("libcuda.so.1")) is None:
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
    return Driver(version, newest.value // 1000, gpus, error, bool(_loaded("libnvcuvid.so.1")))


def complaint(log: str) -> str | None:
    """The first warning in DALI's log or the first sign of decoding on the CPU."""
    lines = re.sub(r"\x1b\[[0-9;]*m", "", log).splitlines()
    if warning := next((line for line in lines if re.search(r"\[(WARNING|ERROR)\]", line)), None):
        return f"the decoder complains: {warning:.600}"
    if decoder := re.search(r"(libjpeg_turbo|opencv_jpeg)_decoder(?= process #)", log):
        return f"JPEGs fell back to the CPU's {decoder[0]}"
    return None


def _ask(question: str, *options: str) -> dict[str, Any]:
    """Run `trial` in a process of its own, which may safely crash or hang."""
    command = [sys.executable, "-m", "dali_pipes.tools.doctor.trial", question, *options]
    env = os.environ | {"DALI_NVIMGCODEC_LOG_LEVEL": "3"}  # which names each image's decoder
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
    if question == "cuda" and (error := complaint(ended.stdout + ended.stderr)):
        answer.setdefault("error", error)
    return answer
