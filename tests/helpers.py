import gzip
import io
import os
import struct
import subprocess
import sys
import tarfile
import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

import dali_pipes as dp
from dali_pipes.wrappers.config import compile_config

REPO = Path(__file__).parent.parent
DATA = Path(os.environ.get("DALI_PIPES_TEST_DATA", REPO.parent / "shared" / "data"))
#: Where the GPU tests run. "cpu" rehearses them.
DEVICE = os.environ.get("DALI_PIPES_TEST_DEVICE", "cuda")


def noise(height, width, channels=3, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)
    return pixels[..., 0] if channels == 1 else pixels


def scenery(seed):
    """A picture with a photo's traits: gradients, sharp edges, texture and a little grain."""
    random = np.random.default_rng(seed)
    size = [(500, 375), (375, 500), (431, 333)][seed % 3]
    image = Image.fromarray(noise(3, 4, seed=seed) // 2 + 40).resize(size, Image.BICUBIC)
    for _ in range(12):
        corner, colour = (
            random.integers(0, size),
            random.integers(10, 246) + random.integers(-60, 60, 3),
        )
        box = [*corner, *corner + random.integers(10, 150, 2)]
        ImageDraw.Draw(image).ellipse(box, tuple(colour.clip(0, 255).tolist()))
    texture = Image.fromarray(noise(60, 80, 1, seed)).resize(size, Image.BICUBIC)
    grain = (np.asarray(texture) - 128.0) / 8 + random.normal(0, 2, size[::-1])
    return (np.asarray(image) + grain[..., None]).clip(0, 255).astype(np.uint8)


def encoded(pixels=None, form="JPEG", **options):
    buffer = io.BytesIO()
    Image.fromarray(noise(20, 24) if pixels is None else pixels).save(buffer, form, **options)
    return buffer.getvalue()


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def jpeg_files(*names):
    return {name: encoded(noise(20, 24 + i, seed=i)) for i, name in enumerate(names)}


def tar_of(files, compression=""):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as tar:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def idx_of(array, zipped=False):
    array = np.asarray(array, np.uint8)
    data = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
    return gzip.compress(data) if zipped else data


def loader(store, batch_size=8, **options):
    return dp.Loader(store, batch_size, **{"device": "cpu", **options})


def for_gpu(made):
    """A loader's recipe, compiled for a GPU that need not be there."""
    return compile_config(made.frozen_config.with_hardware(device=torch.device("cuda"))).pipeline


def tensors(value):
    """All that batches hold, in a flat list."""
    if isinstance(value, torch.Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    return [] if isinstance(value, int) else [one for item in items for one in tensors(item)]


def epoch(store, batch_size=8, **options):
    with loader(store, batch_size, **options) as batches:
        return list(batches)


def images_of(store, **options):
    """One epoch's images, one by one, as uint8 unless told otherwise."""
    batches = epoch(store, **{"dtype": torch.uint8, **options})
    return [image for images, _ in batches for image in images]


def pixels_of(store, **options):
    return np.stack([image.permute(1, 2, 0).numpy() for image in images_of(store, **options)])


def rows_of(batches):
    return [row for _, rows in batches for row in rows.tolist()]


def python(*arguments, check=True, timeout=200, **options):
    options.setdefault("env", {**os.environ, "PYTHONPATH": str(REPO)})
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def torchrun(ranks, *arguments, **options):
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    return python(*launch, "--nproc-per-node", ranks, *arguments, **options)


def samples_of(store, **options):
    """One epoch as single (image, target) pairs."""
    samples = []
    for images, targets in epoch(store, **options):
        each = zip(*targets, strict=True) if isinstance(targets, tuple) else targets
        samples += zip(images, each, strict=True)
    return samples


def targets_of(store, **options):
    return [target for _, target in samples_of(store, **options)]


def said(function, *arguments, **options):
    """The result, and the text of dali-pipes' warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*arguments, **options)
    return result, "\n".join(str(w.message) for w in caught if w.category is dp.DaliPipesWarning)


def classes_by_file(store):
    names = [store.classes[label] if label >= 0 else None for label in store.labels]
    return dict(zip(store.filenames(basename=True), names, strict=True))


def named_boxes(store):
    """For each sample, each object's class and its rounded box."""
    return [
        [
            (store.classes[label], *np.rint(box).astype(int).tolist())
            for label, box in zip(objects["labels"], objects["boxes"].numpy(), strict=True)
        ]
        for _, objects in dp.Dataset(store)
    ]
