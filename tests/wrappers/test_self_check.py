"""The self-check passes what a healthy GPU's decoder does differently, and no misplaced crop."""

import av
import numpy as np
import pytest
import torch
from PIL import Image

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.wrappers.runtime.pixels import Pixels
from dali_pipes.wrappers.runtime.self_check import _worst_fault
from tests.helpers import loader


def with_repeated_chroma(path):
    """A 4:2:0 JPEG as a GPU decodes a region of it."""
    with av.open(path) as container:
        frame = next(container.decode(video=0))
    planes = []
    for plane, scale in zip(frame.planes, (1, 2, 2), strict=True):
        rows = np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)
        planes.append(rows.repeat(scale, 0).repeat(scale, 1)[: frame.height, : frame.width])
    return Image.merge("YCbCr", list(map(Image.fromarray, planes))).convert("RGB")


@pytest.mark.parametrize("size", [32, 224])
@pytest.mark.parametrize("policy", [[], [T.RandAugment()], [T.ColorJitter(0.8, 0.8, 0.8, 0.2)]])
def test_repeated_chroma_passes_on_tiny_noisy_jpegs(jpegs, size, policy):
    names = jpegs.filenames(absolute=True)
    on_gpu = dp.convert([(with_repeated_chroma(name), 0) for name in names])
    options = {"transforms": [T.RandomResizedCrop(size), *policy], "repeats": 4, "drop_last": True}
    with loader(jpegs, 16, **options) as cpu, loader(on_gpu, 16, **options) as gpu:
        for (reference, _), (images, _) in zip(cpu, gpu, strict=True):
            assert not torch.equal(images, reference)
            healthy, misplaced = (
                _worst_fault(
                    cpu.compiled_recipe, Pixels((found,), {}, {}), Pixels((reference,), {}, {})
                )
                for found in (images, images.roll(size // 4, 3))
            )
            assert (healthy, "levels of 255 apart" in misplaced[1]) == (None, True)
