"""The preprocessing that models ship with runs natively, and gives its own pixels."""

import numpy as np
import pytest
import torch
import transformers
from open_clip.transform import image_transform
from timm.data import Mixup, create_transform
from timm.data.auto_augment import rand_augment_transform

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.transforms.compat.recipes import translated
from tests.helpers import epoch, loader


def python_steps(store, recipe):
    operators = dp.explain(loader(store, transforms=recipe)).operators
    return [op["arguments"]["function"] for op in operators if op["name"] == "Python"]


def assert_within_a_level(store, recipe, reference, std):
    assert not python_steps(store, recipe)
    ours = [image for images, _ in epoch(store, transforms=recipe) for image in images]
    for image, (original, _) in zip(ours, dp.Dataset(store), strict=True):
        expected = reference(original)
        assert image.shape == expected.shape
        assert ((image - expected).abs().mean() * max(std) * 255).item() < 1


PROCESSORS = {
    "ViT": {},
    "DeiT": {},
    "ConvNext": {"size": {"shortest_edge": 224}, "crop_pct": 0.875},
    "ConvNext 384": {},
    "Bit": {"size": {"shortest_edge": 256}},
    "Bit unscaled": {"do_rescale": False, "image_mean": [120] * 3, "image_std": [60] * 3},
    "CLIP": {},
    "CLIP odd": {"size": {"shortest_edge": 101}, "crop_size": {"height": 98, "width": 96}},
    "Siglip": {},
}


@pytest.mark.parametrize("backend", ["", "Pil"])
@pytest.mark.parametrize("name", PROCESSORS)
def test_hugging_faces_processors(pictures, name, backend):
    kind = getattr(transformers, f"{name.split()[0]}ImageProcessor{backend}")
    processor = kind(**PROCESSORS[name])

    def reference(image):
        return processor(image, return_tensors="pt")["pixel_values"][0]

    std = np.divide(processor.image_std, 1 if processor.do_rescale else 255)
    assert_within_a_level(pictures[0], processor, reference, std)


def test_an_unknown_processor_runs_as_python(photos):
    processor = transformers.MobileViTImageProcessor()
    assert python_steps(photos, processor) == ["MobileViTImageProcessor"]
    images, _ = epoch(photos, 2, transforms=processor)[0]
    originals = [dp.Dataset(photos)[row][0] for row in range(2)]
    expected = processor(originals, return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(images, expected, atol=2 / 255, rtol=0)


@pytest.mark.parametrize(
    "recipe",
    [
        create_transform(96, crop_pct=0.9, interpolation="bicubic"),
        create_transform((3, 64, 96), crop_border_pixels=7),
        create_transform(96, crop_mode="border"),
        create_transform(96, crop_mode="squash"),
        create_transform(96, is_training=True, no_aug=True),
        image_transform(96, False),
        image_transform((64, 96), False),
        image_transform(96, False, resize_mode="longest", fill_color=30),
        image_transform(96, False, resize_mode="squash"),
    ],
)
def test_timms_and_open_clips_evaluation(pictures, recipe):
    assert_within_a_level(pictures[0], recipe, recipe, [0.28])


@pytest.mark.parametrize(
    "options",
    [
        {"interpolation": "random", "color_jitter_prob": 0.8, "grayscale_prob": 0.2},
        {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"},
        {"auto_augment": "rand-m7-n3-p0.3-mmax12-mstd101", "re_prob": 0.5, "re_count": 3},
        {"auto_augment": "rand-m6-t3aw", "train_crop_mode": "rkrc", "vflip": 0.5},
        {"auto_augment": "rand-m6-tweights", "train_crop_mode": "rkrr"},
        {"auto_augment": "augmix-m5-w4-d2", "gaussian_blur_prob": 0.5},
        {"auto_augment": "originalr-mstd0.5"},
        {"auto_augment": "v0"},
        {"auto_augment": "3a"},
    ],
)
def test_timms_training_objects_become_what_from_timm_makes(photos, options):
    recipe = create_transform(64, is_training=True, **options)
    assert not python_steps(photos, recipe)
    flips = (T.RandomHorizontalFlip, T.RandomVerticalFlip)
    expected = T.from_timm(64, is_training=True, **options)
    expected = [step for step in expected if not isinstance(step, flips) or step.p]
    batches = epoch(photos, train=True, transforms=recipe)
    torch.testing.assert_close(batches, epoch(photos, train=True, transforms=expected))


@pytest.mark.parametrize(
    "settings", [{}, {"use_timm": True}, {"color_jitter": (0.3,) * 4, "color_jitter_prob": 0.8}]
)
def test_open_clips_training_is_native(photos, settings):
    recipe = image_transform(32, True, aug_cfg={"gray_scale_prob": 0.2, **settings})
    assert not python_steps(photos, recipe)
    assert epoch(photos, transforms=recipe)[0][0].shape == (8, 3, 32, 32)


def test_a_policy_that_no_string_describes_runs_as_python(photos):
    policy = rand_augment_transform("rand-m9", transforms=["Invert", "Rotate"])
    assert python_steps(photos, [policy]) == ["RandAugment"]


def test_a_recipe_for_timms_prefetcher_gets_a_warning():
    recipe = create_transform(64, use_prefetcher=True)
    with pytest.warns(dp.DaliPipesWarning, match="use_prefetcher=False"):
        translated(recipe, "float32")


@pytest.mark.filterwarnings("error")
def test_it_gets_none_where_something_else_normalizes():
    recipe = create_transform(64, use_prefetcher=True)
    assert translated([recipe, T.Normalize([0.5], [0.5])], "float32")
    assert translated(recipe, "uint8")


@pytest.mark.parametrize(
    "options",
    [
        {"mixup_alpha": 0.8, "cutmix_alpha": 1.0, "prob": 0.7, "switch_prob": 0.3},
        {"mixup_alpha": 0, "cutmix_minmax": (0.2, 0.8)},
    ],
)
def test_timms_mixup_mixes_as_often_and_as_much(options):
    mixup = Mixup(num_classes=2, label_smoothing=0.1, **options)
    pairs = [(np.full((32, 32, 3), 255 * label, np.uint8), label) for label in (0, 1)]
    batches = epoch(dp.convert(pairs * 400), 2, transforms=[mixup])
    images, labels = (torch.cat(part) for part in zip(*batches, strict=True))
    torch.testing.assert_close(images.mean((1, 2, 3)) * 0.9 + 0.05, labels[:, 1], atol=0.01, rtol=0)

    np.random.seed(0)
    blank, classes = torch.zeros(2, 3, 32, 32), torch.arange(2)
    theirs = torch.stack([mixup(blank, classes)[1][0, 0] for _ in range(2000)])
    for moment in (torch.mean, torch.std):
        assert moment(labels[::2, 0]).item() == pytest.approx(moment(theirs).item(), abs=0.04)


def test_a_mixup_that_is_not_native_says_where_it_goes(tiny):
    with pytest.raises(dp.OptionError, match="batch_transform"):
        loader(tiny, transforms=[Mixup(mode="elem")])
