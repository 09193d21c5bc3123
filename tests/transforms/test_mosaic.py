"""Mosaic, and MixUp with boxes, against the same pictures put together with Pillow."""

import numpy as np
import pytest
import torch
from PIL import Image

import dali_pipes as dp
from dali_pipes import transforms as T
from tests.helpers import epoch, loader, noise, samples_of
from tests.recipes import POSE

SIDE, COUNT = 32, 12
AFFINE = T.RandomAffine(20, (0.1, 0.1), (0.6, 1.5), 5, "bilinear", 114)
ALL = {"target": ("objects", "mask", "pixel_mask"), "target_keys": "all", "dtype": torch.uint8}


def picture(row):
    return np.asarray(
        Image.fromarray(noise(4, 4, seed=row)).resize((SIDE, SIDE - row), Image.BICUBIC)
    )


@pytest.fixture(scope="module")
def store(stores):
    """Each image is one object, whose label is its row. The object's mask is its upper half."""
    samples = []
    for row in range(COUNT):
        half = np.zeros((1, SIDE - row, SIDE), np.uint8)
        half[:, : (SIDE - row) // 2] = 1
        objects = {"boxes": [[0, 0, SIDE, SIDE - row]], "labels": [row], "masks": half}
        objects["keypoints"] = [[[SIDE / 2, 4, 2]]]
        samples.append((picture(row), (objects, np.full(half.shape[1:], row))))
    return dp.convert(samples, out=stores / "mosaic", encoding="raw")


def test_a_mosaic_is_four_images_around_a_point(store):
    found = samples_of(store, transforms=T.Mosaic(2 * SIDE), **ALL)
    for number, (image, (objects, mask, seen)) in enumerate(found):
        rows, (x, y) = objects["labels"].tolist(), objects["boxes"][0, 2:].int().tolist()
        assert rows[0] == number and SIDE / 2 <= min(x, y) <= max(x, y) <= 3 * SIDE / 2
        canvas, ids = Image.new("RGB", (64, 64), (114,) * 3), Image.new("L", (64, 64), 255)
        for place, row in enumerate(rows):
            left, top = x - SIDE * (1 - place % 2), y - (SIDE - row) * (1 - place // 2)
            box, half = (
                np.array([left, top, left + SIDE, top + SIDE - row]),
                Image.new("L", (64, 64)),
            )
            canvas.paste(Image.fromarray(picture(row)), (left, top))
            ids.paste(row, tuple(box))
            half.paste(1, (left, top, left + SIDE, top + (SIDE - row) // 2))
            assert objects["boxes"][place].tolist() == box.clip(0, 64).tolist()
            assert np.array_equal(objects["masks"][place], half)
            point = [left + SIDE / 2, top + 4, 2] if top + 4 >= 0 else [0, 0, 0]
            assert objects["keypoints"][place].tolist() == [point]
        assert np.array_equal(image.permute(1, 2, 0), canvas)
        assert np.array_equal(mask, ids) and torch.equal(seen, mask != 255)
    assert len({tuple(objects["labels"].tolist()[1:]) for _, (objects, *_) in found}) > 8


@pytest.mark.parametrize("after", [[AFFINE], [AFFINE, T.RandomCrop(30)]], ids=["warp", "crop"])
def test_decoding_only_what_is_seen_changes_nothing(scenes, after):
    options = {"target_keys": "all", "dtype": torch.uint8}
    apart = [T.Mosaic(90), T.ClampBoundingBoxes(), *after]
    fused, whole = (
        samples_of(scenes, transforms=t, **options) for t in ([apart[0], *after], apart)
    )
    for (image, (objects, mask)), (other, (expected, ids)) in zip(fused, whole, strict=True):
        assert (image.float() - other).abs().mean() < 0.5 and (mask != ids).float().mean() < 0.01
        torch.testing.assert_close({**objects, "masks": 0}, {**expected, "masks": 0})
        assert (
            objects["masks"].any(0).bool() != ((mask > 0) & (mask != 255))
        ).float().mean() < 0.01


def test_partners_follow_from_the_position_and_stay_within_the_epoch(store):
    options = {"train": True, "transforms": POSE, "target": "objects", "target_keys": "keypoints"}
    whole = samples_of(store, batch_size=12, **options)
    torch.testing.assert_close(
        samples_of(store, batch_size=5, rank=1, world_size=2, **options), whole[1::2]
    )
    with loader(store, 4, **options) as first, loader(store, 8, **options) as second:
        next(iter(first))
        second.load_state_dict(first.state_dict())
        torch.testing.assert_close(list(zip(*next(iter(second)), strict=True)), whole[4:])
    options["transforms"] = T.Mosaic(64)
    for chosen in (
        {"indices": [2, 5]},
        {"sampler": [2, 5]},
        {"batch_sampler": [[2], [5]], "batch_size": None},
    ):
        found = samples_of(store, repeats=3, **options, **chosen)
        assert {label for _, objects in found for label in objects["labels"].tolist()} == {2, 5}


def test_some_samples_get_a_mosaic_and_partners_get_their_own_draws(store):
    recipe = [
        T.RandomVerticalFlip(),
        T.RandomChoice([T.Mosaic(64, center=(0.5, 0.5)), T.Resize((64, 64))]),
    ]
    found = [objects for _, (objects, *_) in samples_of(store, transforms=recipe, **ALL)]
    assert {len(objects["labels"]) for objects in found} == {1, 4}
    flips = set()
    for objects in found:
        upper = [
            bool(mask[int(box[1]), int(box[0])])
            for mask, box in zip(objects["masks"], objects["boxes"], strict=True)
        ]
        flips.add(len(set(upper)))
        assert upper == (objects["keypoints"][:, 0, 1] < objects["boxes"][:, 1::2].mean(1)).tolist()
    assert flips == {1, 2}


@pytest.mark.parametrize("before", [[], [T.Normalize([0], [1])]], ids=["uint8", "float"])
def test_mixup_carries_the_boxes_of_both(store, before):
    recipe = [T.Resize((20, 20)), *before, T.MixUp(alpha=8)]
    ((plain, _),) = epoch(store, 12, transforms=recipe[:1], target="objects")
    with loader(store, 12, transforms=recipe, target="objects") as made:
        shares = set()
        for image, objects in zip(*next(iter(made)), strict=True):
            own, other = plain[objects["labels"]]
            share = ((image - other) * (own - other)).sum() / (own - other).square().sum().clamp(
                1e-9
            )
            assert (image - torch.lerp(other, own, share)).abs().max() < 1.01 / 255
            np.testing.assert_allclose(objects["boxes"], [[0, 0, 20, 20]] * 2, atol=1e-4)
            shares.add(round(float(share), 2))
        assert len(shares) > 6
        made.mixup_enabled = False
        torch.testing.assert_close(next(iter(made))[0], plain)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transforms": [T.Resize((9, 9)), T.MixUp()]}, "'mask' would describe only one"),
        ({"transforms": [T.Resize((9, 9)), T.CutMix()]}, "cannot follow CutMix"),
    ],
)
def test_what_cannot_be_joined_is_refused(store, tiny, options, message):
    with pytest.raises(dp.OptionError, match=message):
        loader(store, **options)
    with pytest.raises(dp.OptionError, match="'label' would describe only one"):
        loader(tiny, transforms=T.Mosaic(16))
