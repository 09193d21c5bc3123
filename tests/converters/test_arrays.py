"""The MNIST family, SVHN and CIFAR."""

import hashlib
import os
import pickle
import zipfile

import numpy as np
import pytest
import scipy.io
import torch
from torchvision import datasets

import dali_pipes as dp
from dali_pipes.converters.datasets import cifar, mnist, svhn
from dali_pipes.converters.discovery.downloads import Download
from tests.helpers import epoch, idx_of, noise, pixels_of, tar_of, write

IMAGES = np.stack([noise(28, 20, 1, seed) for seed in range(12)])
LABELS = np.arange(12) % 10
COLOUR = np.stack([noise(32, 32, 3, seed) for seed in range(10)])


def idx_files(prefix, labels=LABELS, suffix=""):
    return {
        f"{prefix}-images-idx3-ubyte{suffix}": idx_of(IMAGES, bool(suffix)),
        f"{prefix}-labels-idx1-ubyte{suffix}": idx_of(labels, bool(suffix)),
    }


def test_the_real_mnist_test_set_comes_out_exactly(data, tmp_path):
    import gzip

    for path in (data / "mnist/MNIST/raw").iterdir():
        plain = gzip.decompress(path.read_bytes())
        write(tmp_path / "MNIST/raw", {path.stem: plain, path.stem.replace("t10k", "train"): plain})
    oracle = datasets.MNIST(tmp_path, train=False)
    store = dp.convert("mnist", data / "mnist", split="VAL")
    images, labels = map(torch.cat, zip(*epoch(store, 512, dtype=torch.uint8), strict=True))
    assert torch.equal(images[:, 0], oracle.data)
    assert torch.equal(labels, oracle.targets)
    torch.testing.assert_close(epoch(store, 999)[0][0][:, 0], oracle.data[:999] / 255)


@pytest.mark.parametrize(
    ("name", "folder"), [("mnist", "MNIST"), ("fashion-mnist", "FashionMNIST")]
)
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_pairs_in_either_root(tmp_path, name, folder, suffix):
    write(tmp_path / folder / "raw", idx_files("train", suffix=suffix))
    for root in (tmp_path, tmp_path / folder / "raw"):
        store = dp.convert(name, root)
        assert store.input_shape == (1, 28, 20)
        assert (pixels_of(store)[..., 0] == IMAGES).all()
        assert (store.labels == LABELS).all()
    assert name == "mnist" or store.classes == datasets.FashionMNIST.classes


def test_idx_by_path_with_and_without_labels(tmp_path):
    write(tmp_path, {"x": idx_of(IMAGES, True), "y": idx_of(LABELS)})
    both = dp.convert("mnist", image_path=tmp_path / "x", label_path=tmp_path / "y")
    assert (both.labels == LABELS).all()
    assert set(dp.convert("mnist", image_path=tmp_path / "x").labels) == {-1}


@pytest.mark.parametrize(
    "variant", ["byclass", "bymerge", "balanced", "letters", "digits", "mnist"]
)
def test_emnist_is_upright_with_the_published_characters(tmp_path, data, variant):
    write(tmp_path, idx_files(f"emnist-{variant}-train", LABELS + (variant == "letters")))
    store = dp.convert("emnist", tmp_path, variant=variant)
    mapping = (data / f"emnist/EMNIST/raw/emnist-{variant}-mapping.txt").read_text()
    assert store.classes == [chr(int(line.split()[-1])) for line in mapping.splitlines()]
    assert (store.labels == LABELS).all()
    assert store.input_shape == (1, 20, 28)
    assert (pixels_of(store)[..., 0] == IMAGES.swapaxes(1, 2)).all()
    assert (dp.Dataset(store, backend="numpy")[3][0] == IMAGES[3].T).all()


def test_emnist_from_its_zip_resized_and_as_rgb(tmp_path):
    with zipfile.ZipFile(tmp_path / "gzip.zip", "w") as archive:
        for name, content in idx_files("emnist-byclass-test", suffix=".gz").items():
            archive.writestr(f"gzip/{name}", content)
    store = dp.convert("emnist", tmp_path, split="validation")
    assert (pixels_of(store, mode="RGB") == IMAGES.swapaxes(1, 2)[..., None].repeat(3, 3)).all()
    assert dp.convert("emnist", tmp_path, split="test", short_side=10).input_shape == (1, 10, 14)


