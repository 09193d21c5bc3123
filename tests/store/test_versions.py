"""Stores of every format version open, whole. Those in `tests/stores` are never written again."""

import numpy as np
import pytest
import torch

import dali_pipes as dp
from tests import native
from tests.clips import numbers
from tests.helpers import REPO, epoch, noise, pixels_of, samples_of

VERSIONS = [REPO / "tests/stores/v1"]


@pytest.fixture(params=VERSIONS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


def test_every_store_is_intact(folder):
    assert [dp.Store(path).verify() for path in folder.iterdir()] == [None] * 4


def test_an_array(folder):
    store = dp.Store(folder / "array")
    assert (store.classes, store.labels.tolist()) == (["a", "b"], [1, 0])
    assert (pixels_of(store) == [noise(4, 5, seed=seed) for seed in range(2)]).all()


def test_objects_and_masks(folder):
    found = samples_of(folder / "scenes", target_keys="all")
    for (image, (objects, mask)), (_, (given, ids)) in zip(found, native.scenes(4), strict=True):
        assert torch.equal(image[0] > 0, mask > 0)
        assert (mask.numpy() == ids).all()
        assert all((torch.as_tensor(objects[key]).numpy() == given[key]).all() for key in given)


@pytest.mark.parametrize("codec", ["jpeg", "vp9"])
def test_video(folder, codec):
    ((clips, (sound,)),) = epoch(
        folder / codec, frames_per_clip=4, target="audio", dtype=torch.uint8
    )
    assert (numbers(clips), sound.shape) == ([[0, 1, 2, 2]], (1, 2400))
    assert sound.mean() == pytest.approx(0.25, abs=0.01)


def test_the_sparse_table_of_format_3():
    store = dp.Store(REPO / "tests/stores/v3/crowd")
    store.verify()
    ((_, objects),) = samples_of(store, target_keys=["masks"])
    assert (objects["masks"].flatten(1).numpy() == np.eye(400)).all()


def test_a_store_of_format_3_that_is_in_place_and_has_been_updated():
    store = dp.Store(REPO / "tests/stores/v3/grown", root=REPO / "tests/stores/v3/grown-files")
    store.verify()
    assert (store.classes, store.labels.tolist()) == (["b", "a"], [1, 0, 0])
    assert (pixels_of(store) == [noise(4, 5, seed=seed) for seed in (2, 0, 1)]).all()
