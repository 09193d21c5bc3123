"""Objects as data: reading, choosing and relabelling them, and a sample for each."""

import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

import dali_pipes as dp
from dali_pipes import transforms as T
from tests import native, painted
from tests.helpers import encoded, loader, said, samples_of, scenery, targets_of, write
from tests.painted import assert_alike, labels_in, labels_of
from tests.store.contents import contents

SAMPLES = painted.upright(painted.bars())
MASKS = {"target_keys": ["masks"], "dtype": torch.uint8}


@pytest.fixture(scope="module")
def bars(stores):
    return dp.convert(SAMPLES, out=stores / "object-bars", classes=painted.CLASSES)


def test_the_column_has_each_rows_objects(bars):
    for found, (_, objects) in zip(bars.column("objects"), SAMPLES, strict=True):
        assert found.keys() == {"boxes", "labels", "image_id"}
        assert found["boxes"] == pytest.approx(objects["boxes"], abs=1e-4)
        assert found["labels"].tolist() == objects["labels"].tolist()


def test_classes_are_kept_merged_and_renumbered_with_their_masks(bars, tmp_path):
    view = bars.with_objects(class_map={"blue": 0, "red": 2, "cyan": 2}, drop_empty=True)
    assert view.classes == ["blue", "1", "red"]
    new, wanted = np.array([-1, 2, -1, 0, -1, 2, -1]), []
    for _, objects in SAMPLES:
        labels = new[objects["labels"]]
        if (labels >= 0).any():
            wanted.append((labels[labels >= 0].tolist(), objects["masks"][labels >= 0].tolist()))
    found = targets_of(pickle.loads(pickle.dumps(view)), **MASKS)
    assert [(one["labels"].tolist(), one["masks"].tolist()) for one in found] == wanted
    assert contents(view.save(tmp_path / "saved")) == contents(view)
    for image, objects in samples_of(view, transforms=[T.Mosaic(128, fill=0)], **MASKS):
        assert_alike(labels_in(image) == 3, objects["masks"][objects["labels"] == 0].any(0))


def test_cocos_labels_become_contiguous(tmp_path):
    store = dp.convert("coco", native.coco(tmp_path, [{"category_id": 18}, {}]), split="val")
    view = store.with_objects(class_map="contiguous")
    assert (view.classes, targets_of(view)[0]["labels"].tolist()) == (["car", "dog"], [1, 0])


def test_flags_choose_objects_and_dicts_replace_them(bars, tiny):
    is_first = [np.arange(len(one["labels"])) == 0 for one in bars.column("objects")]
    for found, (_, given) in zip(
        targets_of(bars.with_objects(is_first), **MASKS), SAMPLES, strict=True
    ):
        assert np.array_equal(found["masks"], given["masks"][:1])

    guesses = [
        {
            "boxes": torch.tensor([[1.0, 2, 5, 9]] * (row % 2)),
            "labels": [7] * (row % 2),
            "scores": [0.5] * (row % 2),
        }
        for row in range(40)
    ]
    view = tiny.with_objects(guesses, drop_empty=True)
    found = targets_of(view, transforms=T.RandomHorizontalFlip(1), target_keys="all")
    assert (len(found), found[0]["boxes"].tolist(), found[0]["scores"].tolist()) == (
        20,
        [[5, 2, 9, 9]],
        [0.5],
    )
    same, warned = said(bars.with_objects, bars.column("objects"))
    assert "no masks" in warned
    assert all(
        torch.equal(a["boxes"], b["boxes"])
        for a, b in zip(targets_of(same), targets_of(bars), strict=True)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_map": {"pink": 1}}, "names 'pink'"),
        ({"class_map": {"red": -1}}, "whole labels from 0"),
        ({"objects": [{}]}, "has 1 values"),
        ({"objects": [[True]] * 8}, "a boolean for each of its 0 objects"),
        ({"objects": [{"boxes": [[0, 0, 1, 1]], "labels": [9]}] * 8}, "label 9"),
        ({"objects": [{"boxes": [[0, 0, 1, 1]], "labels": [1, 2]}] * 8}, "1 boxes but 2 labels"),
    ],
)
def test_bad_objects_are_refused(bars, options, message):
    with pytest.raises(dp.OptionError, match=message):
        said(bars.with_objects, **options)


