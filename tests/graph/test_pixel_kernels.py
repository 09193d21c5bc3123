"""The CPU's own warp and colour operators, on noise in awkward sizes."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms.v2 import functional as F

import dali_pipes as dp
from dali_pipes import transforms as T
from tests.helpers import noise, samples_of

SIZES = [(1, 1), (1, 70), (70, 1), (2, 3), (3, 4), (65, 67), (103, 90)]
IMAGES = [noise(*size, 3, seed) for seed, size in enumerate(SIZES)]
FILL = (10, 120, 250)


@pytest.fixture(scope="module")
def assorted(stores):
    return dp.convert([(image, 0) for image in IMAGES], out=stores / "assorted-noise")


def planes(image):
    return torch.tensor(image, dtype=torch.float64).permute(2, 0, 1)


@given(st.sampled_from([0, 0, 90, 180]) | st.floats(-180, 180), st.floats(0.3, 3))
def test_a_warp_is_within_rounding_of_sampling_floats(assorted, degrees, scale):
    warp = T.RandomAffine((degrees,) * 2, None, (scale,) * 2, None, "bilinear", FILL)
    found = samples_of(assorted, transforms=warp, target=("geometry",), dtype=torch.uint8)
    fill = torch.tensor(FILL).view(3, 1, 1)
    for source, (image, (matrix,)) in zip(IMAGES, found, strict=True):
        y, x = np.indices(source.shape[:2]) + 0.5
        places = np.dstack([x, y, np.ones_like(x)]) @ np.linalg.inv(matrix.double().numpy()).T
        grid = torch.tensor(places[None, ..., :2] / source.shape[1::-1] * 2 - 1)
        moved = torch.nn.functional.grid_sample(
            planes(source)[None] - fill, grid, align_corners=False
        )
        assert (image - (moved[0] + fill)).abs().max() <= 2


@given(st.floats(-0.5, 0.5))
def test_a_turn_of_the_hue_is_within_rounding_of_torchvisions_on_floats(assorted, turn):
    found = samples_of(assorted, transforms=T.ColorJitter(hue=(turn, turn)), dtype=torch.uint8)
    for source, (image, _) in zip(IMAGES, found, strict=True):
        assert (image - F.adjust_hue(planes(source) / 255, turn) * 255).abs().max() <= 0.51
