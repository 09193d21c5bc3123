"""Random parameters against those that torchvision and timm draw. All seeds are fixed."""

import random
from collections import defaultdict

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from timm.data import auto_augment, create_transform
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.functional import _get_inverse_affine_matrix

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.fields.coordinates import Coordinates, PointSet
from dali_pipes.ir import ops
from dali_pipes.ir.spec import ImageSpec
from dali_pipes.sampling.rng import BatchRng
from tests.helpers import images_of

COUNT = 3000
HEIGHT, WIDTH = 45, 331
SIZES = np.full((COUNT, 2), (HEIGHT, WIDTH))
IMAGE = torch.zeros(3, HEIGHT, WIDTH, dtype=torch.uint8)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)


def draws():
    return BatchRng.at(0, 0, np.arange(COUNT))


def drawn(transform):
    (op,) = transform.to_ops(ImageSpec(3, (HEIGHT, WIDTH), (HEIGHT, WIDTH)))
    return op.draw(draws(), SIZES)


def their(transform, *keys):
    params = [transform.make_params([IMAGE]) for _ in range(COUNT)]
    return np.array([[one[key] for key in keys] for one in params], float)


def assert_alike(ours, theirs):
    ours, theirs = (np.reshape(values, (len(values), -1)).round(4) for values in (ours, theirs))
    for column in range(theirs.shape[1]):
        assert stats.ks_2samp(ours[:, column], theirs[:, column], method="asymp").pvalue > 1e-4, (
            column
        )


@pytest.mark.parametrize("options", [{}, {"scale": (0.01, 0.1), "ratio": (0.5, 4)}])
def test_random_resized_crop(options):
    ours = np.hstack(T.RandomResizedCrop(8, **options)._boxes(draws(), SIZES))
    assert_alike(ours, their(v2.RandomResizedCrop(8, **options), "top", "left", "height", "width"))


def test_random_affine():
    options = {"degrees": 30, "translate": (0.1, 0.3), "scale": (0.5, 2), "shear": (-5, 20, 0, 9)}
    params = [v2.RandomAffine(**options).make_params([IMAGE]) for _ in range(COUNT)]
    theirs = [_get_inverse_affine_matrix([WIDTH / 2, HEIGHT / 2], **one) for one in params]
    assert_alike(T.RandomAffine(**options)._matrices(draws(), SIZES)[0][:, :2], theirs)


def test_random_rotation():
    matrices, _ = T.RandomRotation((-10, 70))._matrices(draws(), SIZES)
    assert_alike(
        np.degrees(np.arcsin(matrices[:, 1, 0])), their(v2.RandomRotation((-10, 70)), "angle")
    )


def test_random_erasing():
    (ours,), theirs = drawn(T.RandomErasing(0.7)), their(v2.RandomErasing(), "i", "j", "h", "w")
    theirs = theirs[theirs[:, 2] < HEIGHT]
    assert abs(ours.chosen.mean() - 0.7 * len(theirs) / COUNT) < 0.03
    assert_alike(np.hstack([ours.corners, ours.sizes])[ours.chosen], theirs)


def test_colour_jitter_and_blur():
    codes, values, *_ = drawn(T.ColorJitter(1.4, 0.2, 0.3))
    turns = codes[codes > 0].reshape(COUNT, 3) == ops.CODES["brightness"]
    assert (turns.sum(1) == 1).all()
    assert stats.chisquare(turns.sum(0)).pvalue > 1e-3
    factors = values[codes == ops.CODES["brightness"]]
    assert_alike(factors, their(v2.ColorJitter(1.4), "brightness_factor"))
    row, _ = drawn(T.GaussianBlur(3, (0.5, 2)))
    assert_alike(
        np.sqrt(-0.5 / np.log(row[:, 0] / row[:, 1])),
        their(v2.GaussianBlur(3, (0.5, 2)), "sigma")[..., 0],
    )


def test_mixing_shares():
    assert_alike(drawn(T.MixUp(alpha=0.3)), their(v2.MixUp(alpha=0.3), "lam"))
    kept = 1 - drawn(T.CutMix())[1].prod(1) / (HEIGHT * WIDTH)
    assert_alike(kept, their(v2.CutMix(), "lam_adjusted"))


def assert_same_operations(policy, theirs):
    """`theirs` lists the values of each operation over `COUNT` chains."""
    codes, values, *_ = drawn(policy)
    names = np.array(ops.ADJUSTMENTS)[codes]
    assert set(names.ravel()) - {"identity"} == set(theirs)
    for name, expected in theirs.items():
        ours = values[names == name]
        assert abs(len(ours) - len(expected)) < 4 * np.sqrt(len(ours) + len(expected)), name
        assert_alike(ours, expected)


ENHANCERS = {
    "Brightness": "brightness",
    "Color": "saturation",
    "Contrast": "contrast",
    "Sharpness": "sharpness",
}
PLAIN = {"ShearX": "shear_x", "ShearY": "shear_y", "Invert": "solarize"}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RandAugment", {"num_ops": 3, "magnitude": 12}),
        ("TrivialAugmentWide", {}),
        *(("AutoAugment", {"policy": policy}) for policy in v2.AutoAugmentPolicy),
        ("AugMix", {"severity": 8, "mixture_width": 1}),
        ("AugMix", {"all_ops": False, "chain_depth": 2, "mixture_width": 1}),
    ],
)
def test_torchvision_policies(name, options):
    theirs, oracle = defaultdict(list), getattr(v2, name)(**options)

    def record(image, operation, value, **_):
        if operation in ENHANCERS:
            theirs[ENHANCERS[operation]].append(1 + value)
        elif operation.startswith("Translate"):
            theirs[f"shift_{operation[-1].lower()}"].append(int(value))
        elif operation != "Identity":
            scale = 255 if operation == "Solarize" else 1
            theirs[PLAIN.get(operation, operation.lower())].append(round(value * scale, 4))
        return image

    oracle._apply_image_or_video_transform = record
    for _ in range(COUNT):
        oracle(IMAGE[:1])
    assert_same_operations(getattr(T, name)(**options), theirs)


