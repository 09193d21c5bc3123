"""Every column of a source is kept and typed, and dense files keep their values."""

import datetime
import io
import json
import shutil

import imagecodecs
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tifffile
import torch
from PIL import Image

import dali_pipes as dp
from tests.helpers import REPO, encoded, epoch, jpeg_files, noise, tar_of, targets_of, write
from tests.native import PHOTO

IMAGES = jpeg_files("a.jpg", "b.jpg", "c.jpg")
COLUMNS = {
    "price (€)": [3, 2.5, None],
    "count": [2**40, 0, -1],
    "ok": [True, False, True],
    "zip": ["02134", "10115", ""],
    "prompt": ['a "b", c', "é\u2028x", "NA"],
    "pose": [[[1.0, 2], [3, 4]]] * 3,
}
RECORDS = [{name: values[row] for name, values in COLUMNS.items()} for row in range(3)]


def check_columns(store):
    ((_, (price, count, ok, codes, prompts, pose)),) = epoch(store, target=tuple(COLUMNS))
    torch.testing.assert_close(price, torch.tensor([3, 2.5, torch.nan]), equal_nan=True)
    assert (count.tolist(), codes, prompts) == (COLUMNS["count"], COLUMNS["zip"], COLUMNS["prompt"])
    assert (pose.dtype, pose.tolist()) == (torch.float32, COLUMNS["pose"])
    assert ok.tolist() == COLUMNS["ok"]
    assert dp.Dataset(store, target=("prompt", "count"))[1][1] == ("é\u2028x", 0)


def npy(values):
    buffer = io.BytesIO()
    np.save(buffer, values)
    return buffer.getvalue()


def tiff(values, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values, photometric="minisblack", **options)
    return buffer.getvalue()


