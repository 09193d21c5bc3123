"""Random steps for pixel programs, and what Pillow, torchvision and timm make of them.

It needs no DALI, so it also runs on a GPU machine that has none.
"""

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps
from timm.data import auto_augment as timm_ops
from torchvision.transforms.v2 import functional as F

from dali_pipes.graph.programs import steps
from dali_pipes.graph.programs.launches import ProgramForm
from dali_pipes.graph.programs.steps import Code, Programs

ENHANCERS = {
    Code.BRIGHTNESS: ImageEnhance.Brightness,
    Code.SATURATION: ImageEnhance.Color,
    Code.CONTRAST: ImageEnhance.Contrast,
    Code.SHARPNESS: ImageEnhance.Sharpness,
}
#: These must give the very levels of their oracles, so any number of them can be chained.
EXACT = [
    *ENHANCERS,
    *(Code.IDENTITY, Code.GRAY, Code.PERMUTE_CHANNELS, Code.POSTERIZE, Code.SOLARIZE),
    *(Code.SOLARIZE_ADD, Code.FLIP, Code.WARP_NEAREST, Code.AUTOCONTRAST, Code.EQUALIZE),
]
#: The oracles of these give floats, which they must round.
ROUNDED = [
    *(Code.HUE, Code.NOISE_ON_LEVELS, Code.WARP_BILINEAR, Code.WARP_BICUBIC),
    *(Code.BLUR_ACROSS, Code.BLUR_DOWN),
]
ON_FLOATS = [Code.NORMALIZE, Code.NOISE_ON_FLOATS, Code.ERASE, Code.ERASE_WITH_NOISE, Code.FLIP]
#: (height, width, channels). The last two have more than one tile.
SHAPES = [(1, 1, 3), (1, 37, 1), (29, 1, 3), (2, 3, 1), (3, 3, 3), (47, 53, 1), (61, 87, 3)]
_NOISE = steps.noise(steps.noise_length(0))


def pictures(count, shape, random):
    """Smooth colours with grain, in a narrow range for some. The last one is flat."""
    height, width, channels = shape
    smooth = torch.tensor(random.uniform(0, 255, (count, channels, 3, 4)))
    images = torch.nn.functional.interpolate(smooth, (height, width), mode="bilinear").numpy()
    images = images * random.uniform(0.2, 1, (count, 1, 1, 1)) + random.normal(9, 9, images.shape)
    images[-1] = 77
    return torch.tensor(images.clip(0, 255).astype(np.uint8)).movedim(1, 3).contiguous()


def random_step(code, shape, random):
    """The code and its numbers, as float32."""
    height, width, channels = shape
    colour = np.resize(random.integers(0, 256, channels), 3)
    corner = random.integers(0, (height, width))
    box = [*corner, *random.integers(0, (height, width) - corner + 1)]
    stretch = [random.integers(0, 2**20), channels]
    weights = np.exp(-0.5 * (np.arange(7) / random.uniform(0.3, 3)) ** 2)
    blur = [random.integers(0, 2), 6, *weights / (2 * weights.sum() - weights[0])]
    # In 64ths, so that Pillow's fixed point and our floats both hold every coordinate exactly.
    matrix = [64, 0, 0, 0, 64, 0] + random.integers(-20, 20, 6) * [1, 1, 30, 1, 1, 30]
    numbers = {
        **dict.fromkeys(ENHANCERS, (random.uniform(0, 2),)),
        Code.HUE: [random.uniform(-0.5, 0.5)],
        Code.PERMUTE_CHANNELS: [random.permutation(3) @ [9, 3, 1]],
        Code.POSTERIZE: [random.integers(0, 9)],
        Code.SOLARIZE: [random.uniform(0, 256)],
        Code.SOLARIZE_ADD: [random.integers(0, 129)],
        Code.NOISE_ON_LEVELS: [*stretch, 25, 3],
        Code.NOISE_ON_FLOATS: [*stretch, 0.1, 0.01, random.integers(0, 2)],
        Code.NORMALIZE: [*colour, *1 / (colour + 50.0)],
        Code.ERASE: [*box, *colour / 255],
        Code.ERASE_WITH_NOISE: [*box, *stretch],
        Code.FLIP: random.integers(0, 2, 2),
        **dict.fromkeys(
            (Code.WARP_NEAREST, Code.WARP_BILINEAR, Code.WARP_BICUBIC), (*matrix / 64, *colour)
        ),
        Code.BLUR_ACROSS: blur,
        Code.BLUR_DOWN: blur,
        **dict.fromkeys((Code.MIXUP, Code.BEGIN_BLEND, Code.END_CHAIN), (random.uniform(0, 0.5),)),
        Code.CUTMIX: box,
    }
    row = np.zeros(steps.STEP_SIZE, np.float32)
    row[0] = code
    row[1 : 1 + len(numbers.get(code, ()))] = numbers.get(code, ())
    return row


