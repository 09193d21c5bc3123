"""`update=True` gives what a fresh conversion gives, and reads only what has changed."""

import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dali_pipes as dp
from tests import clips, native
from tests.helpers import (
    classes_by_file,
    encoded,
    jpeg_files,
    loader,
    noise,
    python,
    rows_of,
    said,
    write,
)
from tests.servers import another_machine
from tests.store.contents import contents, size_of, spoil

pytestmark = pytest.mark.filterwarnings("ignore::dali_pipes.DaliPipesWarning")


def photo(seed, form="JPEG", size=(70, 66)):
    return encoded(noise(*size, seed=seed), form)


@pytest.fixture
def root(tmp_path):
    names = ["cat/0.jpg", "cat/1.jpg", "dog/2.jpg", "dog/3.jpg"]
    return write(tmp_path / "files", {name: photo(seed) for seed, name in enumerate(names)})


@pytest.fixture
def out(tmp_path):
    return tmp_path / "store"


def assert_as_fresh(*arguments, out, **options):
    updated = dp.convert(*arguments, out=out, update=True, **options)
    fresh = dp.convert(*arguments, out=out.with_name("fresh"), overwrite=True, **options)
    assert updated.manifest.updates
    assert contents(updated) == contents(fresh)
    assert (updated.fields, updated.source.images) == (fresh.fields, fresh.source.images)
    updated.verify()
    return updated


@pytest.mark.parametrize("options", [{}, {"copy": False}, {"short_side": 40}, {"encoding": "raw"}])
def test_added_changed_moved_and_removed_files(root, out, options):
    dp.convert("folder", root, out, **options)
    write(root, {"cat/00.jpg": photo(7), "dog/2.jpg": photo(8, size=(50, 90))})
    (root / "cat/1.jpg").rename(root / "dog/1.jpg")
    (root / "dog/3.jpg").unlink()
    with pytest.raises(dp.StoreError, match=r"changed since.*update=True"):
        dp.convert("folder", root, out, **options)
    updated = assert_as_fresh("folder", root, out=out, **options)
    assert dp.convert("folder", root, out, **options).manifest == updated.manifest
    assert dp.convert("folder", root, out, update=True, **options).manifest == updated.manifest


@settings(max_examples=12)
@given(st.lists(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 4)), max_size=4), max_size=4))
def test_any_history_ends_in_the_sources_own_samples(tmp_path_factory, history):
    root = write(tmp_path_factory.mktemp("history") / "files", {"z/keep.jpg": photo(9)})
    options = {"out": root.with_name("store"), "update": True, "shard_size": 10_000}
    for changes in [[], *history]:
        for number, seed in changes:
            path = root / "abc"[number % 3] / f"{number}.jpg"
            write(root, {path: photo(seed, size=(20 + seed, 20))}) if seed else path.unlink(True)
        store = dp.convert("folder", root, **options)
        store.reclaim()
        files = dp.Dataset(store, load_bytes=True)
        found = {store.filename(row): files[row] for row in range(len(store))}
        assert {name: (data, store.classes[label]) for name, (data, label) in found.items()} == {
            str(path.relative_to(root)): (path.read_bytes(), path.parent.name)
            for path in root.glob("*/*")
        }


def test_new_classes_come_last_and_old_files_are_not_read(root, out):
    before = contents(dp.convert("folder", root, out))
    spoil(*root.glob("*/*"))
    write(root, {"ant/9.jpg": photo(9)})
    store, warned = said(dp.convert, "folder", root, out, update=True)
    assert (store.classes, store.labels.tolist()) == (["cat", "dog", "ant"], [2, 0, 0, 1, 1])
    assert contents(store)[1:] == before
    assert "ant come last" in warned
    shutil.rmtree(root / "cat")
    store = dp.convert("folder", root, out, update=True)
    assert (store.classes, store.labels.tolist()) == (["cat", "dog", "ant"], [2, 1, 1])
    assert dp.convert("folder", root, out).classes == store.classes


