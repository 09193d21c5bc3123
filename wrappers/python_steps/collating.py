"""Putting together the values that Python has made for a batch's samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from dali_pipes.errors import OptionError
from dali_pipes.wrappers.runtime.transfer import map_tensors


def collated(values: Sequence[Any]) -> Any:
    """As torch collates them. What it cannot stack comes as a list, and so do objects."""
    if any(map(_are_objects, values)):
        return list(values)
    try:
        return default_collate(list(values))
    except (KeyError, RuntimeError, TypeError):
        first = values[0]
    # Its other parts may still stack.
    if all(type(value) is dict and value.keys() == first.keys() for value in values):
        return {key: collated([value[key] for value in values]) for key in first}
    return list(values)


def in_loaders_form(finished: Any, dtype: torch.dtype, channels_last: bool) -> Any:
    """What a recipe's last step has made, in the loader's type and memory format."""

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point() and dtype == torch.uint8:
            raise OptionError("The last Python step gives floats, which dtype=uint8 cannot hold.")
        if tensor.is_floating_point():
            tensor = tensor.to(dtype)
        if channels_last and tensor.ndim == 4:
            tensor = tensor.contiguous(memory_format=torch.channels_last)
        return tensor

    return map_tensors(finished, convert)


def _are_objects(value: object) -> bool:
    """A dict of boxes, or a list of dicts. Their numbers can only agree by chance."""
    if isinstance(value, Mapping):
        return "boxes" in value
    return isinstance(value, list) and all(isinstance(item, Mapping) for item in value)
