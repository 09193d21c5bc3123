"""Targets as models take them, and training steps with the reference recipes."""

import json
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from nvidia.dali import fn
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision import models, ops, tv_tensors
from torchvision.transforms import v2

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.tools import generated
from tests import native
from tests.helpers import epoch, loader, noise, python, said, samples_of, targets_of
from tests.native import PHOTO

FLIP, MEAN = v2.RandomHorizontalFlip(), (123.0, 117.0, 104.0)
#: Those of torchvision's references/detection, with an eighth of their sizes.
PRESETS = {
    "hflip": [FLIP],
    "lsj": [v2.ScaleJitter((128, 128)), T.FixedSizeCrop(128, MEAN), FLIP],
    "multiscale": [v2.RandomShortestSize(list(range(60, 101, 4)), 166), FLIP],
    "ssd": [
        v2.RandomPhotometricDistort(),
        v2.RandomZoomOut(defaultdict(lambda: MEAN, {tv_tensors.Mask: 0})),
        v2.RandomIoUCrop(),
        FLIP,
    ],
    "ssdlite": [v2.RandomIoUCrop(), FLIP],
}


def check_step(model, loss):
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    before = [weight.clone() for weight in weights]
    loss.backward()
    torch.optim.SGD(weights, 0.01).step()
    assert loss.isfinite() and not all(map(torch.equal, weights, before))


@pytest.mark.parametrize("name", PRESETS)
def test_a_detector_trains_with_each_preset(scenes, name):
    ending = [
        v2.ToImage(),
        v2.ToDtype(torch.float, scale=True),
        v2.ConvertBoundingBoxFormat("XYXY"),
    ]
    recipe = v2.Compose([*PRESETS[name], *ending, v2.SanitizeBoundingBoxes(), v2.ToPureTensor()])
    torch.manual_seed(0)
    options = {"min_size": 64, "max_size": 96, "box_batch_size_per_image": 8, "num_classes": 4}
    model = models.detection.fasterrcnn_mobilenet_v3_large_fpn(weights_backbone=None, **options)
    (batch,) = epoch(scenes, train=True, target="objects", indices=[0, 3], transforms=recipe)
    check_step(model, sum(model(*batch).values()))


def test_deeplab_trains_with_the_segmentation_preset(scenes):
    types = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
    recipe = [v2.RandomResize(32, 130), FLIP, T.FixedSizeCrop(60), v2.ToImage()]
    recipe += [v2.ToDtype(types, scale=True), v2.Normalize([0.5] * 3, [0.2] * 3), v2.ToPureTensor()]
    model = models.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None, num_classes=8)
    ((images, masks),) = epoch(scenes, train=True, target="mask", indices=[0, 2], transforms=recipe)
    check_step(
        model, torch.nn.functional.cross_entropy(model(images)["out"], masks, ignore_index=255)
    )


def test_detr_trains_on_the_batch_as_it_comes(scenes):
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    backbone = ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_indices=[2])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 5}
    model = DetrForObjectDetection(DetrConfig(backbone_config=backbone, num_labels=4, **sizes))
    (batch,) = epoch(
        scenes,
        transforms=[
            T.RandomShortestSize([48, 64]),
            FLIP,
            T.Normalize([0.5], [0.2]),
            T.PadToBatch(),
        ],
        output={"pixel_values": "image", "pixel_mask": "pixel_mask", "labels": "objects"},
        target_keys={"class_labels": "labels"},
        box_format="cxcywh",
        normalize_boxes=True,
    )
    check_step(model, model(**batch).loss)


def test_the_truth_mapped_back_scores_one(tmp_path):
    generated.coco(tmp_path, 5)
    path = tmp_path / "annotations/instances_val2017.json"
    document = json.loads(path.read_text())
    for entry in document["annotations"]:
        entry |= {"id": entry["id"] + 1, "iscrowd": 0, "area": entry["bbox"][2] * entry["bbox"][3]}
    path.write_text(json.dumps(document))
    store, results = dp.convert("coco", tmp_path, split="val", short_side=100, masks=False), []
    recipe = [T.RandomShortestSize([60, 90]), FLIP, T.RandomZoomOut(), T.PadToBatch(32)]
    options = {"target": ("objects", "size", "geometry"), "normalize_boxes": True}
    for objects, size, geometry in targets_of(store, transforms=recipe, **options):
        corners = objects["boxes"].view(-1, 2, 2) * size.flip(0)
        back = (corners - geometry[:2, 2]) @ geometry[:2, :2].inverse().T
        for box in torch.cat([back.amin(1), back.amax(1) - back.amin(1)], 1).tolist():
            results.append(
                {"image_id": objects["image_id"], "category_id": 1, "bbox": box, "score": 1}
            )
    truth = COCO(path)
    scoring = COCOeval(truth, truth.loadRes(results), "bbox")
    scoring.evaluate(), scoring.accumulate(), scoring.summarize()
    assert scoring.stats[0] == pytest.approx(1)


