"""The annotated datasets against torchvision, by name and as objects."""

import gzip
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision import datasets
from torchvision.datasets import wrap_dataset_for_transforms_v2 as wrap

import dali_pipes as dp
from tests import native
from tests.helpers import targets_of, write


def same(ours, theirs):
    theirs = torch.as_tensor(np.array(theirs))
    torch.testing.assert_close(
        ours, theirs.reshape(ours.shape), check_dtype=False, rtol=0, atol=1e-3
    )


def both(name, root, dataset, **options):
    """The store by name and the store of the object, which must hold the same files."""
    stores = (
        dp.convert(name, root, on_error="raise", **options),
        dp.convert(dataset, on_error="raise"),
    )
    files = [{Path(name).name for name in store.filenames()} for store in stores]
    assert files[0] == files[1]
    assert len(stores[0]) == len(dataset)
    kept = [
        sorted(dp.Dataset(store, load_bytes=True, target="index")[i][0] for i in range(len(store)))
        for store in stores
    ]
    assert kept[0] == kept[1]
    return stores


def test_coco_objects_masks_and_cocoeval(data):
    annotations = data / "coco/annotations/instances_val2017.json"
    dataset = datasets.CocoDetection(data / "coco/val2017", annotations)
    oracle = [target for _, target in wrap(dataset, "all")]
    for store in both("coco", data / "coco", dataset, split="val"):
        assert store.classes[18] == "dog"
        found = targets_of(store, target_keys="all")
        assert sum(not len(ours["boxes"]) for ours in found) == 2
        for ours, theirs in zip(found, oracle, strict=True):
            assert (ours.keys(), ours["image_id"]) == (found[0].keys(), theirs["image_id"])
            assert ours["masks"].shape == (len(ours["boxes"]), *ours["original_size"])
            entries = dataset.coco.imgToAnns[ours["image_id"]]
            for key in ("boxes", "labels", "masks", "iscrowd") if entries else ():
                same(ours[key], theirs[key])
            for mask, area, entry in zip(ours["masks"], ours["area"], entries, strict=True):
                assert (mask.numpy() == dataset.coco.annToMask(entry)).all()
                assert area == pytest.approx(entry["area"])
            assert ours["id"].tolist() == [entry["id"] for entry in entries]
    source = annotations.stat().st_size + sum(
        p.stat().st_size for p in (data / "coco/val2017").iterdir()
    )
    assert sum(path.stat().st_size for path in store.path.iterdir()) < 1.2 * source

    results = [
        {
            "image_id": ours["image_id"],
            "category_id": label,
            "bbox": [x, y, r - x, b - y],
            "score": 1,
        }
        for ours in found
        for (x, y, r, b), label in zip(ours["boxes"].tolist(), ours["labels"].tolist(), strict=True)
    ]
    truth = COCO(annotations)
    truth.dataset.setdefault("info", {})
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    assert evaluation.stats[0] == pytest.approx(1)


def test_coco_captions(data):
    path = data / "coco/annotations/captions_val2017.json"
    dataset = datasets.CocoCaptions(data / "coco/val2017", path)
    for store in both("coco-captions", data / "coco/val2017", dataset, annotations=path):
        assert targets_of(store) == [captions for _, captions in dataset]


@pytest.mark.parametrize(("year", "split"), [("2007", "trainval"), ("2012", "train")])
def test_voc_detection(data, year, split):
    dataset = datasets.VOCDetection(data / "voc", year, split)
    for store in both("voc-detection", data / "voc", dataset, year=year, split=split):
        for row, ours in enumerate(targets_of(store, target_keys="all")):
            entries = dataset[row][1]["annotation"]["object"]
            corners = [
                [float(e["bndbox"][key]) for key in ("xmin", "ymin", "xmax", "ymax")]
                for e in entries
            ]
            same(ours["boxes"], corners)
            for flag in ("difficult", "truncated"):
                same(ours[flag], [int(entry.get(flag, 0)) for entry in entries])
            if not (ours["boxes"] % 1).any():  # the wrapper fails on fractions
                for key, theirs in wrap(dataset)[row][1].items():
                    same(ours[key], theirs)


