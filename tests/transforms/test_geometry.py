import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import v2

import dali_pipes as dp
from dali_pipes import transforms as T
from tests.helpers import epoch, images_of, loader, noise, pixels_of
from tests.parity import CASES, Case, differences


@pytest.mark.parametrize(("name", "count"), [("imagenet", 125), ("photos", 12)])
def test_evaluation_is_within_one_level_of_torchvision_on_every_photo(request, name, count):
    case = Case(
        [T.Resize(256), T.CenterCrop(224)], v2.Compose([v2.Resize(256), v2.CenterCrop(224)]), 1
    )
    found = differences(request.getfixturevalue(name), case)
    assert len(found) == count
    assert found.max() <= 1


SIZE = st.tuples(st.integers(3, 16), st.integers(3, 16))
EXACT = st.one_of(
    st.builds(v2.CenterCrop, SIZE),
    st.builds(
        v2.Pad,
        st.lists(st.integers(0, 2), min_size=4, max_size=4),
        st.sampled_from([0, 9, (1, 2, 3)]),
    ),
    st.builds(
        v2.Pad, st.integers(1, 2), padding_mode=st.sampled_from(["edge", "reflect", "symmetric"])
    ),
    st.just(v2.RandomHorizontalFlip(1)),
    st.just(v2.RandomVerticalFlip(1)),
)


@given(st.lists(EXACT, min_size=1, max_size=5))
def test_chains_of_crops_pads_and_flips_are_exact(tiny, jpegs, chain):
    for store in (tiny, jpegs):
        case = Case(v2.Compose(chain), v2.Compose(chain), 0)
        assert differences(store, case, range(4)).max() == 0


@given(
    st.lists(EXACT, max_size=2),
    st.tuples(st.integers(8, 90), st.integers(8, 30)) | st.integers(8, 70),
    st.lists(EXACT, max_size=3),
    st.booleans(),
)
def test_chains_around_a_resize_are_close(tiny, jpegs, before, size, after, more):
    chain = v2.Compose([*before, v2.Resize(size), *after, *[v2.RandomSolarize(255, 0)] * more])
    for store in (tiny, jpegs):
        found = differences(store, Case(chain, chain, 0), range(3))
        assert found[:, 0].max() < 3


@pytest.mark.parametrize("recipe", [[T.RandomResizedCrop(40)], [T.Resize(60), T.CenterCrop(40)]])
def test_whole_image_decoding_gives_the_same_pixels(photos, recipe):
    regions, whole = (pixels_of(photos, transforms=recipe, region_decoding=on) for on in (1, 0))
    assert np.abs(regions - whole.astype(int)).max() <= 1


@pytest.mark.parametrize(
    "options", [{"size": 33}, {"size": 50, "max_size": 55}, {"size": None, "max_size": 41}]
)
def test_resize_rounds_sizes_as_torchvision(jpegs, options):
    expected = [image.size[::-1] for image, _ in dp.Dataset(jpegs, v2.Resize(**options))]
    assert [
        image.shape[1:] for image in images_of(jpegs, transforms=[T.Resize(**options)])
    ] == expected


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
def test_random_crops_are_windows_of_the_padded_image_and_reach_every_place(tiny, mode):
    padded = v2.functional.pad(images_of(tiny)[0], [2], None, mode)
    windows = {
        padded[:, top : top + 12, left : left + 10].flip(flip).numpy().tobytes()
        for top in range(5)
        for left in range(5)
        for flip in ([], [2])
    }
    recipe = [T.RandomCrop((12, 10), 2, padding_mode=mode), T.RandomHorizontalFlip()]
    crops = images_of(tiny, batch_size=100, transforms=recipe, indices=[0] * 601)
    assert {crop.numpy().tobytes() for crop in crops} == windows


def test_tiny_images_take_the_packed_path(tiny):
    assert loader(
        tiny, transforms=[T.RandomCrop(10, 4), T.RandomHorizontalFlip()]
    ).compiled_recipe.pipeline.packed


def test_a_crop_that_cannot_fit_is_refused_at_once_by_file(jpegs):
    with pytest.raises(
        dp.DaliPipesError, match=r"\.jpg: RandomCrop cannot cut 60×60.*pad_if_needed"
    ):
        loader(jpegs, transforms=[T.RandomCrop(60)])
    assert epoch(jpegs, transforms=[T.RandomCrop(80, pad_if_needed=True)])[0][0].shape == (
        8,
        3,
        80,
        80,
    )


@pytest.mark.parametrize("name", CASES)
def test_each_transform_matches_torchvision(pictures, name):
    (colour, gray), case = pictures, CASES[name]
    assert differences(colour, case)[:, 0].max() <= case.limit
    assert differences(gray, case, mode="L")[:, 0].max() <= case.limit


def test_equalize_matches_pillow_on_small_and_plain_images():
    digit = np.zeros((28, 28), np.uint8)
    digit[8:20, 10:16] = noise(12, 6, 1)
    store = dp.convert(
        [(image, 0) for image in (digit, 255 - digit, digit * 0 + 7, noise(28, 28, 1))]
    )
    for name in ("equalize", "autocontrast", "sharpness"):
        assert differences(store, CASES[f"Policies: {name}"], mode="L")[:, 1].max() <= 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("channels_last", [False, True])
def test_output_types(tiny, jpegs, dtype, channels_last):
    mean, std = (0.1, 0.5, 0.9), (0.2, 0.3, 0.4)
    for store in (tiny, jpegs):
        plain = torch.stack(images_of(store, transforms=[T.CenterCrop(10)])[:8])
        recipe = [T.CenterCrop(10), T.Normalize(mean, std)]
        images, _ = epoch(store, transforms=recipe, dtype=dtype, channels_last=channels_last)[0]
        torch.testing.assert_close(images, v2.Normalize(mean, std)(plain / 255).to(dtype))
        form = torch.channels_last if channels_last else torch.contiguous_format
        assert images.is_contiguous(memory_format=form)


def test_transforms_after_normalize_work_in_its_units(tiny):
    chain = v2.Compose(
        [
            v2.ToImage(),
            v2.ToDtype(torch.float32, True),
            v2.Normalize([0.5], [0.1]),
            v2.Pad(1, -2.0),
            v2.RandomHorizontalFlip(1),
        ]
    )
    expected = torch.stack([image for image, _ in dp.Dataset(tiny, chain)])
    torch.testing.assert_close(epoch(tiny, 40, transforms=chain)[0][0], expected)
