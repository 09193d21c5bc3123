"""Instance masks under pasting, blending and policies, held to painted pixels."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.ops import box_iou, masks_to_boxes

import dali_pipes as dp
from dali_pipes import transforms as T
from tests import native, painted
from tests.helpers import epoch, loader, samples_of, tensors
from tests.painted import assert_alike, labels_in, labels_of
from tests.rehearsal import rehearse

OPTIONS = {"train": True, "dtype": torch.uint8, "target_keys": ["masks"]}
YOLO = [T.Mosaic(192, fill=0), T.RandomAffine(10, (0.1, 0.1), (0.7, 1.4)), T.CenterCrop(96)]
REFIT = T.SanitizeBoundingBoxes(from_masks=True)
PASTING = {
    "any sizes": [T.CopyPaste(1)],
    "lsj": [T.ScaleJitter((96, 96), (0.7, 1.5)), T.FixedSizeCrop(96), T.CopyPaste(0.7, 0.5)],
    "yolo": [*YOLO, T.CopyPaste(), T.RandomHorizontalFlip()],
    "then a mosaic": [T.CopyPaste(0.7), *YOLO],
    "twice": [T.LetterBox(96, fill=0), T.CopyPaste(1, 0.5), T.CopyPaste(1, 0.5)],
    "beside Python": [T.Resize((90, 90)), lambda image: image, T.CopyPaste(1)],
}


@pytest.fixture(scope="module")
def bars(stores):
    samples = painted.upright(painted.bars())
    return dp.convert(samples, out=stores / "bars", classes=painted.CLASSES)


def assert_boxes_fit(objects):
    assert objects["masks"].flatten(1).any(1).all()
    assert torch.equal(
        objects["boxes"], masks_to_boxes(objects["masks"]) + torch.tensor([0, 0, 1, 1])
    )


@pytest.mark.parametrize("name", PASTING)
@settings(max_examples=2)
@given(seed=st.integers(1, 1000))
def test_each_pixel_belongs_to_the_one_object_that_shows_there(bars, name, seed):
    found = samples_of(bars, transforms=[*PASTING[name], REFIT], seed=seed, **OPTIONS)
    for image, objects in found:
        assert objects["masks"].sum(0).max() <= 1
        assert_alike(labels_in(image), labels_of(objects, image.shape[1:]))
        assert_boxes_fit(objects)


def test_pasting_adds_objects_and_trims_boxes_without_being_asked_for_masks(bars):
    recipe = [T.Resize((96, 96)), T.CopyPaste(1)]
    with_masks = samples_of(bars, transforms=recipe, **OPTIONS)
    plain = samples_of(bars, transforms=recipe, train=True, dtype=torch.uint8)
    assert sum(len(objects["boxes"]) for _, objects in plain) > 1.4 * len(bars.per_object())
    for (image, objects), (same_image, fewer) in zip(with_masks, plain, strict=True):
        assert_boxes_fit(objects)
        assert torch.equal(image, same_image) and torch.equal(objects["boxes"], fewer["boxes"])
        assert "masks" not in fewer


def test_floats_and_class_masks_are_pasted_as_bytes_are(scenes):
    geometry, normalize, paste = T.Resize((40, 40)), T.Normalize([0.5], [0.5]), T.CopyPaste(1)
    before = samples_of(scenes, transforms=[geometry, paste, normalize], target_keys=["masks"])
    after = samples_of(scenes, transforms=[geometry, normalize, paste], target_keys=["masks"])
    for one, other in zip(tensors(before), tensors(after), strict=True):
        assert torch.allclose(one, other, atol=1e-5)
    for _, (objects, mask) in before:
        assert torch.equal(mask > 0, objects["masks"].any(0).bool())


@pytest.mark.parametrize("later", [[], [T.RandomRotation(30), T.RandomVerticalFlip()], YOLO])
def test_blended_objects_keep_their_own_overlapping_masks(bars, later):
    recipe = [T.Resize((96, 96)), T.RandomApply([T.MixUp(alpha=1e5)], 0.7), *later, REFIT]
    overlaps = 0
    for image, objects in samples_of(bars, transforms=recipe, **OPTIONS):
        assert_boxes_fit(objects)
        overlaps += int((objects["masks"].sum(0) > 1).sum())
        for channel in range(3):
            has_channel = torch.from_numpy(painted.COLOURS[objects["labels"].numpy(), channel] > 0)
            assert_alike(image[channel] > 60, objects["masks"][has_channel].any(0))
    assert overlaps


def test_boxes_fit_their_masks_where_boxes_alone_do_not(bars):
    def worst_iou(recipe):
        found = [one for _, one in samples_of(bars, transforms=recipe, **OPTIONS)]
        masks, boxes = (torch.cat([one[key] for one in found]) for key in ("masks", "boxes"))
        if not masks.flatten(1).any(1).all():
            return 0
        return box_iou(boxes, masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1])).diag().min()

    assert worst_iou(YOLO) < 0.75
    assert worst_iou([*YOLO, REFIT]) == worst_iou([REFIT, *YOLO]) == 1


@pytest.mark.parametrize(("from_masks", "share"), [(False, 0.5), (True, 0.25)])
def test_visibility_is_the_share_that_is_left(from_masks, share):
    """The crop keeps half of a triangle's box, with a quarter of its area."""
    mask = np.zeros((100, 100), np.uint8)
    mask[:80, :80] = np.tril(np.ones((80, 80)))
    store = dp.convert([(mask * 255, {"boxes": [[0, 0, 80, 80]], "labels": [1], "masks": [mask]})])
    for least, count in [(share - 0.03, 1), (share + 0.03, 0)]:
        sanitize = T.SanitizeBoundingBoxes(from_masks=from_masks, min_visibility=least)
        recipe = [T.Resize(200), T.Pad((0, 120, 0, 0)), T.CenterCrop((80, 200)), sanitize]
        ((_, objects),) = samples_of(store, transforms=recipe)
        assert len(objects["boxes"]) == count