@pytest.mark.parametrize(
    "config",
    [
        *("rand-m9-mstd0.5-inc1", "rand-m7-n3-p0.8", "rand-m12-mmax15-mstd101-inc1"),
        *(
            "rand-m8-n4-tweights",
            "rand-m6-t3aw",
            "rand-m6-t3a",
            "augmix-m5-w1",
            "augmix-m4-w1-d2-mstd1",
        ),
        *("original", "originalr", "v0-mstd0.5", "v0r", "3a"),
    ],
)
def test_timm_policies(monkeypatch, config):
    theirs = defaultdict(list)
    meanings = {
        "auto_contrast": lambda: ("autocontrast", 0),
        "equalize": lambda: ("equalize", 0),
        "invert": lambda: ("solarize", 0),
        "color": lambda value: ("saturation", value),
        "desaturate": lambda value: ("saturation", 1 - value),
        "translate_x_rel": lambda value: ("shift_x", value * WIDTH),
        "translate_y_rel": lambda value: ("shift_y", value * HEIGHT),
        "gaussian_blur": lambda value: ("blur", value),
        "gaussian_blur_rand": lambda value: ("blur", random.uniform(0.1, 2 * value)),
    }

    def recorder(name):
        def record(image, *values, **_):
            operation, value = meanings[name](*values) if name in meanings else (name, *values)
            theirs[operation].append(value)
            return image

        return record

    for key, function in auto_augment.NAME_TO_OP.items():
        monkeypatch.setitem(auto_augment.NAME_TO_OP, key, recorder(function.__name__))
    options = {"is_training": True, "auto_augment": config, "separate": True}
    oracle, image = create_transform(**options)[1].transforms[0], Image.new("RGB", (2, 2))
    for _ in range(COUNT):
        oracle(image)
    assert_same_operations(T.from_timm(**options)[1][0], theirs)


def test_timm_keep_ratio_sizes():
    options = {"input_size": 64, "is_training": True, "train_crop_mode": "rkrc"}
    oracle, image = create_transform(**options).transforms[0], Image.new("L", (WIDTH, HEIGHT))
    theirs = [oracle(image).size[::-1] for _ in range(COUNT)]
    assert_alike(T.from_timm(**options)[0]._sizes(draws(), SIZES), theirs)


def test_augmix_weights():
    weights = drawn(T.AugMix(alpha=0.6, chain_depth=1)).weights
    first = torch._sample_dirichlet(torch.full((COUNT, 2), 0.6))
    rest = torch._sample_dirichlet(torch.full((COUNT, 3), 0.6)) * first[:, 1:]
    assert_alike(weights, torch.hstack([first[:, :1], rest]).numpy())


def test_detection_geometry():
    before, after = T.RandomZoomOut(p=1)._margins(draws(), SIZES)
    assert_alike(np.hstack([before[:, ::-1], after[:, ::-1]]), their(v2.RandomZoomOut(), "padding"))
    for name, arguments in [
        ("ScaleJitter", [(200, 50)]),
        ("RandomShortestSize", [[20, 30, 99], 400]),
    ]:
        ours = getattr(T, name)(*arguments)._sizes(draws(), SIZES)
        assert_alike(ours, their(getattr(v2, name)(*arguments), "size"))


def test_random_iou_crop():
    count, size = 600, (90, 120)
    boxes = np.array([[10.0, 10, 70, 60], [80, 50, 110, 85]])
    marks = Coordinates(
        PointSet.of(np.tile(boxes, (count, 1)).reshape(-1, 2, 2), np.full(count, 2))
    )
    unwanted, windows = T.RandomIoUCrop()._choose(draws(), np.full((count, 2), size), marks)
    given = [
        torch.zeros(3, *size),
        tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size),
    ]
    whole = {"top": 0, "left": 0, "height": 90, "width": 120, "is_within_crop_area": [1, 1]}
    params = [v2.RandomIoUCrop().make_params(given) or whole for _ in range(count)]
    theirs = [
        [*list(map(one.get, list(whole)[:4])), *map(int, one["is_within_crop_area"])]
        for one in params
    ]
    assert_alike(np.hstack([*windows, ~unwanted.reshape(-1, 2)]), theirs)


def test_photometric_distort(photos):
    shares = (drawn(T.RandomPhotometricDistort(p=0.4)).codes > 0).mean(0).tolist()
    assert shares == pytest.approx([0.4, 0.2, 0.4, 0.4, 0.2, 0.4 * 5 / 6], abs=0.03)
    fixed = {
        "brightness": (1.1, 1.1),
        "contrast": (0.7, 0.7),
        "saturation": (1.2, 1.2),
        "hue": (0.2, 0.2),
    }
    original, oracle = (
        dp.Dataset(photos, v2.CenterCrop(32))[0][0],
        v2.RandomPhotometricDistort(**fixed, p=1),
    )
    possible = torch.stack([v2.functional.to_image(oracle(original)) for _ in range(150)]).unique(
        dim=0
    )
    nearest = set()
    for image in images_of(photos, transforms=[T.CenterCrop(32), oracle], indices=[0] * 40):
        gaps = (possible.float() - image).abs().mean((1, 2, 3))
        assert gaps.min() < 2
        nearest.add(int(gaps.argmin()))
    assert len(nearest) >= 6
