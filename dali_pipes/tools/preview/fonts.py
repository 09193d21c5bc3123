"""Writing users' text in previews, whatever its script."""

import functools
import shutil
import subprocess
from contextlib import suppress
from typing import Any

from PIL import ImageFont

from dali_pipes.errors import plain

_SIZE = 12
_BUILT_IN = ImageFont.load_default(_SIZE)


@functools.lru_cache(maxsize=1024)
def legible(text: str) -> tuple[str, Any]:
    """The text and a font that has its characters. Without one they are escaped, not boxes."""
    text = plain(text)
    if not (lacking := _lacking(text, _BUILT_IN)):
        return text, _BUILT_IN
    if shutil.which("fc-match"):
        pattern = f":charset={' '.join(f'{ord(c):x}' for c in lacking)}"
        found = subprocess.run(["fc-match", "-f", "%{file}", pattern], capture_output=True)
        with suppress(OSError):
            if not _lacking(text, font := ImageFont.truetype(found.stdout.decode(), _SIZE)):
                return text, font
    return "".join(ascii(c)[1:-1] if c in lacking else c for c in text), _BUILT_IN


def _lacking(text: str, font: Any) -> set[str]:
    box = bytes(font.getmask("\U0010ffff"))  # what the font draws for a character it lacks
    return {c for c in text if not c.isascii() and bytes(font.getmask(c)) == box}
