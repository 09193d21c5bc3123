"""Unusual and broken annotations, subclasses, and users' own converters."""

import hashlib
import inspect
import io
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis.extra import numpy as arrays
from pycocotools import mask as rle
from torch.utils.data import ConcatDataset, Subset
from torchvision import datasets
from torchvision.transforms import v2

import dali_pipes as dp
from dali_pipes.converters import catalog, registry
from dali_pipes.converters.datasets import caltech, gtsrb, pets, voc
from dali_pipes.converters.discovery.downloads import Download
from dali_pipes.fields.regions import Regions
from tests import native
from tests.helpers import encoded, epoch, jpeg_files, noise, tar_of, targets_of, write
from tests.native import HEIGHT, PHOTO, WIDTH, rectangle, voc_object


@given(arrays.arrays(bool, arrays.array_shapes(min_dims=3, max_dims=3, max_side=9)))
def test_regions_give_back_their_masks(masks):
    ids, table = Regions.of_masks(masks, masks.shape[1:])
    assert (table[:, ids] == masks).all()
    assert not table[:, 0].any()


def test_coco_shapes_of_all_kinds_stay_aligned(tmp_path):
    pixels = noise(HEIGHT, WIDTH, 1) > 128
    packed = rle.encode(np.asfortranarray(pixels))
    entries = [
        {"segmentation": []},
        {"segmentation": [[1, 1, 5, 5]], "keypoints": [3, 4, 2, 0, 0, 0]},
        {"segmentation": rectangle(0, 0, 9, 9), "bbox": [5, 5, 0, 3]},
        {"segmentation": {"size": [HEIGHT, WIDTH], "counts": packed["counts"].decode()}},
        {
            "segmentation": {
                "size": [HEIGHT, WIDTH],
                "counts": [HEIGHT, 2, HEIGHT * (WIDTH - 1) - 2],
            }
        },
    ]
    store = dp.convert("coco", native.coco(tmp_path, entries, images=2), split="val")
    full, empty = targets_of(store, target_keys="all")
    assert full["id"].tolist() == [7, 8, 10, 11]
    assert store.manifest.counts["empty_boxes_dropped"] == 1
    assert not full["masks"][:2].any()
    assert (full["masks"][2].numpy() == pixels).all()
    assert full["masks"][3].nonzero().tolist() == [[0, 1], [1, 1]]
    assert full["keypoints"][1].tolist() == [[3, 4, 2], [0, 0, 0]]
    assert {key: getattr(value, "shape", value) for key, value in empty.items()} == {
        **dict.fromkeys(["labels", "id", "area", "iscrowd", "num_keypoints"], (0,)),
        "boxes": (0, 4),
        "masks": (0, HEIGHT, WIDTH),
        "keypoints": (0, 2, 3),
        "image_id": 102,
        "original_size": (2,),
    }
    assert targets_of(store)[0].keys() == {"boxes", "labels", "image_id"}


def test_more_than_255_overlapping_regions(tmp_path):
    masks = np.stack([noise(HEIGHT, WIDTH, 1, seed) // 128 for seed in range(11)])
    many = {"boxes": [[0, 0, WIDTH, HEIGHT]] * 11, "masks": masks}
    few = {"boxes": many["boxes"][:1], "masks": masks[:1]}
    found = targets_of(dp.convert([(PHOTO, many), (PHOTO, few)]), target_keys=["masks"])
    assert (found[0]["masks"].numpy() == masks).all()
    assert (found[1]["masks"].numpy() == masks[:1]).all()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"bbox": [1, 2, 3]}, "bbox.*not 4 numbers"),
        ({"bbox": [1, 2, 3, float("nan")]}, "bbox"),
        ({"category_id": "cat"}, "category_id"),
        (
            {"segmentation": {"size": [HEIGHT, WIDTH], "counts": [5, 99999]}},
            "covers 100,004 pixels",
        ),
        ({"segmentation": {"size": [2, 2], "counts": "013"}}, "has the size"),
        ({"segmentation": {"size": [HEIGHT, WIDTH], "counts": "0nnn1"}}, "RLE"),
        ({"segmentation": rectangle(0, 0, 1e12, 5)}, "far outside"),
    ],
)
def test_a_broken_coco_annotation_is_reported_with_file_and_entry(tmp_path, entry, message):
    root = native.coco(tmp_path, [{}, entry], images=2)
    message = rf"instances_val2017\.json, annotation 8.*{message}"
    with pytest.raises(dp.DaliPipesError, match=message):
        dp.convert("coco", root, split="val", on_error="raise")
    with pytest.warns(dp.DaliPipesWarning, match=message):
        assert dp.convert("coco", root, split="val").filenames() == ["1.jpg"]


