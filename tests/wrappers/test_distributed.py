import hashlib
import json
from pathlib import Path

import pytest

import dali_pipes as dp
from tests.helpers import REPO, epoch, loader, python, torchrun
from tests.recipes import RECIPES

SCRIPT = Path(__file__).parent / "scripts/ranks.py"
OPTIONS = {"transforms": RECIPES["train"], "target": "index"}


def test_a_killed_job_of_two_ranks_is_finished_exactly_by_three(jpegs, tmp_path):
    assert torchrun(2, SCRIPT, jpegs.path, tmp_path, 3, 2, check=False).returncode != 0
    assert json.loads((tmp_path / "state.json").read_text())["position"] == 12
    torchrun(3, SCRIPT, jpegs.path, tmp_path, 2, 0)

    with loader(jpegs, 5, train=True, **OPTIONS) as alone:
        expected = [
            f"{number} {row} {hashlib.md5(image.numpy()).hexdigest()}"
            for number in range(2)
            for batch in alone
            for image, row in zip(*batch, strict=True)
        ]
    logged = [line for log in tmp_path.glob("rank*.log") for line in log.read_text().splitlines()]
    assert sorted(logged) == sorted(expected)

    report = json.loads((tmp_path / "report2.json").read_text())
    for name, indices in {"all": None, "one": [5]}.items():
        ((images, rows),) = epoch(jpegs, 23, indices=indices, **OPTIONS)
        assert report[name] == pytest.approx(
            [len(rows), int(rows.sum()), float(images.double().sum())], 1e-12
        )


def test_the_imagenet_example_trains_stops_and_resumes(jpegs, tmp_path):
    val = dp.convert([dp.Dataset(jpegs)[0]], out=tmp_path / "val")  # fewer samples than ranks
    arguments = [REPO / "examples/train_imagenet.py", jpegs.path, val.path, "--epochs", 1]
    arguments += ["--model", "shufflenet_v2_x0_5", "--size", 32, "--batch-size", 4]
    arguments += ["--recipe", "timm"]
    assert "from sample 0" in python(*arguments, "--max-steps", 2, cwd=tmp_path).stdout
    resumed = torchrun(2, *arguments, cwd=tmp_path).stdout
    assert "epoch 0: from sample 8" in resumed
    assert "of 1 images" in resumed
