"""Pictures of shapes whose colour tells their label, so that targets can be held to the pixels."""

import numpy as np
import torch
from PIL import Image, ImageDraw

#: By label. The background, 0, is black.
COLOURS = np.array(
    [[0, 0, 0], [250, 0, 0], [0, 250, 0], [0, 0, 250], [250, 250, 0], [0, 250, 250], [250, 0, 250]]
)
CLASSES = ["background", "red", "green", "blue", "yellow", "cyan", "magenta"]


def bar(centre, length, width, angle):
    """The corners of a turned rectangle."""
    cos, sin = np.cos(angle), np.sin(angle)
    signs = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    return centre + signs * [length / 2, width / 2] @ np.array([[cos, sin], [-sin, cos]])


def filled(corners, size):
    """The pixels whose centres lie inside."""
    large = Image.new("1", (size[1] * 8, size[0] * 8))
    ImageDraw.Draw(large).polygon((np.asarray(corners) * 8).ravel().tolist(), 1)
    return np.asarray(large)[4::8, 4::8]


def bars(count=8, size=None):
    """Each image has up to four bars, one in each quarter. The first has none."""
    random, samples = np.random.default_rng(0), []
    for row in range(count):
        shape = size or tuple(random.integers(96, 128, 2).tolist())
        quarters = np.array([[1, 1], [3, 1], [1, 3], [3, 3]])[: row % 5] * shape[::-1] / 4
        corners = np.reshape(
            [bar(centre, 42, 14, random.uniform(0, np.pi)) for centre in quarters], (-1, 4, 2)
        )
        labels = random.permutation(6)[: len(corners)] + 1
        masks = np.reshape([filled(one, shape) for one in corners], (-1, *shape)).astype(np.uint8)
        image = COLOURS[(masks * labels[:, None, None]).sum(0)].astype(np.uint8)
        boxes = np.hstack([corners.min(1), corners.max(1)])
        objects = {"boxes": boxes, "labels": labels, "masks": masks, "corners": corners}
        samples.append((image, objects))
    return samples


def upright(samples):
    """Without their corners."""
    return [
        (image, {k: v for k, v in objects.items() if k != "corners"}) for image, objects in samples
    ]


def labels_in(image):
    """For each pixel of a uint8 `3×H×W` image, the label of the nearest colour."""
    pixels = image.permute(1, 2, 0).numpy().astype(int)
    return torch.from_numpy(np.abs(pixels[:, :, None] - COLOURS).sum(-1).argmin(-1))


def labels_of(objects, size):
    """The same, as the masks have it."""
    painted = torch.zeros(size, dtype=torch.int64)
    for mask, label in zip(objects["masks"], objects["labels"], strict=True):
        painted[mask > 0] = label
    return painted


def assert_alike(found, wanted):
    """They may differ at edges, which filters blur and nearest neighbours shift."""
    spread = torch.nn.functional.max_pool2d
    wanted = wanted[None].float()
    is_inner = (spread(wanted, 5, 1, 2) == -spread(-wanted, 5, 1, 2))[0]
    assert (found != wanted[0])[is_inner].sum() <= 6
