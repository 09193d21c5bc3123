"""MNIST, Fashion-MNIST and EMNIST: pairs of IDX files."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from string import ascii_lowercase, ascii_uppercase, digits
from typing import Literal, NamedTuple

import numpy as np

from dali_pipes.aliases import StrPath
from dali_pipes.converters.discovery import splits
from dali_pipes.converters.discovery.classes import check_labels
from dali_pipes.converters.discovery.downloads import Download, download_root, first_file, obtain
from dali_pipes.converters.formats import archives, idx, text
from dali_pipes.converters.source import Block, Contents, Request, Source
from dali_pipes.errors import OptionError, SourceError, one_of
from dali_pipes.fields import Field

_MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
_FASHION_URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
DOWNLOADS = {
    (dataset, name): Download(f"{url}{name}.gz", f"md5:{md5}")
    for dataset, url, name, md5 in [
        ("mnist", _MNIST_URL, "train-images-idx3-ubyte", "f68b3c2dcbeaaa9fbdd348bbdeb94873"),
        ("mnist", _MNIST_URL, "train-labels-idx1-ubyte", "d53e105ee54ea40749a09fcbcd1e9432"),
        ("mnist", _MNIST_URL, "t10k-images-idx3-ubyte", "9fb629c4189551a2d022fa330f9573f3"),
        ("mnist", _MNIST_URL, "t10k-labels-idx1-ubyte", "ec29112dd5afa0611ce80d1b7f02629c"),
        (
            "fashion-mnist",
            _FASHION_URL,
            "train-images-idx3-ubyte",
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        ),
        (
            "fashion-mnist",
            _FASHION_URL,
            "train-labels-idx1-ubyte",
            "25c81989df183df01b3e8a0aad5dffbe",
        ),
        (
            "fashion-mnist",
            _FASHION_URL,
            "t10k-images-idx3-ubyte",
            "bef4ecab320f06d8554ea6380940ec79",
        ),
        (
            "fashion-mnist",
            _FASHION_URL,
            "t10k-labels-idx1-ubyte",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
    ]
}
EMNIST_DOWNLOAD = Download(
    "https://biometrics.nist.gov/cs_links/EMNIST/gzip.zip", "md5:58c8d27c78d21e728a6bc7b3cc06412e"
)

_GARMENTS = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat",
    "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip
#: Lower-case letters that look like their capitals share those classes.
_MERGED = digits + ascii_uppercase + "abdefghnqrt"
_EMNIST_CLASSES = {
    "byclass": digits + ascii_uppercase + ascii_lowercase,
    "bymerge": _MERGED,
    "balanced": _MERGED,
    "letters": ascii_lowercase,
    "digits": digits,
    "mnist": digits,
}


class _Kind(NamedTuple):
    classes: Sequence[str]
    first_label: int = 0
    axes: Literal["HWC", "WHC"] = "HWC"


def mnist(
    request: Request, *, image_path: StrPath | None = None, label_path: StrPath | None = None
) -> Source:
    """Handwritten digits, 1×28×28; splits train and test."""
    paths = _given(request, image_path, label_path) or _classic(request, "MNIST")
    return _source(request, paths, _Kind(digits))


def fashion_mnist(
    request: Request, *, image_path: StrPath | None = None, label_path: StrPath | None = None
) -> Source:
    """Ten kinds of clothing, 1×28×28; splits train and test."""
    paths = _given(request, image_path, label_path) or _classic(request, "FashionMNIST")
    return _source(request, paths, _Kind(_GARMENTS))


def emnist(
    request: Request,
    *,
    variant: str = "byclass",
    image_path: StrPath | None = None,
    label_path: StrPath | None = None,
) -> Source:
    """Handwritten characters in six variants, 1×28×28; splits train and test."""
    variant = one_of("variant", str(variant).lower(), _EMNIST_CLASSES)
    if str(request.split).lower() in _EMNIST_CLASSES:
        raise OptionError(
            f"{request.split!r} is a variant of emnist, not a split; pass variant={request.split!r}"
            " with split='train' or 'test'."
        )
    kind = _Kind(_EMNIST_CLASSES[variant], first_label=1 if variant == "letters" else 0, axes="WHC")
    if paths := _given(request, image_path, label_path):
        return _source(request, paths, kind, variant=variant)
    root = download_root(request)
    folders = [root / "EMNIST" / "raw", root / "raw", root, root / "gzip"]
    prefixes = {split: f"emnist-{variant}-{split}" for split in ("train", "test")}
    names = _names(prefixes[_split(request)])
    found = [path for name in names if (path := _find(folders, name))]
    if len(found) == 2:
        return _source(request, found, kind, variant=variant)
    absent = next(name for name in names if not _find(folders, name))
    archive = first_file(folders, ["gzip.zip"]) or obtain(
        request, EMNIST_DOWNLOAD, folders[0], _missing(request, absent, folders, prefixes)
    )

    def members() -> list[tuple[str, bytes]]:
        files = archives.read_members(archive, lambda name: name.removesuffix(".gz") in names)
        if len(files) != 2:
            raise SourceError(f"{archive} does not hold both {names[0]} and {names[1]}.")
        return [(f"{archive}/{name}", data) for name, data in sorted(files.items())]

    return _source(request, [archive], kind, members, variant=variant)


def _split(request: Request) -> str:
    return splits.choose(request.split, ("train", "test"), request.name)


def _names(prefix: str) -> list[str]:
    return [f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte"]


def _find(folders: list[Path], name: str) -> Path | None:
    dotted = name.replace("-idx", ".idx")  # as the original archives unpack on Windows
    return first_file(folders, [name, f"{name}.gz", dotted, f"{dotted}.gz", f"{name}/{name}"])


def _missing(request: Request, name: str, folders: list[Path], prefixes: dict[str, str]) -> str:
    present = [
        split
        for split, prefix in prefixes.items()
        if all(_find(folders, file) for file in _names(prefix))
    ]
    rest = f" Only the split {present[0]!r} is there." if present else ""
    return (
        f"{request.name}'s split {_split(request)!r} needs {name}[.gz], which is in neither "
        f"{folders[0]} nor {folders[2]}.{rest}"
    )


def _classic(request: Request, folder: str) -> list[Path]:
    """The images' and the labels' file of MNIST or Fashion-MNIST, fetched if need be."""
    root = download_root(request)
    folders = [root / folder / "raw", root / "raw", root, root / folder]
    prefixes = {"train": "train", "test": "t10k"}
    paths = []
    for name in _names(prefixes[_split(request)]):
        path = _find(folders, name)
        if path is None:
            missing = _missing(request, name, folders, prefixes)
            path = obtain(request, DOWNLOADS[request.name, name], folders[0], missing)
        paths.append(path)
    return paths


def _given(request: Request, images: StrPath | None, labels: StrPath | None) -> list[Path]:
    if images is None and labels is not None:
        raise OptionError("label_path= needs image_path= as well.")
    paths = []
    for given in filter(None, (images, labels)):
        path = Path(given).expanduser()
        if request.root is not None and not path.exists():
            path = request.root / path
        if not path.is_file():
            raise SourceError(f"{path} does not exist.")
        paths.append(path.absolute())
    return paths


def _source(
    request: Request,
    paths: list[Path],
    kind: _Kind,
    load: Callable[[], list[tuple[str, bytes]]] | None = None,
    **reuse_key: str,
) -> Source:
    def read(scratch: Path) -> Contents:
        files = load() if load else [(str(path), text.read(path)) for path in paths]
        return _contents(files, paths[0].parent, kind)

    names = {"files": [path.name for path in paths]}
    return Source(paths[0].parent, _split(request), paths, read, {**reuse_key, **names})


def _contents(files: list[tuple[str, bytes]], root: Path, kind: _Kind) -> Contents:
    """`files` are the images and, unless the set is unlabelled, the labels."""
    image_name, data = files[0]
    images = idx.parse(data, image_name, 3)
    labels = np.full(len(images), -1)
    for label_name, data in files[1:]:
        labels = idx.parse(data, label_name, 1).astype(np.int64) - kind.first_label
        if len(labels) != len(images):
            raise SourceError(
                f"{label_name} holds {len(labels):,} labels but {image_name} holds "
                f"{len(images):,} images; download both again."
            )
        check_labels(labels + kind.first_label, kind.first_label, len(kind.classes), label_name)
    block = Block(os.path.relpath(image_name, root), images[..., None], {"label": labels})
    fields = {"label": Field("label", tuple(kind.classes))}
    return Contents(fields, blocks=[block], length=len(images), axes=kind.axes, mode="L")
