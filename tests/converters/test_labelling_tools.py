"""Annotations are held against their images, and labelling tools' exports are read as written."""

import base64
import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

import dali_pipes as dp
from tests import native
from tests.converters.test_images import turned
from tests.helpers import encoded, named_boxes, noise, said, targets_of, write
from tests.native import PHOTO, voc_object

BOX = (1, 2, 30, 47)


def xml(name="dog", size=(48, 64), more=""):
    stated = "<size><height>{}</height><width>{}</width></size>".format(*size)
    return f"<annotation>{stated}{voc_object(name, more=more)}</annotation>"


def coco(name="a.jpg", size=(48, 64), image=1, category=1, **more):
    entry = {"id": image, "image_id": image, "category_id": category, "bbox": [1, 2, 29, 45]}
    file = {"coco_url" if "://" in name else "file_name": name}
    return json.dumps(
        {
            "images": [{"id": image, **file, "height": size[0], "width": size[1]}],
            "categories": [{"id": category, "name": "dog"}],
            "annotations": [entry | more],
        }
    )


def labelme(shapes=None, size=(48, 64), **more):
    shapes = shapes or [{"label": "dog", "shape_type": "rectangle", "points": [[30, 47], [1, 2]]}]
    return json.dumps({"shapes": shapes, "imageHeight": size[0], "imageWidth": size[1], **more})


def rows(size):
    return "file,height,width,class,x1,y1,x2,y2\na.jpg,{},{},dog,1,2,30,47".format(*size)


STATING = {
    "voc-detection": lambda size: {"a.xml": xml(size=size)},
    "coco": lambda size: {"a.json": coco(size=size)},
    "labelme": lambda size: {"a.json": labelme(size=size)},
    "csv": lambda size: {"a.csv": rows(size)},
}


@pytest.mark.parametrize("name", STATING)
def test_the_stated_size_is_held_against_the_file(tmp_path, name):
    def convert(photo, size, **options):
        write(tmp_path, {"a.jpg": photo, **STATING[name](size)})
        options |= {"box_format": "xyxy"} if name == "csv" else {}
        return said(dp.convert, name, tmp_path, **options)

    for size in [(48, 64), (64, 48)]:  # labelled as stored, and labelled upright
        store, warned = convert(turned(noise(48, 64), 6, "JPEG"), size)
        assert (tuple(store.sizes[0]), named_boxes(store), warned) == (size, [[("dog", *BOX)]], "")
    store, warned = convert(PHOTO, (96, 128))
    ((objects, geometry),) = targets_of(store, target=("objects", "geometry"))
    assert objects["boxes"].tolist() == [[0.5, 1, 15, 23.5]] and "scaled to fit" in warned
    assert geometry.diag().tolist() == [0.5, 0.5, 1]
    with pytest.raises(dp.SourceError, match=r"\(99, 64\).*check_sizes=False"):
        convert(PHOTO, (99, 64))
    assert named_boxes(convert(PHOTO, (99, 64), check_sizes=False)[0]) == [[("dog", *BOX)]]
    assert named_boxes(convert(PHOTO, (0, 0))[0]) == [[("dog", *BOX)]]


def test_an_orientation_that_sizes_cannot_settle(tmp_path):
    write(tmp_path, {"a.png": turned(noise(48, 64), 3), "a.xml": xml()})
    assert "exif='apply'" in said(dp.convert, "voc-detection", tmp_path)[1]
    store, warned = said(dp.convert, "voc-detection", tmp_path, exif="apply")
    assert np.array_equal(dp.Dataset(store)[0][0], noise(48, 64)[::-1, ::-1]) and not warned


ROTATION = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
ROLABEL = "<robndbox><cx>15.5</cx><cy>24.5</cy><w>29</w><h>45</h><angle>1.5708</angle></robndbox>"


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("coco", {"a.json": coco(attributes={"rotation": 90.0, "occluded": False})}),
        ("voc-detection", {"a.xml": xml(more=ROTATION)}),
        ("voc-detection", {"a.xml": f"<a><object><name>dog</name>{ROLABEL}</object></a>"}),
    ],
)
def test_rotated_boxes(tmp_path, name, files):
    store, warned = said(dp.convert, name, write(tmp_path, {"a.jpg": PHOTO, **files}))
    assert named_boxes(store) == [[("dog", -7, 10, 38, 39)]] and "Rotated boxes" in warned