@pytest.mark.parametrize("form", ["xyxy", "xywh", "cxcywh"])
def test_box_formats_and_padding(scenes, form):
    options = {"target": "objects", "target_keys": "all", "transforms": T.Resize((20, 40))}
    plain = targets_of(scenes, **options)
    ((_, batch),), warned = said(
        epoch, scenes, box_format=form, normalize_boxes=True, max_objects=2, **options
    )
    assert batch["count"].tolist() == [0, 1, 2, 2, 0, 1] and "max_objects=2" in warned
    assert batch["masks"].shape == (6, 2, 20, 40) and batch["image_id"].tolist() == list(
        range(50, 56)
    )
    for row, (objects, count) in enumerate(zip(plain, batch["count"], strict=True)):
        boxes = ops.box_convert(objects["boxes"] / torch.tensor([40, 20, 40, 20]), "xyxy", form)
        torch.testing.assert_close(batch["boxes"][row, :count], boxes[:2])
        assert batch["labels"][row].tolist() == [*objects["labels"].tolist(), -1, -1][:2]
    with pytest.raises(dp.OptionError, match="need the target 'objects'"):
        loader(scenes, target="mask", box_format=form)


def test_crowds_can_be_left_out(tmp_path):
    store = dp.convert(
        "coco", native.coco(tmp_path, [{"iscrowd": 1}, {"category_id": 18}]), split="val"
    )
    assert [targets_of(store, keep_crowd=keep)[0]["labels"].tolist() for keep in (True, False)] == [
        [3, 18],
        [18],
    ]


def test_batches_grouped_by_aspect_ratio(photos):
    buckets = dp.AspectBuckets(photos, [(3, 4), (4, 3)], 3)
    for _, sizes in epoch(photos, None, batch_sampler=buckets, target="size"):
        assert len(set((sizes[:, 0] > sizes[:, 1]).tolist())) == 1


@pytest.mark.parametrize(
    "pairs",
    [
        "coco",
        [(n, n + 1) for n in range(1, 17, 2)],
        [0, *np.arange(1, 17).reshape(8, 2)[:, ::-1].ravel()],
    ],
    ids=range(3),
)
def test_flips_swap_left_and_right_and_the_count_stays_true(tmp_path, pairs):
    points = np.zeros((17, 3), int)
    points[[0, 1, 2, 16]] = (30, 5, 2), (33, 4, 2), (27, 4, 1), (3, 40, 2)
    entry = {"keypoints": points.ravel().tolist(), "num_keypoints": 4}
    store = dp.convert("coco", native.coco(tmp_path, [entry]), split="val")
    (flipped,) = targets_of(store, transforms=T.RandomHorizontalFlip(1, pairs), target_keys="all")
    points[[0, 1, 2, 15, 16]] = (33, 5, 2), (36, 4, 1), (30, 4, 2), (60, 40, 2), (0, 0, 0)
    assert flipped["keypoints"].tolist() == [points.tolist()] and flipped["num_keypoints"] == 4
    (cropped,) = targets_of(store, transforms=T.Pad([-9, 0, 0, 0]), target_keys="num_keypoints")
    assert cropped["num_keypoints"] == 3


def test_flip_pairs_that_do_not_fit(scenes):
    with pytest.raises(dp.OptionError, match="17 keypoints, but the store has 1"):
        loader(scenes, transforms=T.RandomHorizontalFlip(flip_pairs="coco"))
    for pairs in ([(0, 1), (1, 2)], [1, 2, 0], "body", [(0, -1)], []):
        with pytest.raises(dp.OptionError, match="flip_pairs"):
            T.RandomHorizontalFlip(flip_pairs=pairs)


