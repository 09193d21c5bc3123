"""`folder`, `tar` and `imagenet`."""

import json
import pickle
import shutil

import numpy as np
import pytest
import scipy.io
from torchvision import datasets

import dali_pipes as dp
from tests.helpers import jpeg_files, tar_of, write

FILES = jpeg_files("cat/b.jpg", "cat/a.JPG", "cat/more/c.jpeg", "dog/d.jpg")
CLUTTER = dict.fromkeys(
    ["cat/._a.jpg", "__MACOSX/cat/x.jpg", ".ipynb_checkpoints/y.jpg", "dog/Thumbs.db"], b"junk"
)


def contents(store):
    dataset = dp.Dataset(store, load_bytes=True)
    return store.classes, [dataset[row] for row in range(len(store))]


@pytest.fixture
def clean(tmp_path):
    return dp.convert("folder", write(tmp_path / "clean", FILES))


def test_folder_equals_image_folder(tmp_path, clean):
    oracle = datasets.ImageFolder(tmp_path / "clean")
    assert list(zip(clean.filenames(absolute=True), clean.labels, strict=True)) == oracle.samples
    assert clean.classes == oracle.classes
    assert (clean.filename(2), clean.filename(-2, basename=True)) == ("cat/more/c.jpeg", "c.jpeg")
    assert [data for data, _ in contents(clean)[1]] == [FILES[name] for name in clean.filenames()]


def test_clutter_and_link_loops_change_nothing(tmp_path, clean):
    root = write(tmp_path / "messy", FILES | CLUTTER)
    (root / "cat/loop").symlink_to(root)
    store = dp.convert("folder", root)
    assert (contents(store), store.skipped) == (contents(clean), [])


def part(prefix, strip=False):
    return {k.removeprefix(prefix * strip): v for k, v in FILES.items() if k.startswith(prefix)}


FLAT = {"cat.tar": tar_of(part("cat/")), "dog.tar": tar_of(part("dog/", True))}


@pytest.mark.parametrize(
    "files",
    [
        {"x.tar": tar_of(dict(reversed((FILES | CLUTTER).items())))},
        {"x.tar.gz": tar_of({f"./set/{name}": data for name, data in FILES.items()}, "gz")},
        {"x.tar": tar_of(FLAT)},
        {"x.tgz": tar_of(FLAT, "gz")},
        FLAT,
    ],
    ids=["plain", "wrapped", "nested", "nested-compressed", "one-a-class"],
)
def test_tars_give_the_store_of_the_folder(tmp_path, clean, files):
    root = write(tmp_path / "tars", files)
    store = dp.convert("tar", root if len(files) > 1 else root / next(iter(files)))
    assert contents(store) == contents(clean)


@pytest.mark.parametrize("cut", [100, 2048, 2100, 4000])
def test_a_cut_tar_is_an_error(tmp_path, cut):
    write(tmp_path, {"x.tar": tar_of(FILES)[:cut]})
    with pytest.raises(dp.DaliPipesError, match=r"x\.tar is not a whole archive"):
        dp.convert("tar", tmp_path / "x.tar")


def test_a_validation_split_takes_the_training_labels(tmp_path):
    train, val = jpeg_files("a/1.jpg", "b/1.jpg", "c/1.jpg"), jpeg_files("c/1.jpg")
    both = {f"train/{k}": v for k, v in train.items()} | {f"Valid/{k}": v for k, v in val.items()}
    root = write(tmp_path / "folders", both)
    write(
        tmp_path, {"all.tar": tar_of(both), "t/train.tar": tar_of(train), "t/val.tar": tar_of(val)}
    )
    for store in (
        dp.convert("folder", root, split="val"),
        dp.convert("folder", root / "Valid"),
        dp.convert("tar", tmp_path / "all.tar", split="val"),
        dp.convert("tar", tmp_path / "t", split="validation"),
    ):
        assert (store.classes, store.labels.tolist()) == (["a", "b", "c"], [2])
    with pytest.raises(dp.DaliPipesError, match="no split 'test'; it has Valid, train"):
        dp.convert("folder", root, split="test")
    with pytest.raises(dp.SourceError, match="look like splits"):
        dp.convert("folder", root)


