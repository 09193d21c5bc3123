"""Whole recipes: containers, mixing, erasing, translation and users' own transforms."""

import dataclasses
import inspect
import warnings

import pytest
import timm
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.transforms.compat.recipes import translated
from tests.helpers import epoch, images_of, loader, rows_of
from tests.recipes import CROP, MIXING, RECIPES, N, Offset


def by_row(store, batch_size, **options):
    found = {}
    for images, rows in epoch(store, batch_size, train=True, target="index", **options):
        for view in images if isinstance(images, tuple) else [images]:
            for image, row in zip(view, rows.tolist(), strict=True):
                found.setdefault(row, []).append(image.numpy().tobytes())
    return found


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_pixels_do_not_depend_on_batches_threads_or_ranks(jpegs, tiny, name, mode):
    store = jpegs if mode == "RGB" else tiny
    options = {"transforms": RECIPES[name], "mode": mode, "indices": range(22)}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        whole = by_row(store, 22, num_threads=3, **options)
    halves = [
        by_row(store, 2, rank=rank, world_size=2, num_threads=1, **options) for rank in (0, 1)
    ]
    assert len(whole) == 22
    assert whole == halves[0] | halves[1]


def test_arguments_and_defaults_are_torchvisions():
    for name in set(T.__all__) & set(dir(v2)):
        theirs = inspect.signature(getattr(v2, name)).parameters
        ours = inspect.signature(getattr(T, name)).parameters
        wanted = [key for key in theirs if key != "labels_getter"]
        assert list(ours)[: len(wanted)] == wanted, name
        for key in wanted:
            assert ours[key].default == getattr(theirs[key].default, "value", theirs[key].default)
    with pytest.raises(dataclasses.FrozenInstanceError):
        CROP.size = 3


@pytest.mark.parametrize("library", [v1, v2])
def test_a_compose_is_translated(library):
    calls = [
        ("RandomResizedCrop", (24, (0.3, 1))),
        ("RandomCrop", (20, [2, 1, 2, 1], True, 7)),
        ("RandomRotation", (10,)),
        ("RandomAffine", (5, (0.1, 0.1), (0.9, 1.1), 3)),
        ("ColorJitter", (0.1, 0.2, 0, 0.05)),
        ("GaussianBlur", (3,)),
        ("RandAugment", (1, 5)),
        *((name, ()) for name in ("AutoAugment", "AugMix", "TrivialAugmentWide", "Grayscale")),
    ]
    theirs, ours = (
        [getattr(space, name)(*values) for name, values in calls] for space in (library, T)
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ending = [
            library.ToTensor(),
            library.RandomSolarize(0.2),
            library.RandomErasing(value="random"),
        ]
    choice = library.RandomApply([library.RandomChoice(theirs[:2])], 0.3)
    assert translated(library.Compose([*theirs, choice, *ending]), "float32") == [
        *ours,
        T.RandomApply([T.RandomChoice([[ours[0]], [ours[1]]])], 0.3),
        T.RandomSolarize(51),
        T.RandomErasing(value="random"),
    ]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [T.RandomHorizontalFlip], "is a class"),
        (lambda: [v2.Resize(4, v2.InterpolationMode.BOX)], "interpolation"),
        (lambda: [v2.MixUp(labels_getter=lambda batch: batch[1])], "labels_getter"),
        (lambda: T.from_timm(naflex=True), "naflex"),
        (lambda: T.from_timm(colour=1), "no argument 'colour'"),
        (lambda: T.from_timm(is_training=True, auto_augment="rand-m9-x3"), "'x3'"),
        (lambda: T.from_timm(is_training=True, auto_augment="fast"), "'fast'"),
        (lambda: [N, T.ColorJitter(0.1)], "before Normalize"),
        (lambda: [T.Grayscale(), T.Normalize([1, 2, 3], [1, 1, 1])], "3 values.*1 channel"),
        (lambda: [T.RandomApply([T.Grayscale()])], "RandomApply would give"),
        (lambda: [T.MixUp()], "one size"),
        (lambda: [CROP, T.Views([T.MixUp()])], "before or after Views"),
        (lambda: [T.Views([]), T.Views([])], "only once"),
        (lambda: [T.Resize(0)], "Resize's size is 0"),
        (lambda: [T.RandomHorizontalFlip(2)], "p is 2"),
        (lambda: [T.Normalize([0], [0])], "std"),
    ],
)
def test_what_cannot_run_is_refused_by_name(jpegs, make, message):
    with pytest.raises(dp.DaliPipesError, match=message):
        loader(jpegs, transforms=make())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"input_size": (3, 96, 128), "crop_pct": 0.95, "interpolation": "bicubic"},
        {"crop_mode": "squash", "crop_border_pixels": 8},
        {"crop_mode": "border", "crop_pct": 1.0},
        {"is_training": True, "no_aug": True, "input_size": 100},
    ],
    ids=str,
)
def test_from_timm_gives_timms_pixels(photos, options):
    expected = torch.stack(
        [x for x, _ in dp.Dataset(photos, timm.data.create_transform(**options))]
    )
    ((images, _),) = epoch(photos, 12, transforms=T.from_timm(**options))
    assert (images - expected).abs().mean() * 0.225 * 255 < 0.5


