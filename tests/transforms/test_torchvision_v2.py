"""Every transform of torchvision v2 is supported or refused, and the rarer ones match it."""

import inspect
import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from torchvision import models, tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.ir import ImageSpec
from dali_pipes.sampling import BatchRng
from dali_pipes.transforms.compat.recipes import REFUSED, translated
from tests import native
from tests.helpers import epoch, images_of, loader, said, samples_of, targets_of

EXPORTS = [n for n, c in vars(v2).items() if inspect.isclass(c) and issubclass(c, torch.nn.Module)]
#: A value for each argument that has no default.
NEEDED = {
    **dict.fromkeys(["size", "padding", "kernel_size", "bits", "min_size", "num_samples"], 5),
    **dict.fromkeys(["degrees", "threshold", "quality", "max_size", "sharpness_factor"], 9),
    "mean": [0.5],
    "std": [0.5],
    "target_size": (9, 9),
    "format": "xywh",
    "lambd": abs,
    "transforms": [v2.RandomInvert()],
    "dtype": torch.uint8,
    "clamping_mode": "soft",
    "transformation_matrix": torch.eye(2),
    "mean_vector": torch.zeros(2),
}
KEYS = {"target": "objects", "target_keys": ["masks", "keypoints"], "dtype": torch.uint8}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", EXPORTS)
def test_each_export_is_supported_or_refused_for_a_reason(name):
    parameters = inspect.signature(getattr(v2, name)).parameters
    needed = [key for key, p in parameters.items() if p.default is p.empty and key != "types"]
    transform = getattr(v2, name)(*(NEEDED[key] for key in needed))
    if name in REFUSED:
        with pytest.raises(dp.OptionError) as error:
            translated(transform, "float32")
        assert REFUSED[name] in str(error.value)
    elif name in T.__all__:
        (twin,) = translated(transform, "float32")
        own = inspect.signature(type(twin)).parameters
        assert type(twin).__name__ == name and parameters.keys() - own.keys() <= {"labels_getter"}
        assert all(
            hasattr(transform, key) for key in own.keys() & parameters.keys() - {"sampler_options"}
        )
    else:
        steps = [type(step).__name__ for step in translated(transform, "float32")]
        is_python = name in ("Lambda", "LinearTransformation")
        assert (len(steps), "PythonStep" in steps) == (is_python or name == "Compose", is_python)


def test_no_argument_is_ignored(photos):
    with pytest.raises(dp.OptionError, match="labels_getter=None"):
        translated(v2.SanitizeBoundingBoxes(labels_getter=None), "float32")
    assert "not called" in said(translated, v2.SanitizeBoundingBoxes(labels_getter=len), "uint8")[1]
    sharp, image = v2.Resize(60, antialias=False), dp.Dataset(photos)[0][0]
    for recipe in (v2.Compose([v2.Identity(), sharp]), v2.Compose([sharp, v2.PILToTensor()])):
        given = image if "PIL" in str(recipe) else F.pil_to_tensor(image)
        assert (images_of(photos, transforms=recipe)[0].float() - recipe(given)).abs().mean() < 0.6


@pytest.mark.parametrize("name", ["resnet50", "efficientnet_b0", "fcn_resnet50", "ssd300_vgg16"])
def test_the_transforms_of_weights(photos, name):
    preset = models.get_model_weights(name).DEFAULT.transforms()
    ((image, _),) = samples_of(photos, indices=[1], transforms=preset)
    assert (image - preset(dp.Dataset(photos)[1][0])).abs().mean() < 0.012
    with pytest.raises(dp.OptionError, match="call it"):
        loader(photos, transforms=models.get_model_weights(name).DEFAULT.transforms)


def test_the_transforms_of_video_weights(videos):
    preset = models.video.R3D_18_Weights.DEFAULT.transforms()
    ((clip, _),), ((plain, _),) = (
        samples_of(videos, indices=[2], **own)
        for own in ({"transforms": preset, "output_format": "CTHW"}, {})
    )
    assert (clip - preset(plain)).abs().mean() < 0.012


