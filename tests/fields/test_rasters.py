"""Further images, dense fields and flow, and the built-in targets that follow geometry."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import functional as F

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.tools.preview.grid import save_preview
from tests import native
from tests.clips import numbers
from tests.helpers import REPO, epoch, loader, noise, samples_of
from tests.recipes import FOLLOWING, JOINT

EXACT = [T.RandomCrop(16, 5), T.RandomHorizontalFlip(), T.RandomVerticalFlip()]
EVERYTHING = ("twin", "large", "where", "flow", "geometry", "pixel_mask", "size")


@pytest.fixture(scope="module")
def store(stores):
    return native.rasters(stores / "rasters")


@pytest.mark.parametrize("name", FOLLOWING)
def test_every_field_follows_the_one_matrix(store, name):
    """`where` holds each pixel's own (x, y), which the matrix must take to where it now lies."""
    options = {"transforms": FOLLOWING[name], "train": True, "repeats": 2, "target": EVERYTHING}
    for image, (twin, large, where, flow, matrix, real, size) in samples_of(store, **options):
        assert torch.equal(twin, image)
        assert large.shape[1:] == (4 * image.shape[1], 4 * image.shape[2])
        assert torch.equal(where.isnan(), ~real.expand_as(where))
        assert torch.equal(flow.isnan(), where.isnan())
        assert not real[size[0] :].any() and not real[:, size[1] :].any()
        moved = matrix[:2, :2] @ where[:, real] + matrix[:2, 2:]
        places = real.nonzero().flip(1).T + 0.5
        reach = matrix[:2, :2].abs().sum(1, True) * (
            1 if name == "choice" else 0.5
        )  # two samplings
        assert ((moved - places).abs() <= reach + 0.01).all()
        turned = (matrix[:2, :2] @ torch.tensor([3.0, -2.0]))[:, None]
        assert torch.allclose(flow[:, real], turned, atol=1e-4)
        shrunk = torch.nn.functional.avg_pool2d(large, 4)
        assert (shrunk - image).abs().median() < 0.03


def test_crops_align_exactly_at_four_times_and_colours_stay(store):
    normalize = T.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4])
    options = {"train": True, "target": ("twin", "large")}
    clean = epoch(store, transforms=[*EXACT, normalize], **options)
    colours = [T.ColorJitter(0.5), T.RandomApply([T.Grayscale(3), T.GaussianBlur(3)])]
    spoilt = epoch(store, transforms=[*colours, *EXACT, normalize, T.RandomErasing(1)], **options)
    for (images, _), (others, (twins, large)) in zip(clean, spoilt, strict=True):
        assert torch.equal(large, images.repeat_interleave(4, 2).repeat_interleave(4, 3))
        assert torch.equal(twins, images) and not torch.equal(others, images)


def test_a_further_image_is_filtered_as_torchvision_does(store):
    _, source = dp.Dataset(store, target="large")[0]
    (_, large), *_ = samples_of(
        store, target="large", transforms=[T.Resize((11, 17))], dtype=torch.uint8
    )
    assert (large.int() - F.pil_to_tensor(F.resize(source, [44, 68]))).abs().max() <= 1


def test_short_side_keeps_the_scales_and_the_source_coordinates(stores, store):
    small = native.rasters(stores / "small-rasters", short_side=12)
    target = ("large", "where", "flow", "geometry", "original_size")
    for row, (image, (large, where, flow, matrix, size)) in enumerate(
        samples_of(small, target=target)
    ):
        assert (min(image.shape[1:]), size.tolist()) == (12, store.sizes[row].tolist())
        assert large.shape[1:] == (4 * image.shape[1], 4 * image.shape[2])
        assert (matrix.diag()[:2] * where[:, 5, 7]).tolist() == pytest.approx([7.5, 5.5], abs=0.3)
        assert torch.allclose(flow[:, 0, 0], matrix.diag()[:2] * torch.tensor([3, -2]))


def test_geometry_is_refused_where_no_matrix_describes_the_recipe(scenes):
    with pytest.raises(dp.OptionError, match="No matrix describes ElasticTransform"):
        samples_of(scenes, transforms=JOINT["bend"], target="geometry")


@pytest.mark.parametrize("name", [name for name in JOINT if name != "bend"])
def test_geometry_takes_the_source_boxes_to_the_delivered_ones(scenes, name):
    stored = [objects for _, objects in samples_of(scenes, target="objects")]
    options = {"transforms": JOINT[name], "target": ("objects", "geometry", "index")}
    for image, (objects, matrix, row) in samples_of(scenes, train=True, **options):
        for box, label in zip(objects["boxes"], objects["labels"], strict=True):
            given = stored[row]["boxes"][stored[row]["labels"] == label]
            corners = given[:, [[0, 1], [0, 3], [2, 1], [2, 3]]] @ matrix[:2, :2].T + matrix[:2, 2]
            inside = (corners.amin(1) <= box[:2] + 0.01) & (corners.amax(1) >= box[2:] - 0.01)
            if matrix[0, 1] == 0:  # a turned box grows with each step
                assert inside.all(1).any() and box[2] <= image.shape[2] + 0.01


