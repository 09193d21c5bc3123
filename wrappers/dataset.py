"""A map-style torch dataset on a store, which needs no DALI."""

import io
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch.utils.data
from PIL import Image

from dali_pipes.errors import StoreError, one_of
from dali_pipes.store.reader import CHANNELS, Store, as_store
from dali_pipes.wrappers.targets import Targets


class Dataset(torch.utils.data.Dataset[tuple[Any, Any]]):
    """Single `(image, target)` samples, for debugging and for arbitrary Python transforms.

    Args:
        store: A `Store`, or its path.
        transform: Called on each image.
        target_transform: Called on each target.
        mode: `"RGB"` or `"L"`. By default the store's.
        backend: `"pil"`, or `"numpy"` for `H×W×3` or `H×W` uint8 arrays.
        load_bytes: Give the stored file undecoded; a PNG where the store holds an array.
    """

    def __init__(
        self,
        store: Store | str | os.PathLike[str],
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        mode: str | None = None,
        backend: str = "pil",
        load_bytes: bool = False,
    ) -> None:
        self.store = as_store(store)
        self.transform, self.target_transform = transform, target_transform
        self.classes = self.store.classes
        self._mode = one_of("mode", mode or self.store._manifest.images.mode, CHANNELS)
        self._backend = one_of("backend", backend, ("pil", "numpy"))
        self._load_bytes = load_bytes
        self._targets = Targets(self.store, None, None, None)

    def __len__(self) -> int:
        return len(self.store)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        rows = np.array([self.store._row(index)])
        image: Any = self._bytes(rows) if self._load_bytes else self._image(rows)
        if self._backend == "numpy" and not self._load_bytes:
            image = np.array(image)
        target = self._targets.samples(rows)[0]
        return (
            self.transform(image) if self.transform else image,
            self.target_transform(target) if self.target_transform else target,
        )

    def _bytes(self, rows: np.ndarray) -> bytes:
        if self.store._manifest.images.storage != "array":
            return self.store._members("image", rows)[0].tobytes()
        buffer = io.BytesIO()
        self._image(rows).save(buffer, "PNG")
        return buffer.getvalue()

    def _image(self, rows: np.ndarray) -> Image.Image:
        images = self.store._manifest.images
        if images.storage == "array":
            pixels = self.store._column("image")[rows[0]]
            pixels = pixels if images.axes == "HWC" else pixels.swapaxes(0, 1)
            gray = pixels.shape[2] == 1
            return Image.fromarray(pixels[..., 0] if gray else pixels).convert(self._mode)
        try:
            return Image.open(io.BytesIO(self._bytes(rows))).convert(self._mode)
        except (OSError, SyntaxError, ValueError) as error:
            raise StoreError(
                f"{self.store.filename(rows[0])} in {self.store.path} cannot be decoded "
                f"({error}); Store.verify() names the damaged files."
            ) from error
