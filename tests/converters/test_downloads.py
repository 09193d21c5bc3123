"""Downloads from many ranks, through faults."""

import hashlib
import io
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

import numpy as np
import pytest
import scipy.io

import dali_pipes as dp
from dali_pipes.converters.datasets import svhn
from dali_pipes.converters.discovery.downloads import Download
from tests.helpers import noise, write

NAME = "train_32x32.mat"


@pytest.fixture
def size(web, tmp_path, monkeypatch):
    images = np.stack([noise(32, 32, seed=seed) for seed in range(300)], -1)
    scipy.io.savemat(file := io.BytesIO(), {"X": images, "y": [1] * 300})
    path = write(tmp_path / "served", {NAME: file.getvalue()}) / NAME
    download = Download(web.at(path), f"md5:{hashlib.md5(file.getvalue()).hexdigest()}")
    monkeypatch.setitem(svhn.DOWNLOADS, "train", download)
    web.victim = NAME
    return path.stat().st_size


def converted(root, out=None):
    return dp.convert("svhn", root, out, download=True)


def test_of_several_ranks_one_downloads_a_file_that_colleagues_can_read(web, size, tmp_path):
    with ThreadPoolExecutor(4) as ranks:
        stores = ranks.map(converted, repeat(tmp_path / "new"), [tmp_path / n for n in "abcd"])
        assert list(map(len, stores)) == [300] * 4
    assert web.fetched(NAME) == size
    assert os.listdir(tmp_path / "new") == [NAME]
    assert (tmp_path / "new" / NAME).stat().st_mode == (tmp_path / "served" / NAME).stat().st_mode


def test_a_download_goes_on_where_it_broke_off_also_in_a_later_call(web, size, tmp_path):
    web.faults = iter(["cut", *[503] * 6])
    with pytest.raises(dp.SourceError, match=rf"{web.url}.*{NAME} failed 7 times"):
        converted(tmp_path / "new")
    web.faults, web.served = iter(["cut", 500]), []
    assert len(converted(tmp_path / "new")) == 300
    starts = [start for _, start, _ in web.served]
    assert size / 3 < starts[0] < starts[1] == starts[2]


@pytest.mark.parametrize("second", ["no ranges", "corrupt"])
def test_a_download_that_cannot_go_on_starts_over(web, size, tmp_path, second):
    web.faults = iter(["cut", second])
    assert len(converted(tmp_path / "new")) == 300