def test_voc_segmentation(data):
    dataset = datasets.VOCSegmentation(data / "voc")
    for store in both("voc-segmentation", data / "voc/VOCdevkit/VOC2012", dataset):
        (mask,) = targets_of(store)
        assert (mask.dtype, mask.unique().tolist()) == (torch.int64, [0, 9, 12, 255])
        same(mask, wrap(dataset)[0][1])


def by_name(store, **options):
    return dict(zip(store.filenames(basename=True), targets_of(store, **options), strict=True))


def test_kitti(data):
    dataset = datasets.Kitti(data / "kitti")
    for store in both("kitti", data / "kitti", dataset):
        found = by_name(store, target_keys="all")
        for path, (_, theirs) in zip(dataset.images, wrap(dataset, "all"), strict=True):
            for key in theirs.keys() - {"type", "bbox"}:
                same(found[Path(path).name][key], theirs[key])


@pytest.mark.parametrize("split", ["train", "val"])
def test_widerface(data, split):
    dataset = datasets.WIDERFace(data / "widerface", split)
    # The dataset's readme ends its columns with invalid, occlusion, pose.
    by_name = {"occlusion": "invalid", "pose": "occlusion", "invalid": "pose"}
    stores = both("widerface", data / "widerface", dataset, split=split)
    for store, names in zip(stores, [by_name, {}], strict=True):
        for ours, (_, theirs) in zip(
            targets_of(store, target_keys="all"), wrap(dataset), strict=True
        ):
            kept = (theirs["bbox"][:, 2:] > theirs["bbox"][:, :2]).all(1)
            for key in theirs:
                same(ours[{"bbox": "boxes", **names}.get(key, key)], theirs[key][kept])


