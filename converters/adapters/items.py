"""Finding the image in an item of a user's dataset."""

from collections.abc import Hashable, Mapping
from typing import Any

#: Where a dict has none of these keys, its first value is taken for the image.
_IMAGE_KEYS = ("image", "pixel_values", "img")


def image_key(item: Mapping[Any, Any]) -> Hashable:
    return next((key for key in _IMAGE_KEYS if key in item), next(iter(item), None))


def split_item(item: object) -> tuple[Any, Any]:
    """The image, and all else: None, the one other value of a pair, a tuple, or a dict."""
    if isinstance(item, Mapping) and item:
        key = image_key(item)
        others = {name: value for name, value in item.items() if name != key}
        return item[key], others or None
    if not isinstance(item, tuple | list) or not item:
        return item, None
    image, *rest = item
    if len(rest) > 1:
        return image, tuple(rest)
    return image, rest[0] if rest else None
