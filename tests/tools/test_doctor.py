import json
import os
from dataclasses import replace

import pytest
import torch

from dali_pipes import cuda_libraries
from dali_pipes.cuda_libraries import libraries
from dali_pipes.tools.doctor import machine, trial
from dali_pipes.tools.doctor.findings import findings
from dali_pipes.tools.doctor.machine import Driver, Machine
from dali_pipes.wrappers.runtime import kernel, pixels
from tests.helpers import python, write
from tests.rehearsal import rehearse

DRIVER = Driver("580.1", 13, ["H100"], 0, True)
TORCH = {"version": "2.14", "cuda": "13.0", "gpus": 1}
HEALTHY = Machine(
    DRIVER,
    {"nvidia-dali-cuda130": "2.4.0"},
    TORCH,
    {library: [] for library in libraries(13)},
    {"cpu": None, "cuda": None},
)
NVJPEG, NPP, _ = libraries(12)


def test_a_healthy_machine_needs_no_fix():
    assert {(found.status, found.fix) for found in findings(HEALTHY)} == {("ok", "")}


@pytest.mark.parametrize(
    ("change", "name", "status", "fix"),
    [
        ({"driver": None}, "driver", "note", "--gpus all"),
        ({"driver": DRIVER._replace(gpus=[], error=100)}, "driver", "note", "CUDA_VISIBLE"),
        ({"driver": DRIVER._replace(gpus=[], error=803)}, "driver", "problem", "reboot"),
        ({"driver": DRIVER._replace(decodes_video=False)}, "NVDEC", "note", "CAPABILITIES"),
        (
            {"driver": DRIVER._replace(cuda=12)},
            "DALI",
            "problem",
            "580 or later, or change to nvidia-dali-cuda120",
        ),
        ({"dali": {}}, "DALI", "problem", "pip install nvidia-dali"),
        (
            {"dali": {**HEALTHY.dali, "nvidia-dali-cuda120": "2.4.0"}},
            "DALI",
            "problem",
            "uninstall",
        ),
        ({"torch": {**TORCH, "cuda": None, "gpus": 0}}, "torch", "problem", "a CUDA build"),
        ({"torch": {**TORCH, "cuda": "14.0", "gpus": 0}}, "torch", "problem", "built for CUDA 13"),
        ({"torch": {"error": "ImportError"}}, "torch", "problem", "reinstall"),
        ({"missing": {NVJPEG: ["libnvjpeg.so.12"]}}, "nvJPEG", "problem", "nvidia-nvjpeg-cu12"),
        ({"missing": {NPP: ["libnppc.so.12"]}}, "NPP", "note", "nvidia-npp-cu12"),
        ({"trials": {"cuda": "the process died"}}, "a batch on cuda", "problem", "reinstall"),
        (
            {"trials": {"cuda": "the process died"}, "workaround": next(iter(machine.WORKAROUNDS))},
            "a batch on cuda",
            "problem",
            "region_decoding=False",
        ),
    ],
)
def test_each_fault_gets_its_fix(change, name, status, fix):
    (found,) = (found for found in findings(replace(HEALTHY, **change)) if found.status != "ok")
    assert (found.name, found.status) == (name, status)
    assert fix in found.fix


def test_libraries_are_found_in_nvidias_wheels_and_on_the_system(tmp_path):
    write(tmp_path, {"npp/lib/libmadeup.so.1": ""})
    names = ("libmadeup.so.1", "libc.so.6", "libmadeup.so.2")
    assert [cuda_libraries._exists(name, tmp_path) for name in names] == [True, True, False]


def test_decoding_on_the_cpu_and_warnings_are_read_from_dalis_log():
    env = {**os.environ, "DALI_NVIMGCODEC_LOG_LEVEL": "3"}
    log = python("-m", "dali_pipes.tools.doctor.trial", "cpu", env=env).stderr
    log = "\n".join(line for line in log.splitlines() if "[INFO]" in line)
    assert machine.complaint(log) == "JPEGs fell back to the CPU's libjpeg_turbo_decoder"
    log = log.replace("libjpeg_turbo_decoder process", "nvjpeg_hw_decoder process")
    assert machine.complaint(log) is None
    warning = "\n\x1b[0;33m[WARNING] \x1b[0m[nvjpeg] why"
    assert machine.complaint(log + warning) == "the decoder complains: [WARNING] [nvjpeg] why"


def test_the_doctor_describes_this_machine():
    report = json.loads(python("-m", "dali_pipes", "doctor", "--json").stdout)
    checks = {check["name"]: check for check in report["checks"]}
    assert report["ok"]
    assert checks["torch"]["detail"].startswith(torch.__version__)
    assert checks["a batch on cpu"]["status"] == "ok"
    assert ("a batch on cuda" in checks) == torch.cuda.is_available()
    assert {"driver", "DALI", "nvJPEG", "NPP", "cuFFT"} <= set(checks)


def test_the_doctor_outlives_a_torch_that_crashes(tmp_path):
    write(tmp_path, {"torch.py": "import os; os.abort()"})
    result = python("-m", "dali_pipes", "doctor", cwd=tmp_path, check=False)
    assert result.returncode == 1
    assert "problem torch the process died (Aborted)" in " ".join(result.stdout.split())


def test_a_step_down_fails_the_trial(monkeypatch):
    rehearse(monkeypatch)
    assert trial.answer("cpu") == {}
    monkeypatch.setattr(kernel, "launcher", lambda device: 1 / 0)
    with pytest.warns(UserWarning) as caught:
        error = trial.answer("cpu")["error"]
    assert "from the GPU path 'kernel' to 'operators'. The cause: division by zero" in error
    assert machine.complaint(f"x.py:1: DaliPipesWarning: {caught[0].message}\nmore") == error


def test_wrong_pixels_fail_the_trial(monkeypatch):
    finished = pixels._finished
    monkeypatch.setattr(pixels, "_finished", lambda *args, **kw: finished(*args, **kw).roll(1, -1))
    assert "levels of 255 from Pillow's" in trial.answer("cpu")["error"]


def test_the_first_path_that_works_is_advised(monkeypatch):
    def ask(question, decoding="region", path="kernel"):
        if question == "torch":
            return TORCH
        return {"error": "the process died"} if question == "cuda" and path == "kernel" else {}

    monkeypatch.setattr(machine, "_ask", ask)
    fixes = {found.name: found.fix for found in findings(machine.examined())}
    assert "set DALI_PIPES_GPU_PATH=operators, with which" in fixes["a batch on cuda"]
