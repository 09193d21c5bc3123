"""The doctor's child process: describe torch, or load a batch on a device and check its pixels."""

import json
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from dali_pipes.aliases import JsonObject, Keywords

if TYPE_CHECKING:
    from PIL.Image import Image

    from dali_pipes.store import Store

#: The mean difference from Pillow, in levels of 255, that decoders and filters stay below.
_LEVELS = 4
_CROP, _SIDE = 48, 32


def answer(question: str, decoding: str = "region") -> JsonObject:
    if question == "torch":
        import torch

        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        return {"version": str(torch.__version__), "cuda": torch.version.cuda, "gpus": gpus}
    import dali_pipes as dp
    from dali_pipes.tools import generated

    with tempfile.TemporaryDirectory(prefix="dali-pipes-doctor-") as scratch:
        generated.shapes(Path(scratch), "train", 16, 0)  # 4:2:0 JPEGs, as most photos are
        store = dp.convert("folder", f"{scratch}/train", f"{scratch}/store", workers=0)
        error = _trial(store, question, decoding == "region")
    return {"error": error} if error else {}


def _trial(store: "Store", device: str, region_decoding: bool) -> str | None:
    """The first view is held to Pillow. On a GPU, the loader holds both to the CPU by itself."""
    import numpy as np
    import torch

    import dali_pipes as dp
    from dali_pipes import transforms as T

    views = T.Views([T.RandomInvert(1)], [T.RandomHorizontalFlip(), T.RandAugment()])
    recipe = [T.CenterCrop(_CROP), T.Resize(_SIDE), views]
    options: Keywords = {"device": device, "region_decoding": region_decoding}
    with dp.Loader(store, len(store), transforms=recipe, dtype=torch.uint8, **options) as loader:
        (inverted, _), _ = next(iter(loader))
    if loader.stats.step_downs:
        return loader.stats.step_downs[0]
    expected = np.stack([np.asarray(_by_pillow(name)) for name in store.filenames(absolute=True)])
    gap = np.abs(inverted.movedim(1, 3).cpu().numpy() - expected.astype(float)).mean()
    return f"the images are {gap:.0f} levels of 255 from Pillow's" if gap > _LEVELS else None


def _by_pillow(filename: str) -> "Image":
    from PIL import Image, ImageOps

    with Image.open(filename) as image:
        left, top = (round((side - _CROP) / 2) for side in image.size)
        centre = image.crop((left, top, left + _CROP, top + _CROP))
    return ImageOps.invert(centre.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR))


if __name__ == "__main__":
    try:
        result = answer(*sys.argv[1:])
    except Exception as error:
        result = {"error": f"{type(error).__name__}: {' '.join(str(error).split()):.600}"}
    print(json.dumps(result))
