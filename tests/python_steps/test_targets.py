"""Masks, boxes and points stay on their pixels through Python steps."""

import albumentations as A
import numpy as np
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from PIL import ImageOps
from torchvision import transforms as v1
from torchvision.transforms import v2

import dali_pipes as dp
from dali_pipes import transforms as T
from tests import native
from tests.helpers import epoch, samples_of
from tests.rehearsal import rehearse

KEYS = {"target_keys": ["masks", "keypoints"]}
FLIP = T.RandomHorizontalFlip(flip_pairs="none")


def upside_down(image, target):
    objects, mask = target
    height = image.height
    boxes, points = objects["boxes"][:, [0, 3, 2, 1]], objects["keypoints"].clone()
    boxes[:, 1::2] = height - boxes[:, 1::2]
    points[..., 1] = torch.where(points[..., 2] > 0, height - 1 - points[..., 1], 0)
    moved = {"boxes": boxes, "keypoints": points, "masks": objects["masks"].flip(1)}
    return ImageOps.flip(image), (objects | moved, mask.flip(0))


def without_first(image, target):
    objects, mask = target
    return image, ({key: value[1:] for key, value in objects.items() if key != "image_id"}, mask)


class OwnCrop(v2.RandomCrop):
    """A subclass, so it runs as Python."""


WARP = A.Compose([A.Affine(scale=(0.8, 1.2), translate_percent=(-0.2, 0.2), p=1), A.VerticalFlip()])
RECIPES = {
    "image only": [T.RandomCrop(32), ImageOps.autocontrast, FLIP],
    "joint": [T.RandomCrop(36), T.Python(upside_down, joint=True), FLIP, T.RandomCrop(30)],
    "two arguments": [upside_down, T.Resize((50, 70))],
    "sometimes": [T.RandomApply([FLIP, upside_down, T.RandomCrop(30)]), T.PadToBatch()],
    "albumentations": [FLIP, WARP, T.RandomCrop(34)],
    "one of its transforms": [A.RandomCrop(30, 34)],
    "to the end": [A.Compose([A.Resize(64, 48), A.ToFloat(), ToTensorV2()])],
    "twice": [WARP, T.RandomCrop(36), upside_down],
    "mosaic after": [upside_down, T.Mosaic(80), ImageOps.autocontrast],
    "mosaic before": [T.Mosaic(80), A.VerticalFlip(p=1), FLIP],
}


def assert_fits(image, objects, mask):
    """The scenes are white rectangles on black, each with a point at its centre."""
    is_white = image[0] > 0.5
    is_known = mask != 255
    assert ((is_white != (mask > 0)) & is_known).float().mean() < 0.04
    assert ((is_white != objects["masks"].any(0)) & is_known).float().mean() < 0.04
    for box, plane in zip(objects["boxes"], objects["masks"], strict=True):
        if plane.any():
            ys, xs = plane.nonzero().T
            around = torch.tensor([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]).float()
            torch.testing.assert_close(box.float(), around, atol=2.1, rtol=0)
    for box, ((x, y, visible),) in zip(
        objects["boxes"], objects.get("keypoints", ()), strict=False
    ):
        assert not visible or (box[0] - 1 <= x <= box[2] + 1 and box[1] - 1 <= y <= box[3] + 1)


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize("name", RECIPES)
def test_targets_stay_on_their_pixels(scenes, name, as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:
        rehearse(monkeypatch)
    samples = samples_of(scenes, transforms=RECIPES[name], train=True, repeats=3, **KEYS)
    assert sum(len(objects["boxes"]) for _, (objects, _) in samples) > 12
    assert {objects["image_id"] for _, (objects, _) in samples} == set(range(50, 56))
    assert 1000 in torch.cat([mask.unique() for _, (_, mask) in samples])
    for image, (objects, mask) in samples:
        assert_fits(image, objects, mask)


def test_a_subclass_of_a_v2_transform_moves_the_targets(scenes):
    samples = samples_of(scenes, transforms=[OwnCrop(30)], target_keys=["masks"], repeats=3)
    for image, (objects, mask) in samples:
        assert image.shape[1:] == (30, 30)
        assert_fits(image, objects, mask)


def test_a_joint_step_equals_its_native_twin(scenes):
    options = {"box_format": "cxcywh", "normalize_boxes": True, **KEYS}
    expected = epoch(scenes, transforms=[T.RandomVerticalFlip(1, "none"), T.Pad(3)], **options)
    for step in (upside_down, A.VerticalFlip(p=1)):
        torch.testing.assert_close(epoch(scenes, transforms=[step, T.Pad(3)], **options), expected)


def test_a_joint_step_may_drop_objects_and_change_labels(scenes, tiny):
    samples = samples_of(scenes, transforms=[without_first, FLIP], **KEYS)
    assert [objects["labels"].tolist() for _, (objects, _) in samples[:4]] == [[], [], [2], [2, 3]]

    def relabelled(image, target):
        return image, (target[0] + 10, None)

    recipe = [relabelled, T.Pad(1)]
    _, (labels, sizes) = epoch(tiny, 4, transforms=recipe, target=("label", "size"))[0]
    assert (labels.tolist(), sizes[0].tolist()) == ([10, 11, 12, 13], [14, 12])


def test_albumentations_keeps_its_own_limits_on_boxes(scenes):
    boxes = A.BboxParams("coco", label_fields=["classes"], min_area=10**4)
    samples = samples_of(scenes, transforms=A.Compose([A.HorizontalFlip()], boxes), **KEYS)
    assert not any(len(objects["masks"]) for _, (objects, _) in samples)


def test_the_pixel_mask_tells_padding_from_both_sides_of_a_step(scenes):
    recipe = [T.Pad(2), A.Resize(88, 88, 0), T.Pad(4)]
    (_, (_, valid)), *_ = epoch(scenes, transforms=recipe, target=("objects", "pixel_mask"))
    assert not valid[:, :6].any() and valid[:, 12:-12, 12:-12].all()


def test_further_images_keep_their_geometry_around_a_step(tmp_path):
    store = native.rasters(tmp_path / "store")
    names = tuple(name for name in store.fields if name != "image")
    geometry = [T.RandomCrop(12), T.RandomVerticalFlip()]
    ((_, expected),) = epoch(store, transforms=geometry, target=names)
    for recipe in (
        [geometry[0], ImageOps.invert, geometry[1]],
        [*geometry, v1.functional.to_tensor],
    ):
        ((_, targets),) = epoch(store, transforms=recipe, target=names)
        torch.testing.assert_close(targets, expected, equal_nan=True)
    with pytest.raises(dp.OptionError, match="can move masks, boxes and points, but not"):
        epoch(store, transforms=[A.VerticalFlip()], target=names)


class OldFlip(v1.RandomHorizontalFlip):
    pass


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda image: image.resize((9, 9)), r"on list#0: .* into 9×9 pixels.*joint=True"),
        (lambda image: [np.array(image)] * 2, "into several images"),
        (OldFlip(), "would move the image but not 'objects'"),
        (lambda image, target: (image.resize((9, 9)), target), "has shape"),
        (lambda image, target: (image, target[0]), "in place of 2 targets"),
        (lambda image, target: (image, (target[0] | {"x": 1}, target[1])), "adds the key 'x'"),
    ],
)
def test_a_step_that_would_break_the_targets_is_an_error(scenes, step, message):
    with pytest.raises(dp.OptionError, match=message):
        epoch(scenes, transforms=[step])