def test_a_sample_for_each_object_is_pillows_crop(bars):
    view = bars.per_object(padding=2, aspect=0.75)
    assert view.labels.tolist() == [label for _, one in SAMPLES for label in one["labels"]]
    assert view.sizes[:, 1] / view.sizes[:, 0] == pytest.approx(0.75, abs=0.02)
    found = samples_of(view, target=("objects", "geometry"), **MASKS)
    items = dp.Dataset(view, target_keys=["masks"])
    for row, (image, (objects, matrix)) in enumerate(found):
        (left, top), (height, width) = (-matrix[:2, 2]).tolist(), view.sizes[row]
        whole = Image.fromarray(SAMPLES[int(view.filename(row).partition("#")[2])][0])
        crop = np.asarray(whole.crop((left, top, left + width, top + height)))
        assert np.array_equal(image.permute(1, 2, 0), crop) and np.array_equal(items[row][0], crop)
        assert torch.equal(objects["masks"][0] > 0, labels_in(image) == objects["labels"])
        assert all(torch.equal(objects[key], items[row][1][key]) for key in ("boxes", "masks"))
        centre = objects["boxes"].view(2, 2).mean(0).tolist()
        assert centre == pytest.approx([width / 2, height / 2], abs=0.51)


TURN = T.RandomAffine(80, (0.1, 0.1), (0.5, 1.5), interpolation="bilinear")


@pytest.mark.parametrize(
    "recipe",
    [
        [TURN, T.Resize((64, 48))],
        [T.Resize((64, 48)), T.RandomHorizontalFlip(), T.RandomApply([TURN], 0.8)],
        [T.RandomResizedCrop(56), T.RandomRotation(90), T.RandomVerticalFlip(), TURN],
    ],
)
def test_a_turned_crop_shows_the_surroundings(recipe, bars):
    photo = scenery(0)
    boxes = {"boxes": [[220, 150, 270, 220]] * 6, "labels": [1] * 6}
    view = dp.convert([(photo, boxes)]).per_object()
    options = {"transforms": recipe, "train": True, "dtype": torch.uint8, "target": "geometry"}
    window = dp.convert([(np.asarray(dp.Dataset(view)[0][0]), 0)] * 6)
    for (image, matrix), (black_corners, _) in zip(
        samples_of(view, **options), samples_of(window, **options), strict=True
    ):
        back = matrix.inverse()[:2].flatten().tolist()
        wanted = Image.fromarray(photo).transform(
            image.shape[:0:-1], Image.AFFINE, back, Image.BILINEAR
        )
        assert np.abs(image.permute(1, 2, 0).numpy() - np.asarray(wanted, int)).mean() < 3
        assert (image.float() - black_corners)[black_corners > 0].abs().median() < 4
    for image, objects in samples_of(bars.per_object(), transforms=recipe, train=True, **MASKS):
        for mask, label in zip(objects["masks"], objects["labels"], strict=True):
            assert_alike(labels_in(image) == label, mask > 0)


def test_what_a_view_of_single_objects_cannot_do(bars, tmp_path):
    view = bars.per_object()
    assert len(samples_of(dp.concat([view, view.select([0])]))) == 14
    for refused in (
        view.per_object,
        lambda: view.save(tmp_path / "s"),
        lambda: dp.concat([view, bars]),
    ):
        with pytest.raises(dp.OptionError, match=r"per_object|each object"):
            refused()


@pytest.mark.parametrize(
    "settings", ["flip_idx: [0, 2, 1]", "kpt_names: {0: [nose, l_eye, r_eye]}", "coco", ""]
)
def test_flips_take_the_datasets_own_order(tmp_path, settings):
    if settings == "coco":
        path = (
            native.coco(tmp_path, [{"keypoints": [8, 12, 2, 16, 12, 2, 32, 24, 2]}])
            / "annotations/instances_val2017.json"
        )
        path.write_text(
            path.read_text().replace('"car"', '"car", "keypoints": ["nose", "leftEye", "rightEye"]')
        )
    else:
        yaml = f"val: images\nnames: [face]\nkpt_shape: [3, 3]\n{settings}"
        line = "0 .5 .5 .9 .9 .125 .25 2 .25 .25 2 .5 .5 2"
        write(tmp_path, {"data.yaml": yaml, "images/a.jpg": native.PHOTO, "labels/a.txt": line})
    store = dp.convert("coco" if settings == "coco" else "yolo", tmp_path, split="val")
    recipe = [T.RandomHorizontalFlip(1, flip_pairs="auto"), T.NormalizeKeyPoints()]
    if not settings:
        with pytest.raises(dp.OptionError, match="has neither"):
            loader(store, transforms=recipe, target_keys=["keypoints"])
        return
    (objects,) = targets_of(store, transforms=recipe, target_keys=["keypoints"])
    wanted = [[55 / 64, 0.25, 2], [31 / 64, 0.5, 2], [47 / 64, 0.25, 2]]
    assert objects["keypoints"][0].numpy() == pytest.approx(np.array(wanted))


