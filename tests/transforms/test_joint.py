"""Targets follow the pixels."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import models, tv_tensors
from torchvision.transforms import v2

import dali_pipes as dp
from dali_pipes import transforms as T
from tests import native
from tests.helpers import epoch, loader, samples_of, targets_of
from tests.recipes import JOINT

ALL = {"target_keys": ["masks", "keypoints"]}

MOVES = st.sampled_from(
    [
        T.Resize(64),
        T.Resize((70, 50), "bicubic"),
        T.CenterCrop(44),
        T.RandomCrop(36, 4, pad_if_needed=True),
        T.RandomResizedCrop(56, (0.4, 1)),
        T.Pad([3, -2, 0, 5]),
        T.RandomHorizontalFlip(),
        T.RandomVerticalFlip(),
        T.Transpose(),
        T.RandomRotation(40, expand=True),
        T.RandomAffine(20, (0.2, 0.2), (0.8, 1.2), 8, "bilinear"),
        T.RandomZoomOut(side_range=(1, 1.5)),
        T.RandomShortestSize([50, 60], 80),
        T.ScaleJitter((60, 60), (0.9, 1.3)),
        T.PadToBatch(8),
        T.RandomResize(50, 70),
        T.FixedSizeCrop(48),
        T.RandomOrder([T.Transpose(), T.CenterCrop((44, 50))]),
        T.RandomApply([T.Transpose(), T.CenterCrop(40)]),
        T.RandomChoice([T.RandomHorizontalFlip(1), T.Resize(58), T.RandomRotation(15)]),
    ]
)


@settings(max_examples=80)
@given(st.lists(MOVES, min_size=1, max_size=4), st.integers(0, 99))
def test_boxes_bound_their_masks_and_masks_cover_their_pixels(scenes, recipe, seed):
    turned = "Rotation" in str(recipe) or "Affine" in str(recipe)
    for image, (objects, mask) in samples_of(scenes, transforms=recipe, seed=seed, **ALL):
        assert mask.shape == objects["masks"].shape[1:] == image.shape[1:]
        assert set(mask.unique().tolist()) <= {0, 7, 1000, 255}
        covered = (mask == 7) | (mask == 1000)
        assert ((image[0] > 0.5) != covered).float().mean() < 0.04
        assert (objects["masks"].any(0).bool() != covered).float().mean() < 0.01
        assert len({len(objects[key]) for key in ("boxes", "labels", "masks", "keypoints")}) == 1
        for box, own, ((x, y, seen),) in zip(
            objects["boxes"], objects["masks"], objects["keypoints"], strict=True
        ):
            assert (box[2:] > box[:2]).all()
            if own.any():
                ys, xs = own.nonzero().T
                tight = torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])
                slack = (tight - box) * torch.tensor([1, 1, -1, -1])
                assert slack.min() > -2
                assert turned or slack.max() < 2
            if seen:
                assert own[max(int(y) - 2, 0) : int(y) + 3, max(int(x) - 2, 0) : int(x) + 3].any()


@pytest.mark.parametrize(
    "chain",
    [
        [v2.Resize((96, 120)), v2.RandomHorizontalFlip(1), v2.CenterCrop((80, 60))],
        [v2.Pad([1, 2, 3, 4], {tv_tensors.Mask: 255, "others": 0}), v2.RandomVerticalFlip(1)],
        [v2.RandomRotation((25, 25)), v2.RandomAffine((5, 5), scale=(1.2, 1.2))],
        [
            v2.RandomShortestSize(70, 80),
            v2.ScaleJitter((60, 90), (0.5, 0.5)),
            v2.SanitizeBoundingBoxes(9),
        ],
    ],
    ids=range(4),
)
def test_coordinates_equal_torchvisions(scenes, chain):
    found = samples_of(scenes, transforms=v2.Compose(chain), **ALL)
    for (image, (objects, _)), (ours, (moved, _)) in zip(native.scenes(), found, strict=True):
        size = image.size[::-1]
        given = {
            "boxes": tv_tensors.BoundingBoxes(objects["boxes"], format="XYXY", canvas_size=size),
            "labels": torch.from_numpy(objects["labels"]),
            "points": tv_tensors.KeyPoints(objects["keypoints"][..., :2], canvas_size=size),
        }
        picture, theirs = v2.Compose(chain)(image, given)
        kept = (theirs["boxes"][:, 2:] > theirs["boxes"][:, :2]).all(1)
        assert ours.shape[1:] == picture.size[::-1]
        assert moved["labels"].tolist() == theirs["labels"][kept].tolist()
        np.testing.assert_allclose(moved["boxes"], theirs["boxes"][kept], atol=1e-3)
        seen = moved["keypoints"][..., 2] > 0
        np.testing.assert_allclose(
            moved["keypoints"][seen][:, :2], theirs["points"][moved["labels"] - 1][seen], atol=1e-3
        )


def test_a_crop_removes_whole_objects_and_masks_pad_with_the_ignore_value(scenes):
    before = targets_of(scenes, target="objects", **ALL)
    after = targets_of(scenes, target="objects", transforms=T.Pad([-26, 0, 0, 0]), **ALL)
    assert 0 < sum(len(one["labels"]) for one in after) < sum(len(one["labels"]) for one in before)
    for old, new in zip(before, after, strict=True):
        kept = old["boxes"][:, 2] > 26
        assert torch.equal(new["labels"], old["labels"][kept])
        assert torch.equal(new["masks"], old["masks"][kept, :, 26:])
    for options, ignored in [({}, 255), ({"ignore_index": 9}, 9)]:
        masks = targets_of(scenes, target="mask", transforms=T.Pad(2, 50), **options)
        assert {int(value) for mask in masks for value in mask[:2].unique()} == {ignored}


def test_short_side_moves_the_targets(scenes):
    small = dp.convert(native.scenes(), short_side=20)
    stored = targets_of(small, target_keys="all")
    resized = targets_of(scenes, transforms=T.Resize(20), target_keys="all")
    for (objects, mask), (expected, other) in zip(stored, resized, strict=True):
        torch.testing.assert_close({**objects, "masks": 0}, {**expected, "masks": 0})
        assert (mask != other).float().mean() < 0.03
        assert torch.equal(objects["masks"].any(0).bool(), mask > 0)


@pytest.mark.parametrize("name", JOINT)
def test_targets_do_not_depend_on_the_batch(scenes, name):
    one, other = (
        samples_of(scenes, batch_size=size, transforms=JOINT[name], **ALL) for size in (1, 6)
    )
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def test_a_ragged_batch_is_padded_to_one_size(scenes):
    ((images, (_, masks)),) = epoch(scenes, transforms=[T.PadToBatch(32), T.Normalize([0], [1])])
    assert (images.shape, masks.shape) == ((6, 3, 64, 64), (6, 64, 64))
    for padded, mask in zip(masks, targets_of(scenes, target="mask"), strict=True):
        assert torch.equal(padded[: len(mask), : mask.shape[1]], mask)
        assert (padded == 255).sum() == 64 * 64 - mask.numel()
    with pytest.raises(dp.DaliPipesError, match="PadToBatch cannot pad"):
        loader(scenes, transforms=T.PadToBatch(size=30))


def test_masks_that_are_not_asked_for_are_not_in_the_graph(scenes):
    def files(**options):
        _, inputs = loader(scenes, **options).compiled_recipe.pipeline.define(1, 1, None)
        return [name for name in inputs if name.endswith(":files")]

    assert (files(target="objects"), files(**ALL)) == ([], ["objects:files", "mask:files"])


def test_tv_tensors_and_target_transform(scenes):
    images, (objects, masks) = epoch(scenes, tv_tensors=True, **ALL)[0]
    assert [type(value) for value in (images[1], masks[1], objects[1]["masks"])] == [
        tv_tensors.Image,
        tv_tensors.Mask,
        tv_tensors.Mask,
    ]
    assert objects[1]["boxes"].canvas_size == images[1].shape[1:]
    counts = targets_of(scenes, target="objects", target_transform=lambda one: len(one["boxes"]))
    assert counts == [0, 1, 2, 3, 0, 1]
    torch.testing.assert_close(dp.Dataset(scenes, **ALL)[3][1], targets_of(scenes, **ALL)[3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transforms": T.AugMix()}, "cannot follow AugMix"),
        ({"transforms": T.Views([], [T.Resize(9)])}, "Resize must come before Views"),
        ({"transforms": T.RandomIoUCrop(), "target": "mask"}, "needs boxes"),
        ({"transforms": v2.Pad(1, {tv_tensors.Mask: 0})}, "ignore_index=0"),
        ({"target_keys": ["area"]}, "no key 'area'"),
    ],
)
def test_what_would_break_the_targets_is_refused(scenes, options, message):
    with pytest.raises(dp.DaliPipesError, match=message):
        loader(scenes, **options)


@pytest.mark.parametrize(
    "name", ["fasterrcnn_resnet50_fpn", "maskrcnn_resnet50_fpn", "deeplabv3_mobilenet_v3_large"]
)
def test_a_training_step(scenes, name):
    torch.manual_seed(0)
    if name.startswith("deeplab"):
        model = models.get_model(name, weights_backbone=None, num_classes=8)
        ((images, masks),) = epoch(
            scenes, target="mask", indices=[0, 2], transforms=T.RandomCrop(64, pad_if_needed=True)
        )
        loss = torch.nn.functional.cross_entropy(model(images)["out"], masks, ignore_index=255)
    else:
        sizes = {
            "min_size": 64,
            "max_size": 96,
            "box_batch_size_per_image": 8,
            "rpn_post_nms_top_n_train": 20,
        }
        model = models.get_model(name, weights_backbone=None, num_classes=4, **sizes)
        ((images, targets),) = epoch(
            scenes, target="objects", indices=[0, 3], transforms=JOINT["ssd"], **ALL
        )
        loss = sum(model(images, targets).values())
    weights = next(parameter for parameter in model.parameters() if parameter.requires_grad)
    before = weights.clone()
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    assert loss.isfinite()
    assert not torch.equal(weights, before)
