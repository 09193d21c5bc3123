"""A fast, exact data loader for PyTorch on NVIDIA DALI.

Names load on first use, so that converting a dataset imports neither torch nor DALI.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dali_pipes.errors import DaliPipesError, DaliPipesWarning, OptionError, SourceError, StoreError

if TYPE_CHECKING:
    from dali_pipes import transforms
    from dali_pipes.converters.convert import convert
    from dali_pipes.converters.registry import register
    from dali_pipes.sampling.batch_samplers import AspectBuckets, PKBatches
    from dali_pipes.sampling.order import balanced
    from dali_pipes.shortcuts import loaders
    from dali_pipes.store.store import Store, concat
    from dali_pipes.tools.audit.run import Audit, audit
    from dali_pipes.tools.explain import Explanation, explain
    from dali_pipes.tools.profiling.report import Profile
    from dali_pipes.tools.profiling.run import profile
    from dali_pipes.wrappers.dataset import Dataset
    from dali_pipes.wrappers.ladder import OutOfGpuMemoryError
    from dali_pipes.wrappers.lightning import DataModule as DataModule
    from dali_pipes.wrappers.loader import Loader
    from dali_pipes.wrappers.preprocessor import preprocessor
    from dali_pipes.wrappers.trainer import Trainer as Trainer

__version__ = "0.1.0"
__all__ = [
    "AspectBuckets",
    "Audit",
    "DaliPipesError",
    "DaliPipesWarning",
    "Dataset",
    "Explanation",
    "Loader",
    "OptionError",
    "OutOfGpuMemoryError",
    "PKBatches",
    "Profile",
    "SourceError",
    "Store",
    "StoreError",
    "audit",
    "balanced",
    "concat",
    "convert",
    "explain",
    "loaders",
    "preprocessor",
    "profile",
    "register",
    "transforms",
]

_HOMES = {
    "AspectBuckets": "sampling.batch_samplers",
    "Audit": "tools.audit.run",
    "DataModule": "wrappers.lightning",  # not in `__all__`, as it needs an extra
    "Dataset": "wrappers.dataset",
    "Explanation": "tools.explain",
    "Loader": "wrappers.loader",
    "OutOfGpuMemoryError": "wrappers.ladder",  # it is torch's error too
    "PKBatches": "sampling.batch_samplers",
    "Profile": "tools.profiling.report",
    "Store": "store.store",
    "Trainer": "wrappers.trainer",  # likewise
    "audit": "tools.audit.run",
    "balanced": "sampling.order",
    "concat": "store.store",
    "convert": "converters.convert",
    "explain": "tools.explain",
    "loaders": "shortcuts",
    "preprocessor": "wrappers.preprocessor",
    "profile": "tools.profiling.run",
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