def test_cityscapes_with_its_16_bit_ids(data):
    dataset = datasets.Cityscapes(data / "cityscapes", target_type=["semantic", "instance"])
    classes, instances = (torch.from_numpy(np.array(image, np.int32)) for image in dataset[0][1])
    ids = instances.unique()
    for store in both(
        "cityscapes", data / "cityscapes", dataset, target_type=["semantic", "instance"]
    ):
        ((mask, objects),) = targets_of(store, target_keys="all")
        assert torch.equal(mask, classes)
        assert torch.equal(objects["masks"].bool(), instances == ids[:, None, None])
        assert objects["labels"].tolist() == [i // 1000 if i >= 1000 else i for i in ids.tolist()]
        assert objects["instance_id"].max() == 33001
    assert (dp.Dataset(store, backend="numpy", target="index")[0][0] == dataset[0][0]).all()
    (mask,) = targets_of(dp.convert("cityscapes", data / "cityscapes", train_ids=True))
    assert torch.equal(mask, torch.tensor([kind.train_id for kind in dataset.classes])[classes])
    assert store.classes == [kind.name for kind in dataset.classes[:-1]]


def test_cityscapes_coarse_colours_and_polygons(tmp_path):
    options = {
        "split": "train_extra",
        "mode": "coarse",
        "target_type": ["color", "polygon", "instance"],
    }
    dataset = datasets.Cityscapes(native.cityscapes_coarse(tmp_path), **options)
    for store in both("cityscapes", tmp_path, dataset, **options):
        ((colours, (polygon,), objects),) = targets_of(store)
        same(colours.permute(1, 2, 0), dataset[0][1][0].convert("RGB"))
        assert (polygon["label"], polygon["polygon"].tolist()) == (
            "road",
            [[0, 30], [64, 30], [64, 48]],
        )
        assert objects["boxes"].tolist() == [[0, 0, 64, 30], [0, 30, 64, 48], [8, 5, 30, 20]]
    made = dp.loaders("cityscapes", tmp_path, "train_extra", mode="coarse", device="cpu")
    assert next(iter(made["train_extra"]))[1].shape == (1, 48, 64)


def test_celeba(data, monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.CelebA, "_check_integrity", lambda self: True)
    kinds = ["attr", "identity", "landmarks"]
    dataset = datasets.CelebA(data / "celeba", "all", kinds)
    for store in both("celeba", data / "celeba", dataset, split="all", target_type=kinds):
        assert store.classes == dataset.attr_names[:40]
        for ours, (_, theirs) in zip(targets_of(store), dataset, strict=True):
            for one, other in zip(ours, theirs, strict=True):
                same(one, other)
    for refused in (
        lambda: targets_of(dp.convert("celeba", data / "celeba"), target="objects"),
        lambda: dp.convert("celeba", data / "celeba", target_type="bbox"),
        lambda: dp.convert(datasets.CelebA(data / "celeba", target_type="bbox")),
    ):
        with pytest.raises(dp.DaliPipesError, match="uncropped"):
            refused()
    root = shutil.copytree(
        data / "celeba/celeba", tmp_path / "celeba", copy_function=shutil.copyfile
    )
    root.chmod(0o755)
    (root / "img_align_celeba").rename(root / "img_celeba")
    uncropped = dp.convert("celeba", root, aligned=False, target_type="bbox")
    assert targets_of(uncropped)[0]["boxes"].tolist() == [[95, 71, 321, 384]]


@pytest.mark.parametrize("split", ["trainval", "test"])
def test_oxford_pets(data, split):
    kinds = ["category", "binary-category", "segmentation"]
    dataset = datasets.OxfordIIITPet(data / "oxford_pets", split, kinds)
    name = "train" if split == "trainval" else "val"
    for store in both("oxford-pets", data / "oxford_pets", dataset, split=name, target_types=kinds):
        assert store.classes[0] == "Abyssinian"
        for ours, (_, theirs) in zip(targets_of(store), wrap(dataset), strict=True):
            for one, other in zip(ours, theirs, strict=True):
                same(one, other)


def test_classification_sets(data, tmp_path):
    for name, root, dataset, split in [
        ("gtsrb", data / "gtsrb", datasets.GTSRB(data / "gtsrb", "train"), "train"),
        ("gtsrb", data / "gtsrb", datasets.GTSRB(data / "gtsrb", "test"), "val"),
        ("caltech101", data / "caltech101", datasets.Caltech101(data / "caltech101"), None),
        ("caltech256", tmp_path, datasets.Caltech256(native.caltech(tmp_path)), None),
    ]:
        for store in both(name, root, dataset, split=split):
            assert store.labels.tolist() == [label for _, label in dataset]
            assert (
                dp.Dataset(store, backend="numpy")[-1][0]
                == dataset[len(dataset) - 1][0].convert("RGB")
            ).all()


def test_caltech_outlines_are_in_image_coordinates(tmp_path):
    dataset = datasets.Caltech101(native.caltech(tmp_path), "annotation")
    for store in both("caltech101", tmp_path, dataset, target_type="annotation"):
        same(targets_of(store)[0], dataset[0][1].T + np.array([6, 4]))


@pytest.mark.parametrize("mode", ["segmentation", "boundaries"])
def test_sbd(tmp_path, mode):
    dataset = datasets.SBDataset(native.sbd(tmp_path), mode=mode)
    for store in both("sbd", tmp_path, dataset, mode=mode):
        same(targets_of(store)[0], np.array(dataset[0][1], np.uint8))


def test_an_mnist_object_is_one_gray_array(data, tmp_path):
    for path in (data / "mnist/MNIST/raw").iterdir():
        plain = gzip.decompress(path.read_bytes())
        write(tmp_path / "MNIST/raw", {path.stem: plain, path.stem.replace("t10k", "train"): plain})
    dataset = datasets.MNIST(tmp_path, transform=Image.Image.close)
    store = dp.convert(torch.utils.data.Subset(dataset, [9, 3]))
    assert (store.input_shape, store.labels.tolist()) == (
        (1, 28, 28),
        dataset.targets[[9, 3]].tolist(),
    )
    same(dataset.data[3], dp.Dataset(store)[1][0])
