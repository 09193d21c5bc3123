"""The `explain` command."""

from typing import Annotated

from typer import Option

from dali_pipes.cli.output import AsJson, print_json
from dali_pipes.cli.recipes import Targets, Train, Transforms, recipe_for
from dali_pipes.cli.stores import StorePath, Stream


def explain(
    store: StorePath,
    transforms: Transforms = None,
    train: Train = True,
    target: Targets = None,
    stream: Stream = False,
    device: Annotated[str, Option(help="cuda or cpu; it need not be there.")] = "cuda",
    as_json: AsJson = False,
) -> None:
    """List the DALI operators that would load a store on a device."""
    import dali_pipes as dp

    opened = dp.Store(store, stream=stream)
    recipe, targets = recipe_for(opened, transforms, train), tuple(target) if target else None
    loader = dp.Loader(opened, train=train, transforms=recipe, target=targets, device="cpu")
    graph = dp.explain(loader, device)
    if as_json:
        print_json(graph.to_dict())
    else:
        print(graph)
