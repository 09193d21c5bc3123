import json
import os
import shutil
import zipfile

from tests.helpers import REPO, python

PACKAGES = {"dali_pipes": "", "converters": "dali_pipes/", "wrappers": "dali_pipes/"}


def test_the_wheel_holds_every_source_file_and_runs_the_demo_elsewhere(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for package in PACKAGES:
        shutil.copytree(REPO / package, source / package, symlinks=True)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPO / name, source)
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, source)  # by way of an sdist
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        held = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall(site)
    assert held == {"dali_pipes/py.typed"} | {
        prefix + os.path.relpath(os.path.join(folder, name), REPO)
        for package, prefix in PACKAGES.items()
        for folder, _, names in os.walk(REPO / package)
        for name in names
        if name.endswith((".py", ".cu"))
    }

    work = tmp_path / "work"
    work.mkdir()
    for name in ("converters.py", "wrappers.py"):  # a user's own modules shadow nothing
        (work / name).write_text("raise SystemExit('shadowed')")
    options = {"cwd": work, "env": {**os.environ, "PYTHONPATH": str(site)}}
    where = python("-c", "import dali_pipes.converters as c; print(c.__file__)", **options)
    assert where.stdout.startswith(str(site))
    report = json.loads(
        python("-m", "dali_pipes", "demo", "--epochs", 3, "--json", **options).stdout
    )
    assert report["data"] == "generated"
    assert report["accuracy"] > 0.8
    assert (work / report["picture"]).read_bytes().startswith(b"\x89PNG")
