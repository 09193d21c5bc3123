"""The tags of a TIFF file that change what its values mean."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

_PHOTOMETRIC, _ORIENTATION, _GDAL_METADATA, _GDAL_NODATA = 262, 274, 42112, 42113
_WHITE_IS_ZERO, _PALETTE = 0, 3
#: The photometric tag of a big-endian file, up to its value.
_BIG_ENDIAN_TAG = b"\x01\x06\0\x03\0\0\0\x01\0"
_SCALING = re.compile(r'role="(scale|offset)"[^>]*>([^<]+)')


def is_white_at_zero(tags: Mapping[int, object]) -> bool:
    return tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO


def with_black_at_zero(data: bytes) -> bytes | None:
    """A big-endian file that says white is zero, saying the opposite. Pillow reads only that."""
    if not data.startswith(b"MM\0*") or _BIG_ENDIAN_TAG + b"\0" not in data:
        return None
    return data.replace(_BIG_ENDIAN_TAG + b"\0", _BIG_ENDIAN_TAG + b"\x01", 1)


def unapplied_to_values(tags: Mapping[int, Any], values: object) -> list[str]:
    """Remarks on the tags that GDAL would heed, and that no reading here does."""
    remarks = []
    with suppress(KeyError, TypeError, ValueError), np.errstate(over="ignore"):
        marker = float(tags[_GDAL_NODATA])
        if (np.asarray(values) == marker).any():
            remarks.append(f"the nodata tag, so that {marker:g} passes for a measurement")
    with suppress(ValueError):
        for role, number in _SCALING.findall(str(tags.get(_GDAL_METADATA, ""))):
            neutral = 1 if role == "scale" else 0
            if float(number) != neutral:
                remarks.append(f"the {role} that GDAL's metadata gives the values")
    return list(dict.fromkeys(remarks))


def unapplied_to_dense(tags: Mapping[int, object], values: np.ndarray) -> list[str]:
    """With those that a picture heeds, but that values which stay as they are cannot."""
    found = {
        "the tag that says white is zero": is_white_at_zero(tags),
        "the palette of which the values are indices": tags.get(_PHOTOMETRIC) == _PALETTE,
        "the orientation tag": tags.get(_ORIENTATION, 1) != 1,
    }
    return unapplied_to_values(tags, values) + [remark for remark, has in found.items() if has]