@pytest.mark.parametrize(
    ("box", "words"),
    [
        ([30, 20, 9, 9], "dropped"),
        ([9, 9, 90, 30], "outside"),
        ([0.1, 0.1, 0.5, 0.5], "normalized"),
    ],
)
def test_boxes_in_another_format_are_pointed_out(box, words):
    good, bad = ((PHOTO, {"boxes": [own], "labels": [1]}) for own in (BOX, box))
    assert words in said(dp.convert, [good, bad], shard_size=1)[1]
    assert said(dp.convert, [good] * 30 + [bad])[1] == ""


EXPORTS = {
    "labelImg": ("voc-detection", {"a.jpg": PHOTO, "a.xml": xml("emu")}),
    "Label Studio VOC": (
        "voc-detection",
        {"images/a.webp": PHOTO, "Annotations/a.xml": xml("emu")},
    ),
    "Roboflow VOC": (
        "voc-detection",
        {
            "train/a.rf.1.jpg": PHOTO,
            "train/a.rf.1.xml": xml("emu"),
            "valid/b.jpg": PHOTO,
            "valid/b.xml": xml("ant"),
        },
    ),
    "CVAT VOC": (
        "voc-detection",
        {
            "JPEGImages/s/a.PNG": PHOTO,
            "Annotations/s/a.xml": xml("emu"),
            "ImageSets/Main/default.txt": "s/a",
            "labelmap.txt": "# label:color_rgb:parts:actions\nbackground:0,0,0::\nemu:1,2,3::",
        },
    ),
    "CVAT COCO": (
        "coco",
        {"images/default/a.jpg": PHOTO, "annotations/instances_default.json": coco()},
    ),
    "Roboflow COCO": (
        "coco",
        {
            "train/a.jpg": PHOTO,
            "train/_annotations.coco.json": coco(),
            "valid/_annotations.coco.json": "{}",
        },
    ),
    "Label Studio COCO": (
        "coco",
        {
            "images/0a1b2c3d-a.jpg": PHOTO,
            "result.json": coco("../../media/upload/1/0a1b2c3d-a.jpg"),
        },
    ),
    "ids without an extension": (
        "coco",
        {"images/a.jpg": PHOTO, "a.json": coco("a", category="dog")},
    ),
    "LVIS": (
        "lvis",
        {"val2017/a.jpg": PHOTO, "lvis_v1_train.json": coco("http://example.com/val2017/a.jpg")},
    ),
    "Roboflow CSV": (
        "csv",
        {"train/a.jpg": PHOTO, "train/_annotations.csv": rows((48, 64)) + "\na.jpg,48,64"},
    ),
    "labelme with its image inside": (
        "labelme",
        {"a.json": labelme(imageData=base64.b64encode(PHOTO).decode())},
    ),
}


@pytest.mark.parametrize("tool", EXPORTS)
def test_exports_need_no_option(tmp_path, tool):
    name, files = EXPORTS[tool]
    store, warned = said(dp.convert, name, write(tmp_path, files), on_error="raise")
    assert (named_boxes(store), warned) == ([[("emu" if "voc" in name else "dog", *BOX)]], "")
    if tool == "Roboflow VOC":
        assert (
            dp.convert(name, tmp_path / "valid").classes
            == store.classes
            == ["__background__", "ant", "emu"]
        )


def test_coco_ids_that_are_text_or_huge(tmp_path):
    write(tmp_path, {"a.jpg": PHOTO, "a.json": coco(image="f3-9", category=10_000_001, score=0.5)})
    store, warned = said(dp.convert, "coco", tmp_path)
    assert store.column("image_id")[targets_of(store)[0]["image_id"]] == "f3-9"
    assert all(words in warned for words in ("'image_id'", "10,000,001", "'score'"))


IDS = noise(48, 64, 1) % 3
COLOURS = np.array([(0, 0, 0), (250, 50, 83), (51, 221, 255)], np.uint8)
LABEL_MAP = "# label:color_rgb:parts:actions\ncat:250,50,83::\nbackground:0,0,0::\ndog:51,221,255::"


def paletted(path):
    image = Image.fromarray(IDS).convert("P")
    image.putpalette(COLOURS.tobytes())
    image.save(path)


def test_cvats_colour_masks(tmp_path):
    files = {"JPEGImages/a.jpg": PHOTO, "SegmentationClass/a.png": encoded(COLOURS[IDS], "PNG")}
    write(tmp_path, files | {"ImageSets/Segmentation/default.txt": "a"})
    with pytest.raises(dp.SourceError, match=r"a\.png: it has the colours \(51, 221, 255\)"):
        dp.convert("voc-segmentation", tmp_path)
    store = dp.convert("voc-segmentation", write(tmp_path, {"labelmap.txt": LABEL_MAP}))
    assert (
        store.classes == ["background", "cat", "dog"]
        and (targets_of(store)[0].numpy() == IDS).all()
    )