def test_loaders_balance_the_training_split_only(tmp_path):
    skewed = [0] * 9 + [1, 1, 2]
    write(
        tmp_path,
        idx_files("emnist-byclass-train", skewed) | idx_files("emnist-byclass-test", skewed),
    )
    made = dp.loaders("emnist", tmp_path, sample_to_balance=True, batch_size=128, device="cpu")
    assert list(made) == ["train", "val"]
    (images, labels), (_, others) = (next(iter(loader)) for loader in made.values())
    assert images.shape == (7, 1, 20, 28)
    assert labels.bincount().tolist() == [4, 2, 1]
    assert others.tolist() == skewed


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (idx_of(LABELS), idx_of(LABELS), "magic number 2049.*2051"),
        (idx_of(IMAGES)[:-5], idx_of(LABELS), "6,715 bytes.*6,720"),
        (idx_of(IMAGES), idx_of(LABELS[:11]), "11 labels.*12 images"),
        (idx_of(IMAGES), idx_of(LABELS + 1), "label 10"),
        (idx_of(IMAGES, True)[:-30], idx_of(LABELS), "broken gzip"),
        (b"<!DOCTYPE html><html>", idx_of(LABELS), "HTML page"),
        (b"", idx_of(LABELS), "0 bytes"),
        (idx_of(IMAGES[:0]), idx_of([]), "empty"),
    ],
    ids=range(8),
)
def test_broken_idx_is_named_and_leaves_nothing(tmp_path, images, labels, message):
    write(tmp_path / "in", {"train-images-idx3-ubyte": images, "train-labels-idx1-ubyte": labels})
    with pytest.raises(dp.DaliPipesError, match=f"train-.*{message}"):
        dp.convert("mnist", tmp_path / "in", tmp_path / "out")
    assert os.listdir(tmp_path) == ["in"]


def save_svhn(path, labels=range(1, 11)):
    scipy.io.savemat(path, {"X": COLOUR.transpose(1, 2, 3, 0), "y": np.uint8(labels)[:, None]})


@pytest.mark.parametrize("split", ["train", "test", "extra"])
def test_svhn_equals_torchvision(tmp_path, monkeypatch, split):
    save_svhn(tmp_path / f"{split}_32x32.mat")
    monkeypatch.setattr(datasets.SVHN, "_check_integrity", lambda self: True)
    oracle, store = datasets.SVHN(tmp_path, split), dp.convert("svhn", tmp_path, split=split)
    assert (pixels_of(store) == oracle.data.transpose(0, 2, 3, 1)).all()
    assert store.labels.tolist() == oracle.labels.tolist() == [*range(1, 10), 0]


def test_broken_svhn(tmp_path):
    save_svhn(tmp_path / "train_32x32.mat", range(10))
    write(tmp_path, {"test_32x32.mat": b"MATLAB 7.3 MAT-file" + bytes(600)})
    for split, message in [
        ("train", r"label 0 .* 1\.\.10"),
        ("test", "v7.3.*housenumbers/test_32x32.mat"),
        ("extra", "splits there are train, test"),
    ]:
        with pytest.raises(dp.DaliPipesError, match=message):
            dp.convert("svhn", tmp_path, split=split)


def cifar10_files():
    planes = COLOUR.transpose(0, 3, 1, 2).reshape(5, 2, -1)
    files = {"batches.meta": {"label_names": list("abcdefghij")}}
    for i in range(5):
        files[f"data_batch_{i + 1}"] = {"data": planes[i], "labels": [2 * i, 2 * i + 1]}
    return {f"cifar-10-batches-py/{name}": pickle.dumps(value, 2) for name, value in files.items()}


