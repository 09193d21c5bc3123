"""The GPU's choice of operators, run on the CPU, against Pillow and against the CPU's choice."""

import functools
import itertools

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import functional as F

from dali_pipes import transforms as T
from dali_pipes.graph.backends.gpu import GpuBackend
from dali_pipes.wrappers import config
from tests import native
from tests.helpers import epoch, images_of, loader, pixels_of, tensors
from tests.parity import CASES, differences
from tests.recipes import FOLLOWING, JOINT, MIXING, RECIPES


def simulate(monkeypatch):
    monkeypatch.setattr(config, "CpuBackend", functools.partial(GpuBackend, device="cpu"))


@pytest.mark.parametrize("name", CASES)
def test_each_transform_matches_torchvision(pictures, monkeypatch, name):
    simulate(monkeypatch)
    colour, gray = pictures
    assert differences(colour, CASES[name])[:, 0].max() <= CASES[name].limit
    assert differences(gray, CASES[name], mode="L")[:, 0].max() <= CASES[name].limit


@pytest.mark.parametrize("name", [*RECIPES, *MIXING, *(f"joint {name}" for name in JOINT)])
def test_each_recipe_matches_the_cpus(photos, tiny, scenes, monkeypatch, name):
    joint = JOINT.get(name.removeprefix("joint ")) if name.startswith("joint") else None
    options = {"train": True, "transforms": joint or (RECIPES | MIXING)[name]}
    runs = [(scenes, "RGB")] if joint else [(photos, "RGB"), (tiny, "L")]
    _, std = loader(runs[0][0], **options).compiled_recipe.pipeline.normalization(0)
    expected = [epoch(store, 6, mode=mode, **options) for store, mode in runs]
    simulate(monkeypatch)
    found = [epoch(store, 6, mode=mode, **options) for store, mode in runs]
    for one, other in zip(tensors(found), tensors(expected), strict=True):
        assert one.shape == other.shape
        assert not one.numel() or (one.double() - other).abs().mean() * std.mean() < 1 / 255


@pytest.mark.parametrize("gpu", [False, True])
def test_colour_jitter_takes_every_order_equally_often(tiny, monkeypatch, gpu):
    amounts = {"brightness": 1.7, "contrast": 1.8, "saturation": 2.5, "hue": 0.2}
    image, orders = Image.fromarray(pixels_of(tiny)[0]), []
    for order in itertools.permutations(amounts):
        change = lambda x, name: getattr(F, f"adjust_{name}")(x, amounts[name])  # noqa: E731
        orders.append(F.pil_to_tensor(functools.reduce(change, order, image)).float())
    if gpu:
        simulate(monkeypatch)
    jitter = T.ColorJitter(**{name: (value, value) for name, value in amounts.items()})
    found = torch.stack(images_of(tiny, batch_size=240, transforms=[jitter], indices=[0] * 1200))
    gaps = (found[:, None] - torch.stack(orders)).abs().mean((2, 3, 4))
    assert gaps.min(1).values.max() < 3
    assert gaps.min(0).values.max() < 3
    counts = np.unique(found.flatten(1), axis=0, return_counts=True)[1]
    assert (len(counts), counts.min() > 25, counts.max() < 80) == (24, True, True)


@pytest.mark.parametrize("name", FOLLOWING)
def test_further_fields_match_the_cpus(stores, monkeypatch, name):
    store, target = native.rasters(stores / "rasters"), ("large", "where", "flow", "pixel_mask")
    expected = epoch(store, train=True, transforms=FOLLOWING[name], target=target)
    simulate(monkeypatch)
    found = epoch(store, train=True, transforms=FOLLOWING[name], target=target)
    for one, other in zip(tensors(found), tensors(expected), strict=True):
        assert torch.equal(one.isnan(), other.isnan())
        assert (one.double() - other.double()).abs().nanmean() < 1 / 255
