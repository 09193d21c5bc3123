"""Writing users' text in previews, whatever its script."""

import functools
import shutil
import subprocess
from contextlib import suppress
from typing import TypeAlias

from PIL import ImageFont

from dali_pipes.errors import plain

Font: TypeAlias = ImageFont.ImageFont | ImageFont.FreeTypeFont
_SIZE = 12
_BUILT_IN = ImageFont.load_default(_SIZE)


@functools.lru_cache(maxsize=1024)
def legible(text: str) -> tuple[str, Font]:
    """The text and a font that has its characters. Without one they are escaped, not boxes."""
    text = plain(text)
    lacking = _lacking(text, _BUILT_IN)
    if not lacking:
        return text, _BUILT_IN
    if shutil.which("fc-match"):
        code_points = " ".join(f"{ord(character):x}" for character in lacking)
        command = ["fc-match", "-f", "%{file}", f":charset={code_points}"]
        font_file = subprocess.run(command, capture_output=True).stdout.decode()
        with suppress(OSError):
            font = ImageFont.truetype(font_file, _SIZE)
            if not _lacking(text, font):
                return text, font
    escapes = {ord(character): ascii(character).strip("'") for character in lacking}
    return text.translate(escapes), _BUILT_IN


def _lacking(text: str, font: Font) -> set[str]:
    box = bytes(font.getmask("\U0010ffff"))  # what the font draws for a character it lacks
    return {c for c in text if not c.isascii() and bytes(font.getmask(c)) == box}
