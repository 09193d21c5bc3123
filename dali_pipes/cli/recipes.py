"""Transforms and targets, as the command line names them."""

import ast
from typing import TYPE_CHECKING, Annotated

from typer import Option

from dali_pipes.errors import OptionError, listing

if TYPE_CHECKING:
    from dali_pipes.store import Store

USUAL = "RandomResizedCrop(224), RandomHorizontalFlip()"
_EVALUATION = "Resize(256), CenterCrop(224)"
Transforms = Annotated[
    str | None,
    Option(help=f"Default: '{USUAL}'; with --eval '{_EVALUATION}'; for tiny images none."),
]
Train = Annotated[bool, Option("--train/--eval", help="Shuffle, or keep the order.")]
Targets = Annotated[list[str] | None, Option(help="Repeatable; default: the store's main target.")]


def recipe_for(store: "Store", text: str | None, train: bool) -> list[object]:
    """The transforms that were given, or else the usual ones for this store."""
    if text is None and not store.manifest.images.form.is_array:
        text = USUAL if train else _EVALUATION
    return parse_recipe(text or "")


def parse_recipe(text: str) -> list[object]:
    """Calls of transforms with literal arguments. The text is read, never run."""
    from dali_pipes import transforms

    def value(node: ast.expr) -> object:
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
        tree = ast.parse(f"[{text}]", mode="eval")
        items = value(tree.body)
    except (SyntaxError, TypeError, ValueError) as error:
        cause = str(error).rstrip(".")
        raise OptionError(f"--transforms cannot be read: {cause}. Example: '{USUAL}'.") from None
    return items if isinstance(items, list) else [items]
