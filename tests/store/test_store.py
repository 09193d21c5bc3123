import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import webdataset
from nvidia.dali import Pipeline, fn

import dali_pipes as dp
from tests.helpers import pixels_of


def run(count, define):
    with Pipeline(count, 1, None) as pipeline:
        pipeline.set_outputs(*define())
    return [[np.array(sample) for sample in output] for output in pipeline.run()]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_stock_readers_read_the_shards(jpegs):
    store = dp.convert(
        "folder", Path(jpegs.filename(0, absolute=True)).parent.parent, shard_size=30_000
    )
    tars = sorted(map(str, store.path.glob("*.tar")))
    assert len(tars) > 2
    files = [Path(name).read_bytes() for name in store.filenames(absolute=True)]
    expected = list(zip(files, store.labels, strict=True))
    assert list(dp.Dataset(store, load_bytes=True)) == expected

    samples = webdataset.WebDataset(tars, shardshuffle=False)
    assert [(sample["jpg"], int(sample["cls"])) for sample in samples] == expected
    indices = [name.replace(".tar", ".idx") for name in tars]
    options = {"paths": tars, "index_paths": indices, "ext": ["jpg;png", "cls"]}
    images, labels = run(len(store), lambda: fn.readers.webdataset(**options))
    assert [
        (i.tobytes(), int(n.tobytes())) for i, n in zip(images, labels, strict=True)
    ] == expected


def test_the_stock_numpy_reader_reads_the_columns(tiny):
    names = [str(tiny.path / name) for name in ("image.npy", "label.npy")]
    ((images,), (labels,)) = run(1, lambda: [fn.readers.numpy(files=[name]) for name in names])
    assert (images == pixels_of(tiny)).all()
    assert (labels == np.arange(40) % 4).all()


def test_a_store_describes_itself(tiny, jpegs):
    assert (len(tiny), tiny.input_shape, jpegs.input_shape) == (40, (3, 12, 10), None)
    assert {name: field.kind for name, field in tiny.fields.items()} == {
        "image": "image",
        "label": "label",
    }
    assert pickle.loads(pickle.dumps(jpegs)).filenames() == jpegs.filenames()
    with pytest.raises(IndexError):
        tiny.filename(40)


@pytest.fixture
def copy(jpegs, tmp_path):
    return shutil.copytree(jpegs.path, tmp_path / "copy")


def test_damage_is_named(copy):
    shard = copy / "shard-000000.tar"
    whole = shard.read_bytes()
    shard.write_bytes(whole[:999] + b"x" + whole[1000:])
    with pytest.raises(dp.DaliPipesError, match=r"checksum differs for shard-000000\.tar"):
        dp.Store(copy).verify()
    shard.write_bytes(whole[:-2000])
    with pytest.raises(dp.DaliPipesError, match=r"shard-000000\.tar has .* bytes but"):
        dp.Store(copy)
    shard.unlink()
    with pytest.raises(dp.DaliPipesError, match=r"shard-000000\.tar is missing"):
        dp.Store(copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "version 99.*upgrade"),
        ({"format": "other"}, "not a store"),
        ({"length": "many"}, "damaged.*length"),
        ({"length": 5}, "not 5 rows|not 6 rows"),
        ({"shards": ["../outside.tar"]}, "damaged.*shards"),
    ],
)
def test_bad_manifests(copy, change, message):
    path = copy / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(dp.DaliPipesError, match=message):
        dp.Store(copy)


def test_what_is_not_a_store(tmp_path):
    for path, message in [
        (tmp_path / "x", "does not exist"),
        (tmp_path, "no manifest"),
        ([], "list"),
    ]:
        with pytest.raises(dp.DaliPipesError, match=message):
            dp.Store(path)
