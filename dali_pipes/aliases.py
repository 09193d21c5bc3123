"""Names for the loosely typed values that pass through every layer."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor as Tensor
else:  # only the wrappers and the tools may import torch
    Tensor = object

#: What `json.loads` gives for an object, and what `json.dumps` can write.
JsonObject: TypeAlias = dict[str, Any]
#: An entry of an annotation file or of a table, whose values have not been checked yet.
Record: TypeAlias = Mapping[str, Any]
#: Keyword arguments that are collected to be passed on with `**`.
Keywords: TypeAlias = dict[str, Any]


#: A path as a user may give it.
StrPath: TypeAlias = str | os.PathLike[str]