def test_splits_without_annotations_give_none(tmp_path):
    native.coco(tmp_path / "coco", [], name="image_info_val2017.json")
    write(
        tmp_path,
        {"Kitti/raw/testing/image_2/0.png": PHOTO, "widerface/WIDER_test/images/a/0.jpg": PHOTO},
    )
    for name, root, split in [
        ("coco", "coco", "val"),
        ("kitti", "", "test"),
        ("widerface", "", "test"),
    ]:
        store = dp.convert(name, tmp_path / root, split=split)
        assert (targets_of(store), store.labels.tolist()) == ([None], [-1])


def test_voc_as_people_have_it(tmp_path):
    part = voc_object("head").replace("object>", "part>")
    root = native.voc(
        tmp_path, none="", one=voc_object(" Dog ", 45.7, part), bad=voc_object("emu"), cut="<a>"
    )
    with pytest.warns(dp.DaliPipesWarning):
        store = dp.convert("voc-detection", root)
    none, one = targets_of(store, target_keys=["difficult"])
    assert none["boxes"].shape == (0, 4)
    assert one["boxes"].tolist() == [pytest.approx([1, 45.7, 30, 47])]
    assert (one["labels"].tolist(), one["difficult"].tolist(), one["image_id"]) == ([12], [0], 1)
    assert "bad.xml, object 1, has the class 'emu'" in store.skipped[0].reason
    assert "cut.xml is not valid XML" in store.skipped[1].reason
    with pytest.warns(dp.DaliPipesWarning):
        own = dp.convert("voc-detection", root, class_map=["none", "emu", "dog"])
    assert [target["labels"].tolist() for target in targets_of(own)] == [[], [2], [1]]


def test_widerface_fillers_empty_boxes_and_wrong_counts(tmp_path):
    lines = [
        "a.jpg",
        "0",
        "0 " * 10,
        "b.jpg",
        "2",
        "1 1 0 5 2 0 0 0 0 0",
        "1 2 3 4 1 0 0 0 0 0",
        "c.jpg",
        "3",
    ]
    write(tmp_path, {f"WIDER_val/images/{name}.jpg": PHOTO for name in "abc"})
    write(tmp_path, {"wider_face_split/wider_face_val_bbx_gt.txt": "\r\n".join(lines)})
    with pytest.warns(dp.DaliPipesWarning, match="line 9, announces 3 faces"):
        store = dp.convert("widerface", tmp_path, split="val")
    first, second = targets_of(store, target_keys=["blur"])
    assert (len(first["boxes"]), second["boxes"].tolist(), second["blur"].tolist()) == (
        0,
        [[1, 2, 4, 6]],
        [1],
    )
    assert store.manifest.counts == {"empty_boxes_dropped": 1}


def test_a_mask_that_does_not_fit_is_reported():
    with pytest.raises(dp.DaliPipesError, match=r"list#0.*mask has shape \(3, 3\).*\(48, 64\)"):
        dp.convert([(PHOTO, np.zeros((3, 3), int))], on_error="raise")


class Relabelled(datasets.ImageFolder):
    def __getitem__(self, row):
        image, label = super().__getitem__(row)
        return image.rotate(90) if row else image, label + 5


class Filtered(datasets.CocoDetection):
    def __getitem__(self, row):
        image, entries = super().__getitem__(row)
        return image, entries[1:]


def test_subclasses_are_honoured_and_keep_their_bytes_where_they_can(tmp_path):
    files = jpeg_files("a/1.jpg", "b/1.jpg")
    dataset = Relabelled(write(tmp_path / "folder", files), v2.CenterCrop(2))
    kept, turned = dp.Dataset(dp.convert(dataset), load_bytes=True)
    assert (kept, turned[1]) == ((files["a/1.jpg"], 5), 6)
    assert turned[0].startswith(b"\x89PNG")

    root = native.coco(tmp_path / "coco", [{}, {"category_id": 18}], images=2)
    coco = Filtered(root / "val2017", root / "annotations/instances_val2017.json")
    store = dp.convert(Subset(ConcatDataset([coco, coco]), [3, 0]))
    assert [(t["image_id"], t["labels"].tolist()) for t in targets_of(store)] == [
        (102, []),
        (101, [18]),
    ]
    assert dp.Dataset(store, load_bytes=True)[0][0] == PHOTO


