"""What a reader leaves unread is named, and results that contradict each other are pointed out."""

import json
import os
import random
import zipfile

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageDraw

import dali_pipes as dp
from tests import clips, native
from tests.helpers import encoded, noise, said, targets_of, write
from tests.native import HEIGHT, PHOTO, WIDTH, rectangle, voc_object


def warning_of(name, root, files=None, **options):
    return said(dp.convert, name, write(root, files or {}), **options)[1]


def coco_file(names, **more):
    categories = [{"id": number, "name": name} for number, name in names.items()]
    entries = [{"image_id": 1, "category_id": number, "bbox": [1, 1, 9, 9]} for number in names]
    images = [{"id": 1, "file_name": "a.jpg", **more.pop("image", {})}]
    return json.dumps({"images": images, "categories": categories, "annotations": entries, **more})


def labelme_file(shape=(), **more):
    box = {"label": "cat", "shape_type": "rectangle", "points": [[1, 1], [9, 9]], **dict(shape)}
    return json.dumps({"version": "5", "flags": {"night": False}, "shapes": [box], **more})


def xml(more="", top=""):
    return f"<annotation>{top}{voc_object(more=more)}</annotation>"


ATTRIBUTE = "<attributes><attribute><name>breed</name><value>pug</value></attribute></attributes>"
KITTI = "Car 0 0 0 1 1 9 9 1 1 1 0 0 0 0"


