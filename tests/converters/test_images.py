"""What happens to each image on its way into a store."""

import io
import warnings
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageFile, ImageOps
from torchvision import datasets

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.converters.writing.pixels import upright_jpeg_size
from tests.helpers import encoded, images_of, jpeg_files, noise, pixels_of, python, said, write


def on_white(image):
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


@pytest.mark.parametrize("encoding", ["auto", "raw"])
def test_every_awkward_file_loads_as_pillow_shows_it(data, encoding):
    store = dp.convert("folder", data / "awkward", encoding=encoding, on_error="raise")
    assert len(store) == sum(path.is_file() for path in (data / "awkward").rglob("*"))
    for name, image in zip(store.filenames(absolute=True), images_of(store), strict=True):
        with Image.open(name) as original, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            upright = ImageOps.exif_transpose(original)
            deep = upright.mode.startswith("I")
            expected = np.asarray(upright)[..., None] / 257 if deep else on_white(upright)
        gap = np.abs(image.permute(1, 2, 0).numpy() - np.asarray(expected, float))
        assert gap.mean() < 1.5 if name.endswith("Landscape_6.jpg") else gap.max() <= 1, name
    cropped = images_of(store, transforms=[T.RandomResizedCrop(16)], mode="L")
    assert {image.shape for image in cropped} == {(1, 16, 16)}


def test_exif_is_applied_or_ignored_and_counted(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    root = write(tmp_path, {"a/turned.jpg": encoded(noise(20, 30), exif=exif)})
    applied, ignored = dp.convert("folder", root), dp.convert("folder", root, exif="ignore")
    assert images_of(applied)[0].shape == (3, 30, 20)
    assert images_of(ignored)[0].shape == (3, 20, 30)
    assert applied.manifest.counts["exif_applied"] == ignored.manifest.counts["exif_ignored"] == 1


@pytest.mark.parametrize("lenient", [False, True])
def test_unreadable_files_are_skipped_and_listed(tmp_path, monkeypatch, lenient):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    bad = {"a/cut.jpg": encoded(noise(99, 99))[:2000], "a/empty.png": b"", "a/page.jpg": b"<html>"}
    root = write(tmp_path / "in", bad | jpeg_files("a/good.jpg", "b/good.jpg"))
    (root / "b/link.jpg").symlink_to("nowhere")
    with pytest.raises(dp.DaliPipesError, match=r"a/cut\.jpg.*truncated"):
        dp.convert("folder", root, on_error="raise")
    with pytest.warns(dp.DaliPipesWarning, match="4 of 6") as caught:
        store = dp.convert("folder", root)
    assert len(caught) == 1
    assert (store.filenames(), store.labels.tolist()) == (["a/good.jpg", "b/good.jpg"], [0, 1])
    reasons = {entry.filename: entry.reason for entry in store.skipped}
    for name, word in zip(
        [*bad, "b/link.jpg"], ["truncated", "empty", "HTML", "No such"], strict=True
    ):
        assert word in reasons[name]


def test_fifty_failures_in_a_row_stop(tmp_path):
    root = write(tmp_path, {f"a/{i:02}.jpg": b"" for i in range(50)} | jpeg_files("b/good.jpg"))
    with pytest.raises(dp.DaliPipesError, match=r"50 samples in a row.*49\.jpg"):
        dp.convert("folder", root)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"form": "PNG"}], ids=str)
