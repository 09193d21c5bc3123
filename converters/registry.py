"""`register`: users' own converters."""

import inspect
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from dali_pipes.converters import catalog
from dali_pipes.converters.adapters import unwrap
from dali_pipes.converters.adapters.pairs import from_object
from dali_pipes.converters.source import Request, Source
from dali_pipes.errors import OptionError

_Function = TypeVar("_Function", bound=Callable[..., Any])
_BUILT_IN = frozenset(catalog.CATALOG)
_BY_CLASS: dict[type, Callable[[Any], Any]] = {}


def register(name_or_class: str | type) -> Callable[[_Function], _Function]:
    """A decorator that adds a converter, which gives a dataset or iterable of `(image, target)`.

    Args:
        name_or_class: For a name, the function takes `(root, split)` and any further options with
            defaults. For a class and its subclasses, it takes the object, without its transforms.

    Examples:
        >>> @dp.register("unlabelled")
        ... def unlabelled(root, split):
        ...     return [(path, None) for path in sorted(root.glob("*.jpg"))]
    """
    if not isinstance(name_or_class, str | type):
        raise OptionError(f"register takes a name or a class, not {name_or_class!r:.80}.")
    if name_or_class in _BUILT_IN:
        raise OptionError(f"{name_or_class!r} is built in; register another name.")

    def decorate(function: _Function) -> _Function:
        if isinstance(name_or_class, type):
            _BY_CLASS[name_or_class] = function
        else:
            catalog.CATALOG[name_or_class] = _named(function)
        return function

    return decorate


def source_of(dataset: object, kinds: Mapping[str, str], **options: Any) -> Source:
    """The source for an object, through the converter of its nearest registered class."""
    parts = unwrap.inner_datasets(dataset)
    functions = [_function_for(part) for part, _ in parts]
    if not any(functions):
        return from_object(dataset, kinds, **options)
    samples = itertools.chain.from_iterable(
        _chosen(function(unwrap.without_transforms(part)) if function else part, rows)
        for function, (part, rows) in zip(functions, parts, strict=True)
    )
    first_dataset, _ = parts[0]
    options.setdefault("classes", getattr(first_dataset, "classes", None))
    return from_object(samples, kinds, **options)


def _function_for(dataset: object) -> Callable[[Any], Any] | None:
    return next((_BY_CLASS[cls] for cls in type(dataset).__mro__ if cls in _BY_CLASS), None)


def _chosen(pairs: Any, rows: Sequence[int] | None) -> Iterable[object]:
    """The pairs that a `Subset` selects. An iterable is first read into a list for that."""
    if rows is None or isinstance(rows, range):  # all of them
        if not unwrap.is_map_style(pairs):
            return iter(pairs)
        rows = range(len(pairs))
    elif not unwrap.is_map_style(pairs):
        pairs = list(pairs)
    return (pairs[row] for row in rows)


def _named(function: Callable[..., Any]) -> catalog.Converter:
    def converter(request: Request, **options: Any) -> Source:
        common = {key: options.pop(key) for key in ("classes", "exif") if key in options}
        found = from_object(
            function(request.root, request.split, **options), request.fields, **common
        )
        reuse_key = {
            key: os.fspath(value) if isinstance(value, os.PathLike) else repr(value)
            for key, value in options.items()
        }
        reuse_key = {**found.reuse_key, **reuse_key}
        return replace(found, root=request.root, split=request.split, reuse_key=reuse_key)

    further = list(inspect.signature(function).parameters.values())[2:]
    common = list(inspect.signature(from_object).parameters.values())[2:]
    options = {
        parameter.name: parameter.replace(kind=parameter.KEYWORD_ONLY)
        for parameter in [*further, *common]
        if parameter.kind != parameter.VAR_KEYWORD
    }
    vars(converter)["__signature__"] = inspect.Signature(list(options.values()))
    converter.__doc__ = inspect.getdoc(function)
    return converter
