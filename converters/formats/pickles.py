"""Reading pickles of plain data and NumPy arrays, without running code."""

import io
import pickle
from typing import Any

from dali_pipes.converters.formats.sniff import really
from dali_pipes.errors import SourceError

_ALLOWED = {
    ("_codecs", "encode"),  # how protocol 2 spells bytes
    ("collections", "OrderedDict"),
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
}


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        current = module.replace("numpy.core.", "numpy._core.")
        if (current, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not allowed")
        return super().find_class(current, name)


def parse(data: bytes, name: object) -> Any:
    try:
        return _PlainUnpickler(io.BytesIO(data), encoding="latin1").load()
    except Exception as error:  # a damaged pickle can raise anything
        raise SourceError(f"{name} is not a pickle of plain data{really(data)}: {error}.") from None
