"""Transforms and targets, as the command line names them."""

import ast
from typing import Annotated, Any

from typer import Option

from dali_pipes.errors import OptionError, listing

USUAL = "RandomResizedCrop(224), RandomHorizontalFlip()"
Targets = Annotated[list[str] | None, Option(help="Repeatable; default: the store's main target.")]


def parse_recipe(text: str) -> list[Any]:
    """Calls of transforms with literal arguments. The text is read, never run."""
    from dali_pipes import transforms

    def value(node: ast.expr) -> Any:
        if isinstance(node, ast.List | ast.Tuple):
            return [value(item) for item in node.elts]
        if not isinstance(node, ast.Call):
            return ast.literal_eval(node)
        name = ast.unparse(node.func).removeprefix("T.")
        if name not in transforms.__all__:
            raise ValueError(f"{name} is not among {listing(transforms.__all__, 100)}")
        named = {str(keyword.arg): value(keyword.value) for keyword in node.keywords}
        return getattr(transforms, name)(*map(value, node.args), **named)

    try:
        items: list[Any] = value(ast.parse(f"[{text}]", mode="eval").body)
    except (SyntaxError, TypeError, ValueError) as error:
        cause = str(error).rstrip(".")
        raise OptionError(f"--transforms cannot be read: {cause}. Example: '{USUAL}'.") from None
    return items
