"""Building a store beside its destination, and moving it into place when it is whole."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dali_pipes.cache import flush, locked
from dali_pipes.converters.writing import checkpoints
from dali_pipes.errors import StoreError
from dali_pipes.store import manifest


def holds_store(out: Path) -> bool:
    """Whether `out` is a store. Anything else that is there, and not empty, is an error."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return False
    if not manifest.is_store(out):
        raise StoreError(
            f"{out} exists and is not a store, so it is never overwritten; choose another out=."
        )
    return True


class Workspace:
    """A hidden folder beside the destination: the store being `built`, and `scratch` files."""

    def __init__(self, out: Path) -> None:
        self._out, self._folder = out, out.with_name(f".{out.name}.partial")
        self.built, self.scratch = self._folder / "store", self._folder / "scratch"
        self._replaced = self._folder / "replaced"

    def clear_scratch(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir(exist_ok=True)

    def finish(self) -> None:
        """Nothing is left to go on from."""
        checkpoints.path_for(self.built).unlink(missing_ok=True)

    def clear_built(self) -> None:
        """Give up what a conversion that stopped has left."""
        self.finish()
        for path in self.built.iterdir():
            path.unlink()

    def publish(self, out: Path) -> None:
        """Replace `out` by the finished store."""
        for path in (*self.built.iterdir(), self.built):
            flush(path)
        if holds_store(out):
            out.rename(self._replaced)
        self.built.rename(out)
        flush(out.parent)

    def tidy(self) -> None:
        """Remove all but finished shards, from which the same conversion can go on."""
        if self._replaced.exists() and not self._out.exists():  # stopped between the two renames
            self._replaced.rename(self._out)
        if checkpoints.path_for(self.built).exists():
            shutil.rmtree(self.scratch, ignore_errors=True)
            shutil.rmtree(self._replaced, ignore_errors=True)
        else:
            shutil.rmtree(self._folder, ignore_errors=True)


@contextmanager
def workspace(out: Path) -> Iterator[Workspace]:
    """Lock the workspace for `out`, so that one process uses it at a time."""
    space = Workspace(out)
    with locked(out):
        try:
            space.tidy()
            space.built.mkdir(parents=True, exist_ok=True)
            space.clear_scratch()
            yield space
        finally:
            space.tidy()
