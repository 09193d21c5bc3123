"""Street View House Numbers, in its cropped-digit format."""

from pathlib import Path
from string import digits

import numpy as np

from dali_pipes.converters.discovery import splits
from dali_pipes.converters.discovery.classes import check_labels
from dali_pipes.converters.discovery.downloads import Download, download_root, first_file, obtain
from dali_pipes.converters.formats import mat
from dali_pipes.converters.source import Block, Contents, Request, Source
from dali_pipes.errors import SourceError, listing
from dali_pipes.fields import Field

DOWNLOADS = {
    split: Download(f"http://ufldl.stanford.edu/housenumbers/{split}_32x32.mat", f"sha256:{digest}")
    for split, digest in {
        "train": "435e94d69a87fde4fd4d7f3dd208dfc32cb6ae8af2240d066de1df7508d083b8",
        "test": "cdce80dfb2a2c4c6160906d0bd7c68ec5a99d7ca4831afa54f09182025b6a75b",
        "extra": "a133a4beb38a00fcdda90c9489e0c04f900b660ce8a316a5e854838379a71eb3",
    }.items()
}


def svhn(request: Request) -> Source:
    """House-number digits, 3×32×32; splits train, test and extra."""
    split = splits.choose(request.split, DOWNLOADS, "svhn")
    root = download_root(request)
    folders = [root, root / "SVHN", root / "svhn"]
    found = {name: first_file(folders, [f"{name}_32x32.mat"]) for name in DOWNLOADS}
    missing = f"svhn's split {split!r} needs {split}_32x32.mat, which is not in {root}."
    if present := [name for name, file in found.items() if file]:
        missing += f" The splits there are {listing(present)}."
    if first_file([root, root / split], ["digitStruct.mat"]):
        missing += " Its digitStruct.mat belongs to the full-number format, which is not read."
    path = found[split] or obtain(request, DOWNLOADS[split], root, missing)
    return Source(path.parent, split, [path], lambda _: _read(path, split))


def _read(path: Path, split: str) -> Contents:
    instead = f"get the cropped digits from {DOWNLOADS[split].url}"
    variables = mat.load(path, path, ["X", "y"], instead)
    images, labels = variables["X"], variables["y"].ravel()
    if images.ndim == 3:  # MATLAB drops a last axis of length one
        images = images[..., None]
    if images.ndim != 4 or images.shape[2] != 3 or images.dtype != np.uint8:
        raise SourceError(
            f"{path} has X as {images.dtype} of shape {images.shape}, not as uint8 of "
            f"H×W×3×N; {instead}."
        )
    if len(labels) != images.shape[3]:
        raise SourceError(
            f"{path} holds {len(labels):,} labels but {images.shape[3]:,} images; {instead}."
        )
    check_labels(labels, 1, 10, path)
    block = Block(path.name, images.transpose(3, 0, 1, 2), {"label": labels % 10})
    return Contents({"label": Field("label", tuple(digits))}, blocks=[block], length=len(labels))
