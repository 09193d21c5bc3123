"""The cost of a random tile, in PNGs of several sizes.

python -m benchmarks.tiles PHOTOS
"""

import os
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import dali_pipes as dp
from benchmarks.growth import epoch
from benchmarks.views import seconds
from dali_pipes import transforms as T

_TILE, _TILES_AN_EPOCH, _TURNS = 512, 512, 7


def main(photo: Path, scratch: Path) -> None:
    os.environ["DALI_PIPES_CACHE"] = str(scratch)
    patch = np.asarray(Image.open(photo).convert("RGB").resize((_TILE, _TILE)))
    for across in (2, 4, 8, 16):
        store = dp.convert([(np.tile(patch, (across, across, 1)), 0)])
        repeated = store.select([0] * (_TILES_AN_EPOCH // across**2))
        with dp.Loader(repeated, 16, transforms=T.Tiles(_TILE, random=True), device="cpu") as tiles:
            first, *later = (seconds(partial(epoch, tiles)) for _ in range(_TURNS + 1))
        each = statistics.median(later) / _TILES_AN_EPOCH
        print(f"{across * _TILE} pixels: {each * 1000:.2f} ms a tile; first epoch {first:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(min(Path(sys.argv[1]).glob("*/*")), Path(folder))