def test_class_orders_and_loose_images(tmp_path):
    root = write(tmp_path, jpeg_files("1/a.jpg", "2/a.jpg", "10/a.jpg", "loose.jpg"))
    with pytest.warns(dp.DaliPipesWarning, match="natural"):
        assert dp.convert("folder", root).classes == ["1", "10", "2"]
    store = dp.convert("folder", root, class_order="natural")
    labels = dict(zip(store.filenames(), store.labels, strict=True))
    assert labels == {"loose.jpg": -1, "1/a.jpg": 0, "2/a.jpg": 1, "10/a.jpg": 2}


@pytest.mark.parametrize(
    "class_map",
    [
        ["dog", "cat"],
        {"dog": 0, "cat": 1},
        ("map.txt", b"\xef\xbb\xbfdog\r\n\r\n cat \r\n"),
        ("map.txt", "dog\ncat".encode("utf-16")),
        ("map.json", json.dumps({"cat": 1, "dog": 0})),
        ("map.pkl", pickle.dumps({"cat": 1, "dog": 0})),
    ],
    ids=range(6),
)
def test_class_maps(tmp_path, class_map):
    if isinstance(class_map, tuple):
        class_map = write(tmp_path, dict([class_map])) / class_map[0]
    root = write(tmp_path / "in", FILES | jpeg_files("eel/e.jpg"))
    with pytest.warns(dp.DaliPipesWarning, match="omits the folders eel"):
        store = dp.convert("folder", root, class_map=class_map)
    assert (store.classes, store.labels.tolist()) == (["dog", "cat"], [1, 1, 1, 0])


def test_imagenet_folders(data, imagenet):
    oracle = datasets.ImageFolder(data / "imagenet/train")
    assert (
        list(zip(imagenet.filenames(absolute=True), imagenet.labels, strict=True)) == oracle.samples
    )
    source = sum(path.stat().st_size for path in (data / "imagenet/train").glob("*/*"))
    assert sum(path.stat().st_size for path in imagenet.path.iterdir()) <= 1.05 * source
    full = dp.convert("imagenet", data / "imagenet", class_map=data / "imagenet/synset_words.txt")
    assert (len(full.classes), full.labels[:2].tolist()) == (1000, [0, 8])


def test_imagenet_original_archives(data, tmp_path):
    devkit = data / "imagenet/ILSVRC2012_devkit_t12"
    images = jpeg_files(*(f"ILSVRC2012_val_{number:08d}.JPEG" for number in (1, 2, 3)))
    nested = {f"{wnid}.tar": tar_of(jpeg_files(f"{wnid}_1.JPEG")) for wnid in ("n02", "n01")}
    packed = write(tmp_path / "packed", {"ILSVRC2012_img_val.tar": tar_of(images)})
    write(packed, {"ILSVRC2012_img_train.tar": tar_of(nested)})
    assert dp.convert("imagenet", packed).classes == ["n01", "n02"]
    with pytest.raises(dp.DaliPipesError, match="devkit"):
        dp.convert("imagenet", packed, split="val")
    shutil.make_archive(packed / devkit.name, "gztar", devkit.parent, devkit.name)
    flat = write(tmp_path / "flat/val", images).parent
    (flat / devkit.name).symlink_to(devkit)

    synsets = scipy.io.loadmat(devkit / "data/meta.mat", squeeze_me=True)["synsets"]
    truth = np.loadtxt(devkit / "data/ILSVRC2012_validation_ground_truth.txt", int)[:3]
    for root in (packed, flat, flat / "val"):
        store = dp.convert("imagenet", root, split="val")
        by_name = dict(zip(store.filenames(basename=True), store.labels, strict=True))
        assert [by_name[name] for name in images] == [65, 970, 230]
        assert [store.classes[by_name[name]] for name in images] == list(synsets["WNID"][truth - 1])
