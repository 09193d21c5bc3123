"""What the facts about a machine mean, and how to mend them."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from dali_pipes.cuda_libraries import cuda_of
from dali_pipes.tools.doctor.machine import Machine

#: The first driver series that runs each major version of CUDA.
_DRIVERS = {12: 525, 13: 580}
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE


class Finding(NamedTuple):
    """A `note` limits what can be used, and a `problem` keeps the loader from working."""

    name: str
    status: Literal["ok", "note", "problem"]
    detail: str
    fix: str = ""


def findings(machine: Machine) -> Iterator[Finding]:
    gpu = bool(machine.driver and machine.driver.gpus)
    yield from _driver(machine)
    yield _dali(machine, gpu)
    yield _torch(machine, gpu)
    for library, files in machine.missing.items():
        if not files:
            yield Finding(library.name, "ok", ", ".join(library.files))
            continue
        detail = f"lacks {', '.join(files)}, for {library.serves} on a GPU"
        status: Literal["note", "problem"] = "problem" if gpu and library.needed else "note"
        yield Finding(library.name, status, detail, f"pip install {library.package}")
    for device, error in machine.trials.items():
        if error:
            fix = "mend the lines above first; else reinstall DALI with pip's --force-reinstall"
            if device == "cuda" and machine.workaround:
                fix = f"mend any lines above; else {machine.workaround}, with which this GPU works"
            yield Finding(f"a batch on {device}", "problem", error, fix)
        else:
            yield Finding(f"a batch on {device}", "ok", "decoded, augmented and compared")


def _driver(machine: Machine) -> Iterator[Finding]:
    driver = machine.driver
    if driver is None:
        fix = "for a GPU, install NVIDIA's driver, or start the container with --gpus all"
        yield Finding("driver", "note", "none found, so loaders run on the CPU", fix)
        return
    about = ", ".join(filter(None, [driver.version, f"up to CUDA {driver.cuda}"]))
    if driver.gpus:
        yield Finding("driver", "ok", f"{about}, with {', '.join(driver.gpus)}")
    elif driver.error in (0, _NO_DEVICE):
        yield Finding("driver", "note", f"{about}, with no GPU", "check CUDA_VISIBLE_DEVICES")
    else:
        fix = "run nvidia-smi; after a driver update, reboot"
        yield Finding("driver", "problem", f"{about}, fails with CUDA error {driver.error}", fix)
    if driver.gpus and not driver.decodes_video:
        fix = "install the driver's decoder; in Docker, add video to NVIDIA_DRIVER_CAPABILITIES"
        yield Finding("NVDEC", "note", "lacks libnvcuvid.so.1, for decoding video on a GPU", fix)


def _dali(machine: Machine, gpu: bool) -> Finding:
    builds = ", ".join(f"{name} {version}" for name, version in machine.dali.items())
    if not machine.dali:
        return Finding("DALI", "problem", "not installed", "pip install nvidia-dali-cuda120")
    if len(machine.dali) > 1:
        fix = f"pip uninstall {' '.join(machine.dali)}, and install one of them again"
        return Finding("DALI", "problem", f"{builds} overwrite each other's files", fix)
    (build,) = machine.dali
    if gpu and (fix := _too_new(machine, cuda_of(build), "nvidia-dali-cuda{}0")):
        return Finding("DALI", "problem", f"{builds} is too new for the driver", fix)
    return Finding("DALI", "ok", builds)


def _torch(machine: Machine, gpu: bool) -> Finding:
    torch = machine.torch
    if "error" in torch:
        return Finding("torch", "problem", torch["error"], "pip install --force-reinstall torch")
    build = f"{torch['version']}, for " + (f"CUDA {torch['cuda']}" if torch["cuda"] else "the CPU")
    if not gpu or torch["gpus"]:
        return Finding("torch", "ok", build)
    fix = "install a CUDA build of torch"
    if torch["cuda"]:
        fix = _too_new(machine, int(torch["cuda"].split(".")[0]), "a torch built for CUDA {}")
    return Finding("torch", "problem", f"{build}, sees no GPU", fix or "reinstall torch")


def _too_new(machine: Machine, cuda: int, older: str) -> str:
    """The fix for a build that needs a newer CUDA than the driver runs, or else nothing."""
    if machine.driver is None or cuda <= machine.driver.cuda:
        return ""
    series = f"{_DRIVERS[cuda]} or later" if cuda in _DRIVERS else f"one for CUDA {cuda}"
    fix = f"update the driver to {series}"
    if machine.driver.cuda in _DRIVERS:
        fix += f", or change to {older.format(machine.driver.cuda)}"
    return fix