def test_panoptic_segments_in_the_form_that_mask2former_takes(tmp_path):
    ids = np.zeros((48, 64), np.int64)
    ids[:20], ids[10:30, 5:15], ids[40:, 60:] = 70_000, 300, 9
    segments = [
        {"id": 300, "category_id": 3},
        {"id": 70_000, "category_id": 200},
        {"id": 1, "category_id": 3},
    ]
    document = {
        "images": [{"id": 5, "file_name": "a.jpg", "height": 48, "width": 64}],
        "annotations": [{"image_id": 5, "file_name": "a.png", "segments_info": segments}],
        "categories": [
            {"id": 3, "name": "car", "isthing": 1},
            {"id": 200, "name": "sky", "isthing": 0},
        ],
    }
    png = encoded(np.dstack([ids % 256, ids // 256 % 256, ids // 65536]).astype(np.uint8), "PNG")
    write(
        tmp_path,
        {"annotations/panoptic_val2017.json": json.dumps(document), "val2017/a.jpg": native.PHOTO},
    )
    with pytest.raises(dp.SourceError, match="needs its PNGs"):
        dp.convert("coco-panoptic", tmp_path, split="val")
    write(tmp_path, {"annotations/panoptic_val2017/a.png": png})
    store, warned = said(dp.convert, "coco-panoptic", tmp_path, split="val")
    assert "no listed segment" in warned and "no pixel" in warned
    (objects,) = store.column("objects")
    assert (objects["boxes"].tolist(), objects["isthing"].tolist()) == (
        [[5, 10, 15, 30], [0, 0, 64, 20]],
        [1, 0],
    )
    output = {"pixel_values": "image", "mask_labels": "mask_labels", "class_labels": "class_labels"}
    with loader(store.with_objects(class_map="contiguous"), output=output) as batches:
        (batch,) = batches
    assert batch["class_labels"][0].tolist() == [0, 1]
    assert torch.equal(
        batch["mask_labels"][0], torch.tensor(np.stack([ids == 300, ids == 70_000])).float()
    )


def runs_of(mask, order):
    edges = np.flatnonzero(np.diff(np.pad(mask.ravel(order), 1))) + 1
    edges[1::2] -= edges[::2]
    return " ".join(map(str, edges))


@pytest.mark.parametrize(("order", "name"), [("F", "columns"), ("C", "rows")])
def test_run_lengths_in_a_table(tmp_path, order, name):
    rows = ["ImageId,ClassId,EncodedPixels,Note", "0.png,,,"]
    for row, (image, objects) in enumerate(SAMPLES):
        write(tmp_path, {f"train_images/{row}.png": encoded(image, "PNG")})
        pairs = zip(objects["masks"], objects["labels"], strict=True)
        rows += [f"{row}.png,{label},{runs_of(mask, order)},x" for mask, label in pairs]
    write(tmp_path, {"train.csv": "\r\n".join([*rows, "5.png,1,1 99999,x"])})
    store, warned = said(dp.convert, "csv", tmp_path, rle_column="EncodedPixels", rle_order=name)
    assert "the column 'Note'" in warned and "stripes" not in warned
    assert "train.csv, line 16, has runs outside" in store.skipped[0].reason
    for image, (objects, mask) in samples_of(store, target=("objects", "mask"), **MASKS):
        assert torch.equal(labels_of(objects, mask.shape), mask)
        assert torch.equal(labels_in(image), mask)
    other = "rows" if name == "columns" else "columns"
    assert "stripes" in said(dp.convert, "csv", tmp_path, rle_column=2, rle_order=other)[1]
