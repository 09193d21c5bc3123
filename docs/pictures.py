"""Draws the manual's pictures with dali-pipes' own commands. It needs scikit-image and Chromium.

    python docs/pictures.py

The photos come with scikit-image: the astronaut (NASA) and the rocket (SpaceX) are in the public
domain, and the cat (Stefan van der Walt), the coffee (Rachel Michetti) and the gravel
(CC0 Textures) are CC0. The shapes are generated.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops, ImageDraw
from skimage import data

import dali_pipes as dp

IMAGES = Path(__file__).absolute().parent / "images"
PHOTOS = {
    "astronaut": data.astronaut,
    "cat": data.cat,
    "coffee": data.coffee,
    "rocket": data.rocket,
}
RECIPE = "RandomResizedCrop(224, (0.2, 1)), RandomHorizontalFlip(), RandAugment(2, 15)"
SHAPES = {"disc": 60, "square": 4, "triangle": 3}


def command(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "dali_pipes", *map(str, arguments)], check=True)


def before_and_after(store: str, name: str, before: str, after: str) -> None:
    sheets = []
    for recipe in (before, after):
        command("preview", store, "--count", 4, "--transforms", recipe, "--out", "sheet.png")
        sheets.append(Image.open("sheet.png").copy())
    both = Image.new("RGB", (sheets[0].width + 40 + sheets[1].width, sheets[0].height), "white")
    both.paste(sheets[0])
    both.paste(sheets[1], (sheets[0].width + 40, 0))
    both.save(IMAGES / name, quality=88)


def scene(random: np.random.Generator) -> tuple[Image.Image, dict]:
    """Three shapes on gravel, with their boxes and masks."""
    image = Image.fromarray(data.gravel()[:300, :300] // 3 + 60).convert("RGB")
    labels, masks = random.permutation(len(SHAPES)), []
    for label, centre in zip(labels, [(80, 85), (215, 105), (140, 220)], strict=True):
        circle = (*(centre + random.uniform(-12, 12, 2)), random.uniform(40, 58))
        masks.append(mask := Image.new("1", image.size))
        sides = list(SHAPES.values())[label]
        ImageDraw.Draw(mask).regular_polygon(circle, sides, random.uniform(0, 90), 1)
        image.paste((235, 230, 215), mask)
    boxes = [mask.getbbox() for mask in masks]
    return image, {"boxes": boxes, "labels": labels, "masks": np.array(masks, np.uint8)}


def screenshot(page: str, name: str) -> None:
    flags = ["--headless", "--disable-background-networking", "--window-size=900,2000"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)  # Chromium refuses to run as root otherwise
    subprocess.run(["chromium", *flags, "--screenshot=page.png", page], check=True)
    image = Image.open("page.png").convert("RGB")
    image.crop((0, 0, image.width, ImageChops.invert(image).getbbox()[3] + 16)).save(IMAGES / name)


def main() -> None:
    for name, load in PHOTOS.items():
        Path("files", name).mkdir(parents=True)
        Image.fromarray(load()).save(f"files/{name}/0.jpg", quality=95)
    dp.convert("folder", "files", "photos")
    before_and_after("photos", "recipe.jpg", "Resize(224), CenterCrop(224)", RECIPE)

    random = np.random.default_rng(0)
    dp.convert([scene(random) for _ in range(4)], out="scenes", classes=list(SHAPES))
    turned = "RandomAffine(30, scale=(0.8, 1.4)), RandomHorizontalFlip()"
    before_and_after("scenes", "boxes.jpg", "", turned)

    command("profile", "photos", "--step-ms", 20, "--html", "profile.html")
    page = Path("profile.html")
    page.write_text(page.read_text("utf-8").replace(f"{Path.cwd()}/", ""), "utf-8")
    screenshot("profile.html", "profile.png")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main()