def random_programs(codes, shape, random):
    """`codes` has a row for each sample. Where one has a NORMALIZE first, all must."""
    table = np.array([[random_step(code, shape, random) for code in row] for row in codes])
    turns = np.flatnonzero((np.asarray(codes) == Code.NORMALIZE).any(0))
    return Programs(table, int(turns[0]) if len(turns) else table.shape[1], has_noise=True)


def form_of(programs, channels, channels_last=False):
    gives_floats = programs.steps_on_levels < programs.table.shape[1]
    return ProgramForm(channels, channels, gives_floats, channels_last)


def expected(images, programs):
    """`N×C×H×W` float64. Levels are not rounded after the last step."""
    batch = images.movedim(3, 1).double()
    originals, blends = batch, torch.zeros_like(batch)
    for rows in programs.table.swapaxes(0, 1):
        partners = batch.roll(programs.partner_offset, 0)
        results = []
        for sample, (code, *numbers) in enumerate(rows.tolist()):
            image = batch[sample]
            if code == Code.BEGIN_BLEND:
                originals, blends[sample] = batch, numbers[0] * image
            elif code == Code.END_CHAIN:
                blends[sample] += numbers[0] * image
                image = originals[sample]
            elif code == Code.END_BLEND:
                image = blends[sample]
            else:
                image = _step(image, partners[sample], Code(code), numbers)
            results.append(image)
        batch = torch.stack(results)
    return batch


def _step(image, partner, code, numbers):
    first = numbers[0]
    if code == Code.FLIP:
        return image.flip([axis for axis in (1, 2) if numbers[axis - 1]])
    if code in EXACT:
        return F.pil_to_tensor(_by_pillow(F.to_pil_image(image.byte()), code, numbers)).double()
    if code == Code.HUE:
        return F.adjust_hue(image / 255, first) * 255
    if code in (Code.WARP_BILINEAR, Code.WARP_BICUBIC):
        return _sampled(image, code.name[5:].lower(), numbers).clamp(0, 255)
    if code in (Code.BLUR_ACROSS, Code.BLUR_DOWN):
        return _blurred(image, 2 if code == Code.BLUR_ACROSS else 1, numbers)
    return _step_on_values(image, partner, code, numbers)


def _step_on_values(image, partner, code, numbers):
    channels = len(image)
    first, (top, left, rows, columns) = numbers[0], map(int, numbers[:4])
    if code in (Code.NOISE_ON_LEVELS, Code.NOISE_ON_FLOATS):
        noisy = image + _noise(first, image.shape) * numbers[2] + numbers[3]
        if code == Code.NOISE_ON_LEVELS:
            return noisy.clamp(0, 255)
        return noisy.clamp(0, 1) if numbers[4] else noisy
    if code == Code.NORMALIZE:
        return F.normalize(image, numbers[:channels], [1 / x for x in numbers[3 : 3 + channels]])
    if code == Code.MIXUP:
        return partner.lerp(image, first)
    patches = {
        Code.ERASE: lambda: torch.tensor(numbers[4 : 4 + channels])[:, None, None],
        Code.ERASE_WITH_NOISE: lambda: _noise(numbers[4], (channels, rows, columns)),
        Code.CUTMIX: lambda: partner[:, top : top + rows, left : left + columns],
    }
    return F.erase(image, top, left, rows, columns, patches[code]())


