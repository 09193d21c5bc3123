"""A fast, exact data loader for PyTorch on NVIDIA DALI.

Names load on first use, so that converting a dataset imports neither torch nor DALI.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dali_pipes.errors import DaliPipesError, DaliPipesWarning

if TYPE_CHECKING:
    from dali_pipes import transforms
    from dali_pipes._loaders import loaders
    from dali_pipes.converters.convert import convert
    from dali_pipes.converters.registry import register
    from dali_pipes.ordering import balanced
    from dali_pipes.store.reader import Store
    from dali_pipes.wrappers.dataset import Dataset
    from dali_pipes.wrappers.explain import explain
    from dali_pipes.wrappers.lightning import DataModule as DataModule
    from dali_pipes.wrappers.loader import Loader
    from dali_pipes.wrappers.profiling.run import profile

__version__ = "0.1.0"
__all__ = [
    "DaliPipesError",
    "DaliPipesWarning",
    "Dataset",
    "Loader",
    "Store",
    "balanced",
    "convert",
    "explain",
    "loaders",
    "profile",
    "register",
    "transforms",
]

_HOMES = {
    "DataModule": "wrappers.lightning",  # not in `__all__`, as it needs an extra
    "Dataset": "wrappers.dataset",
    "Loader": "wrappers.loader",
    "Store": "store.reader",
    "balanced": "ordering",
    "convert": "converters.convert",
    "explain": "wrappers.explain",
    "loaders": "_loaders",
    "profile": "wrappers.profiling.run",
    "register": "converters.registry",
}


def __getattr__(name: str) -> Any:
    if name == "transforms":
        return import_module("dali_pipes.transforms")
    if name in _HOMES:
        return getattr(import_module(f"dali_pipes.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'dali_pipes' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
