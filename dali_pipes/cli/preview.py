"""The `preview` command."""

import ast
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from dali_pipes.cli.output import Device, plain
from dali_pipes.cli.stores import StorePath
from dali_pipes.errors import OptionError, listing

if TYPE_CHECKING:
    from dali_pipes.wrappers.loader import Loader

_EXAMPLE = "RandomResizedCrop(224), RandomHorizontalFlip()"


def preview(
    store: StorePath,
    out: Annotated[Path, Option("--out", "-o", help="The picture to write.")] = Path("preview.png"),
    count: Annotated[int, Option(min=1, help="How many samples to show.")] = 16,
    transforms: Annotated[str, Option(help=f"A recipe, such as '{_EXAMPLE}'.")] = "",
    seed: Annotated[int, Option(help="Chooses the samples and the random parameters.")] = 0,
    device: Device = "auto",
) -> None:
    """Save a labelled grid of samples, as the loader delivers them."""
    from dali_pipes.store.reader import Store

    opened, recipe = Store(store), parse_recipe(transforms)
    from dali_pipes.wrappers.loader import Loader

    with Loader(opened, count, train=True, transforms=recipe, seed=seed, device=device) as loader:
        save_batch(loader, out)
    print(f"Saved {plain(out)}")


def save_batch(loader: "Loader", out: Path) -> None:
    """Draw the loader's next batch, with any normalization undone."""
    from dali_pipes.cli.grid import grid, picture

    images, targets = next(iter(loader))
    views = images if isinstance(images, tuple) else (images,)
    scales = [loader._program.normalization(view) for view in range(len(views))]
    pictures, labels = [], []
    for sample, target in enumerate(targets.tolist()):
        for view, (mean, std) in zip(views, scales, strict=True):
            pictures.append(picture(view[sample].float().cpu().numpy() * std + mean))
            labels.append(_name(target, loader.store.classes))
    out.parent.mkdir(parents=True, exist_ok=True)
    grid(pictures, labels, len(views)).save(
        out, "JPEG" if out.suffix.lower() in (".jpg", ".jpeg") else "PNG"
    )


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
        raise OptionError(f"--transforms cannot be read: {cause}. Example: '{_EXAMPLE}'.") from None
    return items


def _name(label: int | list[float], classes: list[str]) -> str:
    if isinstance(label, list):  # mixed: the two largest shares
        top = sorted(range(len(label)), key=label.__getitem__)[:-3:-1]
        return ", ".join(f"{label[i]:.0%} {_name(i, classes)}" for i in top if label[i] >= 0.005)
    if label < 0:
        return "unlabelled"
    return classes[label] if label < len(classes) else str(label)
