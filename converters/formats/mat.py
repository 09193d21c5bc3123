"""MATLAB files up to version 7.2."""

from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

from dali_pipes.converters.formats.sniff import really
from dali_pipes.errors import SourceError, is_bug, listing


def load(
    file: Path | bytes, name: object, variables: Sequence[str], instead: str, **options: object
) -> dict[str, Any]:
    """Read these variables. `instead` says which file to get when this is the wrong one."""
    from scipy.io import loadmat

    with file.open("rb") if isinstance(file, Path) else BytesIO(file) as stream:
        head = stream.read(256)
        if head.startswith((b"MATLAB 7.3", b"\x89HDF")):
            raise SourceError(f"{name} is a MAT v7.3 file, which cannot be read; {instead}.")
        stream.seek(0)
        try:
            found: dict[str, Any] = loadmat(stream, variable_names=variables, **options)
        except Exception as error:  # SciPy raises whatever its parser runs into
            if isinstance(error, MemoryError) or is_bug(error):
                raise
            raise SourceError(
                f"{name} is not a whole MAT file{really(head)}: {error}; {instead}."
            ) from None
    if absent := [variable for variable in variables if variable not in found]:
        raise SourceError(f"{name} lacks the variable {listing(absent)}; {instead}.")
    return found
