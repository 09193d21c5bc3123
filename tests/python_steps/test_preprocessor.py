"""`dp.preprocessor` gives the loader's own pixels for one image."""

import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

import dali_pipes as dp
from dali_pipes import transforms as T
from tests.helpers import encoded, images_of, noise, write

RECIPE = [T.Resize(20), T.CenterCrop(16), T.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4])]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sideways = Image.Exif()
    sideways[0x0112] = 6
    files = {
        "a/gray.jpg": encoded(noise(90, 70, 1)),
        "a/phone.jpg": encoded(noise(70, 90), exif=sideways),
        "a/plain.jpg": encoded(noise(80, 99)),
        "a/small.png": encoded(noise(25, 30), "PNG"),
        "a/transparent.png": encoded(noise(66, 77, 4), "PNG"),
    }
    return write(tmp_path_factory.mktemp("served"), files)


@pytest.mark.filterwarnings("ignore::dali_pipes.DaliPipesWarning")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"short_side": 40},
        {"quality": 50, "encoding": "jpeg"},
        {"encoding": "raw"},
        {"exif": "ignore", "alpha": "drop"},
        None,
    ],
)
def test_the_pixels_are_the_loaders(folder, options):
    if options is None:
        store = dp.convert(ImageFolder(folder))
    else:
        store = dp.convert("folder", folder, **options)
    prepare = dp.preprocessor(RECIPE, like=store)
    expected = images_of(store, transforms=RECIPE, dtype=torch.float32)
    for path, image in zip(sorted(folder.glob("a/*")), expected, strict=True):
        for given in (path, str(path), path.read_bytes(), Image.open(path)):
            assert torch.equal(prepare(given), image), path.name
        if options == {}:
            assert torch.equal(dp.preprocessor(RECIPE)(path), image)


def test_decoded_images_give_the_same(folder):
    prepare, path = dp.preprocessor(RECIPE), folder / "a/small.png"
    image = Image.open(path).convert("RGB")
    for given in (image, np.array(image), v1.PILToTensor()(image)):
        assert torch.equal(prepare(given), prepare(path))
    torch.testing.assert_close(prepare(v1.ToTensor()(image)), prepare(path), atol=0.05, rtol=0)
    phone = Image.open(folder / "a/phone.jpg")
    phone.load()
    assert dp.preprocessor([])(phone).shape == (3, 90, 70)


def test_it_can_be_pickled_without_its_store_and_shared_by_threads(folder, tmp_path):
    store = dp.convert("folder", folder, tmp_path / "store", short_side=40)
    paths, prepare = sorted(folder.glob("a/*")) * 8, dp.preprocessor(RECIPE, like=store.path)
    expected = list(map(prepare, paths))
    pickled = pickle.dumps(prepare)
    shutil.rmtree(store.path)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(pickle.loads(pickled), paths))
    torch.testing.assert_close(results, expected, atol=0, rtol=0)


def test_python_steps_and_views_run_and_leave_the_generators_alone(folder):
    path, state = folder / "a/small.png", torch.get_rng_state()
    gray = v1.Compose([v1.CenterCrop(8), ImageOps.grayscale, v1.Pad(1), v1.ToTensor()])
    first, second = dp.preprocessor(T.Views(gray, [v1.functional.to_tensor]))(path)
    torch.testing.assert_close(first, gray(Image.open(path)))
    torch.testing.assert_close(second, v1.ToTensor()(Image.open(path)))
    assert torch.equal(torch.get_rng_state(), state)


def test_it_writes_nothing_and_names_bad_input(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("DALI_PIPES_CACHE", str(tmp_path))
    prepare = dp.preprocessor(RECIPE, dtype=torch.float16)
    with pytest.raises(dp.SourceError, match=r"absent\.jpg cannot be read"):
        prepare("absent.jpg")
    with pytest.raises(dp.SourceError, match="cannot be read"):
        prepare((folder / "a/plain.jpg").read_bytes()[:900])
    assert prepare(folder / "a/plain.jpg").dtype == torch.float16
    assert not list(tmp_path.iterdir())
    with pytest.raises(dp.OptionError, match="cannot mix"):
        dp.preprocessor([T.Mosaic(64)])