def _by_pillow(image, code, numbers):
    value = numbers[0]
    if code in ENHANCERS:
        return ENHANCERS[code](image).enhance(value)
    if code == Code.WARP_NEAREST:
        fill = tuple(map(int, numbers[6 : 6 + len(image.mode)]))
        return image.transform(image.size, Image.AFFINE, numbers[:6], fillcolor=fill)
    order = [int(value) // 9, int(value) // 3 % 3, int(value) % 3]
    return {
        Code.IDENTITY: lambda: image,
        Code.GRAY: lambda: image.convert("L").convert(image.mode),
        Code.PERMUTE_CHANNELS: lambda: F.permute_channels(image.convert("RGB"), order),
        Code.POSTERIZE: lambda: timm_ops.posterize(image, int(value)),
        Code.SOLARIZE: lambda: timm_ops.solarize(image, value),
        Code.SOLARIZE_ADD: lambda: timm_ops.solarize_add(image, int(value)),
        Code.AUTOCONTRAST: lambda: ImageOps.autocontrast(image),
        Code.EQUALIZE: lambda: ImageOps.equalize(image),
    }[code]().convert(image.mode)


def _sampled(image, mode, numbers):
    """As torchvision warps tensors, with the fill blended into the outermost pixels."""
    channels, height, width = image.shape
    y, x = np.indices((height, width)) + 0.5
    places = np.dstack([x, y, np.ones_like(x)]) @ np.reshape(numbers[:6], (2, 3)).T
    grid = torch.tensor(places[None] / (width, height) * 2 - 1)
    fill = torch.tensor(numbers[6 : 6 + channels])[:, None, None]
    moved = torch.nn.functional.grid_sample(image[None] - fill, grid, mode, align_corners=False)
    return moved[0] + fill


def _blurred(image, axis, numbers):
    mirrors, reach, *outwards = numbers
    weights = [*outwards[int(reach) : 0 : -1], *outwards[: int(reach) + 1]]
    padding = [(int(reach),) * 2 if number == axis else (0, 0) for number in range(3)]
    padded = np.pad(image.numpy(), padding, "reflect" if mirrors else "edge")
    return torch.tensor(np.apply_along_axis(np.convolve, axis, padded, weights, "valid"))


def _noise(start, shape):
    channels, height, width = shape
    values = _NOISE[int(start) :][: channels * height * width]
    return torch.tensor(values).view(height, width, channels).movedim(2, 0).double()


def cases(shape, seed=0):
    """By name: images, programs, and how far a value may lie from `expected`.

    Between them they have every code.
    """
    random = np.random.default_rng([seed, *shape])
    count = 2 * len(EXACT)

    def column(codes):
        return random.permutation(np.resize(codes, count))

    chain = [column(EXACT), column(EXACT), column([Code.END_CHAIN])]
    columns = {
        "exact": ([column(EXACT) for _ in range(4)], 0),
        "rounded": ([column(EXACT), column(ROUNDED)], 0.51),
        "blend": ([column([Code.BEGIN_BLEND]), *chain, *chain, column([Code.END_BLEND])], 0.51),
        "floats": (
            [
                *(column([Code.CUTMIX]), column(EXACT), column([Code.NORMALIZE])),
                *(column(ON_FLOATS), column([Code.MIXUP, Code.CUTMIX]), column(ON_FLOATS)),
            ],
            1e-4,
        ),
    }
    for name, (codes, tolerance) in columns.items():
        programs = random_programs(np.stack(codes, 1), shape, random)
        yield name, pictures(count, shape, random), programs, tolerance


def largest_gap(output, images, programs, channels_last=False):
    ours = output.cpu().movedim(3, 1) if channels_last else output.cpu()
    reference = expected(images, programs)
    if output.dtype == torch.uint8:
        reference = reference.clamp(0, 255)
    return (ours - reference).abs().max().item()
