"""Files as other tools write them, where there is one right way to read each."""

import csv
import io
import json
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin
from pycocotools import mask as coco_mask
from torchvision.datasets._optical_flow import _read_16bits_png_with_flow_and_valid_mask

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.converters.formats import delimited
from tests import clips, native
from tests.helpers import encoded, named_boxes, noise, pixels_of, said, targets_of, write
from tests.native import HEIGHT, PHOTO, WIDTH, rectangle

COLOURS = Image.fromarray(noise(3, 4)).resize((96, 80), Image.BICUBIC)


def saved(image, form="JPEG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def without_adobe(data):
    at = data.index(b"\xff\xee\0\x0eAdobe")
    return data[:at] + data[at + 16 :]


def png_with(kind, content):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(kind, content)
    return saved(COLOURS, "PNG", pnginfo=chunks)


RGB_JPEG = saved(COLOURS, keep_rgb=True)
COLOUR_SPACES = {
    "cmyk": saved(COLOURS.convert("CMYK")),
    "bare cmyk": without_adobe(saved(COLOURS.convert("CMYK"))),
    "rgb": RGB_JPEG,
    "bare rgb": without_adobe(RGB_JPEG),
    "rgb and jfif": PHOTO[:20] + RGB_JPEG[2:],
    "srgb": png_with(b"sRGB", b"\0"),
    "gamma": png_with(b"gAMA", struct.pack(">I", 45455)),
}


@pytest.mark.parametrize("name", COLOUR_SPACES)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_every_mode_gives_pillows_pixels(name, mode):
    data = COLOUR_SPACES[name]
    expected = np.atleast_3d(Image.open(io.BytesIO(data)).convert(mode)).astype(int)
    assert np.abs(pixels_of(dp.convert([(data, 0)]), mode=mode)[0] - expected).max() <= 2


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("white", [np.uint8(255), np.uint16(65535), np.float32(1)])
def test_a_tiff_in_which_white_is_zero(tmp_path, order, white):
    shown = noise(9, 8, 1)
    values = ((255 - shown) * (float(white) / 255)).astype(white.dtype)
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="miniswhite", byteorder=order)
    assert (pixels_of(dp.convert("folder", tmp_path, unlabelled=True))[0, ..., 0] == shown).all()


def test_kittis_flow_is_read_as_torchvision_reads_it(tmp_path):
    values = np.random.default_rng(0).integers(32000, 33000, (HEIGHT, WIDTH, 3)).astype(np.uint16)
    values[..., 2] %= 2
    write(tmp_path, {"left/a.jpg": PHOTO, "flow/a.png": imagecodecs.png_encode(values)})
    options = {"target_root": tmp_path / "flow", "fields": {"flow": "flow"}}
    store, warned = said(dp.convert, "pairs", tmp_path / "left", **options)
    flow, valid = _read_16bits_png_with_flow_and_valid_mask(str(tmp_path / "flow/a.png"))
    assert (targets_of(store)[0].numpy() == [*flow, valid]).all() and not warned


CORNERS = [[4, 6], [24, 6], [24, 16], [4, 16]]


@pytest.mark.parametrize(
    "entry",
    [
        {"segmentation": [CORNERS]},
        {"segmentation": CORNERS},
        {"bbox": [4, 6, 24, 16], "bbox_mode": 0},
        {"bbox": [4, 6, 24, 16], "bbox_mode": "BoxMode.XYXY_ABS"},
        {"bbox": [4 / 64, 6 / 48, 20 / 64, 10 / 48], "bbox_mode": 3},
        {"keypoints": [[5, 7, 2]]},
    ],
    ids=range(6),
)
def test_other_spellings_of_a_coco_object(tmp_path, entry):
    usual = {"segmentation": rectangle(4, 6, 20, 10), "keypoints": [5, 7, 2], "area": None}
    store, warned = said(dp.convert, "coco", native.coco(tmp_path, [usual | entry]), split="val")
    (objects,) = targets_of(store, target_keys="all")
    assert named_boxes(store) == [[("car", 4, 6, 24, 16)]] and not warned
    assert objects["masks"].sum() == objects["area"] == 200
    assert objects["keypoints"].tolist() == [[[5, 7, 2]]]


