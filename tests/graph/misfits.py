"""Gives each numba operator images of other shapes than were planned.

`python -m tests.graph.misfits` does so by itself. With `NUMBA_BOUNDSCHECK=1`, numba then reports
each index that is out of bounds. It needs a `NUMBA_CACHE_DIR` of its own.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np
from nvidia.dali import Pipeline

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.graph import dali_internals
from dali_pipes.graph.builder import GraphBuilder
from dali_pipes.graph.runner import feed
from dali_pipes.sampling import Cursor
from tests.helpers import encoded, loader, noise

FLIP, NORMALIZE = T.RandomHorizontalFlip(), T.Normalize([0.5], [0.5])
RECIPES = {
    "copy": [FLIP, T.RandomVerticalFlip(), NORMALIZE],
    "resize": [T.Resize((31, 90), "bicubic"), FLIP],
    "warp": [T.RandomAffine(30, interpolation="bilinear")],
    "shift": [T.RandomAffine(0, (0.2, 0.2), interpolation="bilinear")],
    "mosaic": [T.Mosaic(100, (70, 80))],
    "elastic": [T.ElasticTransform()],
    "program": [T.RandAugment(4), T.GaussianBlur(9), T.RandomErasing(1, value="random")],
    "paste": [
        T.Mosaic(100, (70, 80)),
        T.RandomAffine(30, interpolation="bilinear"),
        T.CopyPaste(1),
    ],
    "mixing": [T.ColorJitter(0.5), T.CutMix(num_classes=2), T.MixUp(num_classes=2)],
}


def misfit(random, channels):
    size = random.choice([1, 2, 3, 69, 70, 71, 80, 81, 200], 2)
    return noise(*size, 4)[..., : random.choice(channels)].copy()


def run(made, random, channels):
    """One batch, without the loader's checks. DALI's own operators may refuse it."""
    config, compiled = made.frozen_config, made.compiled_recipe.pipeline
    builder = GraphBuilder("cpu", compiled.reading)
    steps, cursor = config.schedule.begin(Cursor(int(random.integers(1000))))
    batch = compiled.plan([next(steps.steps(config.sharding(), cursor))])
    names = [name for name in batch.inputs if name.endswith("images")]
    inputs = {name: [misfit(random, channels) for _ in batch.rows] for name in names}
    maps = [name for name in batch.inputs if name.endswith(":files")]
    for name in maps:
        inputs[name] = [
            np.frombuffer(encoded(misfit(random, [1])[..., 0], "PNG"), "u1") for _ in batch.rows
        ]
    with Pipeline(len(batch.rows), 1, None, prefetch_queue_depth=1) as pipeline:
        pipeline.set_outputs(*compiled.emit(builder))
    try:
        pipeline.build()
        batch = replace(batch, inputs=batch.inputs | inputs)
        feed(pipeline, builder.sources, batch, 0)
        with suppress(RuntimeError):
            return pipeline.run()
        return None
    finally:
        dali_internals.shut_down(pipeline)


def main(rounds=25):
    samples = [(noise(70, 80, seed=seed), seed % 2) for seed in range(4)]
    store, random = dp.convert(samples, encoding="raw"), np.random.default_rng(0)
    objects = {"boxes": [[0, 0, 80, 70]], "labels": [0], "masks": np.ones((1, 70, 80), bool)}
    scenes = dp.convert([(image, objects) for image, _ in samples], encoding="raw")
    for name, recipe in RECIPES.items():
        if name in ("mosaic", "paste"):
            made = loader(scenes, 2, transforms=recipe, target_keys=["masks"])
        else:
            made = loader(store, 2, transforms=recipe)
        # DALI's own slice corrupts the heap where it pads other channels than its fill has.
        channels = [3] if name == "elastic" else [1, 2, 3, 3, 3, 4]
        finished = sum(run(made, random, channels) is not None for _ in range(rounds))
        print(name, finished)


if __name__ == "__main__":
    main()
