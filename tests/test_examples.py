"""The scripts in `examples` run, small. The one for ImageNet is run by `test_distributed.py`."""

import re
import runpy

import numpy as np
import pytest
import torch

import dali_pipes as dp
from tests import clips, native
from tests.helpers import REPO, idx_of, tar_of, write


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        torch.manual_seed(0)
        runpy.run_path(f"{REPO}/examples/{name}", run_name="__main__")
        return capsys.readouterr().out

    return run


def test_emnist_is_balanced_and_learnt(run, tmp_path):
    labels = np.repeat([0, 10, 36], [120, 30, 30])
    images = np.zeros((len(labels), 28, 28))
    images[labels == 10, 10:18], images[labels == 36, :, 10:18] = 255, 255
    for split in ("train", "test"):
        write(tmp_path, {f"emnist-byclass-{split}-images-idx3-ubyte": idx_of(images)})
        write(tmp_path, {f"emnist-byclass-{split}-labels-idx1-ubyte": idx_of(labels)})
    printed = run("train_emnist.py", tmp_path, "--epochs", 4, "--batch-size", 16)
    assert "training on 120 of 180 images" in printed
    assert "epoch 3: accuracy 100.0%, mean of the classes 100.0%" in printed


def test_a_detector_trains_on_a_yolo_export(run, tmp_path):
    files = {"data.yaml": "train: ../train/images\nval: ../valid/images\nnames: [cap, helmet]"}
    for name in ("train/{}/a", "train/{}/b", "valid/{}/c"):
        files[name.format("images") + ".jpg"] = native.PHOTO
        files[name.format("labels") + ".txt"] = "0 .3 .3 .4 .4\n1 .6 .6 .5 .5"
    printed = run("train_detector.py", write(tmp_path, files), "--size", 64, "--epochs", 1)
    assert re.search(r"loss \d+\.\d+, found \d of 2 objects", printed)


def test_a_segmenter_trains_on_yolos_polygons(run, tmp_path):
    files = {"data.yaml": "train: train/images\nval: valid/images\nnames: [crack]"}
    for name in ("train/{}/a", "train/{}/b", "valid/{}/c"):
        files[name.format("images") + ".jpg"] = native.PHOTO
        files[name.format("labels") + ".txt"] = "0 .1 .1 .9 .2 .5 .9"
    arguments = [write(tmp_path, files) / "data.yaml", "--size", 64, "--plain-epochs", 1]
    printed = run("train_segmenter.py", *arguments, "--epochs", 2)
    assert re.search(r"epoch 1: loss \d+\.\d+, found \d of 1 objects", printed)


def test_clip_trains_from_a_streamed_store(run, tmp_path, web):
    members = {}
    for number in range(4):
        members |= {f"{number}.jpg": native.PHOTO, f"{number}.txt": f"café {number}".encode()}
    store = dp.convert("webdataset", write(tmp_path / "shards", {"0.tar": tar_of(members)}))
    printed = run("train_clip.py", web.at(store.path), "--size", 32, "--batch-size", 2)
    assert re.search(r"step 0: loss \d+\.\d+", printed)
    assert any(name.endswith(".tar") for name, _, _ in web.served)


def test_a_video_model_trains_and_scores_whole_videos(run, tmp_path):
    for number in range(10):
        clips.write_video(tmp_path / f"{number % 2}/{number}.mp4", clips.numbered(6))
    printed = run("train_video.py", tmp_path, "--size", 16, "--frames", 2, "--epochs", 1)
    assert re.search(r"epoch 0: [\d.]+% of 2 videos", printed)