def test_whole_objects_are_wholly_visible_at_any_angle(bars):
    sanitize = T.SanitizeBoundingBoxes(from_masks=True, min_visibility=1)
    recipe = [T.Resize(70), T.RandomRotation(180, expand=True), sanitize]
    assert sum(len(one["boxes"]) for _, one in samples_of(bars, transforms=recipe)) == 13


def test_masks_at_a_quarter_of_the_size(bars):
    options = {**OPTIONS, "target": ("objects", "mask")}
    whole = samples_of(bars, transforms=[*YOLO, REFIT], **options)
    small = samples_of(bars, transforms=[*YOLO, REFIT, T.DownscaleMasks(4)], **options)
    for (_, (objects, mask)), (_, (shrunk, shrunk_mask)) in zip(whole, small, strict=True):
        assert torch.equal(shrunk["masks"], objects["masks"][:, 2::4, 2::4])
        assert torch.equal(shrunk_mask, mask[2::4, 2::4])
        assert torch.equal(shrunk["boxes"], objects["boxes"])


def test_a_semantic_mask_from_instances(bars):
    for image, mask in samples_of(bars, transforms=[T.Pad(5)], target="mask", dtype=torch.uint8):
        assert torch.equal(mask[5:-5, 5:-5], labels_in(image)[5:-5, 5:-5])
        assert (mask[:5] == 255).all()
    assert torch.equal(dp.Dataset(bars, target="mask")[7][1], mask[5:-5, 5:-5])
    masks = np.zeros((3, 1, 4), np.uint8)
    masks[0, 0, :2] = masks[1, 0, 1:3] = masks[2, 0, 2] = 1
    objects = {"boxes": [[0, 0, 4, 1]] * 3, "labels": [1, 2, 2], "masks": masks}
    store = dp.convert([(masks[0], objects)])
    assert samples_of(store, target="mask")[0][1].tolist() == [[1, 255, 2, 0]]
    with pytest.raises(dp.OptionError, match="number the classes from 1"):
        loader(bars.with_objects(class_map=["red"]), target="mask")


def test_a_letterbox_fits_and_centres():
    objects = {"boxes": [[0, 0, 100, 49]], "labels": [1]}
    store = dp.convert([(np.full((49, 100, 3), 255, np.uint8), objects)])
    ((image, found),) = samples_of(store, transforms=T.LetterBox((60, 50)), dtype=torch.uint8)
    assert found["boxes"].tolist() == [[0, 18, 50, 42]]
    assert image[0, :, 7].tolist() == [114] * 18 + [255] * 24 + [114] * 18


POLICIES = [
    T.RandAugment(3, 15, interpolation=("nearest", "bilinear")),
    T.TrivialAugmentWide(),
    T.AutoAugment("svhn"),
]


@pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: type(policy).__name__)
def test_policies_move_targets_and_draw_what_they_do_without(bars, policy):
    options = {"transforms": [T.Resize((96, 96)), policy], "train": True, "repeats": 5}
    alone = samples_of(bars, target="index", **options)
    joint = samples_of(
        bars, target=("objects", "geometry", "index"), target_keys=["masks"], **options
    )
    moved = 0
    for (image, _), (same, (objects, matrix, row)) in zip(alone, joint, strict=True):
        assert (image - same).abs().mean() < 0.02
        moved += bool(matrix[0, 1] or matrix[1, 0] or matrix[:2, 2].any())
        ys, xs = np.indices((96, 96)) + 0.5
        x, y, _ = np.einsum("ij,jhw->ihw", matrix.inverse(), [xs, ys, np.ones_like(xs)])
        source = dp.Dataset(bars, target="mask")[int(row)][1].numpy()
        padded = np.pad(source, 300)[np.floor(y).astype(int) + 300, np.floor(x).astype(int) + 300]
        # Two warps in a row lose what the first has pushed out, and one matrix does not.
        has_mask = objects["masks"].any(0).bool()
        assert_alike(labels_of(objects, (96, 96)), torch.from_numpy(padded) * has_mask)
        assert has_mask.sum() > 0.4 * np.count_nonzero(padded) or not padded.any()
        tight = masks_to_boxes(objects["masks"][objects["masks"].flatten(1).bool().any(1)])
        if len(tight) == len(objects["boxes"]):
            assert ((tight - objects["boxes"]) * torch.tensor([1, 1, -1, -1]) > -2).all()
    assert moved > 3


def test_a_pair_of_images_can_share_its_colours(tmp_path):
    store, jitter = native.rasters(tmp_path / "store"), [T.ColorJitter(0.5, 0.5, 0.5, 0.2)]
    jitter.append(T.RandomApply([T.RandomInvert(1), T.Grayscale(3)]))
    options = {"target": ("twin", "flow"), "train": True}
    apart = samples_of(store, transforms=[T.CenterCrop(20), *jitter], **options)
    shared = samples_of(store, transforms=[T.CenterCrop(20), T.OnAllImages(jitter)], **options)
    for (image, (twin, flow)), (same, (same_twin, same_flow)) in zip(apart, shared, strict=True):
        assert not torch.allclose(image, twin, atol=0.02)
        assert torch.equal(image, same) and torch.equal(same, same_twin)
        assert torch.equal(flow, same_flow)


HEAVY = [*YOLO, T.CopyPaste(), T.RandomApply([T.MixUp()]), T.RandAugment(), REFIT]


def test_it_resumes_with_another_batch_size(bars):
    whole = samples_of(bars, transforms=HEAVY, **OPTIONS)
    with loader(bars, 3, transforms=HEAVY, **OPTIONS) as first:
        next(iter(first))
        state = first.state_dict()
    with loader(bars, 1, transforms=HEAVY, **OPTIONS) as second:
        second.load_state_dict(state)
        rest = [(images[0], objects[0]) for images, objects in second]
    assert all(map(torch.equal, tensors(rest), tensors(whole[3:]))) and len(rest) == 5


@pytest.mark.parametrize("name", ["any sizes", "yolo"])
def test_the_gpus_operators_paste_the_same(bars, name, monkeypatch):
    recipe = [*PASTING[name], REFIT]
    on_cpu = epoch(bars, transforms=recipe, **OPTIONS)
    rehearse(monkeypatch)
    for (images, objects), (same, others) in zip(
        on_cpu, epoch(bars, transforms=recipe, **OPTIONS), strict=True
    ):
        assert all(map(torch.equal, tensors(objects), tensors(others)))
        assert all((a.float() - b).abs().mean() < 1 for a, b in zip(images, same, strict=True))


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ([T.Resize((9, 9)), T.MixUp(), T.CopyPaste()], "after any CopyPaste"),
        ([T.RandomApply([REFIT])], "inside a random choice"),
        ([T.NormalizeKeyPoints()], "needs keypoints"),
        ([T.AugMix()], "cannot follow AugMix"),
        ([T.OnAllImages([abs])], "cannot repeat"),
    ],
)
def test_what_cannot_work_is_refused(bars, recipe, message):
    with pytest.raises(dp.OptionError, match=message):
        loader(bars, transforms=recipe, target_keys=["masks"])


def test_pasting_needs_masks(jpegs):
    with pytest.raises(dp.OptionError, match="CopyPaste needs instance masks"):
        loader(jpegs, transforms=T.CopyPaste())