def test_a_wrapped_dataset_converts(tmp_path):
    root = native.coco(tmp_path, [{"image_id": 102}], images=2)
    coco = datasets.CocoDetection(
        root / "val2017", root / "annotations/instances_val2017.json", transforms=v2.CenterCrop(2)
    )
    empty, full = targets_of(dp.convert(datasets.wrap_dataset_for_transforms_v2(coco)))
    assert (empty["boxes"].shape, full["boxes"].tolist()) == ((0, 4), [[4, 6, 24, 16]])


def test_an_image_folder_is_reused_without_reading_it(tmp_path, monkeypatch):
    dataset = datasets.ImageFolder(write(tmp_path, jpeg_files("a/1.jpg", "b/1.jpg")))
    first = dp.convert(dataset)
    assert dp.convert(Subset(dataset, [1])).path != first.path
    monkeypatch.delattr("dali_pipes.converters.writing.writer.Writer.write")
    assert dp.convert(dataset).path == first.path


def test_plain_targets():
    target = {"age": 1.5, "tags": torch.tensor([1, 0, 1]), "words": ["a", "b"], "label": 2}
    ((_, found),) = epoch(dp.convert([(noise(4, 4), target)] * 2))
    age, tags, words, label = found
    assert (age.tolist(), tags.tolist()) == ([1.5, 1.5], [[1, 0, 1]] * 2)
    assert (words, label.tolist()) == ([["a", "b"]] * 2, [2, 2])


class Strange:
    def __len__(self):
        return 3

    def __getitem__(self, row):
        return noise(4, 4), {row}


def test_register(tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "CATALOG", dict(catalog.CATALOG))
    monkeypatch.setattr(registry, "_BY_CLASS", {})
    with pytest.raises(dp.DaliPipesError, match=r"a set.*register\(Strange\)"):
        dp.convert(Strange())

    @dp.register(Strange)
    def strange(dataset):
        return ((dataset[row][0], *dataset[row][1]) for row in range(len(dataset)))

    assert dp.convert(Subset(type("Child", (Strange,), {})(), [2, 0])).labels.tolist() == [2, 0]

    @dp.register("mine")
    def mine(root, split, shift=0):
        return [(root / f"{split}.jpg", 1 + shift)]

    write(tmp_path, {"train.jpg": PHOTO, "val.jpg": encoded()})
    made = dp.loaders("mine", tmp_path, shift=2, device="cpu")
    assert [(each.store.input_shape, each.store.labels[0]) for each in made.values()] == [
        ((3, 48, 64), 3),
        ((3, 20, 24), 3),
    ]
    with pytest.raises(dp.DaliPipesError, match="built in"):
        dp.register("mnist")


def test_archives_are_downloaded_and_unpacked(tmp_path, server, monkeypatch):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        inner = tar_of({"101_ObjectCategories/ant/image_0001.jpg": PHOTO}, "gz")
        archive.writestr("caltech-101/101_ObjectCategories.tar.gz", inner)
    write(server.folder, {"caltech-101.zip": buffer.getvalue()})
    digest = f"md5:{hashlib.md5(buffer.getvalue()).hexdigest()}"
    monkeypatch.setitem(
        caltech.DOWNLOADS,
        "caltech101",
        Download(f"{server.url}/caltech-101.zip", digest, "caltech101"),
    )
    for _ in range(2):
        assert dp.convert("caltech101", tmp_path / "new", download=True).classes == ["ant"]
    assert len(server.requests) == 1
    assert (
        len(datasets.folder.find_classes(tmp_path / "new/caltech101/101_ObjectCategories")[0]) == 1
    )
    with pytest.raises(dp.DaliPipesError, match=r"cannot be downloaded.*cityscapes-dataset"):
        dp.convert("cityscapes", download=True)


def test_download_addresses_and_checksums_are_torchvisions():
    sources = "".join(
        inspect.getsource(getattr(datasets, name))
        for name in ("voc", "sbd", "caltech", "gtsrb", "oxford_iiit_pet")
    )
    ours = [
        *voc.DOWNLOADS.values(),
        voc.SBD_DOWNLOAD,
        voc.SBD_NOVAL,
        *caltech.DOWNLOADS.values(),
        *pets.DOWNLOADS,
    ]
    for download in ours + [item for items in gtsrb.DOWNLOADS.values() for item in items]:
        assert all(
            part in sources for part in (*download.url.rsplit("/", 1), download.checksum[4:])
        )
