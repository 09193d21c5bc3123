"""Small datasets in the native layouts of sets, or parts of sets, that have no real sample."""

import json

import numpy as np
import scipy.io
import scipy.sparse
from PIL import Image

import dali_pipes as dp
from tests.helpers import encoded, jpeg_files, noise, write

HEIGHT, WIDTH = 48, 64
PHOTO = encoded(noise(HEIGHT, WIDTH))


def rectangle(x, y, width, height):
    return [[x, y, x + width, y, x + width, y + height, x, y + height]]


def coco(root, entries, images=1, name="instances_val2017.json"):
    """`entries` are annotations, which get defaults for whatever they leave out."""
    defaults = {
        "image_id": 101,
        "category_id": 3,
        "bbox": [4, 6, 20, 10],
        "iscrowd": 0,
        "area": 1.5,
    }
    document = {
        "images": [
            {"id": 101 + i, "file_name": f"{i}.jpg", "height": HEIGHT, "width": WIDTH}
            for i in range(images)
        ],
        "annotations": [{"id": 7 + i, **defaults, **entry} for i, entry in enumerate(entries)],
        "categories": [{"id": 3, "name": "car"}, {"id": 18, "name": "dog"}],
    }
    files = {f"val2017/{i}.jpg": PHOTO for i in range(images)}
    return write(root, {f"annotations/{name}": json.dumps(document), **files})


def scenes(count=6):
    """Bright rectangles on black, with their boxes, instance masks, centres and class mask."""
    random, samples = np.random.default_rng(0), []
    for row in range(count):
        height, width = random.integers(40, 60, 2)
        masks, boxes = np.zeros((row % 4, height, width), np.uint8), np.zeros((row % 4, 4))
        for mask, box in zip(masks, boxes, strict=True):
            x, y = random.integers(0, 24, 2)
            box[:] = x, y, x + random.integers(9, 16), y + random.integers(9, 16)
            mask[y : int(box[3]), x : int(box[2])] = 1
        centres = np.column_stack([(boxes[:, :2] + boxes[:, 2:]) // 2, np.full(row % 4, 2)])
        objects = {"boxes": boxes, "labels": np.arange(row % 4) + 1, "masks": masks}
        objects |= {"keypoints": centres[:, None], "image_id": 50 + row}
        covered = masks.any(0)
        image = Image.fromarray(covered.astype(np.uint8) * 255)
        samples.append((image, (objects, covered * np.uint16(1000 if row % 2 else 7))))
    return samples


def sbd(root):
    ids = noise(HEIGHT, WIDTH, 1) % 21
    outlines = np.empty((20, 1), object)
    outlines[:, 0] = [scipy.sparse.csc_matrix((ids == i) | (ids == i + 1)) for i in range(1, 21)]
    write(root, {"img/2008_1.jpg": PHOTO, "train.txt": "2008_1\n", "cls/.keep": ""})
    scipy.io.savemat(
        root / "cls/2008_1.mat", {"GTcls": {"Boundaries": outlines, "Segmentation": ids}}
    )
    return root


def caltech(root):
    write(
        root / "caltech256/256_ObjectCategories",
        jpeg_files("001.ak47/001_0001.jpg", "002.flag/002_0001.jpg"),
    )
    images = jpeg_files("BACKGROUND_Google/image_0001.jpg", "Faces/image_0001.jpg")
    write(root / "caltech101/101_ObjectCategories", images)
    folder = write(root / "caltech101/Annotations/Faces_2", {".keep": ""})
    outline = {"obj_contour": [[1.0, 5, 3], [2, 2, 9]], "box_coord": [[4, 14, 6, 12]]}
    scipy.io.savemat(folder / "annotation_0001.mat", outline)
    return root


def cityscapes_coarse(root):
    instances = np.zeros((HEIGHT, WIDTH), np.uint16)
    instances[5:20, 8:30], instances[30:] = 33001, 7
    polygons = {"objects": [{"label": "road", "polygon": [[0, 30], [64, 30], [64, 48]]}]}
    stem = "gtCoarse/train_extra/ulm/ulm_0_1_gtCoarse_"
    files = {
        "leftImg8bit/train_extra/ulm/ulm_0_1_leftImg8bit.png": encoded(noise(HEIGHT, WIDTH), "PNG"),
        f"{stem}instanceIds.png": encoded(instances, "PNG"),
        f"{stem}labelIds.png": encoded(np.where(instances > 99, 33, instances).astype("u1"), "PNG"),
        f"{stem}color.png": encoded(noise(HEIGHT, WIDTH, 4), "PNG"),
        f"{stem}polygons.json": json.dumps(polygons),
    }
    return write(root, files)


def voc(root, **objects):
    """One image for each keyword, whose value is the XML of its objects."""
    files = {"ImageSets/Main/train.txt": "\n".join(objects)}
    for name, xml in objects.items():
        files[f"JPEGImages/{name}.jpg"] = PHOTO
        files[f"Annotations/{name}.xml"] = f"<annotation>{xml}</annotation>"
    return write(root, files)


def voc_object(name="dog", ymin=2, more=""):
    box = f"<xmin>1</xmin><ymin>{ymin}</ymin><xmax>30</xmax><ymax>47</ymax>"
    return f"<object><name>{name}</name>{more}<bndbox>{box}</bndbox></object>"


def rasters(out, count=4, height=24, **options):
    """A store whose fields show where each pixel came from, and hold its flow of (3, -2)."""
    samples = []
    for row in range(count):
        size = (height + 3 * row + 6, height + row)
        image = Image.fromarray(noise(2, 3, seed=row)).resize(size, Image.BILINEAR)
        where = np.dstack(np.meshgrid(*(np.arange(side) + 0.5 for side in size)))
        large = np.asarray(image).repeat(4, 0).repeat(4, 1)
        flow = np.broadcast_to([3.0, -2.0], where.shape)
        samples.append((image, {"twin": image, "large": large, "where": where, "flow": flow}))
    return dp.convert(samples, out=out, fields={"where": "bands", "flow": "flow"}, **options)