def test_from_timm_knows_every_argument_and_default():
    ours = inspect.signature(T.from_timm).parameters
    defaults = {
        k: p.default for k, p in inspect.signature(timm.data.create_transform).parameters.items()
    }
    assert T.from_timm(**defaults) == T.from_timm()
    assert all(ours[key].default == value for key, value in defaults.items() if key in ours)


def test_a_pretrained_model_predicts_as_with_timms_loader(imagenet):
    try:
        model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except Exception as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    config = timm.data.resolve_model_data_config(model)
    theirs = timm.data.create_loader(
        dp.Dataset(imagenet),
        batch_size=25,
        use_prefetcher=False,
        num_workers=0,
        persistent_workers=False,
        **config,
    )
    with torch.no_grad():
        ours, expected = (
            torch.cat([model(images).argmax(1) for images, _ in batches])
            for batches in (epoch(imagenet, 25, transforms=T.from_timm(**config)), theirs)
        )
    print(f"{(ours == expected).sum()} of {len(ours)} predictions agree")
    assert (ours == expected).float().mean() >= 0.99


def test_views_share_a_crop_and_differ_in_their_draws(jpegs):
    recipe = [CROP, T.Views([], [T.AugMix()], [T.AugMix()], [T.Resize(8)]), N]
    ((clean, first, second, small), labels) = epoch(jpegs, 23, transforms=recipe)[0]
    assert torch.equal(clean, epoch(jpegs, 23, transforms=[CROP, N])[0][0])
    assert (first != second).flatten(1).any(1).all()
    assert (first - clean).abs().mean() < (first - clean.roll(1, 0)).abs().mean() / 2
    assert (small.shape, labels.shape) == ((23, 3, 8, 8), (23,))


def test_choices_follow_their_weights(tiny):
    recipe = T.RandomChoice([T.CenterCrop(2), T.RandomApply([T.CenterCrop(3)], 0.5)], [1, 3])
    heights = torch.tensor(
        [x.shape[1] for x in images_of(tiny, batch_size=200, transforms=recipe, repeats=50)]
    )
    torch.testing.assert_close(
        heights.bincount()[[2, 3, 12]] / 2000, torch.tensor([2, 3, 3]) / 8, atol=0.04, rtol=0
    )


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_mixup_and_cutmix_match_torchvision_for_their_draws(tiny, mode):
    plain = epoch(tiny, 4, mode=mode)
    for ours, theirs in ((T.MixUp, v2.MixUp), (T.CutMix, v2.CutMix)):
        shares = set()
        for (images, labels), (mixed, soft) in zip(
            plain, epoch(tiny, 4, transforms=ours(), mode=mode), strict=True
        ):
            oracle, share = theirs(num_classes=4), float(soft[0, 0])
            ys, xs = (mixed != images).any(0).any(0).nonzero().T.tolist()
            box = (min(xs), min(ys), max(xs) + 1, max(ys) + 1) if xs else (0, 0, 0, 0)
            area = (box[2] - box[0]) * (box[3] - box[1])
            params = {"lam": share, "box": box, "lam_adjusted": 1 - area / 120}
            oracle.make_params = lambda _, params=params: params
            torch.testing.assert_close((mixed, soft), oracle(images, labels))
            shares.add(share)
        assert len(shares) > 4


