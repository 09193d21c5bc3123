"""Stores in place, updates and the audit, each against the plain way.

python -m benchmarks.growth PHOTOS [in-place] [update] [many-updates] [audit]
"""

import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import dali_pipes as dp
from benchmarks.conversion import linked
from benchmarks.host_ceiling import RECIPES
from benchmarks.views import seconds
from dali_pipes import transforms as T
from dali_pipes.tools.bench.workloads import MEAN, STD

_TURNS, _GROWN = 11, 200_000


def epoch(loader: dp.Loader) -> None:
    for _ in loader:
        pass


def compare(title: str, ours: Callable[[], object], plain: Callable[[], object]) -> None:
    """Prints the time of `ours` as a share of that of `plain`."""
    ours(), plain()
    ratios = sorted(seconds(ours) / seconds(plain) for _ in range(_TURNS))
    median = statistics.median(ratios)
    print(f"{title}: {median:.2f} of the time ({ratios[0]:.2f} to {ratios[-1]:.2f})", flush=True)


def train(store: dp.Store) -> None:
    recipe = RECIPES["ImageNet training"]
    with dp.Loader(store, 64, train=True, transforms=recipe, device="cpu") as loader:
        epoch(loader)


def size_of(store: dp.Store) -> int:
    return sum(path.stat().st_size for path in store.path.rglob("*") if path.is_file())


def add(root: Path, photos: list[Path], numbers: range) -> None:
    """New photos, spread over the classes."""
    classes = sorted(root.iterdir())
    for number in numbers:
        path = classes[number % len(classes)] / f"new-{number}.jpg"
        path.symlink_to(photos[number % len(photos)])


def in_place(photos: list[Path], scratch: Path) -> None:
    root = linked(scratch / "files", photos, 4000)
    copied = dp.convert("folder", root, scratch / "copied")
    index = dp.convert("folder", root, scratch / "index", copy=False)
    os.sync()
    share = size_of(index) / sum(map(os.path.getsize, root.glob("*/*")))
    print(f"In place, the store has {share:.2%} of the source's size")
    compare("An epoch in place, against a copy", partial(train, index), partial(train, copied))


def update(photos: list[Path], scratch: Path) -> None:
    root = linked(scratch / "files", photos, _GROWN)
    convert = partial(dp.convert, "folder", root, scratch / "store", update=True)
    whole = seconds(convert)
    for start in range(0, 3 * _GROWN // 100, _GROWN // 100):
        add(root, photos, range(start, start + _GROWN // 100))
        taken = seconds(convert)
        print(f"Adding 1%: {taken:.1f} s of {whole:.0f} s, or {taken / whole:.1%}", flush=True)


def many_updates(photos: list[Path], scratch: Path) -> None:
    root = linked(scratch / "files", photos, 2000)
    for count in range(101):
        store = dp.convert("folder", root, scratch / "store", update=True)
        if count < 100:
            add(root, photos, range(20 * count, 20 * count + 20))
    fresh = dp.convert("folder", root, scratch / "fresh")
    os.sync()
    title = f"An epoch after {store.manifest.updates} updates, against a fresh store"
    compare(title, partial(train, store), partial(train, fresh))


def audit(photos: list[Path], scratch: Path) -> None:
    """Every photo has copies here, which is the most work that matching can have."""
    large = dp.convert("folder", linked(scratch / "files", photos, 30_000), scratch / "store")
    small = large.select(range(3000))
    os.sync()

    def evaluate() -> None:
        recipe = [T.Resize(256), T.CenterCrop(224), T.Normalize(MEAN, STD)]
        with dp.Loader(small, 64, transforms=recipe, device="cpu") as loader:
            epoch(loader)

    compare("The audit, against an evaluation epoch", partial(dp.audit, small), evaluate)
    growth = seconds(partial(dp.audit, large)) / seconds(partial(dp.audit, small))
    print(f"Ten times the samples take {growth:.1f} times as long")


PARTS = {"in-place": in_place, "update": update, "many-updates": many_updates, "audit": audit}

if __name__ == "__main__":
    chosen = sys.argv[2:] or list(PARTS)
    for part in chosen:
        with tempfile.TemporaryDirectory() as folder:
            PARTS[part](sorted(Path(sys.argv[1]).absolute().glob("*/*")), Path(folder))