BY_COLOUR = {(250, 50, 83): 1, "51,221,255": 2}
VOID = np.where(IDS == 2, 255, IDS).astype(np.uint8)


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (IDS, {}, IDS),
        (VOID, {}, VOID),
        (IDS.astype(np.uint16) * 300, {}, IDS.astype(int) * 300),
        (None, {}, IDS),
        (None, {"mask_map": BY_COLOUR}, IDS),
        (COLOURS[IDS], {"mask_map": BY_COLOUR}, IDS),
        (IDS > 0, {}, IDS > 0),
        ((IDS > 0) * np.uint8(255), {}, IDS > 0),
        (np.dstack([(IDS > 0) * np.uint8(255)] * 3), {}, IDS > 0),
        (np.uint8([0, 128, 255])[IDS], {"mask_map": {255: 1}}, np.array([0, 128, 1])[IDS]),
        (np.uint8([3, 250, 255])[IDS], {}, IDS > 0),
    ],
    ids=range(11),
)
def test_mask_folder_values(tmp_path, stored, options, expected):
    write(tmp_path, {"images/a.jpg": PHOTO, "masks/a_mask.png": encoded(stored, "PNG")})
    if stored is None:
        paletted(tmp_path / "masks/a_mask.png")
    assert np.array_equal(targets_of(dp.convert("mask-folder", tmp_path, **options))[0], expected)


@pytest.mark.parametrize(
    "stored", [COLOURS[IDS], np.uint8([0, 128, 255])[IDS]], ids=["rgb", "gray"]
)
def test_masks_in_doubt_ask_for_a_map(tmp_path, stored):
    write(tmp_path, {"images/a.jpg": PHOTO, "masks/a.png": encoded(stored, "PNG")})
    with pytest.raises(dp.SourceError, match=r"masks/a\.png.*mask_map="):
        dp.convert("mask-folder", tmp_path)
    assert "only 0 and 255" in said(dp.convert, [(PHOTO, (IDS > 0) * np.uint8(255))])[1]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("val/images/{}.jpg", "val/masks/{}.png"),
        ("images/validation/{}.jpg", "annotations/validation/{}_L.png"),
        ("val/{}.jpg", "val/{}_mask.png"),
    ],
)
def test_mask_folder_names_what_has_no_partner(tmp_path, image, mask):
    write(tmp_path, {image.format(name): PHOTO for name in ("a", "a_1", "bare")})
    write(tmp_path, {mask.format(name): encoded(IDS, "PNG") for name in ("a", "a_1", "spare")})
    store, warned = said(dp.convert, "mask-folder", tmp_path, split="val")
    assert len(store) == 2 and "spare" in warned and "bare" in store.skipped[0].filename


def rasterized(*polygons):
    return coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(list(polygons), 48, 64)))


def test_labelme_shapes(tmp_path):
    shapes = [
        {"label": "dog", "points": [[2, 2], [20, 4], [8, 18]], "group_id": 1},
        {"label": "ball", "shape_type": "circle", "points": [[40, 20], [46, 28]]},
        {"label": "dog", "shape_type": "rectangle", "points": [[4, 30], [10, 40]], "group_id": 1},
        {"label": "nose", "shape_type": "point", "points": [[3, 3]]},
        {
            "label": "ball",
            "shape_type": "mask",
            "points": [[5, 6], [7, 7]],
            "mask": base64.b64encode(encoded(np.ones((2, 3), bool), "PNG")).decode(),
        },
    ]
    broken = labelme([{"label": "dog", "points": [[1, "x"]]}])
    files = {"a.json": labelme(shapes), "b.json": broken} | {f"{n}.jpg": PHOTO for n in "abc"}
    store, warned = said(dp.convert, "labelme", write(tmp_path, files))
    assert named_boxes(store) == [
        [("dog", 2, 2, 20, 40), ("ball", 30, 10, 50, 30), ("ball", 5, 6, 8, 8)]
    ]
    dog, ball, small = targets_of(store, target_keys="masks")[0]["masks"].numpy()
    assert (dog == rasterized([2, 2, 20, 4, 8, 18], *native.rectangle(4, 30, 6, 10))).all()
    assert (
        ball.sum() == pytest.approx(np.pi * 100, 0.03) and small[6:8, 5:8].sum() == small.sum() == 6
    )
    assert (
        "'point'" in warned and "c.jpg" in warned and "b.json, shape 1" in store.skipped[0].reason
    )


LINE = "1 0.25 0.5 0.25 0.5\n"


