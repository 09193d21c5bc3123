"""Any callable runs in a recipe, and gives what it would under a `DataLoader`."""

import logging
import os
import random

import albumentations as A
import numpy as np
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from PIL import Image, ImageFilter, ImageOps
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision.transforms import v2

import dali_pipes as dp
from dali_pipes import transforms as T
from tests import clips
from tests.helpers import epoch, images_of, loader, noise
from tests.rehearsal import rehearse

CROP = [v1.Resize(24), v1.CenterCrop(20)]
NORMALIZE = v1.Normalize([0.4, 0.5, 0.6], [0.5, 0.6, 0.7])
LEVEL = 1 / 255


class Mirrored(v1.CenterCrop):
    def forward(self, image):
        return ImageOps.mirror(super().forward(image))


def two_crops(image):
    to_tensor = v1.ToTensor()
    return [to_tensor(image.resize((side, side))) for side in (12, 8)]


def stacked(crops):
    return torch.stack([v1.ToTensor()(crop) for crop in crops])


RECIPES = {
    "between": [*CROP, ImageOps.invert, v1.ToTensor(), NORMALIZE],
    "first": [lambda image: image.rotate(90, expand=True), *CROP, v1.ToTensor()],
    "two apart": [ImageOps.flip, *CROP, ImageOps.invert, v1.Pad(2), v1.ToTensor()],
    "other size": [*CROP, lambda image: image.resize((9, 31)), v1.Pad(1), v1.ToTensor()],
    "to gray": [*CROP, lambda image: image.convert("L"), v1.ToTensor(), v1.Normalize([0.5], [1])],
    "subclass": [v1.Resize(24), Mirrored(20), v1.ToTensor()],
    "on floats": [*CROP, v1.ToTensor(), v1.Lambda(lambda x: 1 - x), NORMALIZE],
    "on normalized": [*CROP, v1.ToTensor(), NORMALIZE, lambda x: x.flip(0)],
    "on uint8": [*CROP, v2.ToImage(), lambda x: 255 - x, v2.ToDtype(torch.float32, scale=True)],
    "any type": [*CROP, np.array, lambda x: x[::-1].copy(), v1.ToTensor()],
    "colour on floats": [*CROP, v1.ToTensor(), torch.sqrt, v2.RandomInvert(1), NORMALIZE],
    "colour in a choice": [*CROP, v1.ToTensor(), NORMALIZE, v2.RandomApply([v2.Grayscale(3)], 1)],
    "no twin": [*CROP, v2.ToImage(), v2.ToDtype(torch.float32), v2.Normalize([0], [255])],
    "flat": [*CROP, v1.ToTensor(), torch.flatten],
    "list": [two_crops],
    "dict": [*CROP, v1.ToTensor(), lambda x: {"top": x[:, :5], "mean": x.mean()}],
    "five crops": [v1.Resize(24), v1.FiveCrop(10), v1.Lambda(stacked)],
    "always": [*CROP, v1.RandomApply([v1.Pad(1), ImageOps.invert, v1.Pad(2)], 1), v1.ToTensor()],
    "never": [*CROP, v1.RandomApply([v1.Pad(1), ImageOps.invert], 0), v1.ToTensor()],
}


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_gives_what_a_dataloader_does(photos, name, as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:
        rehearse(monkeypatch)
    store, compose = photos.select(range(7)), v1.Compose(RECIPES[name])
    expected = list(DataLoader(dp.Dataset(store, compose), 4))
    with loader(store, 4, transforms=compose) as made:
        batches = list(made)
        assert not made.stats.step_downs
    tolerance = (60 if as_on_a_gpu else 20 if name == "colour on floats" else 4) * LEVEL
    torch.testing.assert_close(batches, expected, atol=tolerance, rtol=0)


def test_a_gray_store_may_get_three_channels():
    store = dp.convert([(noise(8, 8, 1, seed), seed) for seed in range(5)])
    recipe = [v1.ToTensor(), lambda x: x.repeat(3, 1, 1), NORMALIZE]
    ((images, _),) = epoch(store, transforms=recipe, mode="L")
    ((expected, _),) = DataLoader(dp.Dataset(store, v1.Compose(recipe), mode="L"), 8)
    torch.testing.assert_close(images, expected)


@pytest.mark.parametrize(
    ("image", "before", "expected"),
    [
        ("pil", [], "Image RGB"),
        ("numpy", [], "ndarray (6, 4, 3) uint8"),
        ("tensor", [], "Tensor (3, 6, 4) torch.uint8"),
        ("tensor", [v1.ToTensor()], "Tensor (3, 6, 4) torch.float32"),
        ("numpy", [T.Normalize([0], [1])], "ndarray (6, 4, 3) float32"),
        ("numpy", [T.Grayscale()], "ndarray (6, 4) uint8"),
    ],
)
def test_a_step_gets_the_type_that_it_asks_for(jpegs, image, before, expected):
    def described(given):
        traits = given.mode if image == "pil" else f"{tuple(given.shape)} {given.dtype}"
        return {"type": f"{type(given).__name__} {traits}"}

    recipe = [T.Resize((6, 4)), *before, T.Python(described, image)]
    assert set(epoch(jpegs, transforms=recipe)[0][0]["type"]) == {expected}


def draws(image):
    numbers = [random.random(), np.random.rand(), torch.rand(1).item()]
    return torch.tensor([*numbers, os.getpid()], dtype=torch.float64)


def test_each_sample_has_seeds_of_its_own_and_only_in_the_workers(jpegs):
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    with loader(jpegs, train=True, transforms=draws) as made:
        drawn = torch.cat([numbers for _ in range(2) for numbers, _ in made])
    assert len(drawn[:, :3].unique()) == 2 * len(jpegs) * 3
    assert os.getpid() not in drawn[:, 3]
    after = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    assert after == states


def jittered(image):
    return image.rotate(random.uniform(0, 90)).filter(ImageFilter.BoxBlur(np.random.rand()))


HIDDEN = A.Compose([A.RandomBrightnessContrast(p=1), A.GaussNoise(p=1)])
RANDOM = {
    "pillow": [T.RandomResizedCrop(16), T.RandomApply([jittered]), T.RandomHorizontalFlip()],
    "albumentations": [A.Compose([A.RandomResizedCrop((16, 16)), A.ColorJitter()])],
    "inside a function": [T.Resize((16, 16)), lambda x: HIDDEN(image=np.array(x))["image"]],
    "any order": [T.Resize((16, 16)), T.RandomOrder([jittered, T.ColorJitter(0.5), jittered])],
}


@pytest.mark.parametrize("name", RANDOM)
def test_results_resume_on_any_number_of_ranks_and_workers(jpegs, name):
    def by_row(made):
        return {int(row): image for batch in made for image, row in zip(*batch, strict=True)}

    options = {"train": True, "transforms": RANDOM[name], "target": "index"}
    with loader(jpegs, 4, num_workers=1, **options) as made:
        next(iter(made))
        state = made.state_dict()
        expected, next_epoch = by_row(made), by_row(made)
    assert not any(torch.equal(image, next_epoch[row]) for row, image in expected.items())
    resumed = {}
    for rank in range(2):
        with loader(jpegs, 5, num_workers=3, rank=rank, world_size=2, **options) as made:
            made.load_state_dict(state)
            resumed |= by_row(made)
    assert len(resumed) == len(jpegs) - 4
    assert all(torch.equal(image, expected[row]) for row, image in resumed.items())


def painted(level):
    return lambda image: Image.new("RGB", image.size, (level,) * 3)


def test_choices_with_python_take_each_branch_at_its_rate(tiny):
    inner = T.RandomApply([painted(30), T.RandomInvert(1)], 0.5)
    choice = T.RandomChoice([painted(10), [painted(20), inner], T.RandomSolarize(0, 1)], [1, 2, 1])
    images = images_of(tiny, transforms=[painted(0), choice], repeats=25)
    levels, counts = torch.stack(images)[:, 0, 0, 0].unique(return_counts=True)
    assert levels.tolist() == [10, 20, 225, 255]
    assert (counts / len(images)).tolist() == pytest.approx([0.25] * 4, abs=0.05)


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_views_may_have_any_number_of_steps(photos, as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:
        rehearse(monkeypatch)
    views = [
        [v1.Pad(1), v1.ToTensor(), NORMALIZE],
        [ImageOps.invert, v1.Pad(2), ImageOps.mirror, v1.RandomSolarize(256), v1.ToTensor()],
        [two_crops],
        [v1.Pad(3), lambda image: image.convert("L"), v1.ToTensor()],
    ]
    trunk, store = v1.Compose([v1.CenterCrop(20), ImageOps.flip]), photos.select(range(5))
    ((ours, _),) = epoch(store, transforms=[trunk, T.Views(*views)])
    for batch, view in zip(ours, views, strict=True):
        ((expected, _),) = DataLoader(dp.Dataset(store, v1.Compose([trunk, *view])), 8)
        torch.testing.assert_close(batch, expected, atol=4 * LEVEL, rtol=0)


def test_sizes_that_differ_come_as_a_list_whatever_came_before(tiny):
    def by_row(image, row):
        return image.resize((4, 4 + row % 2 * (row > 15))), row

    recipe = [T.Python(by_row, joint=True), T.RandomHorizontalFlip()]
    types = [type(images) for images, _ in epoch(tiny, transforms=recipe, target="index")]
    assert types == [torch.Tensor] * 2 + [list] * 3


def test_mixing_follows_a_step_that_sets_the_size(jpegs):
    native = [T.CenterCrop(8), T.MixUp()]
    through_python = [lambda image: v1.CenterCrop(8)(image), T.MixUp()]
    expected = epoch(jpegs, transforms=native)
    torch.testing.assert_close(epoch(jpegs, transforms=through_python), expected)
    torch.testing.assert_close(epoch(jpegs, transforms=[*native, torch.clone]), expected)


@pytest.mark.parametrize("last", [ImageOps.invert, lambda x: 1 - v1.ToTensor()(x)])
def test_the_loaders_type_and_layout_hold(jpegs, last):
    options = {"dtype": torch.bfloat16, "channels_last": True}
    images, _ = epoch(jpegs, transforms=[T.CenterCrop(8), last], **options)[0]
    expected, _ = epoch(jpegs, transforms=[T.CenterCrop(8), T.RandomInvert(1)], **options)[0]
    torch.testing.assert_close(images, expected)
    assert images.is_contiguous(memory_format=torch.channels_last)


def test_albumentations_may_normalize_and_make_the_tensor(photos):
    compose = A.Compose([A.Resize(20, 24), A.Normalize(), ToTensorV2()])
    dataset = dp.Dataset(photos, lambda x: compose(image=x)["image"], backend="numpy")
    expected = list(DataLoader(dataset, 8))
    torch.testing.assert_close(epoch(photos, transforms=compose), expected, atol=0.06, rtol=0)
    without_tensor = A.Compose(compose.transforms[:2])
    torch.testing.assert_close(
        epoch(photos, transforms=without_tensor), expected, atol=0.06, rtol=0
    )


@pytest.mark.parametrize("codec", ["jpeg", "source"])
def test_the_frames_of_a_clip_share_their_seeds(tmp_path, codec):
    for name in "ab":
        clips.write_video(tmp_path / f"x/{name}.mp4", clips.numbered(8))
    store = dp.convert("video-folder", tmp_path, codec=codec)
    recipe = lambda image: painted(random.randrange(256))(image)  # noqa: E731
    ((videos, _),) = epoch(store, transforms=recipe, frames_per_clip=4)
    assert videos.shape[:3] == (4, 4, 3)
    assert [len(video.unique()) for video in videos] == [1] * 4 and len(videos.unique()) > 1


def test_the_loader_names_its_python_steps_once(jpegs, caplog):
    recipe = [Mirrored(8), A.Compose([A.HorizontalFlip()]), jittered, T.RandomGrayscale()]
    with caplog.at_level(logging.WARNING), loader(jpegs, transforms=recipe) as made:
        list(made), list(made)
        made.set_transforms(recipe)
    (message,) = caplog.messages
    assert "Mirrored (native: T.CenterCrop); Compose (native: T.RandomHorizontalFlip); " in message
    assert "jittered." in message and "Grayscale" not in message


def test_explain_shows_what_runs_on_the_gpu_around_a_step(jpegs):
    recipe = [T.RandomResizedCrop(16), jittered, T.RandAugment()]
    graph = dp.explain(loader(jpegs, transforms=recipe), device="cuda")
    shown = [op for op in graph.operators if op["device"] != "cpu" or op["name"] == "Python"]
    names = [op["name"] for op in shown]
    assert names == ["decoders__ImageSlice", "Resize", "Python", "PixelProgramKernel"]
    assert shown[2]["arguments"]["function"] == "jittered"


def test_the_profiler_times_each_step(jpegs):
    def slow(image):
        for _ in range(200):
            image = image.filter(ImageFilter.MedianFilter(5))
        return image

    recipe = [T.RandomResizedCrop(8), T.Views([ImageOps.invert, slow], [T.Pad(1), ImageOps.flip])]
    report = dp.profile(loader(jpegs, 4, transforms=recipe), batches=2)
    assert [stage.name for stage in report.stages if stage.kind == "python"] == [
        "invert",
        "slow",
        "flip",
    ]
    assert "flip" in str(report) and report.host_ceiling is None


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ([lambda image: None], r"<lambda> on \S+\.jpg: it gave a NoneType"),
        ([two_crops, T.Pad(1)], "two_crops on .* what follows needs a PIL image"),
        ([T.Normalize([0], [1]), T.Python(ImageOps.invert)], "cannot hold normalized"),
        ([T.Python(lambda image, label: image, joint=True)], "not a pair"),
        ([T.Resize((8, 8)), T.RandomChoice([T.MixUp(), jittered])], "once a batch"),
        ([T.Views([T.Python(lambda *pair: pair, joint=True)])], "before Views"),
        (["flip"], "no transform or function"),
    ],
)
def test_misuse_is_named(jpegs, recipe, message):
    with pytest.raises(dp.OptionError, match=message):
        epoch(jpegs, transforms=recipe)
