"""Stores that read their images from the source's own files."""

import os
import pickle
import shutil

import psutil
import pytest
import torch
from torchvision import datasets

import dali_pipes as dp
from dali_pipes.store import in_place
from dali_pipes.tools import generated
from tests import native
from tests.helpers import encoded, epoch, jpeg_files, loader, noise, said, tar_of, write
from tests.store.contents import contents, size_of, spoil

FILES = {
    **jpeg_files("a/0.jpg", "a/1.jpg", "b/2.jpg"),
    "b/3.png": encoded(noise(9, 7), "PNG"),
    "b/4.bmp": encoded(noise(9, 7, seed=1), "BMP"),
}


@pytest.fixture
def root(tmp_path):
    return write(tmp_path / "files", FILES)


@pytest.fixture
def store(root, tmp_path):
    return dp.convert("folder", root, tmp_path / "store", copy=False)


def test_it_gives_what_a_copy_gives_and_holds_only_what_needs_repair(root, store):
    assert contents(store) == contents(dp.convert("folder", root))
    assert (store.manifest.counts["in_place"], store.manifest.version) == (4, 3)
    assert (store.source.read_column("image.place")[:, 0] >= 0).tolist() == [False] * 4 + [True]
    assert dp.Dataset(store, load_bytes=True)[3][0] == FILES["b/3.png"]
    store.verify()


def test_photos_take_under_a_hundredth_of_their_size(tmp_path):
    generated.photos(tmp_path / "files", 12)
    dp.convert("folder", tmp_path / "files", tmp_path / "store", copy=False)
    assert size_of(tmp_path / "store") < size_of(tmp_path / "files") / 100


@pytest.mark.parametrize("kind", ["tar", "coco", "csv", "paths", "dataset"])
def test_other_sources(kind, root, tmp_path):
    write(tmp_path, {"all.tar": tar_of(FILES)})
    write(root, {"t.csv": "file,label\na/0.jpg,x\nb/2.jpg,y\n"})
    native.coco(tmp_path / "coco", [{"segmentation": native.rectangle(4, 6, 20, 10)}], 2)
    arguments = {
        "tar": ["tar", tmp_path / "all.tar"],
        "coco": ["coco", tmp_path / "coco"],
        "csv": ["csv", root],
        "paths": [sorted(root.glob("*/*"))],
        "dataset": [datasets.ImageFolder(root)],
    }[kind]
    options = {"split": "val"} if kind == "coco" else {}
    store, _ = said(dp.convert, *arguments, copy=False, **options)
    assert store.manifest.counts["in_place"] >= 2
    assert contents(store) == contents(said(dp.convert, *arguments, **options)[0])


def test_a_compressed_tar_is_copied_with_a_warning(tmp_path):
    write(tmp_path, {"all.tar.gz": tar_of(FILES, "gz")})
    store, warned = said(dp.convert, "tar", tmp_path / "all.tar.gz", copy=False)
    assert "the store holds all images" in warned
    assert len(contents(store)) == 5


@pytest.mark.parametrize("fault", ["gone", "same size", "longer", "swapped", "pipe"])
def test_a_changed_file_is_an_error_that_names_it(root, store, fault):
    path = root / "a/1.jpg"
    if fault == "same size":
        spoil(path)
    elif fault == "longer":
        path.write_bytes(FILES["a/1.jpg"] + b"\0")
    elif fault == "swapped":
        path.write_bytes(FILES["a/0.jpg"])
    else:
        path.unlink()
        if fault == "pipe":
            os.mkfifo(path)
    for read in (store.verify, lambda: epoch(store), lambda: dp.Dataset(store)[1]):
        with pytest.raises(dp.StoreError, match=r"a/1\.jpg .*update=True"):
            read()
    assert len(epoch(store.select([0, 2]))) == 1


def test_a_dataset_that_has_moved_can_be_pointed_to(root, store, tmp_path):
    before = contents(store)
    moved = root.rename(tmp_path / "moved")
    with pytest.raises(dp.StoreError, match="root="):
        epoch(store)
    assert contents(pickle.loads(pickle.dumps(dp.Store(store.path, root=moved)))) == before
    dp.convert("folder", moved, store.path, copy=False)
    assert contents(dp.Store(store.path)) == before

    copied = shutil.copytree(
        moved, tmp_path / "copied", copy_function=shutil.copy
    )  # with new times
    shutil.rmtree(moved)
    again = dp.convert("folder", copied, store.path, copy=False, update=True)
    assert (contents(again), again.source.identity) == (before, store.source.identity)


def test_files_are_read_once_and_ahead_and_none_stays_open(jpegs, monkeypatch, tmp_path):
    store = dp.convert(jpegs.filenames(absolute=True), copy=False)
    asked, ahead, read_all = [], [], in_place.FilesInPlace._read_all

    def noting(self, files):
        asked.extend(file.row for file in files)
        return read_all(self, files)

    def noting_ahead(self, places, read_ahead=in_place.FilesInPlace.read_ahead):
        ahead.extend(in_place.shard_of(places[:, 0]).tolist())
        return read_ahead(self, places)

    monkeypatch.setattr(in_place.FilesInPlace, "_read_all", noting)
    monkeypatch.setattr(in_place.FilesInPlace, "read_ahead", noting_ahead)
    epoch(store, 2)
    assert set(asked) == set(range(23))
    assert all(asked.count(row) <= ahead.count(row) for row in range(23))
    assert not [file for file in psutil.Process().open_files() if file.path.endswith(".jpg")]


def test_views_join_stores_in_place_with_copies(root, store):
    copied = dp.convert("folder", root)
    mixed = dp.concat([copied, store, store.select([4, 0])])
    assert contents(mixed) == contents(dp.concat([copied, copied, copied.select([4, 0])]))
    assert len(epoch(mixed, 4, train=True, shuffle="blocks")) == 3


def test_a_loader_reads_an_image_folder_in_place(root):
    with loader(datasets.ImageFolder(root), dtype=torch.uint8) as batches:
        assert batches.store.manifest.is_in_place
        assert next(iter(batches))[1].tolist() == [0, 0, 1, 1, 1]


def test_what_cannot_be_in_place_is_refused(root, store):
    with pytest.raises(dp.OptionError, match="must be a folder"):
        dp.convert("folder", root, "memory://store", copy=False)
    with pytest.raises(dp.StoreError, match="copy=False, not True"):
        dp.convert("folder", root, store.path)
