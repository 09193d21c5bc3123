"""The store that is used is the right one, and stays whole while it is read."""

import os
import pickle
import shutil

import msgspec
import pytest
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

import dali_pipes as dp
from dali_pipes.store import manifest
from tests.helpers import encoded, epoch, jpeg_files, loader, noise, python, torchrun, write


@pytest.mark.parametrize("released", [False, True])
def test_a_moved_source_is_reused_but_not_a_look_alike(tmp_path, released):
    for seed in (0, 1):
        write(tmp_path / str(seed), {"a/1.bmp": encoded(noise(9, 9, seed=seed), "BMP")})
        os.utime(tmp_path / f"{seed}/a/1.bmp", (0, 0))
    store = dp.convert("folder", tmp_path / "0", tmp_path / "out")
    if released:  # which recorded no excerpt
        origin = msgspec.structs.replace(store.manifest.source, excerpt="")
        manifest.write(store.path, msgspec.structs.replace(store.manifest, source=origin))
    with pytest.raises(dp.StoreError, match="other files with the same names"):
        dp.convert("folder", tmp_path / "1", store.path)
    moved = (tmp_path / "0").rename(tmp_path / "moved")
    assert dp.convert("folder", moved, store.path).manifest.source.root == str(tmp_path / "0")


def test_names_in_the_cache_go_by_the_files(tmp_path):
    folder = ImageFolder(write(tmp_path, jpeg_files("a/1.jpg", "a/2.jpg", "b/1.jpg", "b/2.jpg")))
    first, second, again = (dp.convert(Subset(folder, rows)) for rows in ([0, 2], [1, 3], [0, 2]))
    assert second.filenames() == ["a/2.jpg", "b/2.jpg"] and first.path == again.path != second.path


@pytest.mark.parametrize("wrap", [lambda store: store.select([0]), dp.Dataset, loader])
def test_a_pickle_refuses_a_replaced_store(tmp_path, wrap):
    samples, options = [(noise(4, 4), 0)], {"out": tmp_path / "out", "overwrite": True}
    saved = pickle.dumps(wrap(dp.convert(samples, classes=["a", "b"], **options)))
    dp.convert(samples, classes=["a", "b"], **options)
    assert len(pickle.loads(saved)) == 1
    dp.convert(samples, classes=["b", "a"], **options)
    with pytest.raises(dp.StoreError, match="has been replaced"):
        pickle.loads(saved)


def test_a_state_past_the_end_is_refused(tiny):
    made = loader(tiny)
    with pytest.raises(dp.OptionError, match="past the end"):
        made.load_state_dict({**made.state_dict(), "position": 41})


def test_ranks_that_disagree_are_told(tiny, jpegs, tmp_path):
    script = """
import sys, pathlib, torch.distributed as dist, dali_pipes as dp
dist.init_process_group("gloo")
rank, told = dist.get_rank(), []
if rank == 0:  # nothing waits for the other rank
    next(iter(dp.Loader(sys.argv[1], device="cpu")))
for store, seed in [(1, 0), (1, rank), (1 + rank, 0)]:
    made = dp.Loader(sys.argv[store], 4, train=True, seed=seed, device="cpu")
    if rank == 1:
        dist.barrier()
    try:
        next(iter(made))
    except dp.OptionError as error:
        told.append(str(error))
    if rank == 0:
        dist.barrier()
pathlib.Path(f"{rank}.txt").write_text("\\n".join(told))
dist.destroy_process_group()
"""
    torchrun(2, write(tmp_path, {"run.py": script}) / "run.py", tiny.path, jpegs.path, cwd=tmp_path)
    seed, store = (tmp_path / "1.txt").read_text().splitlines()
    assert "seed is 1 against 0" in seed and f"{jpegs.path} against {tiny.path}" in store
    assert (tmp_path / "0.txt").read_text() == ""


def test_a_file_that_is_cut_or_overwritten_under_a_reader(jpegs, tiny, tmp_path):
    script = """
import os, resource, shutil, sys, dali_pipes as dp
from pathlib import Path
def cut(path): os.truncate(path, 0)
def overwrite(path): path.write_bytes(bytes(path.stat().st_size))
def batches(path): return iter(dp.Loader(path, 2, device="cpu", repeats=500))
def samples(path):
    dataset = dp.Dataset(path)
    return (dataset[row % 20] for row in range(500))
cases = [(1, "shard-000000.tar"), (2, "image.npy"), (1, "image.place.npy")]
for number, (store, name) in enumerate(cases):
    for damage in (cut, overwrite):
        for read in (batches, samples):
            path = Path(shutil.copytree(sys.argv[store], f"{number}{id(damage)}{id(read)}"))
            next(items := read(path))
            damage(path / name)
            try:
                list(items)
            except dp.StoreError as error:
                print(name in str(error))
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
print(sum(len(labels) for _, labels in dp.Loader(sys.argv[3], device="cpu")))
"""
    many = dp.convert([(encoded(), 0)] * 150, shard_size=1)
    result = python("-c", script, jpegs.path, tiny.path, many.path, cwd=tmp_path)
    assert result.stdout.split() == ["True"] * 12 + ["150"]


@pytest.mark.parametrize(
    ("fixture", "name"),
    [("jpegs", "shard-000000.tar"), ("tiny", "image.npy"), ("tiny", "label.npy")],
)
def test_check_reads_finds_a_flipped_bit(request, tmp_path, fixture, name):
    path = shutil.copytree(request.getfixturevalue(fixture).path, tmp_path / "copy")
    assert epoch(dp.Store(path, check_reads=True))
    data = bytearray((path / name).read_bytes())
    data[len(data) // 2] ^= 1
    (path / name).write_bytes(data)
    with pytest.raises(dp.StoreError, match=f"{name} is damaged"):
        epoch(dp.Store(path, check_reads=True))


def test_widerface_attributes_of_the_first_release_get_their_right_names(tmp_path):
    truth = "a.jpg\n1\n1 1 9 9 0 0 0 4 5 6"
    write(
        tmp_path,
        {"WIDER_val/images/a.jpg": encoded(), "wider_face_split/wider_face_val_bbx_gt.txt": truth},
    )
    store, keys = dp.convert("widerface", tmp_path, split="val"), ["invalid", "occlusion", "pose"]
    assert [dp.Dataset(store, target_keys=keys)[0][1][key] for key in keys] == [4, 5, 6]
    files = [store.path / f"objects.{key}.values.npy" for key in keys]
    for file, data in zip([*files[1:], files[0]], [f.read_bytes() for f in files], strict=True):
        file.write_bytes(data)
    origin = msgspec.structs.replace(store.manifest.source, revision=0)
    manifest.write(store.path, msgspec.structs.replace(store.manifest, source=origin))
    assert [dp.Dataset(store.path, target_keys=keys)[0][1][key] for key in keys] == [4, 5, 6]
