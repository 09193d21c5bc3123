"""Pixel programs through the loader: the kernel and the CPU's interpreter, on whole recipes."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.graph.backends.gpu import GpuBackend
from dali_pipes.wrappers import config
from dali_pipes.wrappers.runtime import producer
from tests.helpers import epoch, loader, noise, tensors
from tests.kernel import oracle
from tests.parity import CASES, Case, Only, differences
from tests.recipes import JOINT, MIXING, RECIPES, N, timm
from tests.rehearsal import gpu_or_rehearsal, rehearse

pytestmark = pytest.mark.filterwarnings("error::dali_pipes.DaliPipesWarning")

ON_LEVELS = [
    T.RandAugment(3, 20, fill=99),
    T.TrivialAugmentWide(interpolation=("bilinear", "bicubic")),
    T.AutoAugment("cifar10"),
    T.AugMix(8, 2),
    *timm(auto_augment="3a", color_jitter=None)[3:-1],
    T.ColorJitter(0.5, 0.5, 0.5, 0.5),
    T.RandomGrayscale(0.5),
    T.Grayscale(1),
    T.RGB(),
    T.RandomChannelPermutation(),
    T.RandomApply([T.GaussianBlur((3, 9)), T.RandomVerticalFlip()]),
    T.RandomOrder([T.RandomEqualize(), T.GaussianNoise(), T.RandomHorizontalFlip()]),
    T.CutMix(),
    T.RandomApply([T.RandomInvert(), T.CutMix()], 0.7),
]
ON_FLOATS = [
    N,
    T.RandomErasing(0.8, max_count=2, value=0.25),
    T.RandomErasing(0.8, value="random"),
    T.RandomErasing(0.8, value="colour"),
    T.GaussianNoise(clip=False),
    T.GaussianNoise(),
    T.RandomHorizontalFlip(),
    T.RandomVerticalFlip(),
    T.MixUp(),
    T.RandomChoice([T.MixUp(), T.CutMix()]),
]


@pytest.fixture(scope="module")
def by_shape(stores):
    random = np.random.default_rng(0)
    return [
        dp.convert(
            [(image.squeeze(2).numpy(), row % 3) for row, image in enumerate(images)],
            out=stores / f"programs-{'x'.join(map(str, shape))}",
        )
        for shape in oracle.SHAPES
        for images in [oracle.pictures(9, shape, random)]
    ]


def assert_nearly_equal(found, expected):
    """The two may round a filter's sum differently, in a few values."""
    for one, other in zip(tensors(found), tensors(expected), strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        if one.ndim == 4 and one.shape[1:].numel() > one.shape[1]:
            layout = torch.channels_last
            assert one.is_contiguous(memory_format=layout) == other.is_contiguous(
                memory_format=layout
            )
        same = torch.isclose(one.cpu().double(), other.double(), rtol=0.01, atol=1e-3)
        assert (~same).sum() <= 0.001 * same.numel()


@settings(max_examples=60)
@given(
    st.integers(0, len(oracle.SHAPES) - 1),
    st.lists(st.sampled_from(ON_LEVELS), max_size=3),
    st.lists(st.sampled_from(ON_FLOATS), max_size=3),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    st.booleans(),
)
def test_the_kernel_and_the_interpreter_agree_on_any_recipe(
    by_shape, shape, on_levels, on_floats, dtype, channels_last
):
    recipe = [T.RandomSolarize(200), *on_levels, *on_floats]
    options = {"train": True, "transforms": recipe, "dtype": dtype, "channels_last": channels_last}
    expected = epoch(by_shape[shape], 5, **options)
    with pytest.MonkeyPatch.context() as monkeypatch:
        device = gpu_or_rehearsal(monkeypatch)
        with loader(by_shape[shape], 5, device=device, **options) as made:
            assert_nearly_equal(list(made), expected)
        assert made.stats.path == "kernel"


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("ending", [[], [T.RandomErasing(1, value=300)], [T.MixUp()], [T.CutMix()]])
def test_uint8_comes_out_rounded_and_clipped(tiny, monkeypatch, ending, channels_last):
    options = {"transforms": [T.RandAugment(), *ending], "channels_last": channels_last}
    expected = epoch(tiny, dtype=torch.uint8, **options)
    found = epoch(tiny, dtype=torch.uint8, device=gpu_or_rehearsal(monkeypatch), **options)
    for (images, _), (others, _) in zip(found, expected, strict=True):
        assert (images.dtype, images.stride()) == (torch.uint8, others.stride())
        assert (images.cpu().int() - others).abs().max() <= (1 if ending else 0)


@pytest.mark.parametrize("name", [*RECIPES, *MIXING, *(f"joint {name}" for name in JOINT)])
def test_every_recipe_passes_the_self_check_on_its_first_path(photos, scenes, monkeypatch, name):
    """Any step down would warn, and so fail."""
    store, recipes = (scenes, JOINT) if name.startswith("joint") else (photos, RECIPES | MIXING)
    options = {"train": True, "transforms": recipes[name.removeprefix("joint ")]}
    expected = epoch(store, 6, **options)
    rehearse(monkeypatch)
    for one, other in zip(tensors(epoch(store, 6, **options)), tensors(expected), strict=True):
        assert one.shape == other.shape
        assert not one.numel() or (one.double() - other).abs().mean() < 4 / 255


PIXEL_CASES = [
    name
    for name in CASES
    if name.startswith(("Color", "Policies", "timm", "Gaussian", "RandomGray", "RandomSol"))
]


@pytest.mark.parametrize("name", PIXEL_CASES)
def test_the_kernel_matches_torchvision_and_timm_on_photos(pictures, monkeypatch, name):
    rehearse(monkeypatch)
    monkeypatch.setattr(producer, "check_first_batch", lambda *_: None)
    case, crop = CASES[name], CASES["CenterCrop, padding"]
    ours = [*crop.ours.transforms, *getattr(case.ours, "transforms", [case.ours])]
    both = Case(ours, lambda image: case.theirs(crop.theirs(image)), case.limit)
    for store, mode in zip(pictures, ("RGB", "L"), strict=True):
        path = loader(store, transforms=ours, mode=mode).stats.path
        assert path == "kernel" or (mode == "L" and name.endswith(("saturation", "hue")))
        assert differences(store, both, [0, 1], mode)[:, 0].max() <= case.limit


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_flip_in_a_program_moves_masks_boxes_and_points(scenes, monkeypatch, on_gpu):
    flips = [T.RandomApply([T.RandomHorizontalFlip(), T.RandomVerticalFlip()], 0.8)]
    ending = [T.RandomHorizontalFlip(), T.ClampBoundingBoxes(), T.SanitizeBoundingBoxes()]
    options = {"target_keys": "all", "dtype": torch.uint8, "repeats": 4}
    crop, idle = T.RandomCrop(40), T.RandomPosterize(8, p=1)
    expected = epoch(scenes, transforms=[crop, *flips, *ending], **options)
    device = gpu_or_rehearsal(monkeypatch) if on_gpu else "cpu"
    with loader(scenes, transforms=[crop, idle, *flips, *ending], device=device, **options) as made:
        assert "SanitizeBoundingBoxes" in made.compiled_recipe.pipeline.trunk[-1].node.transforms
        torch.testing.assert_close(tensors(list(made)), tensors(expected), check_device=False)


@pytest.mark.parametrize("mixing", [T.MixUp(), T.CutMix()])
def test_clips_and_views_are_mixed_alike(videos, tiny, monkeypatch, mixing):
    recipe = [T.CenterCrop(20), T.RandomInvert(), mixing]
    of_clips = {"transforms": recipe, "frames_per_clip": 2, "train": True}
    of_views = {"transforms": [T.ColorJitter(0.5), mixing, T.Views([], [T.RandomErasing()])]}
    expected = [epoch(videos, 3, **of_clips), epoch(tiny, **of_views)]
    rehearse(monkeypatch)
    assert_nearly_equal([epoch(videos, 3, **of_clips), epoch(tiny, **of_views)], expected)


@pytest.mark.parametrize("channels", [1, 3])
def test_pasting_by_operators_is_exact_at_the_widths_that_multi_paste_misreads(
    monkeypatch, channels
):
    width = 28 if channels == 1 else 176
    store = dp.convert([(noise(9, width, channels, seed), seed % 2) for seed in range(6)])
    recipe = [Only("sharpness", 1), T.CutMix(), T.RandomErasing(1, value="random")]
    expected = epoch(store, train=True, transforms=recipe)
    monkeypatch.setattr(config, "CpuBackend", lambda **_: GpuBackend(device="cpu"))
    torch.testing.assert_close(epoch(store, train=True, transforms=recipe), expected)