def test_cocos_panoptic_file_is_called_what_it_is(tmp_path):
    with pytest.raises(dp.SourceError, match="panoptic format"):
        dp.convert("coco", native.coco(tmp_path, [{"segments_info": []}]), split="val")


@pytest.mark.parametrize(
    ("options", "labels", "classes"),
    [
        ({}, [0, 1], ["cat", "dog"]),
        ({"background": True}, [1, 2], ["__background__", "cat", "dog"]),
        ({"class_map": ["dog", "cat"]}, [1, 0], ["dog", "cat"]),
        (
            {"class_map": {"dog": 1, "cat": 1}, "background": True},
            [1, 1],
            ["__background__", "dog"],
        ),
        ({"class_map": ["dog"], "background": True}, [1], ["__background__", "dog"]),
    ],
)
@pytest.mark.parametrize("name", ["coco", "yolo"])
def test_class_map_and_background(tmp_path, name, options, labels, classes):
    document = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "categories": [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}],
        "annotations": [{"image_id": 1, "category_id": n, "bbox": [2, 2, 9, 9]} for n in (0, 1)],
    }
    files = {"a.txt": "0 .5 .5 .2 .2\n1 .5 .5 .2 .2", "classes.txt": "cat\ndog"}
    files = {"a.json": json.dumps(document)} if name == "coco" else files
    store, warned = said(dp.convert, name, write(tmp_path, {"a.jpg": PHOTO, **files}), **options)
    assert (targets_of(store)[0]["labels"].tolist(), store.classes) == (labels, classes)
    assert ("'cat', which class_map omits" in warned) == (len(labels) == 1)