def test_whatever_conversion_accepts_dali_decodes(options):
    random, whole = np.random.default_rng(0), encoded(noise(66, 16) // 64 * 64, **options)
    samples = []
    for _ in range(1500):
        damaged = bytearray(whole)
        damaged[random.integers(2, min(len(whole), 700))] = random.choice(
            [0, 255, random.integers(256)]
        )
        samples += [(bytes(damaged), 0)] + [(whole, 0)] * (len(samples) % 20 == 0)
    store = dp.convert(samples)
    assert store.skipped
    assert len(images_of(store, batch_size=64, transforms=[T.RandomResizedCrop(8)])) == len(store)


@pytest.mark.parametrize("encoding", ["auto", "jpeg", "raw"])
def test_short_side_shrinks_only_larger_images(tmp_path, encoding):
    smooth = np.asarray(Image.fromarray(noise(3, 4)).resize((301, 200), Image.Resampling.BICUBIC))
    root = write(tmp_path, {"a/1.jpg": encoded(smooth), "a/2.png": encoded(noise(30, 400), "PNG")})
    store = dp.convert("folder", root, short_side=100, encoding=encoding)
    large, small = images_of(store)
    assert small.shape == (3, 30, 400)
    expected = np.asarray(Image.fromarray(smooth).resize((150, 100)), float)
    assert np.abs(large.permute(1, 2, 0).numpy() - expected).mean() < 3
    forms = [Image.open(io.BytesIO(data)).format for data, _ in dp.Dataset(store, load_bytes=True)]
    assert forms == {"auto": ["JPEG", "PNG"], "jpeg": ["JPEG"] * 2, "raw": ["PPM"] * 2}[encoding]


def test_only_tiny_images_of_one_size_become_an_array():
    colour, gray = noise(8, 9), noise(8, 9, 1)
    array = dp.convert([(colour, 0), (gray, 0)])
    assert array.manifest.images.storage == "array"
    assert not list(array.path.glob("shard*"))
    assert (pixels_of(array) == [colour, gray[..., None].repeat(3, 2)]).all()
    for other in (noise(9, 8), encoded(colour)):
        mixed = dp.convert([(colour, 0), (other, 0)])
        assert not (mixed.path / "image.npy").exists()
        assert (images_of(mixed)[0].permute(1, 2, 0).numpy() == colour).all()


def test_quality_compresses_jpegs_anew_only_where_they_shrink(tmp_path):
    pixels = noise(70, 80)
    files = {"a/heavy.jpg": encoded(pixels, quality=98), "a/light.jpg": encoded(pixels, quality=30)}
    write(tmp_path / "in", files | {"a/lossless.png": encoded(pixels, "PNG")})
    store = dp.convert("folder", tmp_path / "in", tmp_path / "out", quality=80)
    heavy, light, lossless = (data for data, _ in dp.Dataset(store, load_bytes=True))
    assert heavy == encoded(np.asarray(Image.open(tmp_path / "in/a/heavy.jpg")), quality=80)
    assert light == files["a/light.jpg"]
    assert lossless.startswith(b"\x89PNG")
    for options, message in [
        ({"quality": 70}, "quality"),
        ({"quality": 101}, "at most 100"),
        ({"quality": 80, "encoding": "raw"}, "takes no quality"),
    ]:
        with pytest.raises(dp.DaliPipesError, match=message):
            dp.convert("folder", tmp_path / "in", tmp_path / "out", **options)


def turned(pixels, orientation, form="PNG", **options):
    exif = Image.Exif()
    exif[274] = orientation
    return encoded(pixels, form, exif=exif, **options)


@pytest.mark.parametrize("form", ["PNG", "WEBP", "TIFF"])
def test_all_eight_orientations(tmp_path, form):
    pixels = noise(5, 7)
    across = pixels.swapaxes(0, 1)
    shown = [pixels, pixels[:, ::-1], pixels[::-1, ::-1], pixels[::-1]]
    shown += [across, across[:, ::-1], across[::-1, ::-1], across[::-1]]
    write(tmp_path, {f"{n}.png": turned(pixels, n, form, lossless=True) for n in range(1, 9)})
    for image, expected in zip(images_of(dp.convert("folder", tmp_path)), shown, strict=True):
        assert np.array_equal(image.permute(1, 2, 0), expected)


def test_a_dataset_object_is_told_of_sideways_photos():
    samples = [(turned(noise(20, 30), 6, "JPEG"), 0)]
    assert "exif='apply'" in said(dp.convert, samples)[1]
    assert said(dp.convert, samples, exif="ignore")[1] == ""


def with_chunk(png, kind, body, checksum=None):
    checksum = zlib.crc32(kind + body) if checksum is None else checksum
    chunk = len(body).to_bytes(4, "big") + kind + body + checksum.to_bytes(4, "big")
    return png[:33] + chunk + png[33:]


def test_bad_metadata_costs_no_image(tmp_path):
    pixels = noise(70, 8)
    png, jpeg = encoded(pixels, "PNG"), encoded(pixels)
    files = {
        "0.png": with_chunk(png, b"tEXt", b"a\0b", checksum=1),
        "1.png": with_chunk(png, b"zTXt", b"a\0\0" + zlib.compress(bytes(2 << 20))),
        "2.png": with_chunk(png, b"eXIf", b"junk"),
        "3.jpg": encoded(pixels, exif=b"Exif\0\0II*\0"),
        "4.jpg": jpeg[:2] + b"\xff\xe2\0\x0eICC_PROFILE\0" + jpeg[2:],
        "5.jpg": turned(pixels, 9, "JPEG"),
    }
    store, warned = said(dp.convert, "folder", write(tmp_path, files), on_error="raise")
    expected = [pixels] * 3 + [np.asarray(Image.open(io.BytesIO(jpeg)))] * 3
    assert not warned and np.abs(pixels_of(store).astype(int) - expected).max() <= 1
    assert np.array_equal([image for image, _ in dp.Dataset(store, backend="numpy")], expected)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_is_laid_on_white(tmp_path, mode):
    image = Image.fromarray(noise(9, 9, 4))
    image = image.quantize() if mode == "P" else image.convert(mode)
    image.save(write(tmp_path, {"a/1.png": b""}) / "a/1.png")
    gap = pixels_of(dp.convert("folder", tmp_path))[0].astype(int) - on_white(image)
    assert np.abs(gap).max() <= 1
    for source, options in [
        ("folder", {"root": tmp_path, "alpha": "drop"}),
        (datasets.ImageFolder(tmp_path), {}),
    ]:
        store, warned = said(dp.convert, source, **options)
        assert np.array_equal(pixels_of(store)[0], image.convert("RGBA").convert("RGB"))
        assert "transparency" in warned


def test_channels_and_frames_that_are_left_out_are_named_in_one_warning(tmp_path):
    bands = noise(9, 9, 4)
    tifffile.imwrite(tmp_path / "infrared.tif", bands)
    first, *rest = map(Image.fromarray, [bands[..., :3], bands[..., 1:]])
    first.save(tmp_path / "film.png", save_all=True, append_images=rest)
    with pytest.warns(
        dp.DaliPipesWarning, match=r"frames.*film\.png.*channels.*infrared"
    ) as caught:
        store = dp.convert("folder", tmp_path)
    assert len(caught) == 1 and (pixels_of(store) == bands[..., :3]).all()
    store, warned = said(dp.convert, [(bands, 0)])
    assert "channels past the third" in warned and (pixels_of(store) == bands[..., :3]).all()


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("top", [4095, 65535])
def test_twelve_bits_in_sixteen_are_pointed_out(channels, top):
    values = (noise(9, 9, channels) / 255 * top).astype(np.uint16)
    for image in (imagecodecs.png_encode(values), values):
        assert ("14 bits" in said(dp.convert, [(image, 0)])[1]) == (top == 4095)


def test_pillow_plugins_reach_worker_processes(tmp_path):
    script = """
import sys, dali_pipes as dp
from PIL import Image, ImageFile
class Own(ImageFile.ImageFile):
    format = "OWN"
    def _open(self):
        self._size, self._mode = (2, 2), "L"
        self.tile = [ImageFile._Tile("raw", (0, 0, 2, 2), 3, "L")]
Image.register_open("OWN", Own, lambda start: start[:3] == b"OWN")
print(len(dp.convert("folder", sys.argv[1], workers=2, on_error="raise")))
"""
    write(tmp_path, dict.fromkeys((f"{number}.heic" for number in range(1000)), b"OWNabcd"))
    assert python("-c", script, tmp_path).stdout == "1000\n"


def test_a_large_photo_sets_off_no_warning_of_pillows(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 400)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert dp.Dataset(dp.convert([(encoded(), 0)], on_error="raise"))[0][0].size == (24, 20)


@pytest.mark.parametrize("progressive", [False, True])
def test_the_quick_check_of_a_jpeg_passes_what_full_decoding_passes(progressive):
    whole, random = (
        encoded(noise(40, 56), "JPEG", progressive=progressive),
        np.random.default_rng(0),
    )
    outcomes = set()
    for number in range(400):
        data = np.frombuffer(
            whole[: random.integers(200, len(whole))] if number % 4 == 0 else whole, "u1"
        ).copy()
        data[random.integers(200, len(whole), 3) % len(data)] = 255, *random.integers(0, 256, 2)
        try:
            expected = np.asarray(Image.open(io.BytesIO(data))).shape[:2]
        except (OSError, SyntaxError):
            expected = None
        assert upright_jpeg_size(data.tobytes()) == expected
        outcomes.add(expected is None)
    assert outcomes == {True, False}