def test_every_spatial_value_moves_whatever_its_key():
    def boxes(*rows):
        return tv_tensors.BoundingBoxes(np.float32(rows), format="XYXY", canvas_size=(48, 64))

    def points(*shape):
        return tv_tensors.KeyPoints(
            noise(*shape, 2) % 40.0, canvas_size=(48, 64), dtype=torch.float32
        )

    masks = [tv_tensors.Mask(noise(48, 64, 2, seed).transpose(2, 0, 1) % 2) for seed in range(2)]
    own = {
        "visible": boxes([2, 3, 8, 8], [9, 9, 20, 20]),
        "joints": points(2, 3),
        "masks": masks[0],
        "amodal": masks[1],
    }
    others = {
        "ignore": boxes([5, 6, 30, 20]),
        "semantic": tv_tensors.Mask(noise(48, 64, 1) % 5),
        "horizon": points(5, 1).view(5, 2),
    }
    others["horizon"] = tv_tensors.KeyPoints(others["horizon"], canvas_size=(48, 64))
    target = {
        "bbox": boxes([1, 2, 9, 9], [9, 9, 30, 30]),
        "labels": torch.tensor([1, 2]),
        **own,
        **others,
    }
    store, recipe = (
        dp.convert([(PHOTO, target)]),
        v2.Compose(
            [v2.Pad([3, 1, 0, 2], {tv_tensors.Mask: 0, "others": 0}), v2.RandomHorizontalFlip(1)]
        ),
    )
    ((objects, *rest),) = targets_of(
        store, transforms=recipe, target=("objects", *others), target_keys="all", ignore_index=0
    )
    found, expected = (
        {**objects, "bbox": objects["boxes"], **dict(zip(others, rest, strict=True))},
        recipe(dp.Dataset(store)[0][0], target)[1],
    )
    assert store.manifest.version == 2
    for key, value in expected.items():
        assert np.array_equal(found[key], value), key


@dataclass(frozen=True)
class Mirror(T.Custom):
    def draw(self, random, sizes):
        return {"flip": random.integers(0, 2)}

    def apply(self, images, inputs):
        return fn.flip(images, horizontal=inputs["flip"])


class StatedMirror(Mirror):
    def geometry(self, params, sizes):
        matrices = np.tile(np.eye(3), (len(sizes), 1, 1))
        matrices[:, 0, 0], matrices[:, 0, 2] = 1 - 2 * params["flip"], params["flip"] * sizes[:, 1]
        return matrices


def check_fits(image, objects, mask):
    assert torch.equal(torch.as_tensor(image) > 0, torch.as_tensor(mask) > 0)
    np.testing.assert_allclose(
        objects["boxes"],
        ops.masks_to_boxes(objects["masks"]) + torch.tensor([0, 0, 1, 1]),
        atol=1e-3,
    )


def test_a_custom_transform_states_its_geometry(scenes, stores):
    with pytest.raises(dp.OptionError, match=r"Mirror uses DALI's Flip.*geometry\(params, sizes\)"):
        loader(scenes, transforms=Mirror())
    found = samples_of(scenes, transforms=StatedMirror(), target_keys="masks", indices=[3] * 8)
    assert len({str(objects["boxes"]) for _, (objects, _) in found}) == 2
    for image, targets in found:
        check_fits(image[0], *targets)
    for image, twin in samples_of(
        native.rasters(stores / "rasters"), transforms=StatedMirror(), target="twin"
    ):
        assert torch.equal(image, twin)


def test_a_dataset_with_joint_transforms(scenes):
    assert "transforms=" in said(dp.Dataset, scenes, FLIP)[1]
    joint = v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(1), v2.Pad(3)])
    image, targets = dp.Dataset(scenes, transforms=joint, tv_tensors=True, target_keys="masks")[3]
    check_fits(image[0], *targets)
    assert image.shape[1] == scenes.sizes[3, 0] + 6


def test_a_dataset_with_albumentations(scenes):
    import albumentations as A

    augment = A.Compose(
        [A.HorizontalFlip(p=1), A.Transpose(p=1)], A.BboxParams("pascal_voc", ["labels"])
    )

    def transforms(image, target):
        objects, mask = target
        out = augment(
            image=image,
            mask=mask.numpy().astype(np.int32),
            bboxes=objects["boxes"].numpy(),
            labels=objects["labels"].numpy(),
        )
        return out["image"], (out["bboxes"], out["mask"])

    image, (boxes, mask) = dp.Dataset(scenes, backend="numpy", transforms=transforms)[1]
    recipe = [T.RandomHorizontalFlip(1), T.Transpose()]
    ((expected, (objects, ids)),) = samples_of(
        scenes, indices=[1], transforms=recipe, dtype=torch.uint8
    )
    assert np.array_equal(image, expected.permute(1, 2, 0)) and np.array_equal(mask, ids)
    np.testing.assert_allclose(boxes, objects["boxes"], atol=1e-3)


def test_info_counts_samples_boxes_and_pixels_by_class(scenes):
    tables = json.loads(python("-m", "dali_pipes", "info", scenes.path, "--json").stdout)[
        "by_class"
    ]
    assert [(row["label"], row["samples"], row["boxes"]) for row in tables["objects"]] == [
        (1, 4, 4),
        (2, 2, 2),
        (3, 1, 1),
    ]
    masks = [mask for _, (_, mask) in native.scenes()]
    assert [(row["label"], row["samples"], row["pixels"]) for row in tables["mask"]] == [
        (n, sum(n in mask for mask in masks), sum((mask == n).sum() for mask in masks))
        for n in (0, 7, 1000)
    ]
