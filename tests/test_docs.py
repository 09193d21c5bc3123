"""Every Python example in the README and the docs runs."""

import pkgutil
import re
import runpy
import shlex

import numpy as np
import pytest
import scipy.io
import timm

import dali_pipes as dp
from dali_pipes.cli import app
from dali_pipes.converters import catalog
from tests import clips, native
from tests.helpers import REPO, encoded, idx_of, noise, write

PAGES = {path.name: path for path in [*REPO.glob("*.md"), *sorted(REPO.glob("docs/*.md"))]}
EXAMPLES = {
    name: blocks
    for name, path in PAGES.items()
    if (blocks := re.findall(r"^```python\n(.*?)^```", path.read_text(), re.M | re.S))
}


@pytest.fixture(scope="module")
def examples_data(tmp_path_factory):
    root = tmp_path_factory.mktemp("docs")
    names = [
        f"{split}/n0{label}/{i}.jpg"
        for split in ("train", "val")
        for label in (1, 2)
        for i in range(2)
    ]
    write(root / "imagenet", dict.fromkeys(names, native.PHOTO))
    native.coco(root / "coco", [{"segmentation": native.rectangle(4, 6, 20, 10)}], images=2)
    clips.write_video(root / "videos/a/v.mp4", clips.numbered(5))
    write(root, {"clips.csv": "file,start,end,caption\nvideos/a/v.mp4,0.1,0.4,counting\n"})
    for prefix in ("train", "emnist-byclass-train", "emnist-byclass-test"):
        images, labels = idx_of(np.zeros((5, 28, 28))), idx_of(range(5))
        write(root, {f"{prefix}-images-idx3-ubyte": images, f"{prefix}-labels-idx1-ubyte": labels})
    for split in ("train", "test", "extra"):
        scipy.io.savemat(
            root / f"{split}_32x32.mat", {"X": np.zeros((32, 32, 3, 2), "u1"), "y": [1, 10]}
        )
    table = "file,price,stock,caption\na.jpg,9.5,3,a red cup\n"
    write(root / "shop", {"a.jpg": native.PHOTO, "items.csv": table})
    write(root / "sr", {"low/1x4.png": encoded(noise(12, 16), "PNG"), "high/1.jpg": native.PHOTO})
    helmets = {"images/val/a.jpg": native.PHOTO, "labels/val/a.txt": "0 .5 .5 .2 .2"}
    write(root / "helmets", {**helmets, "data.yaml": "val: images/val\nnames: [helmet]"})
    road = encoded(np.full((48, 64, 3), (128, 0, 0), np.uint8), "PNG")
    write(root / "roads", {"images/a.jpg": native.PHOTO, "masks/a.png": road})
    (root / "sentinel/forest").mkdir(parents=True)
    np.save(root / "sentinel/forest/1.npy", np.ones((20, 20, 13), np.uint16))
    return root


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, examples_data, tmp_path, monkeypatch):
    (tmp_path / "data").symlink_to(examples_data)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(catalog, "CATALOG", dict(catalog.CATALOG))
    namespace = {"__name__": __name__}
    for block in EXAMPLES[page]:
        exec(compile(block, page, "exec"), namespace)
    assert "dp" in namespace


def test_the_tutorial_can_be_followed(tmp_path, monkeypatch, capsys):
    """Its files are saved and its commands are run, in this process and with a smaller model."""
    text, create = PAGES["tutorial.md"].read_text(), timm.create_model
    write(tmp_path, dict(re.findall(r'^```python title="(.*?)"\n(.*?)^```', text, re.M | re.S)))
    write(tmp_path / "photos", {f"{c}/{i}.jpg": native.PHOTO for c in "ab" for i in range(5)})
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(timm, "create_model", lambda *_, **kw: create("test_resnet", **kw))
    for program, arguments in re.findall(r"^(dali-pipes|python|pytest) (\w.*\w\W*?)$", text, re.M):
        if program != "dali-pipes":
            for name, value in runpy.run_path(arguments, run_name="__main__").items():
                if name.startswith("test_"):
                    value(tmp_path / name)
        elif arguments != "doctor":  # which has tests of its own
            app(shlex.split(arguments), standalone_mode=False)
    assert re.search(r"epoch 4: .* of 2 photos right", capsys.readouterr().out)
    made = {"preview.png", "model.pt", "profile.html", "test_the_model_learns_from_the_loader"}
    assert made <= {path.name for path in tmp_path.iterdir()}


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: dali_pipes\.(\w+)", PAGES["api.md"].read_text(), re.M)
    assert sorted(listed) == sorted([*dp.__all__, "DataModule", "Trainer"])


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_lead_somewhere_and_the_catalog_is_listed():
    for path in PAGES.values():
        for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
            assert (target := path.parent / (link or path.name)).exists(), f"{path.name}: {link}"
            assert not anchor or anchor in anchors(target), f"{path.name}: {link}#{anchor}"
    assert all(f"`{name}`" in PAGES["catalog.md"].read_text() for name in catalog.CATALOG)


def test_the_architecture_page_names_functions_that_exist():
    page = PAGES["architecture.md"].read_text()
    steps = re.findall(r"\| `([\w.]+)` \| `(\S+)\.py` \|$", page, re.M)
    assert len(steps) > 20
    for function, file in steps:
        module = file.removeprefix("dali_pipes/").replace("/", ".")
        assert callable(pkgutil.resolve_name(f"dali_pipes.{module}:{function}"))
