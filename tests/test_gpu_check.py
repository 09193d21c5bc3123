import json

import pytest

from dali_pipes.wrappers.ladder import step_down_warning
from dali_pipes.wrappers.runtime import kernel
from tests.gpu import check
from tests.helpers import write
from tests.kernel import check as kernel_check
from tests.kernel import oracle

SAMPLE = """
import os, pytest
def test_good(): assert os.environ["DALI_PIPES_TEST_DEVICE"] == "cpu"
def test_bad(): assert 1 == 2
def test_other(): pytest.skip("why")
"""


def test_each_outcome_is_reported(tmp_path):
    result = check.tests("cpu", 100, write(tmp_path, {"test_sample.py": SAMPLE}))
    assert result.pop("error").startswith("exit status 1")
    assert result == {
        "passed": 1,
        "skipped": {"test_other": "why"},
        "failed": {"test_bad": "assert 1 == 2"},
    }


def test_a_step_that_hangs_is_stopped():
    _, error = check.run(["timeit", "import time; time.sleep(999)"], 0.2)
    assert error.startswith("out of time")


def test_aims_are_judged_only_where_measured():
    contenders = {"dali-pipes": {"samples_per_second": 21_000}, "dataloader": {"ratio": 2.5}}
    races = {"imagenet-train": {"results": [{"contenders": contenders}]}, "cifar": {"error": "x"}}
    assert [(aim["measured"], aim["met"]) for aim in check.aims(races)] == [
        (21_000, True),
        (2.5, False),
    ]


def test_a_decoders_warning_fails_a_step():
    _, error = check.run(["timeit", "-n1", "-r1", "print('[WARNING] [nvjpeg] no')"], 60)
    assert error.startswith("the decoder complains: [WARNING] [nvjpeg] no")


def test_a_step_down_fails_a_step():
    warning = step_down_warning("kernel", "operators", "why")
    _, error = check.run(
        ["timeit", "-n1", "-r1", f"import warnings; warnings.warn({warning!r})"], 60
    )
    assert error.startswith("The loader steps down from the GPU path 'kernel'")


def test_the_kernels_check_passes_and_can_fail(monkeypatch, capsys):
    monkeypatch.setattr(kernel, "launcher", None)  # which the check replaces
    assert not kernel_check.main("cpu")
    assert json.loads(capsys.readouterr().out)["speed"]["RandAugment, batch 2"]["launches"] >= 1
    monkeypatch.setattr(oracle, "SHAPES", oracle.SHAPES[:1])
    monkeypatch.setattr(
        kernel, "run_programs", lambda *given: kernel.packed(*given).output.fill_(9)
    )
    assert kernel_check.main("cpu", "--untimed")


def test_a_run_cut_short_keeps_its_results(tmp_path, monkeypatch):
    def step(name, device, seconds):
        if name == "cifar":
            raise KeyboardInterrupt
        return {"error": "slow"} if name == "sweep" else {"passed": 3}

    monkeypatch.setattr(check, "answer", lambda *_: {"checks": []})
    monkeypatch.setattr(check, "step", step)
    with pytest.raises(KeyboardInterrupt):
        check.main(tmp_path / "out.json", "tests", "sweep", "cifar")
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["ok"], report["failed"], report["pending"]) == (False, ["sweep"], ["cifar"])
    assert (report["tests"], report["rehearsal"]) == ({"passed": 3}, True)
