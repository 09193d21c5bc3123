import av
import numpy as np
import pytest
import torch

import dali_pipes as dp
from benchmarks import accuracy
from dali_pipes.tools.bench import contender_process, rounds
from dali_pipes.tools.bench.contenders import CONTENDERS
from dali_pipes.tools.bench.race_setup import Race
from dali_pipes.tools.bench.workloads import LIMIT, MEAN, OPTIONAL, STD, WORKLOADS
from tests import clips
from tests.helpers import encoded, write

COLOURS = np.array([[200, 40, 90], [20, 160, 230]], np.uint8)


@pytest.fixture
def race(tmp_path):
    """69 samples of two plain pictures, whose colour tells their label."""
    files = {f"{i}/a.jpg": encoded(np.tile(rgb, (90, 120, 1))) for i, rgb in enumerate(COLOURS)}
    store = dp.convert("folder", write(tmp_path / "files", files))
    work, rows = WORKLOADS["imagenet-train"], np.arange(69) % 2
    return Race(work, tmp_path / "files", store, rows, torch.device("cpu"), 2, tmp_path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in CONTENDERS if name not in (LIMIT, "torchcodec")])
def test_every_contender_does_the_whole_work(race, name):
    if name in OPTIONAL:
        pytest.importorskip(name)
    threads = torch.get_num_threads()
    batches = [(x.clone(), y.clone()) for x, y in CONTENDERS[name](race)]
    torch.set_num_threads(threads)
    images, labels = map(torch.cat, zip(*batches, strict=True))
    assert (images.shape, images.dtype) == ((69, 3, 224, 224), torch.float32)
    assert labels.bincount().tolist() == [35, 34]
    levels = (images.mean((2, 3)).numpy() * STD + MEAN) * 255
    assert np.abs(levels - COLOURS[labels]).max() < 5


@pytest.mark.parametrize("name", ["dali-pipes", "dataloader", "torchcodec"])
def test_every_contender_gives_whole_clips(tmp_path, name):
    if name in OPTIONAL:
        pytest.importorskip(name)
    clips.write_video(tmp_path / "files/a/v.mp4", clips.numbered(30))
    with av.open(tmp_path / "files/a/v.mp4") as file:  # PyAV starts threads, which no worker has
        next(file.decode(video=0)).to_ndarray(format="rgb24")
    store = dp.convert("video-folder", tmp_path / "files", codec="source")
    work, rows = WORKLOADS["video-source"], np.zeros(3, int)
    race = Race(work, tmp_path / "files", store, rows, torch.device("cpu"), 1, tmp_path)
    ((batch, _),) = CONTENDERS[name](race)
    assert (batch.shape, batch.dtype) == ((3, 16, 3, 112, 112), torch.float32)
    assert (np.diff(clips.numbers(batch * 255)) == 1).all()


def test_real_digits_are_learnt_as_well_as_through_a_dataloader(data):
    files = sorted((data / "mnist/MNIST/raw").glob("t10k-*"))
    found = accuracy.accuracies(*files, epochs=1, seed=0)
    assert min(found.values()) > 0.9
    assert found["dali-pipes"] == pytest.approx(found["dataloader"], abs=0.02)


def test_decoding_alone_is_counted_too(race):
    assert contender_process.kind_of_batch(LIMIT, race) == "[]"


@pytest.mark.parametrize("delivered", [0, 68])
def test_a_contender_that_loses_samples_is_refused(race, monkeypatch, delivered):
    batches = [(torch.zeros(1, 3), torch.zeros(1))] * delivered
    monkeypatch.setitem(CONTENDERS, "lossy", lambda race: batches)
    for action in (
        contender_process.kind_of_batch,
        lambda *given: list(contender_process.epochs(*given, False)),
    ):
        with pytest.raises(dp.DaliPipesError, match=f"69 samples delivered {delivered}"):
            action("lossy", race)


def test_a_cold_run_never_reads_a_file_twice(race):
    with pytest.raises(dp.DaliPipesError, match="read every file"):
        list(contender_process.epochs("dali-pipes", race, True))


def test_a_broken_optional_contender_is_reported_and_the_race_goes_on(race, tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "site", {"spdl.py": "raise OSError('no ffmpeg')"}))
    job = {"workload": "imagenet-train", "root": str(race.root), "store": str(race.store.path)}
    job |= {"scratch": str(tmp_path), "device": "cpu", "cold": False, "seconds": 0.01, "step_ms": 1}
    results = rounds.race(job, ["dali-pipes", "spdl"], 1)
    assert results["spdl"] == {"error": "The contender spdl stopped; its error is printed above."}
    assert 0 < results["dali-pipes"]["wait_fraction"] < 1
