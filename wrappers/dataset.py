"""A map-style torch dataset on a store."""

import io
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch.utils.data
from PIL import Image

from dali_pipes.aliases import Keywords
from dali_pipes.errors import OptionError, StoreError, one_of, warn, without_pillow_warnings
from dali_pipes.fields import Field, load_coordinates
from dali_pipes.fields.rasters import dense_values
from dali_pipes.graph.decoding import OnesDecoder
from dali_pipes.sampling import BatchRng, Clips
from dali_pipes.sampling.clips import ClipOptions
from dali_pipes.store import CHANNELS, Store, as_store, bus_errors, row_in
from dali_pipes.store.objects import WINDOW
from dali_pipes.store.reader import naming_damage
from dali_pipes.store.unpacked import stored_image
from dali_pipes.store.videos import clip_places, coded_clip
from dali_pipes.transforms.compat.callables import MOVING
from dali_pipes.video.tracks import need_pyav
from dali_pipes.wrappers.runtime.target_reader import TargetReader
from dali_pipes.wrappers.runtime.targets import Targets, sample_of


class Dataset(torch.utils.data.Dataset[tuple[Any, Any]]):
    """Single `(image, target)` samples, for debugging and for a `DataLoader`.

    A video comes as a `T×C×H×W` uint8 tensor, or with `backend="numpy"` as `T×H×W×C`.

    Args:
        store: A `Store`, or its path.
        transform: Called on each image.
        target_transform: Called on each target.
        mode: `"RGB"` or `"L"`. By default the store's.
        backend: `"pil"`, or `"numpy"` for `H×W×3` or `H×W` uint8 arrays. It holds for further
            images too. A dense main image is always an `H×W×C` float32 array.
        load_bytes: Give the stored file undecoded; a PNG where the store holds an array.
        target: As for `Loader`.
        target_keys: As for `Loader`.
        transforms: Called on `(image, target)` last, and gives both. It is the place for whatever
            moves pixels, so that masks, boxes and points move too.
        tv_tensors: Give boxes, masks and points as torchvision's `tv_tensors`, which its v2
            transforms move.
        clips: For videos: a dict of `Loader`'s arguments that choose frames, such as
            `{"segments": 8}`. Items are then its clips in evaluation. By default, whole videos.

    Examples:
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
        target_keys: Sequence[str] | Mapping[str, str] | None = None,
        transforms: Callable[[Any, Any], tuple[Any, Any]] | None = None,
        tv_tensors: bool = False,
        clips: Mapping[str, float | str] | None = None,
    ) -> None:
        self.store = as_store(store)
        self._source = source = self.store.source
        self._clips = None
        if clips:
            for name in clips:
                one_of("A key of clips", name, ClipOptions._fields)
            options: Keywords = dict(clips)
            self._clips = Clips.of(source, False, ClipOptions(**options))
        if source.images.is_video and load_bytes:
            raise OptionError(f"load_bytes is for images, but {source.title} holds videos.")
        self._has_windows = WINDOW in source.columns
        if self._has_windows and load_bytes:
            raise OptionError("load_bytes gives whole files, but per_object makes parts of them.")
        if source.images.form.is_coded_video:
            need_pyav(f"A Dataset of {source.title}")
        self.transform, self.target_transform = transform, target_transform
        self.classes = self.store.classes
        self._mode = one_of("mode", mode or self._source.images.mode, CHANNELS)
        self._backend = one_of("backend", backend, ("pil", "numpy"))
        self._load_bytes = load_bytes
        self._targets = Targets(source, target, target_keys, None)
        self.transforms, self._tv_tensors = transforms, tv_tensors
        moving = MOVING.search(repr(transform)) if self._targets.spatial else None
        if moving and target_transform is None:
            warn(
                f"transform= has a {moving[0]}, which moves the image but not "
                f"{self._targets.spatial[0].name!r}; pass it as transforms=, with tv_tensors=True."
            )

    def __len__(self) -> int:
        return len(self.store if self._clips is None else self._clips)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        rows, frames = self._located(index)
        self._source.check_unchanged()
        try:
            with bus_errors.handled(), naming_damage(self.store.readers):
                image = self._item_image(rows, frames)
                target = self._target(rows, frames)
        finally:
            if bus_errors.cut:
                self._source.check_unchanged()
        image = self.transform(image) if self.transform else image
        target = self.target_transform(target) if self.target_transform else target
        return self.transforms(image, target) if self.transforms else (image, target)

    def filename(self, i: int, basename: bool = False, absolute: bool = False) -> str:
        """The file that a sample came from.

        Args:
            i: The sample's row.
            basename: Give only the file's own name.
            absolute: Give its whole path.
        """
        rows, _ = self._located(i)
        return self.store.filename(rows[0], basename, absolute)

    def filenames(self, basename: bool = False, absolute: bool = False) -> list[str]:
        """The `filename` of every sample.

        Args:
            basename: Give only each file's own name.
            absolute: Give whole paths.
        """
        names = self.store.filenames(basename, absolute)
        return names if self._clips is None else [names[row] for row in self._clips.rows()]

    def _located(self, index: int) -> tuple[np.ndarray, np.ndarray | None]:
        """An item's row, and for video its frames, each as a batch of one."""
        numbers = np.array([row_in(self, index)])
        if self._clips is not None:
            return self._clips.cut(numbers, BatchRng.at(0, 0, numbers))
        if not self._source.images.is_video:
            return numbers, None
        frame_count = len(self._source.read_row("video.place", numbers[0]))
        return numbers, np.arange(frame_count)[None]

    def _item_image(self, rows: np.ndarray, frames: np.ndarray | None) -> object:
        if frames is not None:
            return self._video(rows[0], frames[0])
        if self._load_bytes:
            return self._bytes(rows)
        return self._delivered(self._image(rows), rows)

    def _video(self, row: int, frames: np.ndarray) -> np.ndarray | torch.Tensor:
        source = self._source
        if source.images.form.is_encoded:
            files = source.read_bytes(clip_places(source, row, frames))
            images = [self._opened(file, row) for file in files]
        else:
            images = list(map(Image.fromarray, coded_clip(source, row, frames).decode()))
        video = np.stack([np.atleast_3d(np.asarray(image.convert(self._mode))) for image in images])
        if self._backend == "numpy":
            return video
        tensor = torch.from_numpy(video).permute(0, 3, 1, 2)
        if self._tv_tensors:
            from torchvision import tv_tensors

            return tv_tensors.Video(tensor)
        return tensor

    def _target(self, rows: np.ndarray, frames: np.ndarray | None) -> object:
        targets, source, sizes = self._targets, self._source, self._source.read_sizes(rows)
        outputs: dict[str, list[Any]] = {}
        for mask in targets.masks:
            is_stored = not isinstance(mask, OnesDecoder)
            ids = self._decoded(mask.stem, rows) if is_stored else np.ones(sizes[0])
            ids = self._in_window(np.asarray(ids, np.int32), rows, fill=mask.fill)
            outputs[mask.field] = [torch.from_numpy(ids)]
        for kind in targets.rasters:
            if kind.is_dense:
                dense = self._dense(kind.stem, kind.field, rows)
                values = torch.from_numpy(self._in_window(dense, rows, kind.field.scale, np.nan))
                outputs[kind.name] = [values.permute(2, 0, 1).contiguous()]
            else:
                image = self._decoded(kind.stem, rows).convert(self._mode)
                outputs[kind.name] = [self._delivered(image, rows, kind.field.scale)]
        coordinates = load_coordinates(targets.spatial, source, rows)
        if self._has_windows:
            corners, sizes = np.hsplit(source.read_column(WINDOW, rows), 2)
            coordinates.shift(-corners, np.ones(1, bool))
            coordinates.clip(sizes, np.ones(1, bool))
        batch = targets.read(TargetReader(source, rows, coordinates, outputs, sizes, frames))
        if self._tv_tensors:
            from torchvision import tv_tensors

            batch = targets.to_tv_tensors(batch, [tuple(sizes[0].tolist())], tv_tensors)
        return sample_of(batch, 0)

    def _delivered(
        self, image: Image.Image | np.ndarray, rows: np.ndarray, scale: int = 1
    ) -> Image.Image | np.ndarray:
        if self._has_windows:
            pixels = self._in_window(np.asarray(image), rows, scale)
            image = Image.fromarray(pixels) if isinstance(image, Image.Image) else pixels
        return np.array(image) if self._backend == "numpy" else image

    def _in_window(
        self, values: np.ndarray, rows: np.ndarray, scale: int = 1, fill: float = 0
    ) -> np.ndarray:
        """Where each sample is one object, that object's part of values for each pixel."""
        if not self._has_windows:
            return values
        top, left, height, width = self._source.read_column(WINDOW, rows)[0] * scale
        window = np.full((height, width, *values.shape[2:]), fill, values.dtype)
        part = values[max(top, 0) : top + height, max(left, 0) : left + width]
        window[max(-top, 0) :, max(-left, 0) :][: part.shape[0], : part.shape[1]] = part
        return window

    def _bytes(self, rows: np.ndarray) -> bytes:
        if not self._source.images.form.is_array:
            return self._source.read_files("image", rows)[0].tobytes()
        buffer = io.BytesIO()
        self._from_array(rows).save(buffer, "PNG")
        return buffer.getvalue()

    def _image(self, rows: np.ndarray) -> Image.Image | np.ndarray:
        form = self._source.images.form
        if form.is_dense:
            return self._dense("image", self._source.fields["image"], rows)
        if form.is_array:
            return self._from_array(rows)
        return self._decoded("image", rows).convert(self._mode)

    def _from_array(self, rows: np.ndarray) -> Image.Image:
        (pixels,) = self._source.read_column("image", rows)
        if self._source.images.axes == "WHC":
            pixels = pixels.swapaxes(0, 1)
        is_gray = pixels.shape[2] == 1
        return Image.fromarray(pixels[..., 0] if is_gray else pixels).convert(self._mode)

    def _dense(self, stem: str, field: Field, rows: np.ndarray) -> np.ndarray:
        height, width = self._source.read_sizes(rows)[0] * field.scale
        (file,) = self._source.read_files(stem, rows)
        return dense_values(file, height, width, field.shape[0]).astype(np.float32)

    def _decoded(self, stem: str, rows: np.ndarray) -> Image.Image:
        return self._opened(self._source.read_files(stem, rows)[0], rows[0])

    def _opened(self, file: np.ndarray, row: int) -> Image.Image:
        try:
            with without_pillow_warnings():
                return stored_image(file)
        except (OSError, SyntaxError, ValueError) as error:
            raise StoreError(
                f"{self.store.filename(row)} in {self._source.title} cannot be decoded "
                f"({error}); Store.verify() names the damaged files."
            ) from error