def test_thousands_of_polygons_take_room_in_proportion(tmp_path):
    def converted(count):
        places = [(number % 100 * 4, number // 100 * 4) for number in range(count)]
        entries = [{"bbox": [x, y, 5, 5], "segmentation": rectangle(x, y, 5, 5)} for x, y in places]
        root = write(native.coco(tmp_path / str(count), entries), {"val2017/0.jpg": large})
        store = dp.convert("coco", root, split="val", check_sizes=False)
        return store, entries, store.manifest.files["objects.table.values.npy"].size

    large = encoded(np.zeros((100, 410, 3), np.uint8))
    (_, _, small), (store, entries, size) = converted(400), converted(2000)
    assert size < 7 * small and store.manifest.version == 3
    masks = targets_of(store, target_keys=["masks"])[0]["masks"].numpy()
    for mask, entry in list(zip(masks, entries, strict=True))[::37]:
        expected = coco_mask.decode(coco_mask.frPyObjects(entry["segmentation"], 100, 410))
        assert (mask == expected[..., 0]).all()


def test_each_yolo_folder_goes_by_its_own_list(tmp_path):
    lists = {"train/one": "cat\ndog", "train/two": "eel\ncat", "val": "dog\ncat"}
    for folder, names in lists.items():
        lines = "0 .25 .25 .5 .5\n1 .75 .75 .5 .5"
        write(tmp_path / folder, {"a.jpg": PHOTO, "a.txt": lines, "classes.txt": names})
    train, val = (dp.convert("yolo", tmp_path, split=split) for split in ("train", "val"))
    found = [[name for name, *_ in own] for own in named_boxes(train) + named_boxes(val)]
    assert found == [names.split() for names in lists.values()]
    assert train.classes == val.classes == ["cat", "dog", "eel"]


@pytest.mark.parametrize(
    "line",
    [
        ".5 .5 .25 .25 .87",
        ".5 .5 .25 .25 .87 1",
        ".5 .5 .25 .25 12 .87",
        ".375 .375 .625 .375 .625 .625 .9",
    ],
)
def test_numbers_after_a_yolo_box_or_polygon(tmp_path, line):
    files = {"a.jpg": PHOTO, "a.txt": f"0 {line}\n0 {line}", "classes.txt": "car"}
    store, warned = said(dp.convert, "yolo", write(tmp_path, files))
    assert named_boxes(store) == [[("car", 24, 18, 40, 30)] * 2] and "confidence" in warned


def test_a_missing_keypoint_stays_missing(tmp_path):
    settings = "train: .\nnames: [fish]\nkpt_shape: [2, 2]"
    files = {"a.jpg": PHOTO, "a.txt": "0 .5 .5 .9 .9 .5 .5 -1 -1", "data.yaml": settings}
    store = dp.convert("yolo", write(tmp_path, files))
    for recipe, point in [([], [32, 24]), ([T.Pad(99), T.ClampKeyPoints()], [131, 123])]:
        (objects,) = targets_of(store, transforms=recipe, target_keys=["keypoints"])
        assert objects["keypoints"].tolist() == [[point, [-1, -1]]]


NUMBERED = "".join(f"<x{n}>{x}</x{n}><y{n}>{y}</y{n}>" for n, (x, y) in enumerate(CORNERS, 8))
POINTS = "".join(f"<pt><x>{x}</x><y>{y}</y></pt>" for x, y in CORNERS)


@pytest.mark.parametrize("outline", [NUMBERED, POINTS], ids=["numbered", "points"])
def test_vocs_polygons_become_masks(tmp_path, outline):
    bare = f"<object><name>cat</name><polygon>{outline}</polygon></object>"
    root = native.voc(tmp_path, a=bare + native.voc_object())
    store, warned = said(dp.convert, "voc-detection", root)
    (objects,) = targets_of(store, target_keys=["masks"])
    assert objects["masks"].sum((1, 2)).tolist() == [200, 29 * 45] and not warned
    assert objects["boxes"][0].tolist() == [4, 6, 24, 16]
    native.voc(root, a=native.voc_object(more=f"<polygon>{outline}</polygon>"))
    assert "'polygon'" in said(dp.convert, "voc-detection", root, masks=False)[1]


@pytest.mark.parametrize("reserved", ["_background_", "__ignore__"])
@pytest.mark.parametrize("class_map", [None, ["__ignore__", "_background_", "ring"]])
def test_labelmes_reserved_labels_erase_what_came_before(tmp_path, reserved, class_map):
    squares = [("ring", 0, 30), (reserved, 10, 20), ("ring", 12, 16)]
    shapes = [{"label": n, "points": [[a, a], [b, a], [b, b], [a, b]]} for n, a, b in squares]
    write(tmp_path, {"a.jpg": PHOTO, "a.json": json.dumps({"shapes": shapes})})
    store, _ = said(dp.convert, "labelme", tmp_path, class_map=class_map)
    (objects,) = targets_of(store, target_keys=["masks"])
    assert objects["masks"].sum((1, 2)).tolist() == [800, 16]
    assert objects["labels"].tolist() == [1, 1] and store.classes[1:] == ["ring"]


@pytest.mark.parametrize(
    ("image", "masks"),
    [
        ("{}.png", ["{}_mask.png", "{}_mask_1.png"]),
        ("images/{}.png", ["masks/{}_0.png", "masks/{}_1.png"]),
        ("images/{}.png", ["masks/{}.png", "masks/{} (2).png"]),
        ("images/{}.png", ["masks/{}/0.png", "masks/{}/1.png"]),
    ],
)
def test_an_images_masks_are_merged(tmp_path, image, masks):
    for name, count in (("a", 2), ("b", 1)):
        write(tmp_path, {image.format(name): PHOTO})
        for row, mask in enumerate(masks[:count]):
            pixels = np.zeros((HEIGHT, WIDTH), np.uint8)
            pixels[row] = 255
            write(tmp_path, {mask.format(name): encoded(pixels, "PNG")})
    store, warned = said(dp.convert, "mask-folder", tmp_path)
    assert [mask.sum() for mask in targets_of(store)] == [2 * WIDTH, WIDTH] and "merged" in warned


def test_cityscapes_has_one_numbering(data):
    raw, scored = (
        dp.convert("cityscapes", data / "cityscapes", train_ids=flag) for flag in (False, True)
    )
    assert scored.fields["objects"].classes == scored.fields["mask"].classes
    _, (mask, objects) = dp.Dataset(scored, target=("mask", "objects"), target_keys="masks")[0]
    for label, own in zip(objects["labels"], objects["masks"], strict=True):
        assert mask[own > 0].unique().tolist() == [label]
    assert objects["masks"].any(0).equal(mask != 255)
    assert len(objects["labels"]) < len(dp.Dataset(raw, target="objects")[0][1]["labels"])


@pytest.mark.parametrize("codec", ["jpeg", "source"])
@pytest.mark.parametrize("name", ["even.mp4", "uneven.mp4", "a.avi", "frames"])
def test_a_table_may_give_frames_in_place_of_times(tmp_path, name, codec):
    frames = clips.numbered(20)
    if name == "frames":
        write(tmp_path, {f"frames/{n}.jpg": encoded(frame) for n, frame in enumerate(frames)})
    else:
        ticks = [n + n * n // 8 for n in range(20)] if name == "uneven.mp4" else None
        clips.write_video(tmp_path / name, frames, ticks=ticks)
    rows = [f"{name},{span},{n}" for n, span in enumerate(["0,3", "7,7", "15,"])]
    write(tmp_path, {"x.csv": "\n".join(["video,start_frame,stop_frame,label", *rows])})
    store = dp.convert("video-table", tmp_path, codec="jpeg" if name == "frames" else codec)
    found = [clips.numbers(video) for video, _ in dp.Dataset(store)]
    assert found == [[0, 1, 2, 3], [7], [15, 16, 17, 18, 19]]


def test_timms_dataset_converts_as_its_folder(tmp_path):
    from timm.data import ImageDataset

    root = write(tmp_path, {"cat/a.jpg": PHOTO, "dog/b.jpg": PHOTO[:200], "dog/c.jpg": PHOTO})
    ours, folder = (
        said(dp.convert, *own)[0] for own in ([ImageDataset(str(root))], ["folder", root])
    )
    assert (ours.classes, ours.filenames()) == (["cat", "dog"], ["cat/a.jpg", "dog/c.jpg"])
    assert ours.manifest.identity == folder.manifest.identity


def test_timms_dataset_keeps_its_image_mode(tmp_path):
    from timm.data import ImageDataset

    root = write(tmp_path, {"cat/a.png": encoded(form="PNG")})
    dataset = ImageDataset(str(root), input_img_mode="L")
    stored = dp.Dataset(said(dp.convert, dataset)[0])[0][0]
    assert np.array_equal(np.asarray(stored), np.asarray(dataset[0][0].convert("RGB")))


def test_unlabelled_photos_in_numbered_folders_are_one_class(tmp_path):
    write(tmp_path, {"images/00000/a.png": PHOTO, "images/01000/b.png": PHOTO})
    assert said(dp.convert, "folder", tmp_path)[0].labels.tolist() == [0, 0]


CELLS = st.text('ab ,;|\t"\né', min_size=1, max_size=6).filter(lambda cell: cell == cell.strip())


@given(st.lists(st.tuples(CELLS, CELLS), max_size=12), st.integers(0, 12), st.booleans())
def test_valid_csv_is_never_refused(tmp_path, columns, place, quotes_all):
    columns.insert(place, ("file", "a.jpg"))
    titles, cells = map(list, zip(*columns, strict=True))
    with open(tmp_path / "x.csv", "w", newline="") as file:
        csv.writer(file, quoting=int(quotes_all)).writerows([titles, cells])
    table = delimited.read(tmp_path / "x.csv", ["file"], lambda cell: cell.endswith(".jpg"))
    assert (table.names, [own for _, own in table.rows]) == (titles, [cells])


def test_long_cells_and_aligned_columns(tmp_path):
    write(tmp_path, {"x.csv": f'file ,  "runs"  \n"a.jpg"  , "{"1, " * 900_000}2" \n'})
    ((_, (name, runs)),) = delimited.read(tmp_path / "x.csv", ["file"]).rows
    assert (name, len(runs)) == ("a.jpg", 2_700_001)
