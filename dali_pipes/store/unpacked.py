"""Large images as plain arrays in the cache, from which a tile reads only its own pixels.

Neither PNG nor JPEG can be decoded from the middle. So each file is decoded when it is first
needed, and its pixels are then mapped from the cache, by all of this machine's processes.
"""

import io
import os
import shutil
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike
from PIL import Image, JpegImagePlugin, PngImagePlugin, PpmImagePlugin

from dali_pipes.cache import cache_folder, flush
from dali_pipes.cores import usable_cores
from dali_pipes.errors import StoreError, warn
from dali_pipes.store.source import DataSource

#: The subfolder of the cache.
FOLDER = "tiles"
#: Nothing is written that would leave less of the disk free.
_FREE_BYTES = 5 << 30
_READERS: dict[bytes, Callable[[io.BytesIO], Image.Image]] = {
    b"\xff": JpegImagePlugin.JpegImageFile,
    b"\x89": PngImagePlugin.PngImageFile,
    b"P": PpmImagePlugin.PpmImageFile,
}


def stored_image(file: np.ndarray) -> Image.Image:
    """A store's file, decoded. Conversion has checked its size, so Pillow's limit is skipped."""
    image = _READERS.get(file[:1].tobytes(), Image.open)(io.BytesIO(file.tobytes()))
    image.load()
    return image


class Unpacked:
    """Gives `H×W×C` arrays for the rows of one source."""

    def __init__(self, source: DataSource) -> None:
        self._source, self._folder = source, cache_folder() / FOLDER / source.identity

    def pixels(self, stem: str, rows: np.ndarray, channels: int, scale: int) -> list[np.ndarray]:
        mode = "RGB" if channels == 3 else "L"
        return self._arrays(stem, rows, mode, scale, lambda image: np.asarray(image.convert(mode)))

    def ids(self, stem: str, rows: np.ndarray, dtype: DTypeLike) -> list[np.ndarray]:
        form = np.dtype(dtype).name
        return self._arrays(stem, rows, form, 1, lambda image: np.asarray(image).astype(dtype))

    def _arrays(
        self,
        stem: str,
        rows: np.ndarray,
        form: str,
        scale: int,
        values_of: Callable[[Image.Image], np.ndarray],
    ) -> list[np.ndarray]:
        sizes = dict(zip(rows.tolist(), self._source.read_sizes(rows) * scale, strict=True))
        paths = {row: self._folder / f"{stem}-{row}-{form}.npy" for row in sizes}

        def unpack(row: int) -> np.ndarray:
            values = np.atleast_3d(values_of(self._decoded(stem, row, sizes[row])))
            _save(values, paths[row])
            mapped = _mapped(paths[row], sizes[row])
            return values if mapped is None else mapped

        arrays = {row: _mapped(path, sizes[row]) for row, path in paths.items()}
        found = {row: values for row, values in arrays.items() if values is not None}
        if lacking := [row for row in arrays if row not in found]:
            with ThreadPoolExecutor(usable_cores()) as pool:
                found.update(zip(lacking, pool.map(unpack, lacking), strict=True))
        return [found[row] for row in rows.tolist()]

    def _decoded(self, stem: str, row: int, size: np.ndarray) -> Image.Image:
        (file,) = self._source.read_files(stem, np.array([row]))
        with suppress(OSError, SyntaxError, ValueError):
            image = stored_image(file)
            if [image.height, image.width] == size.tolist():
                return image
        raise StoreError(
            f"{self._source.filename(row)} in {self._source.title} has been damaged; "
            "Store.verify() names the files."
        )


def _mapped(path: Path, size: np.ndarray) -> np.ndarray | None:
    """None where the file is missing, or is not whole."""
    with suppress(OSError, ValueError, EOFError):
        values: np.ndarray = np.load(path, mmap_mode="r")
        if list(values.shape[:2]) == size.tolist():
            return values
    return None


def _save(values: np.ndarray, path: Path) -> None:
    arriving = path.with_name(f".{uuid.uuid4().hex}.npy")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(path.parent).free < values.nbytes + _FREE_BYTES:
            raise OSError("it is nearly full")
        np.save(arriving, values)
        flush(arriving)
        os.replace(arriving, path)
    except OSError as error:
        warn(
            f"Each tile decodes its whole image, since {path.parent.parent} cannot keep the "
            f"pixels: {error.strerror or error}. Set DALI_PIPES_CACHE to a disk with room."
        )
    finally:
        with suppress(OSError):
            arriving.unlink()