@pytest.mark.parametrize(
    ("name", "files", "named"),
    [
        ("voc-detection", {"a.xml": xml("<pose>Left</pose><part><name>a</name></part>")}, ""),
        (
            "voc-detection",
            {"a.xml": xml("<keypoints><x>1</x></keypoints>")},
            "object's 'keypoints'",
        ),
        ("voc-detection", {"a.xml": xml(ATTRIBUTE)}, "object's 'breed'"),
        ("voc-detection", {"a.xml": xml("<bndbox><xmin>1</xmin></bndbox>")}, "stands twice"),
        ("voc-detection", {"a.xml": xml(top="<weather>rain</weather>")}, "file's 'weather'"),
        ("voc-detection", {"a.xml": xml(), "a.txt": "0", "README.txt": ""}, ".txt files (1, such"),
        ("labelme", {"a.json": labelme_file()}, ""),
        ("labelme", {"a.json": labelme_file({"score": 0.5})}, "shape's 'score'"),
        ("labelme", {"a.json": labelme_file(flags={"night": True})}, "file's 'flags'"),
        ("coco", {"a.json": coco_file({1: "cat"}, info={"year": 1})}, ""),
        ("coco", {"a.json": coco_file({1: "cat"}, videos=[{"id": 1}])}, "file's 'videos'"),
        ("coco", {"a.json": coco_file({1: "cat"}, image={"scene": "bay"})}, "image's 'scene'"),
        ("coco", {"a.json": coco_file({1: "cat", 2: "cat"})}, "several categories called 'cat'"),
        ("yolo", {"a.txt": "", "data.yaml": "train: .\nnames: [a]\nmask_ratio: 4"}, "mask_ratio"),
        ("yolo", {"a.txt": "", "data.yaml": "train: .\nnames: [a]", "classes.txt": "a"}, ""),
        ("yolo", {"a.txt": "", "data.yaml": "train: .\nnames: [a]", "classes.txt": "b"}, "'b'"),
        ("yolo", {"a.txt": "", "classes.txt": "a\nb", "obj.names": "b\na"}, "obj.names"),
        ("kitti", {"image_2/a.png": PHOTO, "label_2/a.txt": f"{KITTI} .9"}, "such as a score"),
        ("kitti", {"image_2/a.png": PHOTO, "label_2/a.txt": "", "label_2/b.txt": ""}, "b.txt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_whatever_is_not_read_is_named(tmp_path, name, files, named):
    warned = warning_of(name, tmp_path, {"a.jpg": PHOTO, **files})
    assert named in warned and bool(named) == bool(warned)


@pytest.mark.parametrize(
    ("tags", "named"),
    [
        ({"extratags": [(42113, "s", 0, "-9999", True)]}, "nodata"),
        ({"extratags": [(42113, "s", 0, "-1", True)]}, ""),
        ({"extratags": [(42112, "s", 0, '<Item role="scale">0.1</Item>', True)]}, "the scale"),
        ({"extratags": [(42112, "s", 0, '<Item role="scale">1</Item>', True)]}, ""),
        ({"extratags": [(274, "H", 1, 3, True)]}, "orientation"),
        ({"photometric": "miniswhite"}, "white is zero"),
    ],
)
def test_tiff_tags_that_change_what_dense_values_mean(tmp_path, tags, named):
    tifffile.imwrite(tmp_path / "a.tif", np.float32([[7, -9999]]), **tags)
    warned = warning_of("folder", tmp_path, fields={"image": "dense"}, unlabelled=True)
    assert named in warned and bool(named) == bool(warned)


@pytest.mark.parametrize(
    "form", ["{0}/_annotations.coco.json", "annotations/instances_{0}2017.json"]
)
@pytest.mark.parametrize(
    ("names", "named"),
    [({1: "cat"}, ""), ({1: "dog"}, "'dog' the number 1"), ({2: "eel"}, "class 2 'eel'")],
)
def test_cocos_splits_must_number_the_classes_alike(tmp_path, form, names, named):
    files = {
        form.format("train"): coco_file({1: "cat", 2: "dog"}),
        form.format("val"): coco_file(names),
    }
    warned = warning_of("coco", tmp_path, files | {"val/a.jpg": PHOTO}, split="val")
    assert named in warned and bool(named) == bool(warned)
    shared = {"split": "val", "class_map": ["eel", "dog", "cat"]}
    assert warning_of("coco", tmp_path, **shared) == ""


def test_a_yolo_split_is_compared_with_the_training_folder_beside_it(tmp_path):
    write(tmp_path, {"train/classes.txt": "a\nb", "val/classes.txt": "b\na"})
    files = {"a.jpg": PHOTO, "a.txt": "0 .5 .5 .2 .2"}
    assert "train/classes.txt 1" in warning_of("yolo", tmp_path / "val", files)


@pytest.mark.parametrize(
    ("segmentation", "named"),
    [
        (rectangle(4, 6, 20, 10), ""),
        ([], "masks are empty"),
        (rectangle(0.1, 0.1, 0.3, 0.2), "masks are empty"),
        (rectangle(30, 30, 20, 10), "do not fit their boxes"),
    ],
)
def test_a_polygon_must_give_pixels_in_its_box(tmp_path, segmentation, named):
    entries = [{"segmentation": rectangle(4, 6, 20, 10)}, {"segmentation": segmentation}]
    warned = warning_of("coco", native.coco(tmp_path, entries), split="val")
    assert named in warned and bool(named) == bool(warned)


def save_masks(root, masks):
    for number, mask in enumerate(masks):
        write(root, {f"images/{number}.jpg": encoded(noise(*mask.size[::-1])), "masks/.keep": ""})
        mask.save(root / f"masks/{number}.png")
    return root


@pytest.mark.parametrize("second", [(255, 0, 0), (0, 0, 255)])
def test_one_index_has_one_colour_in_all_masks(tmp_path, second):
    masks = [Image.fromarray(np.eye(9, dtype=np.uint8)) for _ in range(2)]
    for mask, colour in zip(masks, [(255, 0, 0), second], strict=True):
        mask.putpalette([0, 0, 0, *colour])
    root, differs = save_masks(tmp_path, masks), second != (255, 0, 0)
    assert ("different palettes" in warning_of("mask-folder", root)) == differs
    options = {"target_root": root / "masks", "fields": {"mask": "mask"}}
    assert ("different palettes" in warning_of("pairs", root / "images", **options)) == differs
    store, warned = said(dp.convert, "mask-folder", root, mask_map={second: 2, (255, 0, 0): 1})
    assert [int(mask.max()) for mask in targets_of(store)] == [1, 1 + differs] and not warned


def drawn(fill, how, width):
    large = Image.new("L", (300, 300))
    ImageDraw.Draw(large).line([(10, 20), (150, 280), (290, 90)], fill, width)
    return large.resize((120, 120), how)


@pytest.mark.parametrize("how", [Image.BILINEAR, Image.BICUBIC, Image.LANCZOS])
@pytest.mark.parametrize("width", [3, 40])
def test_blurred_masks(tmp_path, how, width):
    root = save_masks(tmp_path / "white", [drawn(255, how, width)] * 2)
    store, warned = said(dp.convert, "mask-folder", root)
    assert "blurred" in warned and targets_of(store)[0].unique().tolist() == [0, 1]
    for own, is_blurred in [(how, True), (Image.NEAREST, False)]:
        warned = said(dp.convert, [(noise(120, 120), drawn(30, own, width))])[1]
        assert ("blurred edges" in warned) == is_blurred


def test_a_masks_ids_must_be_among_its_classes(tmp_path):
    root = save_masks(tmp_path, [drawn(2, Image.NEAREST, 9)])
    assert "beyond their list" in warning_of("mask-folder", root, class_map=["road", "crack"])
    assert warning_of("mask-folder", root, class_map=["road", "crack", "hole"]) == ""


@pytest.mark.parametrize(
    ("flow", "is_odd"),
    [(np.float32([3, -2]), False), (np.float32([32960, 32640]), True), (np.uint8([9, 9, 0]), True)],
)
def test_flow_must_look_like_flow(flow, is_odd):
    samples = [(noise(9, 9), np.tile(flow, (9, 9, 1)))]
    assert ("looks encoded" in said(dp.convert, samples, fields={"flow": "flow"})[1]) == is_odd


class Items:
    def __init__(self, item):
        self.item = item

    def __len__(self):
        return 20

    def __getitem__(self, row):
        return self.item(row)


@pytest.mark.parametrize(
    ("item", "is_random"),
    [
        (lambda row: (noise(8, 8, seed=row), {"weight": torch.tensor([row / 2])}), False),
        (lambda row: (noise(8, 8, seed=random.randrange(2)), 0), True),
        (lambda row: (Image.fromarray(noise(8, 8)), {"weight": torch.rand(1)}), True),
    ],
    ids=["steady", "image", "target"],
)
def test_an_item_read_twice_is_the_same(item, is_random):
    random.seed(0)
    assert ("random numbers" in said(dp.convert, Items(item))[1]) == is_random


@pytest.mark.parametrize(
    ("cells", "named"),
    [
        (["1e39", "1"], "digits of 'size'"),
        (["1700000000.25", "1700000030.5"], "digits of 'size'"),
        (["0.123456789012", "6.02e23"], ""),
        *((own, "column 'size'") for own in (['"1,000.5"', '"7,000"'], ['"1.000,5"', '"2,5"'])),
        *((own, "column 'size'") for own in (["$1000.5", "$3"], ["1.5 kg", ""], ["5%", "9%"])),
        *((own, "") for own in (["007", "12"], ["01.02.2024"] * 2, ["big", "1.5 kg"])),
    ],
)
def test_numbers_that_a_column_does_not_keep(tmp_path, cells, named):
    table = f"file,label,size\na.jpg,x,{cells[0]}\nb.jpg,x,{cells[1]}"
    warned = warning_of("csv", tmp_path, {"a.jpg": PHOTO, "b.jpg": PHOTO, "x.csv": table})
    assert named in warned and bool(named) == bool(warned)


def test_the_advice_on_a_videos_boxes_works(tmp_path):
    clips.write_video(tmp_path / "a.mp4", clips.numbered(4))
    table = "file,label,x1,y1,x2,y2\na.mp4,sit,1,2,9,8\na.mp4,run,1,2,9,8"
    store, warned = said(dp.convert, "video-table", write(tmp_path, {"x.csv": table}))
    assert "'geometry'" in warned and "box_columns" not in warned
    flip = dp.transforms.RandomHorizontalFlip(1)
    x1, matrix = targets_of(store, target=("x1", "geometry"), transforms=[flip])[0]
    assert (matrix @ torch.tensor([x1, 0.0, 1]))[0] == WIDTH - 1


def test_what_is_no_file_is_skipped_and_listed(tmp_path):
    root = write(tmp_path / "pets", {"cat/a.jpg": PHOTO})
    os.mkfifo(root / "cat/pipe.jpg")
    (root / "cat/loop.jpg").symlink_to("loop.jpg")
    table = write(tmp_path, {"x.csv": "file,label\ncat/a.jpg,1\ncat/pipe.jpg,1\ncat/loop.jpg,1"})
    for name, options in [("folder", {}), ("csv", {"annotations": table / "x.csv"})]:
        store, _ = said(dp.convert, name, root, **options)
        reasons = {entry.filename: entry.reason for entry in store.skipped}
        assert len(store) == 1 and "pipe" in reasons["cat/pipe.jpg"] and "cat/loop.jpg" in reasons


def test_a_video_that_cannot_be_decoded_is_skipped(tmp_path):
    good = clips.write_video(tmp_path / "run/good.mp4", clips.numbered(3)).read_bytes()
    write(tmp_path, {"run/odd.mp4": b"what".join(good.rsplit(b"avc1", 1))})
    os.mkfifo(tmp_path / "run/pipe.mp4")
    for codec in ("source", "jpeg"):
        store, warned = said(dp.convert, "video-folder", tmp_path, codec=codec)
        assert (len(store), len(store.skipped)) == (1, 2) and "no decoder" in warned


def test_an_array_is_measured_before_it_is_allocated(tmp_path, monkeypatch):
    header = {"descr": "<f4", "fortran_order": False, "shape": (100_000, 100_000)}
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("a.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, header)
    options = {"fields": {"image": "dense"}, "unlabelled": True}
    with pytest.raises(dp.SourceError, match="40,000,000,000 bytes, more than the limit"):
        dp.convert("folder", tmp_path, **options)
    np.savez(tmp_path / "a.npz", np.zeros((HEIGHT, WIDTH)))
    monkeypatch.setattr("dali_pipes.converters.limits.PIXELS", 1000)
    with pytest.raises(dp.SourceError, match="pixels, over the limit"):
        dp.convert("folder", tmp_path, **options)
