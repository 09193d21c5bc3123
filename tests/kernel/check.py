"""Holds the CUDA kernel to its oracles, and times it. It needs no DALI, and prints JSON.

    python -m tests.kernel.check cuda
    compute-sanitizer --tool racecheck python -m tests.kernel.check cuda --untimed

With `cpu` the host's build runs, which shows only that this check runs.
"""

import itertools
import json
import statistics
import sys
import time

import numpy as np

from dali_pipes.graph.programs.steps import Code
from dali_pipes.wrappers.runtime import kernel
from tests.kernel import host, oracle

#: The steps that RandAugment picks from, as often as it does.
POLICY = [
    *[Code.WARP_NEAREST] * 5,
    *oracle.ENHANCERS,
    *(Code.IDENTITY, Code.POSTERIZE, Code.SOLARIZE, Code.AUTOCONTRAST, Code.EQUALIZE),
]
CHAIN = [POLICY, POLICY, [*POLICY, *[Code.IDENTITY] * 14], [Code.END_CHAIN]]
#: For each step of programs that are like these recipes', the codes that a sample picks from.
LIKE = {
    "RandAugment": [[Code.FLIP, Code.IDENTITY], POLICY, POLICY, [Code.NORMALIZE]],
    "SimCLR, one view": [
        *(
            [code]
            for code in (Code.FLIP, Code.BRIGHTNESS, Code.CONTRAST, Code.SATURATION, Code.HUE)
        ),
        *([code] for code in (Code.BLUR_ACROSS, Code.BLUR_DOWN, Code.NORMALIZE)),
    ],
    "AugMix, one view": [[Code.BEGIN_BLEND], *CHAIN * 3, [Code.END_BLEND], [Code.NORMALIZE]],
}


def wrong_cases(device):
    wrong = []
    for shape, channels_last in itertools.product(oracle.SHAPES, (False, True)):
        for name, images, programs, tolerance in oracle.cases(shape):
            form = oracle.form_of(programs, shape[2], channels_last)
            output = kernel.run_programs(images.to(device), programs, form)
            gap = oracle.largest_gap(output, images, programs, channels_last)
            if not gap <= tolerance:
                wrong.append(f"{name} on {shape} is {gap:.3g} off")
    return wrong


def speed(device, choices, samples, rounds):
    """With packing, uploading and waiting, as the loader's thread has them."""
    random, shape = np.random.default_rng(0), (224, 224, 3)
    codes = np.stack([random.choice(step, samples) for step in choices], 1)
    programs = oracle.random_programs(codes, shape, random)
    images, form = oracle.pictures(samples, shape, random).to(device), oracle.form_of(programs, 3)
    seconds = []
    for _ in range(1 + rounds):
        start = time.perf_counter()
        kernel.run_programs(images, programs, form)[0, 0, 0, 0].item()
        seconds.append(time.perf_counter() - start)
    launches = len(kernel.packed(images, programs, form).launches)
    return {"samples_per_second": samples / statistics.median(seconds[1:]), "launches": launches}


def main(device, *options):
    if device == "cpu":
        kernel.launcher = host.launcher
    report = {"device": device, "wrong": wrong_cases(device)}
    sizes, rounds = ((64, 256), 50) if device == "cuda" else ((2,), 1)
    if "--untimed" not in options:
        report["speed"] = {
            f"{name}, batch {samples}": speed(device, choices, samples, rounds)
            for name, choices in LIKE.items()
            for samples in sizes
        }
    print(json.dumps(report))
    return len(report["wrong"]) > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