def test_a_class_map_may_grow_but_not_renumber(root, out):
    dp.convert("folder", root, out, class_map=["dog", "cat"])
    write(root, {"ant/9.jpg": photo(9)})
    with pytest.raises(dp.OptionError, match="put new classes last"):
        dp.convert("folder", root, out, class_map=["ant", "dog", "cat"], update=True)
    assert_as_fresh("folder", root, out=out, class_map=["dog", "cat", "ant"])


def test_a_table_is_relabelled_without_reading_its_images(root, out):
    write(root, {"t.csv": "file,label\ncat/0.jpg,b\ncat/1.jpg,c\ndog/2.jpg,c\n"})
    shards = dp.convert("csv", root, out).manifest.files["shard-000000.tar"]
    spoil(*root.glob("*/*"))
    # The first row keeps its number 0 in the table's own order, where that now means "a".
    write(root, {"t.csv": "file,label,weight\ncat/0.jpg,a,0.5\ndog/2.jpg,b,1.5\n"})
    store = dp.convert("csv", root, out, update=True)
    assert classes_by_file(store) == {"0.jpg": "a", "2.jpg": "b"}
    assert (store.classes, store.column("weight").tolist()) == (["b", "c", "a"], [0.5, 1.5])
    assert [store.manifest.files[name] for name in store.manifest.shards] == [shards]


def test_coco_keeps_its_ids_and_its_unchanged_masks(tmp_path, out):
    entries = [
        {"image_id": 101 + i, "segmentation": native.rectangle(4, 6, 9 + i, 9)} for i in range(3)
    ]
    root = native.coco(tmp_path / "coco", entries, 3)
    dp.convert("coco", root, out, split="val")
    entries[1] |= {"category_id": 5, "segmentation": native.rectangle(1, 1, 5, 5)}
    native.coco(root, entries, 4)
    path = root / "annotations/instances_val2017.json"
    path.write_text(path.read_text().replace('"car"}', '"car"}, {"id": 5, "name": "boat"}'))
    store = assert_as_fresh("coco", root, out=out, split="val")
    assert store.source.read_column("objects.place")[:, 0].tolist() == [0, 1, 0, 1]


