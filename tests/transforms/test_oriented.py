"""Oriented boxes, from their files through every kind of geometry."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms.v2.functional import convert_bounding_box_format

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.fields import oriented
from dali_pipes.tools.preview.grid import save_preview
from tests import painted
from tests.helpers import encoded, loader, said, samples_of, targets_of, write

SAMPLES = painted.bars()
RECIPES = {
    "flips": [T.RandomHorizontalFlip(), T.RandomVerticalFlip(), T.Transpose(), T.LetterBox(140, 0)],
    "warp": [T.RandomAffine(180, (0.2, 0.2), (0.8, 1.5)), T.RandomRotation(40)],
    "crop": [T.RandomCrop(60), T.Pad(10), T.Resize(120)],
    "squeeze": [T.RandomResizedCrop((90, 130)), T.RandomPerspective(0.3)],
    "tiles": [T.Tiles(64, random=True), T.Mosaic(128, fill=0), T.RandomRotation(30)],
    "mosaic": [T.Mosaic(256, fill=0), T.RandomAffine(45, None, (0.7, 1.3)), T.CenterCrop(128)],
}


def lines(objects, scale, form):
    rows = zip(objects["corners"] / scale, objects["labels"], strict=True)
    return [form(" ".join(map(str, corners.ravel())), label) for corners, label in rows]


@pytest.fixture(scope="module")
def bars(stores):
    files = {"data.yaml": f"train: images\nnames: {painted.CLASSES}"}
    for row, (image, objects) in enumerate(SAMPLES):
        files[f"images/{row}.png"] = encoded(image, "PNG")
        text = lines(objects, image.shape[1::-1], lambda numbers, label: f"{label} {numbers}")
        files[f"labels/{row}.txt"] = "\n".join(text)
    return dp.convert("yolo", write(stores / "obb-files", files), stores / "obb", masks=False)


def assert_has_the_corners(store):
    for found, (_, objects) in zip(store.column("objects"), SAMPLES, strict=True):
        assert found["corners"] == pytest.approx(objects["corners"], abs=1e-3)
        assert found["boxes"] == pytest.approx(objects["boxes"], abs=1e-3)
        names = [painted.CLASSES[label] for label in objects["labels"]]
        assert [store.classes[label] for label in found["labels"]] == names


def test_from_yolo(bars):
    assert_has_the_corners(bars)
    assert bars.manifest.version == 3


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_from_dota(tmp_path, encoding, newline):
    for row, (image, objects) in enumerate(SAMPLES):
        text = lines(
            objects, 1, lambda numbers, label: f"{numbers} {painted.CLASSES[label]} {label % 2}"
        )
        content = newline.join(["imagesource:GoogleEarth", "gsd:0.1", *text, ""]).encode(encoding)
        write(
            tmp_path,
            {
                f"train/images/{row}.png": encoded(image, "PNG"),
                f"train/labelTxt/{row}.txt": content,
            },
        )
    assert_has_the_corners(store := dp.convert("dota", tmp_path))
    assert (
        store.column("objects")[4]["difficult"].tolist() == (SAMPLES[4][1]["labels"] % 2).tolist()
    )


def test_dotas_own_classes_and_its_faults(tmp_path):
    image, box = encoded(), "1 1 9 1 9 5 1 5"
    write(tmp_path, {f"images/{name}.jpg": image for name in "abc"})
    write(
        tmp_path,
        {"labelTxt/a.txt": f"{box} harbor 0", "labelTxt/b.txt": "1 2 ship", "labelTxt/z.txt": ""},
    )
    store, warned = said(dp.convert, "dota", tmp_path)
    assert (store.column("objects")[0]["labels"].tolist(), len(store.classes)) == ([7], 15)
    assert ["b.txt, line 1" in store.skipped[0].reason, len(store.skipped), "z.txt" in warned] == [
        True,
        2,
        True,
    ]
    write(tmp_path, {"labelTxt-v1.5/a.txt": ""})
    with pytest.raises(dp.SourceError, match="choose with labels="):
        dp.convert("dota", tmp_path)


@pytest.mark.parametrize("form", ["XYXYXYXY", "XYWHR", "CXCYWHR"])
def test_from_torchvision(form):
    samples = []
    for image, objects in SAMPLES:
        corners = torch.from_numpy(objects["corners"]).reshape(-1, 8)
        boxes = tv_tensors.BoundingBoxes(corners, format="XYXYXYXY", canvas_size=image.shape[:2])
        boxes = convert_bounding_box_format(boxes, new_format=form)
        samples.append((image, {"boxes": boxes, "labels": objects["labels"]}))
    assert_has_the_corners(dp.convert(samples, classes=painted.CLASSES))


@pytest.mark.parametrize("name", RECIPES)
@settings(max_examples=2)
@given(seed=st.integers(1, 1000))
def test_each_box_holds_its_pixels_and_little_else(bars, name, seed):
    options = {"train": True, "seed": seed, "dtype": torch.uint8, "box_format": "xywhr"}
    for image, objects in samples_of(bars, transforms=RECIPES[name], **options):
        labels, covered = labels_in_inner(image), np.zeros(image.shape[1:], bool)
        for (x, y, width, height, angle), label in zip(
            objects["boxes"].tolist(), objects["labels"], strict=True
        ):
            assert width >= height and -np.pi / 4 - 1e-6 <= angle < 3 * np.pi / 4
            own = labels == label.item()
            covered |= own & painted.filled(
                painted.bar([x, y], width + 3, height + 3, angle), own.shape
            )
            if width * height > 400:
                inside = painted.filled(painted.bar([x, y], width, height, angle), own.shape)
                assert (painted.labels_in(image).numpy() == label.item())[
                    inside
                ].sum() > 0.3 * width * height
        assert (labels > 0)[~covered].sum() <= 2


def labels_in_inner(image):
    """Only of the pixels that have their full colour."""
    return (painted.labels_in(image) * (image.amax(0) > 240)).numpy()


def test_whole_boxes_keep_their_corners_exactly(bars):
    recipe = [T.RandomHorizontalFlip(), T.RandomRotation(180, expand=True), T.Resize((70, 90))]
    found = targets_of(
        bars, transforms=recipe, target=("objects", "geometry"), target_keys=["corners"]
    )
    for (objects, matrix), (_, given_objects) in zip(found, SAMPLES, strict=True):
        wanted = given_objects["corners"] @ matrix[:2, :2].T.numpy() + matrix[:2, 2].numpy()
        assert objects["corners"].numpy() == pytest.approx(wanted, abs=1e-3)
        assert objects["boxes"].numpy() == pytest.approx(
            np.hstack([wanted.min(1), wanted.max(1)]), abs=1e-3
        )


@given(st.integers(0, 10_000))
def test_the_geometry_agrees_with_opencv(seed):
    random = np.random.default_rng(seed)
    corners = painted.bar(
        random.uniform(-10, 60, 2), 40, 15, random.uniform(0, 7)
    ) + random.uniform(-3, 3, (4, 2))
    _, sides, _ = cv2.minAreaRect(corners.astype(np.float32))
    assert oriented.to_xywhr(corners[None])[0, 2:4].prod() == pytest.approx(
        np.prod(sides), rel=1e-3
    )
    window = np.array([[0, 0], [50, 0], [50, 40], [0, 40]], np.float32)
    area, _ = cv2.intersectConvexConvex(corners.astype(np.float32), window)
    part = oriented.clipped(corners[None], np.array([[50, 40]]))
    assert oriented.areas(part)[0] == pytest.approx(area, abs=0.05)


def test_upright_boxes_turn_with_the_image_and_can_be_normalized():
    store = dp.convert(
        [(np.zeros((100, 100), np.uint8), {"boxes": [[30, 45, 70, 55]], "labels": [1]})]
    )
    (objects,) = targets_of(
        store, transforms=T.RandomRotation((-30, -30)), box_format="xywhr", normalize_boxes=True
    )
    assert objects["boxes"][0].tolist() == pytest.approx([0.5, 0.5, 0.4, 0.1, np.pi / 6], abs=1e-5)
    assert "corners" not in objects
    with pytest.raises(dp.OptionError, match="tv_tensors holds upright"):
        loader(store, box_format="xywhr", tv_tensors=True)


def test_a_preview_draws_the_turned_box(tmp_path):
    corners = torch.tensor([[100.0, 20, 180, 100, 100, 180, 20, 100]])
    boxes = tv_tensors.BoundingBoxes(corners, format="XYXYXYXY", canvas_size=(200, 200))
    save_preview(
        dp.convert([(np.zeros((200, 200, 3), np.uint8), boxes)]),
        tmp_path / "a.png",
        1,
        None,
        device="cpu",
    )
    drawn = np.asarray(Image.open(tmp_path / "a.png"))[6:206, 6:206].any(2)
    assert drawn[138:143, 58:63].any() and not drawn[170:190, 10:30].any()
