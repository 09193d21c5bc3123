"""Private memory after each of 20 epochs of ImageNet-style training batches.

python -m benchmarks.memory PHOTOS
"""

import sys
import tempfile

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.tools.profiling.usage import private_megabytes


def main(photos: str) -> None:
    recipe = [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.Normalize([0.5], [0.25])]
    with tempfile.TemporaryDirectory() as scratch:
        store = dp.convert("folder", photos, f"{scratch}/store")
        with dp.Loader(store, 32, train=True, transforms=recipe, repeats=4) as loader:
            for epoch in range(1, 21):
                peak = max(private_megabytes() for _ in loader)
                print(f"epoch {epoch:2}: at most {peak:.0f} MB")


if __name__ == "__main__":
    main(sys.argv[1])
