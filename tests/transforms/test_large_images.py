"""Random tiles, tiles of large images, and images beyond the usual limit."""

import numpy as np
import pytest
import torch
from PIL import Image

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.converters import limits
from dali_pipes.store import unpacked
from tests import painted
from tests.helpers import encoded, loader, noise, said, samples_of, tensors, write


@pytest.fixture(scope="module")
def bars(stores):
    return dp.convert(painted.upright(painted.bars(size=(120, 160))), out=stores / "tiled-bars")


def test_random_tiles_are_as_many_and_lie_elsewhere_in_each_epoch(bars):
    def corners(batches):
        return [tuple(matrix[:2, 2].tolist()) for _, matrices in batches for matrix in matrices]

    with loader(bars, transforms=T.Tiles(60, random=True), target="geometry") as tiles:
        first, second = corners(tiles), corners(tiles)
        state = tiles.state_dict()
    assert len(first) == len(second) == 8 * 2 * 3 and len({*first, *second}) > 80
    assert all(-100 <= x <= 0 and -60 <= y <= 0 for x, y in first)
    with pytest.raises(dp.OptionError, match="tiles is"):
        loader(bars, transforms=T.Tiles(60)).load_state_dict(state)


@pytest.mark.parametrize(
    ("recipe", "count"),
    [
        ([T.Resize(240), T.Tiles(80), T.Mosaic(160, fill=0)], 8 * 3 * 4),
        ([T.RandomResize(121, 160), T.Tiles(80, random=True), T.Mosaic(160, fill=0)], 8 * 2 * 3),
    ],
)
def test_a_resize_may_precede_tiles_and_a_mosaic_follow(bars, recipe, count):
    found = samples_of(
        bars, transforms=recipe, train=True, target_keys=["masks"], dtype=torch.uint8
    )
    assert len(found) == count
    for image, objects in found:
        painted.assert_alike(painted.labels_in(image), painted.labels_of(objects, (160, 160)))


def test_only_a_resize_may_precede_tiles(bars):
    for recipe in (
        [T.RandomHorizontalFlip(), T.Tiles(9, random=True)],
        [T.RandomResize(9, 20), T.Tiles(9)],
    ):
        with pytest.raises(dp.OptionError, match="cannot come before Tiles"):
            loader(bars, transforms=recipe)


def test_a_large_image_and_its_mask_are_decoded_once(cache, monkeypatch):
    pixels = noise(110, 100).repeat(10, 0).repeat(10, 1)
    ids = pixels[..., 0].astype(np.uint16) * 200
    store = dp.convert([(pixels, ids)])
    options = {"transforms": T.Tiles(300), "target": ("mask", "geometry"), "dtype": torch.uint8}
    decoded, decode = [], unpacked.stored_image
    monkeypatch.setattr(unpacked, "stored_image", lambda file: decoded.append(file) or decode(file))
    monkeypatch.setattr(unpacked, "_FREE_BYTES", 0)
    found = samples_of(store, **options)
    assert len(found) == 16
    for image, (mask, matrix) in found:
        left, top = (-matrix[:2, 2]).int().tolist()
        assert np.array_equal(image.permute(1, 2, 0), pixels[top : top + 300, left : left + 300])
        assert np.array_equal(mask, ids[top : top + 300, left : left + 300])
    assert len(samples_of(store, **options)) == 16 and len(decoded) == 2

    for path in cache.glob("tiles/*/*"):
        path.write_bytes(path.read_bytes()[:1000])
    monkeypatch.setattr(unpacked, "_FREE_BYTES", 1 << 60)
    again, warned = said(samples_of, store, **options)
    assert all(map(torch.equal, tensors(again), tensors(found)))
    assert "Each tile decodes its whole image" in warned


def test_the_limit_on_pixels_can_be_raised(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PIXELS", 1000)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    sizes = {"small": (9, 9), "large": (30, 40), "huge": (70, 80)}
    root = write(
        tmp_path / "files",
        {f"a/{name}.png": encoded(noise(*size), "PNG") for name, size in sizes.items()},
    )
    store, _ = said(dp.convert, "folder", root, tmp_path / "store")
    assert ["max_pixels=" in entry.reason for entry in store.skipped] == [True, True]
    store = dp.convert("folder", root, tmp_path / "store", max_pixels=5600, update=True)
    assert (len(store), dp.Dataset(store)[0][0].size) == (3, (80, 70))
    assert (limits.most_pixels(), Image.MAX_IMAGE_PIXELS) == (1000, 1000)
