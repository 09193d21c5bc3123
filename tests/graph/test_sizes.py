"""An image that is not as planned gives an error that names it, and never a crash."""

import os
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from nvidia.dali import fn
from PIL import Image

import dali_pipes as dp
from dali_pipes import transforms as T
from tests import native
from tests.graph import misfits
from tests.helpers import REPO, encoded, epoch, loader, noise, python, tensors
from tests.rehearsal import rehearse

FLIP = misfits.FLIP
RECIPES = [[], [FLIP, misfits.NORMALIZE], [T.RandomResizedCrop(16), T.RandAugment()]]
CHANGES = {
    "smaller": lambda images: fn.resize(images, size=[5, 6]),
    "larger": lambda images: fn.resize(images, size=[300, 200]),
    "turned": lambda images: fn.transpose(images, perm=[1, 0, 2], transpose_layout=False),
    "gray": lambda images: images[:, :, :1],
    "four channels": lambda images: fn.cat(images, images[:, :, :1], axis=2),
    "two axes": lambda images: images[:, :, 0],
    "empty": lambda images: images[:0],
}


@dataclass(frozen=True)
class Keeps(T.Custom):
    def apply(self, images, inputs):
        return images


@dataclass(frozen=True)
class Changes(T.Custom):
    how: str

    def apply(self, images, inputs):
        return CHANGES[self.how](images)


def test_the_operators_stay_within_their_arrays_for_any_shape(tmp_path):
    """In a process of its own, since the fault would be a crash."""
    # numba's cache does not tell code with bounds checks from code without.
    checked = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    environment = {**os.environ, "PYTHONPATH": str(REPO), **checked}
    done = python("-m", "tests.graph.misfits", env=environment, timeout=400)
    finished = dict(line.split() for line in done.stdout.splitlines())
    assert finished.keys() == misfits.RECIPES.keys() and "0" not in finished.values()
    assert "IndexError" not in done.stderr


@pytest.mark.parametrize("how", CHANGES)
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_a_transform_that_changes_the_shape_is_named(jpegs, how, as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:
        rehearse(monkeypatch)
    branch = T.RandomApply([Changes(how)], 0.5)
    for recipe in ([Changes(how)], [Keeps(), branch, T.ColorJitter(0.2), T.Resize((9, 9))]):
        with pytest.raises(dp.OptionError, match=r"^Changes\.apply gave .* must keep"):
            epoch(jpegs, transforms=[T.Resize((20, 30)), *recipe])


def with_bytes(store, out, name, change):
    shutil.copytree(store.path, out)
    content = bytearray((out / name).read_bytes())
    change(content)
    (out / name).write_bytes(content)
    return out


@pytest.mark.parametrize("recipe", [*RECIPES, [T.Mosaic(64)]], ids=range(4))
@pytest.mark.parametrize("side", [-8, 8])
def test_a_damaged_header_names_its_sample(tmp_path, recipe, side):
    files = [encoded(noise(40 + row, 50)) for row in range(3)]
    store = dp.convert([(file, 0) for file in files], out=tmp_path / "store")

    def change(content):
        content[content.index(b"\xff\xc0\0\x11\x08\0\x29") + 6] += side

    damaged = with_bytes(store, tmp_path / "damaged", "shard-000000.tar", change)
    with pytest.raises(dp.StoreError, match=f"list#1 .* {41 + side}×50 pixels, .* as 41×50"):
        epoch(damaged, transforms=recipe, target="index")


def test_a_videos_frames_are_checked_too(videos, tmp_path):
    shutil.copytree(videos.path, tmp_path / "store")
    manifest = tmp_path / "store/manifest.json"
    manifest.write_text(manifest.read_text().replace("   48,\n", "   46,\n"))
    with pytest.raises(dp.StoreError, match=r"v\.mp4 .*(is listed as 46×64|cannot be decoded)"):
        epoch(tmp_path / "store", frames_per_clip=2)


@pytest.fixture(scope="module", params=["jpeg", "raw", "array", "scenes", "rasters"])
def form(request, stores):
    out, sizes = stores / f"sound-{request.param}", [(70, 80), (66, 90), (81, 67)]
    if request.param == "rasters":
        return native.rasters(out)
    if request.param == "scenes":
        return dp.convert(native.scenes(4), out=out)
    if request.param == "array":
        return dp.convert([(noise(20, 24, seed=seed), 0) for seed in range(3)], out=out)
    images = [Image.fromarray(noise(*size)) for size in sizes]
    return dp.convert([(image, 0) for image in images], out=out, encoding=request.param)


def test_damage_to_a_column_or_a_header_is_an_error_or_keeps_the_shapes(form, tmp_path):
    random, refused = np.random.default_rng(0), 0
    options = {"target_keys": "all"} if "objects" in form.fields else {}
    options["transforms"] = [T.RandomResizedCrop(16), FLIP]
    shapes = [one.shape[-2:] for one in tensors(epoch(form, **options)) if one.ndim > 3]
    names = [name for name in form.manifest.files if name.endswith((".npy", ".tar"))]
    for number, name in enumerate(names * (30 // len(names) + 1)):

        def change(content, name=name):
            start, length = (
                (512, 180) if name.endswith(".tar") else (60, min(len(content) - 60, 160))
            )
            content[start + random.integers(length)] ^= 1 << random.integers(8)

        try:
            batches = epoch(with_bytes(form, tmp_path / str(number), name, change), **options)
        except dp.StoreError:
            refused += 1
        else:
            assert [one.shape[-2:] for one in tensors(batches) if one.ndim > 3] == shapes
    assert refused


@pytest.mark.parametrize(
    "make",
    [
        lambda: T.Resize(2**31),
        lambda: T.Resize(500_000),
        lambda: T.Mosaic(2**31),
        lambda: T.Mosaic(100_000),
        lambda: T.Pad(2**19),
        lambda: T.RandomResizedCrop(10**30),
        lambda: T.RandomZoomOut(side_range=(1e6, 1e6), p=1),
        lambda: T.ElasticTransform(50, 3000),
    ],
)
def test_absurd_sizes_are_refused_before_any_batch(jpegs, make):
    with pytest.raises(dp.OptionError, match="pixels"):
        loader(jpegs, transforms=[make()], target="index")


def test_a_limit_that_no_image_reaches_is_fine(jpegs):
    ((images, _),) = epoch(jpegs, 1, indices=[0], transforms=[T.Resize(9, max_size=2**31)])
    assert min(torch.as_tensor(images[0]).shape[1:]) == 9
