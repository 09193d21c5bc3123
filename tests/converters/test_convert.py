"""`convert` itself: objects, reuse, and what is never overwritten."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import IterableDataset, Subset, TensorDataset
from torchvision import datasets, transforms

import dali_pipes as dp
from tests.helpers import encoded, jpeg_files, noise, pixels_of, python, write

PIXELS = np.stack([noise(6, 7, seed=seed) for seed in range(5)])
TENSORS = torch.from_numpy(PIXELS).permute(0, 3, 1, 2)


class Stream(IterableDataset):
    def __iter__(self):
        reused = np.empty_like(PIXELS[0])
        for label, image in enumerate(PIXELS):
            reused[:] = image
            yield reused, np.int32(label)


@pytest.mark.parametrize(
    "dataset",
    [
        TensorDataset(TENSORS, torch.arange(5)),
        TensorDataset(TENSORS / 255, torch.arange(5)),
        Stream(),
        [(Image.fromarray(image), label) for label, image in enumerate(PIXELS)],
        ((encoded(image, "PNG"), label) for label, image in enumerate(PIXELS)),
    ],
    ids=["uint8", "float", "iterable", "pil", "generator"],
)
def test_any_dataset_of_pairs(dataset):
    store = dp.convert(dataset)
    assert (pixels_of(store) == PIXELS).all()
    assert store.labels.tolist() == [0, 1, 2, 3, 4]


def test_an_object_is_stored_without_its_transforms_and_left_unchanged(tmp_path):
    write(tmp_path, jpeg_files("a/1.jpg", "b/1.jpg", "b/2.jpg"))
    folder = datasets.ImageFolder(tmp_path, transforms.CenterCrop(2), lambda label: label + 10)
    store = dp.convert(Subset(folder, [2, 0]))
    assert (store.classes, store.labels.tolist()) == (["a", "b"], [1, 0])
    assert dp.Dataset(store)[0][0].size == (26, 20)
    assert (folder[0][0].size, folder[0][1]) == ((2, 2), 10)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["minst"], {}, "Did you mean 'mnist'"),
        (["folder"], {}, "needs root="),
        (["folder", "/no/such/folder"], {}, "/no/such/folder does not exist"),
        (["mnist", "."], {"split": "dev"}, "no split 'dev'; it has test, train"),
        (["mnist", "."], {}, "train-images-idx3-ubyte.*download=True"),
        (["mnist", "."], {"varaint": 1}, "no option 'varaint'"),
        (["emnist", "."], {"variant": "x"}, "variant is 'x'"),
        (["emnist", "."], {"split": "letters"}, "is a variant"),
        (["folder", "."], {}, "holds no images"),
        (["folder", "."], {"short_side": 0}, "short_side is 0"),
        (["folder", "."], {"encoding": "png"}, "encoding is 'png'"),
        ([[]], {}, "empty"),
        ([5], {}, "int cannot be converted"),
        ([[object()]], {}, "as its image"),
        ([[(TENSORS[0] - 3.5, 0)]], {}, "before normalization"),
        ([[(PIXELS[0], "cat")]], {}, "classes="),
        ([[(PIXELS[0], -5)]], {}, "not a label"),
    ],
)
def test_bad_requests(tmp_path, monkeypatch, arguments, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(dp.DaliPipesError, match=message):
        dp.convert(*arguments, **options)


def test_a_store_is_reused_until_its_source_or_options_change(tmp_path):
    root, out = write(tmp_path / "in", jpeg_files("a/1.jpg")), tmp_path / "out"
    first = dp.convert("folder", root, out)
    inode = (out / "manifest.json").stat().st_ino
    assert (
        dp.convert("folder", root, out, workers=1).path / "manifest.json"
    ).stat().st_ino == inode
    with pytest.raises(dp.DaliPipesError, match=r"short_side=None, not 8.*overwrite=True"):
        dp.convert("folder", root, out, short_side=8)
    write(root, jpeg_files("a/2.jpg"))
    with pytest.raises(dp.DaliPipesError, match="source files have changed"):
        dp.convert("folder", root, out)
    assert len(dp.convert("folder", root, out, overwrite=True)) == 2
    assert len(pixels_of(first)) == 1
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]


def test_objects_never_get_a_stale_store(tmp_path):
    one, other = [(PIXELS[0], 0)], [(PIXELS[1], 0)]
    assert dp.convert(one).path == dp.convert(one).path != dp.convert(other).path
    assert len(dp.convert(one, out=tmp_path / "s")) == len(dp.convert(one, out=tmp_path / "s"))
    with pytest.raises(dp.DaliPipesError, match="other samples"):
        dp.convert(other, out=tmp_path / "s")


def test_nothing_but_a_store_is_overwritten_and_only_by_a_whole_one(tmp_path):
    root = write(tmp_path / "in", jpeg_files("a/1.jpg"))
    mine = write(tmp_path / "mine", {"manifest.json": "{}"})
    for out in (mine, root, tmp_path):
        with pytest.raises(dp.DaliPipesError, match=r"not a store|contains the source"):
            dp.convert("folder", root, out, overwrite=True)
    dp.convert("folder", root, tmp_path / "out")
    write(root, {"a/2.jpg": b""})
    with pytest.raises(dp.DaliPipesError, match=r"2\.jpg"):
        dp.convert("folder", root, tmp_path / "out", overwrite=True, on_error="raise")
    dp.Store(tmp_path / "out").verify()


def test_concurrent_calls_convert_once(tmp_path):
    root = write(tmp_path / "in", jpeg_files(*(f"a/{i}.jpg" for i in range(50))))

    def inode(_):
        return dp.convert("folder", root, tmp_path / "out").path.stat().st_ino

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(inode, range(4)))) == 1


def test_worker_processes_need_no_main_guard_and_no_torch(tmp_path):
    root = write(
        tmp_path / "in", dict.fromkeys((f"{i % 2}/{i}.jpg" for i in range(1100)), encoded())
    )
    script = (
        "import sys, dali_pipes as dp\n"
        "print(len(dp.convert('folder', *sys.argv[1:], workers=2)))\n"
        "print([name in sys.modules for name in ('loky', 'torch', 'nvidia.dali')])"
    )
    result = python(write(tmp_path, {"run.py": script}) / "run.py", root, tmp_path / "out")
    assert (result.stdout, result.stderr) == ("1100\n[True, False, False]\n", "")
    alone = dp.convert("folder", root, workers=1)
    assert alone.manifest.files == dp.Store(tmp_path / "out").manifest.files
