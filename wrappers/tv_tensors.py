"""Marking a batch's tensors with torchvision's `tv_tensors` types."""

from typing import Any

from dali_pipes.errors import DaliPipesError
from dali_pipes.wrappers.targets import Targets

try:
    from torchvision import tv_tensors
except ModuleNotFoundError as error:
    raise DaliPipesError("tv_tensors=True needs torchvision; install it.") from error


def wrapped(images: Any, values: Any, targets: Targets) -> tuple[Any, Any]:
    sizes = [image.shape[-2:] for image in (images[0] if isinstance(images, tuple) else images)]
    parts = [values] if targets.single else list(values)
    for at, name in enumerate(targets.names):
        if (field := targets.fields.get(name)) and field.annotated:
            parts[at] = _target(field.kind, parts[at], sizes)
    kind = tv_tensors.Video if targets.store._manifest.images.is_video else tv_tensors.Image
    return _each(kind, images), parts[0] if targets.single else tuple(parts)


def _each(kind: Any, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_each(kind, item) for item in value)
    return kind(value)


def _target(kind: str, value: Any, sizes: list[Any]) -> Any:
    if kind in ("mask", "planes"):
        return _each(tv_tensors.Mask, value)
    if kind == "points":  # each sample has a canvas of its own
        return [
            tv_tensors.KeyPoints(xy, canvas_size=tuple(s))
            for xy, s in zip(value, sizes, strict=True)
        ]
    if kind == "objects":
        for objects, size in zip(value, sizes, strict=True):
            objects["boxes"] = tv_tensors.BoundingBoxes(
                objects["boxes"], format="XYXY", canvas_size=tuple(size)
            )
            if "masks" in objects:
                objects["masks"] = tv_tensors.Mask(objects["masks"])
    return value
