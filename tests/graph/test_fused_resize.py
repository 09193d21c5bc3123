"""The CPU's one operator for resizing, flipping, normalizing and transposing."""

import os
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import dali_pipes as dp
from dali_pipes import transforms as T
from tests.helpers import REPO, epoch, loader, noise, python

FILTERS = {"bilinear": Image.BILINEAR, "bicubic": Image.BICUBIC, "lanczos": Image.LANCZOS}
MEAN, STD = np.array([0.1, 0.5, 0.9]), np.array([0.2, 0.3, 0.4])
SIDE = st.integers(1, 12) | st.integers(13, 150)


@pytest.fixture(scope="module", params=[1, 3])
def assorted(request, stores):
    """Noise that no filter overshoots, in shapes down to one pixel."""
    sizes = [(1, 1), (1, 70), (70, 1), (2, 3), (65, 67), (203, 90)]
    images = [noise(*size, request.param, seed) // 2 + 64 for seed, size in enumerate(sizes)]
    return images, dp.convert([(x, 0) for x in images], out=stores / f"assorted{request.param}")


@given(
    st.tuples(SIDE, SIDE) | st.integers(1, 9),
    st.sampled_from(list(FILTERS)),
    st.tuples(st.booleans(), st.booleans()),
    st.sampled_from([torch.uint8, torch.float32, torch.float16]),
    st.booleans(),
)
def test_every_pixel_is_within_a_level_of_pillows(assorted, size, name, flips, dtype, last):
    images, store = assorted
    channels = 3 if images[0].ndim == 3 else 1
    mean, std = (MEAN[:channels], STD[:channels]) if dtype != torch.uint8 else (0, 255)
    recipe = [
        T.Resize(size, name),
        T.RandomVerticalFlip(+flips[0]),
        T.RandomHorizontalFlip(+flips[1]),
    ]
    recipe += [T.Normalize(list(mean), list(std))] if dtype != torch.uint8 else []
    ((found, _),) = epoch(store, transforms=recipe, dtype=dtype, channels_last=last)
    for image, one in zip(images, found, strict=True):
        assert (one.dtype, (one.permute(1, 2, 0) if last else one).is_contiguous()) == (dtype, True)
        expected = np.atleast_3d(Image.fromarray(image).resize(one.shape[:0:-1], FILTERS[name]))
        levels = one.permute(1, 2, 0).numpy()
        levels = levels if dtype == torch.uint8 else (levels * std + mean) * 255
        gap = levels - np.flip(expected, np.flatnonzero(flips)).astype(float)
        assert np.abs(gap).max() < 1.25


def test_overshoot_is_clipped():
    edges = np.kron(noise(9, 9, 1) > 127, np.ones((8, 8))).astype(np.uint8) * 255
    ((images, _),) = epoch(dp.convert([(edges, 0)]), transforms=[T.Resize(100, "bicubic")])
    expected = np.asarray(Image.fromarray(edges).resize((100, 100), Image.BICUBIC))
    assert (images.min(), images.max()) == (0, 1)
    assert np.abs(images[0, 0].numpy() * 255 - expected).mean() < 1


def test_without_antialiasing_it_matches_torch(assorted):
    images, store = assorted
    ((found, _),) = epoch(store, transforms=[T.Resize((9, 14), antialias=False)])
    for image, one in zip(images, found, strict=True):
        planes = torch.from_numpy(np.atleast_3d(image)).permute(2, 0, 1)[None].float()
        expected = torch.nn.functional.interpolate(planes, (9, 14), mode="bilinear")[0]
        assert (one * 255 - expected).abs().max() < 0.51


def test_training_is_a_decoder_and_one_operator(jpegs):
    recipe = [T.RandomResizedCrop(24), T.RandomHorizontalFlip(), T.Normalize([0.5], [0.2])]
    operators = dp.explain(loader(jpegs, transforms=recipe)).operators
    assert [op["name"] for op in operators if op["name"] not in ("ExternalSource", "Reshape")] == [
        "decoders__ImageSlice",
        "NumbaFunction",
    ]


def test_the_gpus_graph_does_not_import_numba(jpegs):
    code = f"""
import sys, dali_pipes as dp
loader = dp.Loader({str(jpegs.path)!r}, transforms=[dp.transforms.Resize(9)], device="cpu")
for device in ("cuda", "cpu"):
    dp.explain(loader, device), print("numba" in sys.modules)"""
    assert python("-c", code).stdout.split() == ["False", "True"]


def test_a_read_only_install_caches_elsewhere_or_says_that_it_cannot(tmp_path):
    shutil.copytree(
        REPO / "dali_pipes", tmp_path / "dali_pipes", ignore=shutil.ignore_patterns("__pycache__")
    )
    (
        tmp_path / "dali_pipes/graph/backends/__pycache__"
    ).touch()  # which stops even root from writing there
    (tmp_path / "file").touch()
    code = "from dali_pipes.graph.backends.resize_kernel import *; print(callbacks()[0].cache_hits)"

    def run(home):
        env = {**os.environ, "XDG_CACHE_HOME": str(tmp_path / home), "NUMBA_CACHE_DIR": ""}
        result = python("-c", code, cwd=tmp_path, env=env)
        return int(result.stdout), "set NUMBA_CACHE_DIR" in result.stderr

    assert [run("home"), run("home"), run("file")] == [(0, False), (1, False), (0, True)]
