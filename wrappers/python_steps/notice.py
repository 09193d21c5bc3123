"""Telling the user which transforms run as Python."""

import logging

from dali_pipes.errors import plain
from dali_pipes.transforms.compat.callables import native_twins
from dali_pipes.wrappers.compiler import CompiledRecipe


def say_which_steps_are_python(compiled: CompiledRecipe, said: set[str]) -> None:
    """`said` holds what the loader has said so far."""
    described = []
    for step in compiled.python_steps:
        if step.op.calling == "row":
            continue
        twins = native_twins(step.op.function)
        described.append(f"{step.title} (native: {', '.join(twins)})" if twins else step.title)
    message = (
        "dali-pipes runs these steps as Python, in worker processes: "
        f"{'; '.join(dict.fromkeys(described))}. Native transforms are faster."
    )
    if described and message not in said:
        said.add(message)
        logging.getLogger("dali_pipes").warning(plain(message))