@pytest.mark.parametrize("form", ["csv", "german.csv", "parquet", "jsonl"])
def test_tables(tmp_path, form):
    import pandas

    rows = [{"file": f, "class": c, **r} for f, c, r in zip(IMAGES, "xyx", RECORDS, strict=True)]
    path = write(tmp_path, IMAGES) / f"table.{form}"
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif form == "jsonl":
        path.write_text("\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows) + "\n\n")
    else:
        style = {} if form == "csv" else {"sep": ";", "decimal": ","}
        pandas.DataFrame(rows).to_csv(path, index=False, **style)
    check_columns(store := dp.convert("csv", tmp_path))
    assert store.labels.tolist() == store.column("class").tolist() == [0, 1, 0]
    assert store.select(store.column("ok")).filenames() == ["a.jpg", "c.jpg"]


def test_webdataset_json_and_members(tmp_path):
    members = {}
    for row, record in enumerate(RECORDS):
        late = {"late": {"a": [1]}} if row == 2 else {}
        members |= {
            f"{row}.seg.png": encoded(noise(48, 64, 1) // 100, "PNG"),
            f"{row}.jpg": PHOTO,
            f"{row}.json": json.dumps(record | late | {"index": 7}).encode(),
            f"{row}.txt": b"a cat\n",
            f"{row}.logits.npy": npy(np.full(5, row, np.float16)),
            f"{row}.depth.png": encoded(np.full((48, 64), 4000, np.uint16), "PNG"),
            f"{row}.wav": b"RIFF",
        }
    with pytest.warns(dp.DaliPipesWarning) as caught:
        store = dp.convert("webdataset", write(tmp_path, {"0.tar": tar_of(members)}), shard_size=1)
    assert "'index_'" in str(caught[0].message) and "wav" in str(caught[1].message)
    check_columns(store)
    assert store.column("late").tolist() == ["", "", '{"a": [1]}']
    captions, logits, depth, seg = targets_of(store, target=("captions", "logits", "depth", "seg"))[
        2
    ]
    assert (captions, logits.tolist(), depth.unique().tolist()) == (["a cat"], [2] * 5, [4000])
    assert (seg.numpy() == noise(48, 64, 1) // 100).all()
    with pytest.warns(dp.DaliPipesWarning):
        assert (
            targets_of(dp.convert("webdataset", tmp_path, fields={"txt": "text"})) == ["a cat"] * 3
        )


@pytest.mark.parametrize("streamed", [False, True])
def test_hugging_face_columns(streamed):
    import datasets

    pictures = {"image": [{"bytes": PHOTO}] * 3, "edges": [{"bytes": PHOTO}] * 3}
    dataset = datasets.Dataset.from_dict(
        COLUMNS | pictures | {"label": [0, 1, 0], "coarse": [1, 1, 0], "blob": [b"x"] * 3}
    )
    kinds = dict.fromkeys(pictures, datasets.Image())
    kinds |= dict.fromkeys(["label", "coarse"], datasets.ClassLabel(names=["p", "q"]))
    dataset = dataset.cast(datasets.Features(dataset.features | kinds))
    with pytest.warns(dp.DaliPipesWarning, match="blob"):
        store = dp.convert(dataset.to_iterable_dataset() if streamed else dataset)
    check_columns(store)
    ((images, (edges, coarse)),) = epoch(store, target=("edges", "coarse"))
    assert torch.equal(images, edges) and coarse.tolist() == [1, 1, 0]
    assert store.fields["coarse"].classes == ("p", "q") and targets_of(store) == [0, 1, 0]


def test_dict_targets():
    targets = [{"label": 1, "sample_id": 9, "cube": torch.ones(2, 2, 2), **r} for r in RECORDS]
    check_columns(store := dp.convert([(PHOTO, target) for target in targets]))
    kinds = {name: field.kind for name, field in store.fields.items()}
    assert (kinds["label"], kinds["sample_id"], store.column("cube").ndim) == ("label", "array", 4)
    boxes = dp.convert([(PHOTO, {"boxes": [[1, 2, 9, 9]], "labels": [1], "caption": "a cat"})])
    assert (targets_of(boxes)[0]["labels"], boxes.column("caption")[0]) == (1, "a cat")


@pytest.mark.parametrize(
    ("table", "options", "expected"),
    [
        ("file,age\na.jpg,23.5\nb.jpg,7", {}, [23.5, 7]),
        ("file,age\na.jpg,23\nb.jpg,7", {"fields": {"age": "array"}}, [23, 7]),
        ("file,target,note\na.jpg,0.5,x\nb.jpg,1,y", {}, [0.5, 1]),
        ("file_name,text\na.jpg,a cat\nb.jpg,a dog", {}, ["a cat", "a dog"]),
        (
            "file,x,y\na.jpg,0.25,0.75\nb.jpg,-1,1",
            {"label_column": ["x", "y"]},
            [[0.25, 0.75], [-1, 1]],
        ),
        ("file,a,b\na.jpg,7,x\nb.jpg,9,y", {"fields": {"a": "text", "b": "label"}}, [0, 1]),
    ],
)
def test_the_main_target_of_a_table(tmp_path, table, options, expected):
    store = dp.convert("csv", write(tmp_path, IMAGES | {"x.csv": table}), **options)
    assert [
        getattr(value, "tolist", lambda v=value: v)() for value in targets_of(store)
    ] == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prize": "array"}, "'prize'; it has file, price"),
        ({"price": "number"}, "use one of 'label'"),
        ({"price": "array"}, r"x\.csv, line 3, has a str \('cheap'\)"),
        (["price"], "use a dict"),
    ],
)
def test_wrong_fields_are_explained(tmp_path, fields, message):
    write(tmp_path, IMAGES | {"x.csv": "file,price\na.jpg,1\nb.jpg,cheap"})
    with pytest.raises(dp.DaliPipesError, match=message):
        dp.convert("csv", tmp_path, fields=fields)
    with pytest.raises(dp.OptionError, match="'depth', but folder has label, image"):
        dp.convert("folder", tmp_path, fields={"depth": "dense"}, unlabelled=True)


def test_an_odd_cell_among_numbers_is_pointed_out(tmp_path):
    write(tmp_path, IMAGES | {"x.csv": 'file,label,w\na.jpg,x,1.5\nb.jpg,x,"1,234.5"'})
    with pytest.warns(dp.DaliPipesWarning, match=r"line 3, has '1,234\.5' among the numbers"):
        assert dp.convert("csv", tmp_path).column("w").tolist() == ["1.5", "1,234.5"]


def test_dates_and_nested_objects_are_text(tmp_path):
    write(tmp_path, IMAGES | {"x.jsonl": '{"file": "a.jpg", "objects": {"id": [1]}}'})
    assert targets_of(dp.convert("jsonl", tmp_path)) == ['{"id": [1]}']
    columns = {"file": ["a.jpg"], "label": ["x"], "day": [datetime.date(2020, 1, 2)]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "x.parquet")
    assert dp.convert("parquet", tmp_path).column("day").tolist() == ["2020-01-02"]


def test_a_store_that_needs_nothing_new_stays_format_1(tmp_path):
    write(tmp_path, IMAGES | {"1.csv": "file,label,w\na.jpg,x,0.5", "2.csv": "file,text\na.jpg,x"})
    versions = [
        dp.convert("csv", tmp_path / f"{n}.csv", short_side=8).manifest.version for n in "12"
    ]
    assert versions == [1, 2]


@pytest.mark.parametrize("named", [False, True])
def test_a_released_store_without_the_further_columns_is_reused(cache, named):
    import datasets

    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["a", "b"])}
    rows = {"image": [{"bytes": encoded(noise(4, 5), "PNG")}], "label": [1], "weight": [0.5]}
    dataset = datasets.Dataset.from_dict(
        rows, datasets.Features(features, weight=datasets.Value("float32"))
    )
    old = shutil.copytree(REPO / "tests/stores/hugging-face-v1", cache / "stores/Dataset-0")
    with pytest.warns(dp.DaliPipesWarning, match=r"weight.*overwrite=True"):
        assert dp.convert(dataset, out=old if named else None).path == old
    assert "weight" in dp.convert(dataset, out=old if named else None, overwrite=True).fields


