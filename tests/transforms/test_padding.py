"""Targets after padding and flips, and what the loader says of recipes that it cannot run."""

import numpy as np
import pytest
import torch
from torchvision import tv_tensors

import dali_pipes as dp
from dali_pipes import transforms as T
from tests.helpers import loader, noise, said, samples_of, targets_of

FLIP = T.RandomHorizontalFlip(1)


@pytest.fixture(scope="module")
def corner(stores):
    """An image of 40×50, with one object near its top left corner."""
    masks = np.zeros((1, 40, 50), np.uint8)
    masks[0, 4:12, 5:15] = 1
    objects = {"boxes": [[5, 4, 15, 12]], "labels": [1], "masks": masks}
    objects["keypoints"] = np.array([[[6, 5, 2], [14, 5, 2]]], float)
    return dp.convert([(noise(40, 50), (objects, masks[0]))], out=stores / "corner")


@pytest.mark.parametrize(
    ("recipe", "box", "size"),
    [
        ([T.FixedSizeCrop(100)], [5, 4, 15, 12], [100, 100]),
        ([T.FixedSizeCrop(100), FLIP], [85, 4, 95, 12], [100, 100]),
        ([T.FixedSizeCrop(100), FLIP, T.PadToBatch(64)], [85, 4, 95, 12], [100, 100]),
        (
            [T.PadToBatch(100), T.SanitizeBoundingBoxes(), T.ColorJitter(1)],
            [5, 4, 15, 12],
            [40, 50],
        ),
        ([T.PadToBatch(100), T.RandomApply([FLIP], 1)], [85, 4, 95, 12], [100, 100]),
        ([T.PadToBatch(100), T.Resize((200, 200))], [10, 8, 30, 24], [200, 200]),
    ],
    ids=range(6),
)
def test_boxes_are_shares_of_the_image_without_its_margin(corner, recipe, box, size):
    options = {"target": ("objects", "size"), "normalize_boxes": True}
    ((objects, found),) = targets_of(corner, transforms=recipe, **options)
    assert found.tolist() == size
    assert (objects["boxes"][0] * found.flip(0).repeat(2)).tolist() == pytest.approx(box)


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "edge"])
def test_an_instance_stays_in_its_box_while_classes_follow_the_image(corner, mode):
    recipe = [T.Pad((-6, 0, 0, 0)), T.Pad(20, padding_mode=mode)]
    ((objects, classes),) = targets_of(corner, transforms=recipe, target_keys=["masks"])
    left, top, right, bottom = objects["boxes"][0].int().tolist()
    assert objects["masks"][0, top:bottom, left:right].sum() == objects["masks"].sum() == 72
    assert classes.sum() > 72


@pytest.mark.parametrize(
    "wrap",
    [tv_tensors.Mask, lambda planes: tv_tensors.Mask(planes[:3]), torch.Tensor.bool],
    ids=["four", "three", "plain"],
)
def test_a_plane_for_each_class_is_padded_like_a_mask(wrap):
    store = dp.convert([(noise(30, 30), wrap(torch.ones(4, 30, 30, dtype=torch.uint8)))])
    recipe = [T.RandomRotation((30, 30)), T.Pad(2), FLIP]
    for fill in (0, 255):
        ((_, planes),) = samples_of(store, transforms=recipe, ignore_index=fill)
        assert set(planes.unique().tolist()) == {1, fill}


def test_a_flip_of_keypoints_asks_for_their_pairs(corner):
    def told(flip, keys):
        return said(loader, corner, transforms=[flip], target_keys=keys)[1]

    assert "flip_pairs=" in told(FLIP, ["keypoints"])
    assert told(FLIP, ["masks"]) == ""
    for pairs in ("none", [1, 0]):
        assert told(T.RandomHorizontalFlip(flip_pairs=pairs), ["keypoints"]) == ""


def test_the_advice_of_a_refusal_works(tiny):
    from timm.data import Mixup

    mixup = Mixup(num_classes=4, mode="elem")
    with pytest.raises(dp.OptionError, match="batch_transform=lambda batch: mixup"):
        loader(tiny, transforms=[mixup])
    assert next(iter(loader(tiny, batch_transform=lambda batch: mixup(*batch))))[1].shape == (8, 4)
