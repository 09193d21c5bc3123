"""The CUDA libraries that DALI loads at run time, and finding them without importing DALI."""

import ctypes
import re
from importlib import metadata
from pathlib import Path
from typing import NamedTuple


class Library(NamedTuple):
    """What DALI loads at run time, with the package that has it and what it serves."""

    name: str
    files: tuple[str, ...]
    package: str
    serves: str
    needed: bool


def dali_builds() -> dict[str, metadata.Distribution]:
    """The installed ones by name, such as `nvidia-dali-cuda120`. There should be one."""
    named = {(found.name or "").replace("_", "-"): found for found in metadata.distributions()}
    return {name: named[name] for name in named if re.fullmatch(r"nvidia-dali-.*cuda\d+", name)}


def missing_files() -> dict[Library, list[str]]:
    """For each library of the installed DALI, those of its files that cannot be found."""
    builds = dali_builds()
    if not builds:
        return {}
    name, build = next(iter(builds.items()))
    wheels = Path(str(build.locate_file("nvidia")))
    return {
        library: [file for file in library.files if not _exists(file, wheels)]
        for library in libraries(cuda_of(name))
    }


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
    return any((folder / file).exists() for folder in folders) or loaded(file) is not None


def loaded(file: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(file)
    except OSError:
        return None