@pytest.mark.parametrize(
    ("folders", "files"),
    [
        (
            ("images/val", "labels/val"),
            {"data.yaml": "path: ../datasets/x\nval: images/val\nnames:\n  0: yes\n  1: no"},
        ),
        (
            ("valid/images", "valid/labels"),
            {"data.yaml": "val: ../valid/images\ntest:\nnc: 2\nnames: ['yes', 'no']"},
        ),
        (("val/images", "val/labels"), {"my.yml": "val: [C:\\x\\val\\images]\nnames: [yes, no]"}),
        (
            ("images/all", "labels/all"),
            {
                "data.yaml": "val: v.txt\nnames: [yes, no]",
                "v.txt": "data/images/all/a.jpg\ndata/images/all/b.jpg",
            },
        ),
        (("val", "val"), {"val/classes.txt": "yes\nno"}),
        (("obj_valid_data", "obj_valid_data"), {"obj.names": "yes\nno"}),
    ],
    ids=["ultralytics", "roboflow", "elsewhere", "list", "labelImg", "cvat"],
)
def test_yolo_layouts(tmp_path, folders, files):
    images, labels = folders
    write(
        tmp_path,
        files | {f"{images}/a.jpg": PHOTO, f"{images}/b.jpg": PHOTO, f"{labels}/a.txt": LINE},
    )
    store, warned = said(dp.convert, "yolo", tmp_path, split="val", on_error="raise")
    assert (named_boxes(store), warned) == ([[("no", 8, 12, 24, 36)], []], "")
    assert dp.convert("yolo", tmp_path, split="val", background=True).classes[1:] == ["yes", "no"]


def yolo(root, settings="", **labels):
    write(root, {"data.yaml": f"train: images\nnames: [cat, dog]\n{settings}"})
    for name, lines in labels.items():
        write(root, {f"images/{name}.jpg": PHOTO, f"labels/{name}.txt": lines})
    return root / "data.yaml"


def test_yolo_polygons_and_poses(tmp_path):
    store = dp.convert("yolo", yolo(tmp_path / "1", a=f"0 .125 .125 .5 .25 .25 .75\n{LINE}"))
    assert named_boxes(store) == [[("cat", 8, 6, 32, 36), ("dog", 8, 12, 24, 36)]]
    expected = [rasterized([8, 6, 32, 12, 16, 36]), rasterized(*native.rectangle(8, 12, 16, 24))]
    assert np.array_equal(targets_of(store, target_keys="masks")[0]["masks"], expected)
    pose = f"{LINE[:-1]} .25 .5 2 0 0 0.000"
    store = dp.convert("yolo", yolo(tmp_path / "2", "kpt_shape: [2, 3]", a=pose))
    assert targets_of(store, target_keys="all")[0]["keypoints"].tolist() == [
        [[16, 24, 2], [0, 0, 0]]
    ]
    with pytest.raises(dp.SourceError, match="kpt_shape"):
        dp.convert("yolo", yolo(tmp_path / "3", a=pose))


@pytest.mark.parametrize(
    "line",
    [
        "2 .5 .5 .1 .1",
        "dog .5 .5 .1 .1",
        "0 .5 .5 .1",
        "0 30 20 9 9",
        "0 .5 .5 .1 .1 .9",
        "0 .5 nan .1 .1",
    ],
)
def test_a_broken_yolo_line_is_named(tmp_path, line):
    path = yolo(tmp_path, a=LINE, b=f"{LINE}\n{line}")
    write(tmp_path, {"labels/orphan.txt": LINE})
    store, warned = said(dp.convert, "yolo", path)
    assert "labels/b.txt, line 3," in store.skipped[0].reason and "orphan.txt" in warned


def test_two_spellings_of_an_objects_class_are_pointed_out(tmp_path):
    files = {"a.xml": xml("Emu"), "b.xml": xml("emu."), "a.jpg": PHOTO, "b.jpg": PHOTO}
    store, warned = said(dp.convert, "voc-detection", write(tmp_path, files))
    assert len(store.classes) == 3 and "both 'Emu' and 'emu.'" in warned


def test_a_shape_without_a_label_is_no_class(tmp_path):
    shape = {"label": None, "points": [[2, 2], [20, 4], [8, 18]]}
    write(tmp_path, {"a.json": labelme([shape]), "a.jpg": PHOTO})
    with pytest.raises(dp.SourceError, match="shape 1, has the class ''"):
        dp.convert("labelme", tmp_path, on_error="raise")


def test_a_stray_line_in_a_label_map_is_no_class(tmp_path):
    files = {
        "labelmap.txt": "My classes\nroad:128,0,0::",
        "images/a.jpg": PHOTO,
        "masks/a.jpg": PHOTO,
    }
    with pytest.raises(dp.SourceError, match=r"labelmap\.txt, line 1,"):
        dp.convert("mask-folder", write(tmp_path, files))
