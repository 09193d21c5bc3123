import gc
import io
import json
import sys
import warnings

import pytest
from PIL import Image

import dali_pipes as dp
from dali_pipes.cli import main
from tests.helpers import jpeg_files, pixels_of, python, write


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)  # `main` sets it

    def run(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["dali-pipes", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        assert bool(ending.value.code) == fails, ending.value.code
        return ending.value.code if fails else capsys.readouterr().out

    return run


def test_help_imports_neither_torch_nor_dali():
    result = python("-X", "importtime", "-m", "dali_pipes", "--help")
    assert all(
        name in result.stdout for name in ("demo", "list", "convert", "profile", "bench", "doctor")
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "nvidia.dali", "numpy"}


def test_errors_come_without_a_traceback(tmp_path):
    result = python("-m", "dali_pipes", "convert", "folder", tmp_path / "absent", check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith(f"error: {tmp_path}/absent does not exist")
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.filterwarnings("ignore")
def test_list_convert_info_and_verify(cli, tmp_path):
    assert {"mnist", "imagenet", "tar"} <= {
        entry["name"] for entry in json.loads(cli("list", "--json"))
    }
    assert "variant" in cli("list")
    write(tmp_path / "in", jpeg_files("10/a.jpg", "9[red]\x1b/a.jpg") | {"10/bad.jpg": b""})
    made = json.loads(
        cli("convert", "folder", "in", "out", "--option", "class_order=natural", "--json")
    )
    assert made == json.loads(cli("info", "out", "--json"))
    assert (made["samples"], made["classes"][1], len(made["skipped"])) == (2, "10", 1)
    table = cli("info", "out")
    assert "9[red]\\x1b, 10" in table
    assert "10/bad.jpg" in table
    assert "intact" in cli("verify", "out")
    assert "no option 'split'" in cli("convert", "folder", "in", "--option", "split=x", fails=True)


def test_preview_draws_a_recipe(cli, jpegs):
    cli("preview", jpegs.path, "--count", 4)
    recipe = "RandomResizedCrop(32), Views([], [AugMix()]), Normalize([.5], [.1]), T.MixUp()"
    cli("preview", jpegs.path, "--count", 8, "--transforms", recipe, "--out", "views.png")
    with Image.open("preview.png") as plain, Image.open("views.png") as views:
        assert (plain.width, views.width) == (2 * 118 + 6, 4 * 118 + 6)
        assert len(views.getcolors(1 << 24)) > 1000
    assert "open is not among" in cli(
        "preview", jpegs.path, "--transforms", "open('x')", fails=True
    )


def test_preview_draws_targets_and_strips_of_frames(cli, scenes, videos):
    cli("preview", scenes.path, "--out", "scenes.png")
    cli("preview", videos.path)
    with Image.open("scenes.png") as drawn, Image.open("preview.png") as strips:
        assert any(max(colour) - min(colour) > 99 for _, colour in drawn.getcolors(1 << 24))
        assert strips.width == 8 * 118 + 6


def test_bench_reports_medians_and_their_ratio(cli):
    report = json.loads(
        cli("bench", "--workload", "cifar", "--rounds", 3, "--seconds", 0.05, "--json")
    )
    (result,) = report["results"]
    ours, theirs = (result["contenders"][name] for name in ("dali-pipes", "dataloader"))
    assert ours["samples_per_second"] == sorted(ours["turns"])[1]
    ratios = [one / other for one, other in zip(ours["turns"], theirs["turns"], strict=True)]
    assert theirs["ratio"] == sorted(ratios)[1]
    assert "use one of" in cli("bench", "--contender", "other", fails=True)
    assert "'imagenet-train'" in cli("bench", "--cold", "--workload", "cifar", fails=True)


def test_profile_prints_a_table_or_json_and_saves_its_files(cli, jpegs, tiny, tmp_path):
    table = cli("profile", jpegs.path, "--batch-size", 2, "--html", "a.html", "--trace", "b.json")
    assert "fused with the crop of RandomResizedCrop" in table
    assert "<svg" in (tmp_path / "a.html").read_text()
    assert json.loads((tmp_path / "b.json").read_text())["traceEvents"]
    report = json.loads(cli("profile", tiny.path, "--step-ms", 20, "--batches", 16, "--json"))
    assert report["batch_size"] == 64
    assert report["step_ms"] > 19  # a sleep may last longer than was asked, but never less


@pytest.mark.filterwarnings("ignore")
def test_transparency_is_laid_on_white_or_dropped(cli, tmp_path):
    (tmp_path / "in/a").mkdir(parents=True)
    Image.new("RGBA", (4, 4), (9, 9, 9, 0)).save(tmp_path / "in/a/clear.png")
    for alpha, level in [("white", 255), ("drop", 9)]:
        cli("convert", "folder", "in", alpha, "--alpha", alpha)
        assert (pixels_of(alpha) == level).all()


def test_update_audit_and_reclaim(cli, tmp_path):
    write(tmp_path, jpeg_files("files/a/0.jpg", "files/b/1.jpg"))
    cli("convert", "folder", "files", "store", "--no-copy")
    write(tmp_path, {"files/b/2.jpg": (tmp_path / "files/a/0.jpg").read_bytes()})
    assert "update=True" in cli("convert", "folder", "files", "store", "--no-copy", fails=True)
    updated = json.loads(
        cli("convert", "folder", "files", "store", "--no-copy", "--update", "--json")
    )
    assert updated["samples"] == 3
    found = json.loads(cli("audit", "store", "--json", "--html", "audit.html"))
    assert found["conflicts"] == [["a/0.jpg", "b/2.jpg"]]
    assert "b/2.jpg" in (tmp_path / "audit.html").read_text()
    assert cli("reclaim", "store") != cli("reclaim", "store") == "Freed 0 bytes.\n"


def test_pruning_removes_only_unused_stores_and_shows_them_first(cli, cache, tmp_path, monkeypatch):
    write(tmp_path, jpeg_files("one/a/0.jpg", "two/a/0.jpg"))
    write(cache, {"downloads/mnist/file": "kept", "stores/notes/file": "kept"})
    elsewhere = dp.convert("folder", tmp_path / "one", tmp_path / "mine").path
    (cache / "stores/link").symlink_to(elsewhere)
    in_use, unused = (
        dp.convert("folder", tmp_path / "one"),
        dp.convert("folder", tmp_path / "two").path,
    )
    gc.collect()
    listed = {entry["path"]: entry["is_in_use"] for entry in json.loads(cli("cache", "--json"))}
    assert (listed[str(in_use.path)], listed[str(unused)], len(listed)) == (True, False, 5)
    assert unused.name not in cli("cache", "--prune", "--yes", "--older-than", "1")
    monkeypatch.setattr(sys, "stdin", io.StringIO("n\n"))
    cli("cache", "--prune", fails=True)
    assert unused.exists()
    shown = cli("cache", "--prune", "--yes")
    assert shown.index(unused.name) < shown.index("Removed 1 of 1")
    left = {path.name for path in (cache / "stores").iterdir()}
    assert left == {in_use.path.name, "notes", "link"}
    assert (cache / "downloads/mnist/file").exists()
    dp.Store(elsewhere).verify()
