"""`store.save` writes a view as a store that gives the same."""

import shutil

import numpy as np
import pytest
import webdataset

import dali_pipes as dp
from tests.helpers import REPO, loader, said
from tests.servers import another_machine
from tests.store.contents import contents

EVERY_FORM = sorted(REPO.glob("tests/stores/v*/*/manifest.json"))


@pytest.mark.parametrize("path", EVERY_FORM, ids=lambda path: path.parent.name)
def test_every_form_and_kind(path, tmp_path):
    store = dp.Store(path.parent, root=f"{path.parent}-files")
    view = dp.concat([store, store]).select(np.arange(2 * len(store))[::-1])
    saved = view.save(tmp_path / "saved", shard_size=2000)
    saved.verify()
    assert contents(saved) == contents(view)
    assert (saved.fields, saved.source.images) == (view.fields, view.source.images)


def test_videos_in_every_codec(forms, tmp_path):
    view = forms.select(np.arange(len(forms))[::-1])
    assert contents(view.save(tmp_path / "saved"), frames_per_clip=3) == contents(
        view, frames_per_clip=3
    )


def test_columns_classes_and_forms_of_joined_views(jpegs, tiny, tmp_path):
    view = dp.concat([jpegs, tiny])
    view = view.with_columns(note=[f"né {row}" for row in range(63)], weight=np.arange(63) / 2)
    saved = view.save(tmp_path / "saved")
    assert (contents(saved), saved.classes) == (contents(view), view.classes)
    fewer = saved.with_columns(note=None, label=["x"] * 63).save(tmp_path / "fewer")
    assert not [name for name in fewer.manifest.files if name.startswith("note")]
    assert fewer.class_counts()[-1] == 63


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_shuffling_copies_the_bytes_into_a_store_that_needs_no_source(jpegs, tmp_path):
    root = shutil.copytree(jpegs.manifest.source.root, tmp_path / "files")
    saved = dp.convert("folder", root, copy=False).save(tmp_path / "saved", shuffle=True)
    files = {name: (root / name).read_bytes() for name in jpegs.filenames()}
    shutil.rmtree(root)
    assert sorted(files) == sorted(saved.filenames()) != saved.filenames()
    assert saved.manifest.version == 1
    samples = webdataset.WebDataset(str(saved.path / "shard-000000.tar"), shardshuffle=False)
    assert [(sample["jpg"], saved.classes[int(sample["cls"])]) for sample in samples] == [
        (files[name], name.partition("/")[0]) for name in saved.filenames()
    ]


def test_nothing_is_replaced_or_lost_without_a_word(tiny, tmp_path):
    tiny.save(tmp_path / "saved")
    with pytest.raises(dp.StoreError, match="overwrite=True"):
        tiny.save(tmp_path / "saved")
    with pytest.raises(dp.StoreError, match="not a store"):
        tiny.save(tmp_path, overwrite=True)
    mix = dp.concat([tiny, tiny], [1, 2])
    saved, warned = said(mix.save, tmp_path / "saved", overwrite=True)
    assert (len(saved), "loses the weights" in warned) == (80, True)


def test_from_a_stream_to_a_url(jpegs, web, s3, monkeypatch, tmp_path):
    dp.Store(web.at(jpegs.path), stream=True).select([5, 2]).save(s3.url)
    another_machine(monkeypatch, tmp_path)
    assert contents(dp.Store(s3.url)) == contents(jpegs.select([5, 2]))


def test_the_loader_warns_of_a_sorted_store_until_it_is_shuffled(tmp_path):
    count = 200_000
    block = dp.convert([(np.zeros((8, 8, 3), np.uint8), 0)]).select(np.zeros(count, int))
    ordered = block.with_columns(label=np.arange(count) // 200).save(tmp_path / "sorted")

    def warned(store, world_size):
        options = {"train": True, "shuffle": "blocks", "rank": 0, "world_size": world_size}
        with loader(store, 256, **options) as batches:
            return said(next, iter(batches))[1]

    assert "save(out, shuffle=True)" in warned(ordered, 32)
    assert not warned(ordered, 1)
    assert not warned(ordered.save(tmp_path / "shuffled", shuffle=True), 32)
