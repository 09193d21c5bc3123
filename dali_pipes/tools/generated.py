"""Made-up datasets in real on-disk formats, for the demo and the benchmark."""

import colorsys
import json
import struct
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from dali_pipes.aliases import JsonObject

SHAPES = ("cross", "disc", "ring", "square", "triangle")


def shapes(root: Path, split: str, count: int, seed: int) -> None:
    """JPEGs of bright shapes on dark noise, in one folder a class."""
    random = np.random.default_rng(seed)
    for number in range(count):
        shape = SHAPES[number % len(SHAPES)]
        width, height = random.integers(56, 72, 2).tolist()
        image = Image.fromarray(random.integers(0, 90, (height, width, 3), np.uint8))
        x, y = (np.array([width, height]) / 2 + random.uniform(-5, 5, 2)).tolist()
        radius, turn = random.uniform(14, 20), random.uniform(-15, 15)
        colour = tuple(round(255 * part) for part in colorsys.hsv_to_rgb(random.random(), 0.6, 1))
        pen = ImageDraw.Draw(image)
        if shape == "cross":
            pen.line((x - radius, y, x + radius, y), colour, 7)
            pen.line((x, y - radius, x, y + radius), colour, 7)
        elif shape in ("disc", "ring"):
            pen.circle((x, y), radius, colour if shape == "disc" else None, colour, 5)
        else:
            pen.regular_polygon((x, y, radius * 1.15), 4 if shape == "square" else 3, turn, colour)
        _save(image, root / split / shape / f"{number:05d}.jpg", 90)


def photos(root: Path, count: int) -> None:
    """JPEGs with about the size, in pixels and in bytes, of ImageNet's."""
    random = np.random.default_rng(0)
    for number in range(count):
        image = _texture(random, ((500, 375), (500, 333), (375, 500))[number % 3])
        _save(image, root / f"class{number % 10}" / f"{number:05d}.jpg", 96)


def emnist(root: Path, count: int) -> None:
    """Noise as the IDX files of EMNIST's balanced training split."""
    random = np.random.default_rng(0)
    folder = root / "EMNIST" / "raw"
    folder.mkdir(parents=True)
    for split in ("train", "test"):  # torchvision's class checks for both
        for kind, shape, high in (("images", (count, 28, 28), 256), ("labels", (count,), 47)):
            header = struct.pack(f">{len(shape) + 1}I", 0x800 + len(shape), *shape)
            path = folder / f"emnist-balanced-{split}-{kind}-idx{len(shape)}-ubyte"
            path.write_bytes(header + random.integers(0, high, shape, np.uint8).tobytes())


def cifar10(root: Path, count: int) -> None:
    """Noise as the binary batches of CIFAR-10's training split."""
    random = np.random.default_rng(0)
    root.mkdir(parents=True)
    for batch in range(1, 6):
        records = random.integers(0, 256, (count // 5, 3073), np.uint8)
        records[:, 0] %= 10
        records.tofile(root / f"data_batch_{batch}.bin")


def coco(root: Path, count: int) -> None:
    """COCO's validation split, with seven twelve-cornered objects an image."""
    random = np.random.default_rng(0)
    images = []
    entries: list[JsonObject] = []
    for number in range(count):
        _save(_texture(random, (640, 480)), root / "val2017" / f"{number}.jpg", 96)
        images.append({"id": number, "file_name": f"{number}.jpg", "width": 640, "height": 480})
        for _ in range(7):
            corners = _blob(random, (640, 480), 100)
            low, high = corners.min(0), corners.max(0)
            shape = {"bbox": [*low, *(high - low)], "segmentation": [corners.ravel().tolist()]}
            entries.append({"id": len(entries), "image_id": number, "category_id": 1, **shape})
    document = {"images": images, "annotations": entries, "categories": [{"id": 1, "name": "blob"}]}
    (root / "annotations").mkdir()
    (root / "annotations" / "instances_val2017.json").write_text(json.dumps(document))


def cityscapes(root: Path, count: int) -> None:
    """Cityscapes' training split: PNGs of 2048×1024 with class masks."""
    random, size = np.random.default_rng(0), (2048, 1024)
    for number in range(count):
        mask = Image.new("L", size)
        for label in range(34):
            ImageDraw.Draw(mask).polygon(_blob(random, size, 400).ravel().tolist(), label)
        smooth = _texture(random, (size[0] // 6, size[1] // 6)).resize(size)
        _save(smooth, root / f"leftImg8bit/train/city/city_{number}_leftImg8bit.png")
        _save(mask, root / f"gtFine/train/city/city_{number}_gtFine_labelIds.png")


def videos(root: Path, count: int, seconds: int = 7) -> None:
    """Drifting textures with UCF101's size, frame rate and codec, and silence."""
    import av

    random = np.random.default_rng(0)
    (root / "drift").mkdir(parents=True)
    for number in range(count):
        pixels = np.asarray(_texture(random, (160, 120)).resize((320, 240)))
        with av.open(root / "drift" / f"{number}.avi", "w") as container:
            video = container.add_stream("mpeg4", 25, width=320, height=240, bit_rate=800_000)
            audio = container.add_stream("mp3", 44100)
            for tick in range(25 * seconds):
                sound = av.AudioFrame.from_ndarray(np.zeros((2, 1764), np.float32), "fltp")
                sound.rate = 44100
                frame = av.VideoFrame.from_ndarray(np.roll(pixels, tick, 1))
                container.mux([*video.encode(frame), *audio.encode(sound)])
            container.mux([*video.encode(), *audio.encode()])


def _texture(random: np.random.Generator, size: tuple[int, int]) -> Image.Image:
    pixels = np.full((size[1], size[0], 3), 128.0)
    for grain, strength in ((64, 0.5), (12, 0.25), (3, 0.15), (1, 0.07)):
        noise = random.integers(0, 256, (size[1] // grain, size[0] // grain, 3), np.uint8)
        layer = Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC)
        pixels += strength * (np.asarray(layer) - 128.0)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _blob(random: np.random.Generator, size: tuple[int, int], radius: int) -> np.ndarray:
    spokes = random.uniform(0.3, 1, 12) * radius * np.exp(2j * np.pi * np.arange(12) / 12)
    centre = random.uniform(radius, np.subtract(size, radius))
    return np.asarray(centre + np.column_stack([spokes.real, spokes.imag]))


def _save(image: Image.Image, path: Path, quality: int = 90) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, quality=quality)