def test_annotation_files_that_change_or_appear(tmp_path):
    voc = native.voc(tmp_path / "voc", a=native.voc_object(), b=native.voc_object())
    yolo = write(tmp_path / "yolo", {"images/a.jpg": photo(0), "images/b.jpg": photo(1)})
    write(yolo, {"labels/a.txt": "0 .5 .5 .2 .2", "classes.txt": "cat\ndog"})
    city = native.cityscapes_coarse(tmp_path / "city")
    (mask,) = city.rglob("*labelIds.png")
    masks = write(tmp_path / "masks", {"images/a.jpg": photo(0), "images/b.jpg": photo(1)})
    ids = encoded(noise(70, 66, 1) // 128, "PNG")
    write(masks, {"masks/a.png": ids, "masks/b.png": ids})
    cases = [
        ("voc-detection", voc, {}, {"Annotations/b.xml": f"<a>{native.voc_object('cat')}</a>"}),
        ("yolo", yolo, {}, {"labels/b.txt": "1 .5 .5 .4 .4", "labels/a.txt": "1 .5 .5 .2 .2"}),
        (
            "cityscapes",
            city,
            {"mode": "coarse", "split": "train_extra"},
            {mask: encoded(noise(48, 64, 1) // 64, "PNG")},
        ),
        ("mask-folder", masks, {}, {"masks/b.png": encoded(noise(70, 66, 1, 5) // 128, "PNG")}),
    ]
    for name, root, options, changes in cases:
        before = contents(dp.convert(name, root, tmp_path / f"{name}-store", **options))
        write(root, changes)
        assert (
            contents(assert_as_fresh(name, root, out=tmp_path / f"{name}-store", **options))
            != before
        )


def test_tiny_images_stay_an_array_until_their_sizes_differ(tmp_path, out):
    root = write(tmp_path / "files", {f"a/{i}.png": photo(i, "PNG", (8, 8)) for i in range(3)})
    dp.convert("folder", root, out)
    write(root, {"b/3.png": photo(3, "PNG", (8, 8))})
    assert assert_as_fresh("folder", root, out=out).source.images.storage == "array"
    write(root, {"b/4.png": photo(4, "PNG", (9, 8))})
    assert assert_as_fresh("folder", root, out=out).source.images.storage == "encoded"


@pytest.mark.parametrize("codec", ["jpeg", "source"])
def test_videos(tmp_path, out, codec):
    for name, count in [("a/0", 5), ("a/1", 6)]:
        clips.write_video(tmp_path / f"files/{name}.mp4", clips.numbered(count))
    dp.convert("video-folder", tmp_path / "files", out, codec=codec)
    (tmp_path / "files/a/0.mp4").unlink()
    clips.write_video(tmp_path / "files/b/2.mp4", clips.numbered(7))
    assert_as_fresh("video-folder", tmp_path / "files", out=out, codec=codec)


def test_a_list_in_memory_needs_out_and_stores_only_new_bytes(out):
    samples = native.scenes(5)
    before = dp.convert(samples[:4], out=out).manifest.files["shard-000000.tar"]
    store = assert_as_fresh(samples, out=out)
    assert store.source.read_column("image.place")[:, 0].tolist() == [0, 0, 0, 0, 1]
    assert store.manifest.files["shard-000000.tar"] == before
    assert dp.convert(samples, out=out, update=True).manifest.updates == 1
    with pytest.raises(dp.OptionError, match="needs out="):
        dp.convert(samples, update=True)


@pytest.mark.parametrize("old", ["v1/scenes", "v2/rasters"])
def test_stores_of_earlier_formats(old, out, request):
    shutil.copytree(request.config.rootpath / "tests/stores" / old, out)
    before = contents(dp.Store(out))
    if old == "v1/scenes":
        store = dp.convert(native.scenes(6), out=out, update=True)
    else:
        store = native.rasters(out, len(before) + 1, 2, update=True)
    assert (len(store) > len(before), store.manifest.version) == (True, 3)
    assert [sample[0] for sample in contents(store)][: len(before)] == [one[0] for one in before]


def test_bad_files_are_tried_again_and_an_empty_source_changes_nothing(root, out):
    write(root, {f"cat/bad{i}.jpg": b"no image" for i in range(30)})
    write(root, {f"dog/bad{i}.jpg": b"no image" for i in range(30)})
    dp.convert("folder", root, out)
    (root / "cat/0.jpg").unlink()
    store, warned = said(dp.convert, "folder", root, out, update=True)
    assert (len(store), len(store.skipped), "60 of 63" in warned) == (3, 60, True)
    write(root, dict.fromkeys(root.glob("*/*"), b"gone bad"))
    with pytest.raises(dp.SourceError, match="nothing changes"):
        dp.convert("folder", root, out, update=True)
    assert len(contents(dp.Store(out))) == 3


def test_a_running_loader_and_a_pickle_keep_their_snapshot(root, out):
    old = dp.convert("folder", root, out, shard_size=1)
    before, pickled = contents(old), pickle.dumps(old)
    write(out, {"logits.npy": "mine"})
    with loader(old, 1, target="index") as running:
        batches = iter(running)
        first, state = next(batches), running.state_dict()
        (root / "dog/3.jpg").unlink()
        new = dp.convert("folder", root, out, update=True)
        assert contents(pickle.loads(pickled)) == before
        size = size_of(out)
        assert new.reclaim() == size - size_of(out) > len(photo(3))
        assert rows_of([first, *batches]) == [0, 1, 2, 3]
    assert contents(dp.Store(out)) == before[:3]
    assert ((out / "logits.npy").exists(), new.reclaim()) == (True, 0)
    for store in (new, new.select([0, 1])):
        with pytest.raises(dp.OptionError, match=r"was updated.*set_epoch"):
            loader(store).load_state_dict(state)


KILLED = """
import os, signal, sys
import dali_pipes as dp

def die_at_a_step(event, arguments):
    global steps_left
    if event in ("os.rename", "os.mkdir", "os.remove", "os.rmdir") and os.getpid() == child:
        steps_left -= 1
        if steps_left < 0:
            os.kill(child, signal.SIGKILL)

root, out, child = *sys.argv[1:], None
dp.convert, lengths = dp.convert, set()
sys.addaudithook(die_at_a_step)
for steps_left in range(200):
    if not os.fork():
        child = os.getpid()
        dp.convert("folder", root, out, update=True)
        os._exit(0)
    _, status = os.wait()
    dp.Store(out).verify()
    lengths.add(len(dp.Store(out)))
    if not status:
        break
print(steps_left, *sorted(lengths))
"""


def test_a_kill_at_any_step_leaves_the_old_store_or_the_new(root, out):
    dp.convert("folder", root, out)
    write(root, {"cat/9.jpg": photo(9)})
    kills, *lengths = map(int, python("-c", KILLED, root, out).stdout.split())
    assert (kills > 5, lengths) == (True, [4, 5])
    assert len(list(out.glob("segment-*"))) == 1


def test_the_cache_gets_no_second_copy(root, cache):
    first = dp.convert("folder", root)
    write(root, {"emu/9.jpg": photo(9)})
    assert (dp.convert("folder", root, update=True).path, len(first)) == (first.path, 4)
    assert len(list((cache / "stores").iterdir())) == 1


def test_other_options_are_refused(root, out):
    dp.convert("folder", root, out)
    with pytest.raises(dp.StoreError, match=r"short_side=None, not 9.*cannot be updated"):
        dp.convert("folder", root, out, update=True, short_side=9)
    with pytest.raises(dp.OptionError, match="drop one"):
        dp.convert("folder", root, out, update=True, overwrite=True)


def test_in_an_object_store(root, s3, monkeypatch, tmp_path):
    dp.convert("folder", root, s3.url, shard_size=1)
    write(root, {"cat/9.jpg": photo(9)})
    (root / "dog/3.jpg").unlink()
    fresh = contents(dp.convert("folder", root, tmp_path / "fresh"))
    store = dp.convert("folder", root, s3.url, update=True)
    assert not s3.fetched
    assert (contents(store), len(s3.fetched)) == (fresh, 1)  # the cache has the other shards
    assert store.reclaim() > len(photo(3))
    another_machine(monkeypatch, tmp_path)
    assert contents(dp.Store(s3.url, stream=True)) == contents(dp.Store(s3.url)) == fresh
    assert contents(dp.convert("folder", root, s3.url, overwrite=True)) == fresh


@pytest.mark.parametrize("groups", [None, "patient"])
def test_a_stable_split_keeps_each_sample_on_its_side(tmp_path, groups):
    root = write(tmp_path / "files", jpeg_files(*(f"{i % 2}/{i}.jpg" for i in range(182))))
    grown = dp.convert("folder", root)
    numbers = np.array([int(name[2:-4]) for name in grown.filenames()])
    grown = grown.with_columns(patient=numbers // 2)
    early = grown.select(numbers < 132)

    def names(pair):
        return [set(part.filenames()) for part in pair]

    rest, part = names(grown.split(0.2, groups=groups, stable=True))
    assert 0.1 < len(part) / 182 < 0.3
    known = set(early.filenames())
    assert names(early.split(0.2, groups=groups, stable=True)) == [rest & known, part & known]
    assert names(grown.split(0.2, groups=groups, seed=1, stable=True))[1] != part
    folds = [names(pair)[1] for pair in grown.folds(3, groups=groups, stable=True)]
    assert sum(map(len, folds)) == len(set.union(*folds)) == 182
    assert [names(pair)[1] for pair in early.folds(3, groups=groups, stable=True)] == [
        fold & known for fold in folds
    ]
    if groups:
        assert len(part) == 2 * len({int(name[2:-4]) // 2 for name in part})


def test_the_lots_of_a_stable_split_never_change(tiny):
    part = tiny.split(0.2, stable=True)[1]
    assert part.filenames() == [f"list#{row}" for row in (2, 8, 10, 14, 19, 23, 33)]
    assert "only on average" in said(tiny.split, 0.5, "label", stable=True)[1]
    with pytest.raises(dp.OptionError, match="part empty"):
        tiny.select([0]).split(0.5, stable=True)