@pytest.mark.parametrize(
    "crops", [v2.FiveCrop((90, 70)), v2.TenCrop(81), v2.TenCrop(80, True)], ids=str
)
def test_five_and_ten_crops(photos, crops):
    ((views, _),) = epoch(
        photos, indices=[1], transforms=crops, dtype=torch.uint8, region_decoding=False
    )
    expected = crops(images_of(photos, indices=[1])[0])
    assert torch.equal(torch.cat(views), torch.stack(expected))


def test_every_order_and_every_permutation_is_equally_likely(tiny):
    steps = [v2.RandomSolarize(100, 1), v2.RandomPosterize(2, 1), v2.Pad(1, 170)]
    image = images_of(tiny)[0]
    orders = [v2.Compose(order)(image) for order in itertools.permutations(steps)]
    channels = [image[list(order)] for order in itertools.permutations(range(3))]
    for transform, expected in [
        (v2.RandomOrder(steps), orders),
        (v2.RandomChannelPermutation(), channels),
    ]:
        ((images, _),) = epoch(
            tiny, 600, indices=[0] * 600, transforms=transform, dtype=torch.uint8
        )
        counts, shares = (
            Counter(one.numpy().tobytes() for one in own) for own in (images, expected)
        )
        assert isinstance(images, torch.Tensor) and counts.keys() == shares.keys()
        assert all(abs(counts[key] - 100 * shares[key]) < 40 for key in counts)


@pytest.mark.parametrize("clip", [True, False])
def test_gaussian_noise(photos, clip):
    recipe = [
        v2.CenterCrop(200),
        v2.ToImage(),
        v2.ToDtype(torch.float32, True),
        v2.GaussianNoise(0.2, 0.3, clip),
    ]
    ((ours, _),), ((plain, _),) = (
        epoch(photos, indices=[0, 0], transforms=r) for r in (recipe, recipe[:1])
    )
    torch.manual_seed(0)
    found, expected, levels = ours - plain, recipe[-1](plain) - plain, torch.linspace(0.01, 0.99, 9)
    torch.testing.assert_close(
        found.quantile(levels), expected.quantile(levels), atol=0.015, rtol=0
    )
    assert (ours.max() > 1) != clip and (ours[0] - ours[1]).std() > 0.3


def as_tv_tensors(image, objects):
    size = image.size[::-1]
    return (
        F.pil_to_tensor(image.convert("RGB")),
        tv_tensors.BoundingBoxes(objects["boxes"], format="XYXY", canvas_size=size),
        tv_tensors.Mask(objects["masks"]),
        tv_tensors.KeyPoints(objects["keypoints"][..., :2], canvas_size=size),
    )


def check_moved(ours, theirs, slack):
    (image, objects), (pixels, boxes, masks, points) = ours, theirs
    assert (image.float() - pixels).abs().mean() < 1
    assert (objects["masks"] != masks).float().mean() < 0.003
    np.testing.assert_allclose(objects["boxes"], boxes, atol=slack)
    np.testing.assert_allclose(objects["keypoints"][..., :2], points, atol=slack)


def test_perspective(scenes):
    image, (objects, _) = native.scenes()[3]
    options = {**KEYS, "indices": [3] * 200, "target": ("objects", "geometry")}
    found = samples_of(scenes, transforms=v2.RandomPerspective(0.6, 1), **options)
    for pixels, (moved, matrix) in found[:4]:
        inverse = matrix.double().inverse()
        numbers = (inverse / inverse[2, 2]).flatten()[:8].tolist()
        theirs = [
            F.perspective(x, None, None, coefficients=numbers)
            for x in as_tv_tensors(image, objects)
        ]
        check_moved((pixels, moved), theirs, 1e-2)
    torch.manual_seed(0)
    drawn = (v2.RandomPerspective(0.6).make_params([image])["coefficients"] for _ in range(200))
    matrices = [np.linalg.inv(np.append(own, 1).reshape(3, 3)) for own in drawn]
    corners = np.array([[0, image.width - 1], [0, image.height - 1], [1, 1]])
    ends = [np.array(own) @ corners for own in (matrices, [matrix for _, (_, matrix) in found])]
    theirs, ours = (np.percentile(own[:, :2] / own[:, 2:], (0, 50, 100), 0) for own in ends)
    np.testing.assert_allclose(ours, theirs, atol=2.01)


