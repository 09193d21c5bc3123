"""The doctor's child process: describe torch, or load a batch on a device."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any


def answer(question: str, decoding: str = "region") -> dict[str, Any]:
    if question == "torch":
        import torch

        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        return {"version": str(torch.__version__), "cuda": torch.version.cuda, "gpus": gpus}
    import dali_pipes as dp
    from dali_pipes import transforms as T
    from dali_pipes.tools import generated

    recipe = [T.RandomResizedCrop(32), T.RandomHorizontalFlip(), T.RandAugment()]
    with tempfile.TemporaryDirectory(prefix="dali-pipes-doctor-") as scratch:
        generated.shapes(Path(scratch), "train", 16, 0)  # 4:2:0 JPEGs, as most photos are
        store = dp.convert("folder", f"{scratch}/train", f"{scratch}/store", workers=0)
        options: dict[str, Any] = {"device": question, "region_decoding": decoding == "region"}
        with dp.Loader(store, 16, transforms=recipe, **options) as loader:
            images, _ = next(iter(loader))
    return {} if images.std() > 0.01 else {"error": "the images came out blank"}


if __name__ == "__main__":
    try:
        result = answer(*sys.argv[1:])
    except Exception as error:
        result = {"error": f"{type(error).__name__}: {' '.join(str(error).split()):.600}"}
    print(json.dumps(result))