def test_built_in_targets_of_arrays_and_videos(tiny, videos):
    options = {"transforms": [T.Pad((1, 2, 0, 0)), T.PadToBatch(8)], "target": EVERYTHING[4:]}
    for source, (height, width) in ((tiny, (12, 10)), (videos, (48, 64))):
        (_, (matrices, real, sizes)), *_ = epoch(source, 2, **options)
        assert matrices.tolist() == [[[1, 0, 1], [0, 1, 2], [0, 0, 1]]] * 2
        assert sizes.tolist() == [[height + 2, width + 1]] * 2
        assert real[:, 2 : height + 2, 1 : width + 1].all() and real.sum() == 2 * height * width


def test_the_dataset_gives_every_kind(store):
    image, (twin, large, where, flow, matrix, real, size) = dp.Dataset(store, target=EVERYTHING)[1]
    assert twin == image and large.size == (4 * image.width, 4 * image.height)
    assert (where[:, 2, 5].tolist(), flow[:, 0, 0].tolist()) == ([5.5, 2.5], [3, -2])
    assert torch.equal(matrix, torch.eye(3)) and real.all() and tuple(size) == real.shape


def test_two_channels_that_may_be_vectors_are_not_flipped():
    store = dp.convert([(noise(9, 9), np.ones((9, 9, 2)))], fields={"target": "dense"})
    assert epoch(store, transforms=[T.RandomCrop(4)])[0][1].shape == (1, 2, 4, 4)
    with pytest.raises(dp.OptionError, match=r"RandomHorizontalFlip.*'flow'"):
        loader(store, transforms=[T.RandomHorizontalFlip()])


def test_a_dense_main_image_takes_geometry_and_normalize():
    bands = np.random.default_rng(0).integers(0, 60000, (2, 20, 24, 13), np.uint16)
    store = dp.convert([(x, noise(40, 48)) for x in bands], fields={"image": "dense"})
    given, mean, std = (
        torch.tensor(bands.astype("f4")).permute(0, 3, 1, 2),
        list(range(13)),
        [9] * 13,
    )
    assert store.input_shape == (13, 20, 24) and np.array_equal(dp.Dataset(store)[1][0], bands[1])
    recipe = [
        T.Resize((10, 15)),
        T.Pad(1, fill=-5),
        T.RandomHorizontalFlip(1),
        T.Normalize(mean, std),
    ]
    ((images, pictures),) = epoch(store, transforms=recipe, channels_last=True)
    expected = F.normalize(F.hflip(F.pad(F.resize(given, [10, 15]), [1], -5)), mean, std)
    inner = ..., slice(2, -2), slice(2, -2)  # at the edges, the two filters weigh differently
    torch.testing.assert_close(images[inner], expected[inner], rtol=1e-4, atol=0.1)
    torch.testing.assert_close(images[..., 0], expected[..., 0])
    assert pictures.shape == (2, 3, 24, 34) and 0 == pictures.min() < pictures.max() <= 1
    ((images, _),) = epoch(store, transforms=[T.RandomRotation((90, 90), "bilinear", expand=True)])
    torch.testing.assert_close(torch.stack(images), given.rot90(1, (2, 3)), rtol=0, atol=30)
    for options, message in [
        ({"transforms": [T.ColorJitter(0.1)]}, "ColorJitter works on 8-bit"),
        ({"transforms": [T.RandomRotation(5, "bicubic")]}, "'nearest' or 'bilinear'"),
        ({"dtype": torch.uint8}, "uint8 cannot hold"),
        ({"mode": "L", "target": "index"}, "mode is for 8-bit"),
    ]:
        with pytest.raises(dp.OptionError, match=message):
            loader(store, **options)


def test_the_preview_and_the_profile_show_each_field(store, tmp_path):
    save_preview(store, tmp_path / "a.png", 2, None, transforms=[T.Pad(9)], device="cpu")
    assert (np.asarray(Image.open(tmp_path / "a.png")) == (255, 0, 255)).all(2).any()
    with loader(store, 2, transforms=EXACT, target=EVERYTHING) as made:
        stages = dp.profile(made, batches=2).to_dict()["stages"]
    assert {"the field large", "the field flow"} <= {stage["name"] for stage in stages}


def test_the_stores_of_format_2_stay_whole():
    folder = REPO / "tests/stores/v2"
    assert [dp.Store(path).verify() for path in folder.iterdir()] == [None] * 3
    (image, (large, where, flow)), _ = samples_of(folder / "rasters", target=EVERYTHING[1:4])
    assert torch.equal(large[:, ::4, ::4], image)
    assert (where[:, 1, 2].tolist(), flow[:, 0, 0].tolist()) == ([2.5, 1.5], [3, -2])
    ((images, (note, flag)),) = epoch(folder / "dense", target=("a note", "flag"))
    assert (images.flatten().tolist(), note, flag.tolist()) == ([0, 1, 4095, 65535], ["é"], [True])
    options = {"frames_per_clip": 4, "target": "audio", "dtype": torch.uint8}
    ((clips, (sound,)),) = epoch(folder / "packets", **options)
    assert (numbers(clips), sound.shape) == ([[0, 1, 2, 2]], (1, 2400))
    assert sound.std() == pytest.approx(0.5**1.5, abs=0.02)  # a sine of amplitude 0.5