def displacements(op, random, sizes):
    """How far off each pixel of the first sample is taken, across and down."""
    corners, factors = (part[0] for part in op.draw(random, sizes))
    height, width = sizes[0]
    windows = [np.roll(op.field(), -corner, (0, 1))[:height, :width] for corner in corners]
    return (np.stack(windows) * factors[:, None, None]).astype(np.float32)


def test_elastic(scenes):
    image, (objects, _) = native.scenes()[3]
    transform, sizes = T.ElasticTransform((60, 40), 4), np.array([image.size[::-1]])
    (op,) = transform.to_ops(ImageSpec(3, None, (1, 1)))
    random = BatchRng.at(0, 0, np.zeros(1, int))
    field = displacements(op, random.stream("ElasticTransform1"), sizes)
    displacement = torch.from_numpy(field).permute(1, 2, 0)[None] * 2 / torch.tensor(image.size)
    theirs = [F.elastic(x, displacement) for x in as_tv_tensors(image, objects)]
    check_moved(samples_of(scenes, indices=[3], transforms=transform, **KEYS)[0], theirs, 1e-2)
    torch.manual_seed(0)
    expected = (
        v2.ElasticTransform((60, 40), 4).make_params([torch.zeros(1, 300, 300)])["displacement"][0]
        * 150
    )
    large = displacements(op, random, np.array([[300, 300]]))
    for ours, theirs in zip(large, expected.permute(2, 0, 1).numpy(), strict=True):
        assert (ours.std(), np.diff(ours).std()) == pytest.approx(
            (theirs.std(), np.diff(theirs).std()), 0.15
        )


def test_clamps_sanitizers_and_formats():
    boxes, points = [[-5, 2, 9, 60], [1, 2, 8, 9]], [[[-3, 70.0], [4, 4]], [[2, 3], [5, 6]]]
    store = dp.convert([(native.PHOTO, {"boxes": boxes, "labels": [1, 2], "keypoints": points})])
    given = {
        "boxes": tv_tensors.BoundingBoxes(np.float32(boxes), format="XYXY", canvas_size=(48, 64)),
        "keypoints": tv_tensors.KeyPoints(points, canvas_size=(48, 64)),
    }
    for transform in (
        v2.ClampBoundingBoxes(),
        v2.ClampKeyPoints(),
        v2.ConvertBoundingBoxFormat("CXCYWH"),
    ):
        (ours,) = targets_of(store, transforms=transform, target_keys="all", tv_tensors=True)
        theirs = transform(given)
        assert all(torch.equal(ours[key], theirs[key]) for key in given)
        assert ours["boxes"].format == theirs["boxes"].format
    (ours,) = targets_of(store, transforms=v2.SanitizeKeyPoints(), target_keys="all")
    assert torch.equal(ours["keypoints"], v2.SanitizeKeyPoints()(given)["keypoints"])
    assert ours["labels"].tolist() == [2]


@pytest.mark.parametrize(("size", "overlap"), [(24, 6), ((50, 20), 0), (70, 9)])
def test_tiles_cover_each_image(scenes, size, overlap):
    options = {
        "transforms": T.Tiles(size, overlap),
        "target": ("index", "geometry", "size", "mask"),
    }
    found, plain = samples_of(scenes, **options), samples_of(scenes, target="mask")
    covered = [torch.zeros_like(mask) for _, mask in plain]
    for tile, (row, matrix, (height, width), mask) in found:
        left, top = (-matrix[:2, 2]).int()
        window = np.s_[..., top : top + height, left : left + width]
        assert torch.equal(tile[:, :height, :width], plain[row][0][window])
        assert torch.equal(mask[:height, :width], plain[row][1][window])
        covered[row][window] += 1
    assert all(own.min() == 1 and (own.max() > 1 or size != 24) for own in covered)
    torch.testing.assert_close(samples_of(scenes, rank=1, world_size=2, **options), found[1::2])
    with pytest.raises(dp.OptionError, match="tiles"):
        loader(scenes, transforms=T.Tiles(9)).load_state_dict(
            loader(scenes, **options).state_dict()
        )