def test_soft_targets_are_smoothed_and_shared_by_views(tiny):
    idle = T.RandomApply([T.MixUp(label_smoothing=0.2)], 0)
    torch.testing.assert_close(epoch(tiny, 4, transforms=idle)[0][1], torch.eye(4) * 0.8 + 0.05)
    recipe = [T.Views([], []), MIXING["mix-choice"][1]]
    for (one, other), (soft, rows) in epoch(tiny, 4, transforms=recipe, target=("label", "index")):
        assert torch.equal(one, other)
        assert ((soft > 0).sum(1) <= 2).all()
        assert rows.dtype == torch.int64
    with pytest.raises(dp.DaliPipesError, match=r"list#2 has the label 2.*0\.\.1"):
        epoch(tiny, transforms=T.MixUp(num_classes=2))


@pytest.mark.parametrize(
    ("dtype", "value"), [(torch.float32, (2.0, 3.0, 4.0)), (torch.uint8, (7, 8, 9))]
)
def test_erasing_fills_one_box_as_torchvision(photos, dtype, value):
    options = {"dtype": dtype, "indices": range(6)}
    crop = T.CenterCrop(40)
    erased = images_of(photos, transforms=[crop, T.RandomErasing(1, value=value)], **options)
    for before, after in zip(images_of(photos, transforms=crop, **options), erased, strict=True):
        ys, xs = (before != after).any(0).nonzero().T.tolist()
        box = (min(ys), min(xs), max(ys) - min(ys) + 1, max(xs) - min(xs) + 1)
        assert torch.equal(
            after, v2.functional.erase(before, *box, torch.tensor(value)[:, None, None])
        )


def test_erasing_with_noise_is_normal_and_new_each_time(photos):
    recipe = [T.CenterCrop(64), T.Normalize([-100], [1]), T.RandomErasing(1, value="random")]
    images, _ = epoch(photos, 12, transforms=recipe)[0]
    noise = images[images < 50]
    assert abs(noise.mean()) < 0.03
    assert abs(noise.std() - 1) < 0.03
    assert len(noise.unique()) > 0.95 * len(noise)


def test_a_users_transform_gets_its_own_draws(tiny):
    plain, shifted = (torch.stack(images_of(tiny, transforms=t)).int() for t in ([], [Offset(20)]))
    offsets = (shifted - plain).flatten(1).median(1).values
    assert torch.equal(shifted, (plain + offsets.view(-1, 1, 1, 1)).clamp(0, 255))
    assert len(offsets.unique()) > 10
    assert offsets.abs().max() <= 20


def test_the_recipe_changes_without_losing_the_position(jpegs):
    options = {"train": True, "target": ("label", "index")}
    expected = epoch(jpegs, 4, transforms=[T.RandomResizedCrop(32)], **options)
    with loader(jpegs, 4, transforms=[T.RandomResizedCrop(16), T.MixUp()], **options) as changing:
        seen = []
        for batch in changing:
            seen.append(batch)
            if len(seen) == 2:
                changing.set_transforms([T.RandomResizedCrop(32)])
        assert changing.epoch == 1
    assert (seen[1][0].shape[-1], seen[1][1][0].shape) == (16, (4, 5))
    torch.testing.assert_close(seen[2:], expected[2:], rtol=0, atol=0)
    assert sorted(rows_of((None, targets[1]) for _, targets in seen)) == list(range(23))