RANDOM = np.random.default_rng(0)
DEEP, BANDS = (
    RANDOM.integers(0, 65536, (20, 24, 3), "u2"),
    RANDOM.integers(0, 9999, (20, 24, 13), "u2"),
)
FLOATS = RANDOM.normal(0, 1000, (20, 24, 2)).astype("f4")
DENSE_FILES = {
    "gray.png": (encoded(DEEP[..., 0], "PNG"), DEEP[..., :1]),
    "rgb.png": (imagecodecs.png_encode(DEEP), DEEP),
    "pixels.tif": (tiff(BANDS, planarconfig="contig", compression="lzw"), BANDS),
    "planes.tif": (tiff(BANDS.transpose(2, 0, 1), planarconfig="separate"), BANDS),
    "pages.tif": (tiff(BANDS.transpose(2, 0, 1), metadata=None), BANDS),
    "array.tif": (tiff(BANDS), BANDS),
    "signed.tif": (tiff(FLOATS[..., 0].astype(">i2")), FLOATS[..., :1].astype("i2")),
    "last.npy": (npy(BANDS.astype(float)), BANDS),
    "first.npy": (npy(BANDS.transpose(2, 0, 1)), BANDS),
    "a.flo": (b"PIEH" + np.array([24, 20], "<i4").tobytes() + FLOATS.tobytes(), FLOATS),
    "a.pfm": (encoded(FLOATS[..., 0], "PPM"), FLOATS[..., :1]),
}


@pytest.mark.parametrize("name", DENSE_FILES)
def test_dense_files_keep_their_values(tmp_path, name):
    data, values = DENSE_FILES[name]
    write(tmp_path, {f"a/{name}": data, f"a/z{name}": data[: len(data) // 2]})
    with pytest.warns(dp.DaliPipesWarning, match=f"skipped, such as a/z{name}"):
        store = dp.convert("folder", tmp_path, fields={"image": "dense"})
    assert np.array_equal(epoch(store)[0][0][0].permute(1, 2, 0), values)


def test_dense_files_of_another_depth_join_and_of_other_channels_do_not(tmp_path):
    write(tmp_path, {"0.npy": npy(BANDS), "1.npy": npy(BANDS / 2), "2.npy": npy(DEEP)})
    with pytest.warns(dp.DaliPipesWarning, match="3 channels, but the first sample's has 13"):
        store = dp.convert("folder", tmp_path, fields={"image": "dense"}, shard_size=1)
    assert np.array_equal(epoch(store)[0][0].permute(0, 2, 3, 1), [BANDS, BANDS / 2])
    with pytest.raises(dp.SourceError, match=r"fields={'image': 'dense'}"):
        dp.convert("folder", tmp_path)


def test_pairs_by_name(tmp_path):
    small, large = encoded(noise(8, 9), "PNG"), encoded(noise(32, 36), "PNG")
    write(
        tmp_path, dict.fromkeys(["lr/ax4.png", "lr/s/bx4.png", "lr/cx4.png", "lr/dx4.png"], small)
    )
    write(tmp_path, dict.fromkeys(["hr/a.PNG", "hr/s/b.png", "hr/spare.png"], large))
    write(tmp_path, {"hr/d.png": encoded(noise(32, 37), "PNG")})
    roots = {"root": tmp_path / "lr", "target_root": tmp_path / "hr"}
    with pytest.raises(dp.SourceError, match=r"\(ax4, .*\(a, .*suffix="):
        dp.convert("pairs", **roots)
    with pytest.warns(dp.DaliPipesWarning) as caught:
        store = dp.convert("pairs", **roots, suffix="x4")
    assert "spare.png" in str(caught[0].message)
    assert store.filenames() == ["ax4.png", "s/bx4.png"] and store.fields["target"].scale == 4
    missing, misfit = (entry.reason for entry in store.skipped)
    assert "no target" in missing and "hr/d.png" in misfit and "32×37" in misfit
    assert np.array_equal(dp.Dataset(store)[1][1], noise(32, 36))


def test_pairs_in_one_folder_and_with_several_fields(tmp_path):
    palette = io.BytesIO()
    Image.new("P", (64, 48), 2).save(palette, "PNG")
    write(tmp_path, {"l/a.jpg": PHOTO, "l/a_mask.png": palette.getvalue()})
    options = {"target_root": tmp_path / "l", "target_suffix": "_mask", "fields": {"mask": "mask"}}
    store = dp.convert("pairs", tmp_path / "l", **options)
    assert (len(store), targets_of(store)[0].shape) == (1, (48, 64))
    write(tmp_path, {"left/a.jpg": PHOTO, "right/a.jpg": PHOTO, "d/a.npy": npy(np.ones((48, 64)))})
    roots = {"right": tmp_path / "right", "disparity": tmp_path / "d"}
    store = dp.convert("pairs", tmp_path / "left", target_root=roots, fields={"disparity": "dense"})
    ((left, (right, disparity)),) = epoch(store)
    assert torch.equal(left, right) and torch.equal(disparity, torch.ones(1, 1, 48, 64))