def test_cifar10_equals_torchvision_unpacked_or_not(tmp_path, monkeypatch):
    write(tmp_path / "plain", cifar10_files())
    write(tmp_path / "packed", {"cifar-10-python.tar.gz": tar_of(cifar10_files(), "gz")})
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    oracle = datasets.CIFAR10(tmp_path / "plain")
    for root in ("plain", "packed", "plain/cifar-10-batches-py"):
        store = dp.convert("cifar10", tmp_path / root)
        assert (pixels_of(store) == oracle.data).all()
        assert (store.labels.tolist(), store.classes) == (oracle.targets, oracle.classes)


def test_cifar100_binary_and_python_agree_on_fine_and_coarse_labels(tmp_path):
    planes = COLOUR.transpose(0, 3, 1, 2).reshape(10, -1)
    coarse, fine = np.arange(10, dtype="u1"), np.arange(90, 100, dtype="u1")
    batch = {b"data": planes, b"fine_labels": fine.tolist(), b"coarse_labels": coarse.tolist()}
    write(tmp_path / "a", {"cifar-100-python/test": pickle.dumps(batch)})
    write(tmp_path / "b", {"test.bin": np.column_stack([coarse, fine, planes]).tobytes()})
    for root in "ab":
        store = dp.convert("cifar100", tmp_path / root, split="val")
        ((_, targets),) = epoch(store, 10, target=("coarse_label", "label"))
        assert [part.tolist() for part in targets] == [coarse.tolist(), fine.tolist()]
        assert (pixels_of(store) == COLOUR).all()


def test_a_pickle_cannot_run_code(tmp_path):
    write(tmp_path, {"test_batch": f"cos\nmkdir\n(V{tmp_path}/ran\ntR."})
    with pytest.raises(dp.DaliPipesError, match=r"test_batch.*os\.mkdir"):
        dp.convert("cifar10", tmp_path, split="test")
    assert not (tmp_path / "ran").exists()


def offer(server, name, content):
    write(server.folder, {name: content})
    return Download(f"{server.url}/{name}", f"sha256:{hashlib.sha256(content).hexdigest()}")


def test_downloads_are_fetched_once(tmp_path, server, monkeypatch):
    for name, content in idx_files("train", suffix=".gz").items():
        monkeypatch.setitem(mnist.DOWNLOADS, ("mnist", name[:-3]), offer(server, name, content))
    archive = offer(server, "cifar-10-python.tar.gz", tar_of(cifar10_files(), "gz"))
    monkeypatch.setitem(cifar.DOWNLOADS, "cifar10", archive)
    for _ in range(2):
        assert len(dp.convert("mnist", tmp_path / "new", download=True)) == 12
        assert len(dp.convert("cifar10", download=True)) == 10
    assert len(server.requests) == 3
    assert (tmp_path / "new/MNIST/raw/train-images-idx3-ubyte.gz").exists()


def test_bad_downloads_leave_nothing(tmp_path, server, monkeypatch):
    monkeypatch.setitem(svhn.DOWNLOADS, "train", offer(server, "train_32x32.mat", b"right"))
    monkeypatch.setitem(svhn.DOWNLOADS, "test", Download(f"{server.url}/absent", "md5:00"))
    write(server.folder, {"train_32x32.mat": b"wrong"})
    for split, message in [("train", "train_32x32.mat.*wrong checksum"), ("test", "absent.*404")]:
        with pytest.raises(dp.DaliPipesError, match=message):
            dp.convert("svhn", tmp_path / "new", split=split, download=True)
    assert not os.listdir(tmp_path / "new")


def test_download_checksums_are_torchvisions():
    def listed(*downloads):
        return {(item.url.rpartition("/")[2], item.checksum[4:]) for item in downloads}

    known = {*datasets.MNIST.resources, *datasets.FashionMNIST.resources}
    known |= {(kind.filename, kind.tgz_md5) for kind in (datasets.CIFAR10, datasets.CIFAR100)}
    known.add(("gzip.zip", datasets.EMNIST.md5))
    ours = listed(*mnist.DOWNLOADS.values(), *cifar.DOWNLOADS.values(), mnist.EMNIST_DOWNLOAD)
    assert ours == known
