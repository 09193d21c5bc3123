"""A map-style torch dataset on a store."""

import io
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch.utils.data
from PIL import Image

from dali_pipes.errors import OptionError, StoreError, one_of
from dali_pipes.fields import load_coordinates
from dali_pipes.store import CHANNELS, Store, as_store, row_in
from dali_pipes.wrappers.runtime.target_reader import TargetReader
from dali_pipes.wrappers.runtime.targets import Targets, sample_of


class Dataset(torch.utils.data.Dataset[tuple[Any, Any]]):
    """Single `(image, target)` samples, for debugging and for arbitrary Python transforms.

    Args:
        store: A `Store`, or its path.
        transform: Called on each image.
        target_transform: Called on each target.
        mode: `"RGB"` or `"L"`. By default the store's.
        backend: `"pil"`, or `"numpy"` for `H×W×3` or `H×W` uint8 arrays.
        load_bytes: Give the stored file undecoded; a PNG where the store holds an array.
        target: As for `Loader`.
        target_keys: As for `Loader`.

    Example:
        >>> image, label = dp.Dataset("stores/train")[0]
    """

    def __init__(
        self,
        store: Store | str | os.PathLike[str],
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        mode: str | None = None,
        backend: str = "pil",
        load_bytes: bool = False,
        *,
        target: str | Sequence[str] | None = None,
        target_keys: Sequence[str] | None = None,
    ) -> None:
        self.store = as_store(store)
        if self.store.images.is_video:
            raise OptionError(f"{self.store.path} holds videos, which only Loader cuts into clips.")
        self.transform, self.target_transform = transform, target_transform
        self.classes = self.store.classes
        self._mode = one_of("mode", mode or self.store.images.mode, CHANNELS)
        self._backend = one_of("backend", backend, ("pil", "numpy"))
        self._load_bytes = load_bytes
        self._targets = Targets(self.store, target, target_keys, None)

    def __len__(self) -> int:
        return len(self.store)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        rows = np.array([row_in(self.store, index)])
        image: Any = self._bytes(rows) if self._load_bytes else self._image(rows)
        if self._backend == "numpy" and not self._load_bytes:
            image = np.array(image)
        target = self._target(rows)
        return (
            self.transform(image) if self.transform else image,
            self.target_transform(target) if self.target_transform else target,
        )

    def _target(self, rows: np.ndarray) -> Any:
        targets = self._targets
        masks = {
            mask.field: [torch.from_numpy(np.asarray(self._decoded(mask.field, rows), np.int32))]
            for mask in targets.masks
        }
        coordinates = load_coordinates(targets.spatial, self.store, rows)
        return sample_of(targets.read(TargetReader(self.store, rows, coordinates, masks)), 0)

    def _bytes(self, rows: np.ndarray) -> bytes:
        if self.store.images.storage != "array":
            return self.store.read_files("image", rows)[0].tobytes()
        buffer = io.BytesIO()
        self._image(rows).save(buffer, "PNG")
        return buffer.getvalue()

    def _image(self, rows: np.ndarray) -> Image.Image:
        images = self.store.images
        if images.storage == "array":
            pixels = self.store.read_column("image", rows)[0]
            pixels = pixels if images.axes == "HWC" else pixels.swapaxes(0, 1)
            gray = pixels.shape[2] == 1
            return Image.fromarray(pixels[..., 0] if gray else pixels).convert(self._mode)
        return self._decoded("image", rows).convert(self._mode)

    def _decoded(self, field: str, rows: np.ndarray) -> Image.Image:
        try:
            image = Image.open(io.BytesIO(self.store.read_files(field, rows)[0].tobytes()))
            image.load()
            return image
        except (OSError, SyntaxError, ValueError) as error:
            raise StoreError(
                f"{self.store.filename(rows[0])} in {self.store.path} cannot be decoded "
                f"({error}); Store.verify() names the damaged files."
            ) from error
