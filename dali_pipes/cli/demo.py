"""The `demo` command."""

import tempfile
from pathlib import Path
from typing import Annotated

from typer import Option

from dali_pipes.cli.output import AsJson, Device, plain, print_json

_SAMPLES = {"train": 2000, "val": 500}


def demo(
    out: Annotated[Path, Option(help="The folder for the picture.")] = Path("dali-pipes-demo"),
    epochs: Annotated[int, Option(min=1, help="How long to train.")] = 5,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Generate a small dataset, convert it, and train a model on it. Needs no network."""
    from dali_pipes import loaders
    from dali_pipes import transforms as T
    from dali_pipes.cli import generated
    from dali_pipes.cli.preview import save_batch
    from dali_pipes.wrappers import tiny_model

    def say(line: str) -> None:
        if not as_json:
            print(line, flush=True)

    with tempfile.TemporaryDirectory(prefix="dali-pipes-demo-") as scratch:
        root = Path(scratch) / "shapes"
        for seed, (split, count) in enumerate(_SAMPLES.items()):
            generated.shapes(root, split, count, seed)
        say(
            f"Generated {sum(_SAMPLES.values()):,} JPEGs of shapes in class folders (made-up data)."
        )
        normalize = T.Normalize([0.3] * 3, [0.25] * 3)
        made = loaders(
            "folder",
            root,
            out=Path(scratch) / "stores",
            train_transforms=[
                T.RandomResizedCrop(32, (0.6, 1)),
                T.RandomHorizontalFlip(),
                normalize,
            ],
            eval_transforms=[T.Resize(36), T.CenterCrop(32), normalize],
            batch_size=64,
            device=device,
        )
        with made["train"] as train, made["val"] as val:
            say(f"Converted them into two stores; training on {train.device}.")
            picture = out / "batch.png"
            save_batch(train, picture)
            result = tiny_model.train(train, val, epochs, say)
    if as_json:
        return print_json({"data": "generated", **result._asdict(), "picture": str(picture)})
    say(f"Validation accuracy: {result.accuracy:.1%}")
    say(f"Training: {result.images_per_second:,.0f} images/s")
    say(f"The loader alone: {result.loader_images_per_second:,.0f} images/s")
    say(f"Saved a picture of a batch to {plain(picture)}")
