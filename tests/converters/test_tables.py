"""A table's cells are read as what they are, or refused with the line and an option that works."""

import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dali_pipes as dp
from dali_pipes.converters.formats import delimited
from tests.helpers import named_boxes, said, targets_of, write
from tests.native import PHOTO


def table(root, header, cells, name="x.csv", **options):
    """A store and its warnings, for a table with these cells after each row's image."""
    rows = [f"{number}.jpg,{cell}" for number, cell in enumerate(cells)]
    write(root, {f"{number}.jpg": PHOTO for number in range(len(cells))})
    write(root, {name: "\n".join([f"file,{header}", *rows])})
    return said(dp.convert, "csv", root / name, **options)


def values(store):
    return [getattr(value, "tolist", lambda v=value: v)() for value in targets_of(store)]


@given(
    st.lists(st.lists(st.text(',;"\n\t |#aé', max_size=6), min_size=2, max_size=2), max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_what_pythons_writer_wrote_comes_back_with_its_lines(tmp_path, rows, delimiter, end):
    buffer, expected = io.StringIO(), []
    writer = csv.writer(buffer, delimiter=delimiter, lineterminator=end)
    writer.writerow(["file", "a", "b"])
    for number, row in enumerate(rows):
        expected.append((buffer.getvalue().count("\n") + 1, [str(number), *map(str.strip, row)]))
        writer.writerow([number, *row])
    path = write(tmp_path, {"x.csv": buffer.getvalue()}) / "x.csv"
    assert delimited.read(path, ["file"]).rows == expected


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("label", ["1", "2", "4", "NA"], [1, 2, 4, -1]),
        ("label", ["0", "1", "-100"], [0, 1, -100]),
        ("label", ["3", "5", "123456789"], [3, 5, 123456789]),
        ("label", ["3.000000000000000000e+00", "1.200000000000000000e+01"], [3, 12]),
        ("label", ["-2", "0", "2"], [-2, 0, 2]),
        ("label", ["0.5", "NA", "2"], [0.5, pytest.approx(np.nan, nan_ok=True), 2]),
        (
            "note",
            ["a cat on a mat", "two dogs in the park"],
            ["a cat on a mat", "two dogs in the park"],
        ),
        ("sea,sky,is_valid", ["1,0,1", "1,1,0"], [[1, 0], [1, 1]]),
        ("sea,sky", ["0.75,0", "-1,1"], [[0.75, 0], [-1, 1]]),
        ("tags", ["\"['a', 'b']\"", "['b']", "[]"], [[1, 1], [0, 1], [0, 0]]),
        ("label", ["hot dog", "dog", "golden retriever", '"tench, Tinca tinca"'], [2, 0, 1, 3]),
        ("label", ["red car", "red bus", "blue car", "blue bus"], [3, 2, 1, 0]),
        ("id,annotator,choice", ["1,1,dog", "2,1,cat"], [1, 0]),
    ],
    ids=range(13),
)
def test_cells_are_read_as_what_they_are(tmp_path, header, cells, expected):
    assert values(table(tmp_path, header, cells)[0]) == expected


@pytest.mark.parametrize(
    ("cells", "message", "options", "expected"),
    [
        (["1", "3", "?"], r"line 4, has '\?'", {"missing": ["?"]}, [1, 3, -1]),
        (["1", "#DIV/0!", "3"], "line 3.*missing=", {"missing": "#DIV/0!"}, [1, -1, 3]),
        (["1", "3", "x"], "line 4.*class_map", {"class_map": ["x", "3", "1"]}, [2, 1, 0]),
        (
            ["1.5", "3", "x"],
            "line 4.*missing=",
            {"missing": ["x", "3"], "fields": {"label": "text"}},
            ["1.5", "", ""],
        ),
        (
            ["a b", "a", "b"],
            "line 2.*label_separator=' '",
            {"label_separator": " "},
            [[1, 1], [1, 0], [0, 1]],
        ),
        (["0 1", "1"], "line 2.*label_separator", {"label_separator": " "}, [[1, 1], [0, 1]]),
        (['"a,b"', "a", "b"], "label_separator=','", {"fields": {"label": "label"}}, [1, 0, 2]),
        (
            ["a cat on a mat", "a dog on a log"],
            "line 2.*'text'",
            {"fields": {"label": "label"}},
            [0, 1],
        ),
    ],
    ids=range(8),
)
def test_doubtful_cells_are_refused_with_an_option(tmp_path, cells, message, options, expected):
    with pytest.raises(dp.SourceError, match=message):
        table(tmp_path, "label", cells)
    assert values(table(tmp_path, "label", cells, **options)[0]) == expected


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (["cat", "null"], "'null'"),
        (["", ""], "is empty"),
        (["0", "9999999"], "9,999,999"),
        (["0", "1", "A", "B"], "taken as names"),
        (["cat\n0.jpg,dog"], "line 3, lists 0.jpg again"),
    ],
)
def test_surprising_labels_are_pointed_out(tmp_path, cells, words):
    store, warned = table(tmp_path, "label", cells)
    assert words in warned and len(store.classes) < 9


@pytest.mark.parametrize(
    ("cells", "line"), [(["cat", '"dog', "eel"], 3), (["cat", 'dog\n"0.jpg,eel'], 4)]
)
def test_an_open_quote_swallows_nothing(tmp_path, cells, line):
    with pytest.raises(dp.SourceError, match=f"at or after line {line}, is not valid CSV"):
        table(tmp_path, "label", cells)


def test_a_validation_store_follows_the_training_table(tmp_path):
    table(tmp_path, "label", ["cat", "dog"], "train.csv")
    assert table(tmp_path, "label", ["dog"], "val.csv", out=tmp_path / "out")[0].labels[0] == 1
    dp.convert("csv", tmp_path / "val.csv")
    write(tmp_path, {"train.csv": "file,label\n0.jpg,cat\n1.jpg,dog\n2.jpg,ant"})
    assert dp.convert("csv", tmp_path / "val.csv").labels[0] == 2
    with pytest.raises(dp.StoreError, match="classes cat, dog, not ant, cat, dog"):
        dp.convert("csv", tmp_path / "val.csv", tmp_path / "out")


@pytest.mark.parametrize(
    "form",
    [
        "/home/someone/set/{}/1.jpg",
        "C:\\Users\\x\\{}\\1.JPG",
        "/data/local-files/?d=my%20set/{}/1.jpg",
        "https://example.com/{}/0a1b2c3d-1.jpg",
        "{}/1",
    ],
)
def test_another_machines_paths(tmp_path, form):
    rows = [f"{form.format(name)},{name}" for name in ("cat", "dog", "eel")]
    write(
        tmp_path,
        {
            "photos/cat/1.jpg": PHOTO,
            "photos/dog/1.jpg": PHOTO,
            "x.csv": "\n".join(["image,label", *rows]),
        },
    )
    store, warned = said(dp.convert, "csv", tmp_path)
    assert store.filenames() == ["photos/cat/1.jpg", "photos/dog/1.jpg"] and "eel" in warned


def test_ids_in_several_folders(tmp_path):
    write(tmp_path, {"one/1.2.png": PHOTO, "two/b.webp": PHOTO, "x.csv": "image_id,dx\n1.2,p\nb,q"})
    assert dp.convert("csv", tmp_path).filenames() == ["one/1.2.png", "two/b.webp"]
    write(tmp_path, {"one/b.jpg": PHOTO, "two/1.2.jpg": PHOTO})
    with pytest.raises(dp.SourceError, match=r"may mean any of.*root="):
        dp.convert("csv", tmp_path)
    assert len(dp.convert("csv", tmp_path / "one", annotations=tmp_path / "x.csv")) == 2


BOXES = [[("dog", 8, 6, 40, 30), ("cat", 32, 24, 64, 48)], []]


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        ("class,xmin,ymin,xmax,ymax", "dog,8,6,40,30", "cat,32,24,64,48"),
        ("width,height,class,x1,y1,x2,y2", "128,96,dog,16,12,80,60", "128,96,cat,64,48,128,96"),
        ("LabelName,XMin,XMax,YMin,YMax", "dog,.125,.625,.125,.625", "cat,.5,1,.5,1"),
        ("label,bbox_x,bbox_y,bbox_width,bbox_height", "dog,8,6,32,24", "cat,32,24,32,24"),
        ("name,x_center,y_center,w,h", "dog,24,18,32,24", "cat,48,36,32,24"),
        ("label,bbox", 'dog,"[8, 6, 32, 24]"', 'cat,"[32, 24, 32, 24]"'),
        ("label,bbox", 'dog,"[8, 6, 40, 30]"', 'cat,"[32, 24, 64, 48]"'),
    ],
    ids=range(7),
)
def test_a_row_for_each_box(tmp_path, header, first, second):
    store, _ = table(tmp_path, header, [first, f"\n0.jpg,{second}"], on_error="raise")
    assert (named_boxes(store), store.classes) == (BOXES, ["__background__", "cat", "dog"])


def test_a_box_table_keeps_its_columns_and_names_a_broken_line(tmp_path):
    rows = ["3,1,2,9,9,1,a,x\n0.jpg,5,1,2,8,8,0,a,y", "3,1,2,oops,9,0,b,z"]
    store, warned = table(tmp_path, "class,xmin,ymin,xmax,ymax,hard,camera,note", rows)
    (objects,) = targets_of(store, target_keys="hard")
    assert (objects["labels"].tolist(), objects["hard"].tolist()) == ([3, 5], [1, 0])
    assert store.column("camera").tolist() == ["a"] and "each box's 'note'" in warned
    assert "x.csv, line 4," in store.skipped[0].reason


def test_one_box_an_image_is_classification_unless_asked(tmp_path):
    cells = ["dog,8,6,40,30"]
    store, warned = table(tmp_path, "class,x1,y1,x2,y2", cells)
    assert values(store) == [0] and "box_format='xyxy'" in warned
    assert named_boxes(table(tmp_path, "class,x1,y1,x2,y2", cells, box_format="xyxy")[0]) == [
        BOXES[0][:1]
    ]


@pytest.mark.parametrize("form", ["lists", "dicts", "streamed", "jsonl"])
def test_a_column_of_objects(tmp_path, form):
    import datasets

    own = {"bbox": [[8.0, 6, 32, 24], [32, 24, 32, 24]], "category": [1, 0], "area": [768, 768]}
    objects = [own, {key: [] for key in own}]
    if form == "jsonl":
        rows = [{"file_name": f"{n}.jpg", "objects": one} for n, one in enumerate(objects)]
        write(
            tmp_path, {"0.jpg": PHOTO, "1.jpg": PHOTO, "x.jsonl": "\n".join(map(json.dumps, rows))}
        )
        store, warned = said(dp.convert, "jsonl", tmp_path)
    else:
        keys = {
            "bbox": datasets.List(datasets.Value("float32")),
            "category": datasets.ClassLabel(names=["cat", "dog"]),
            "area": datasets.Value("int64"),
        }
        feature = {key: datasets.List(kind) for key, kind in keys.items()}
        if form == "dicts":
            objects, feature = (
                [[{k: own[k][n] for k in own} for n in (0, 1)], []],
                datasets.List(keys),
            )
        features = datasets.Features(image=datasets.Image(), objects=feature)
        rows = datasets.Dataset.from_dict(
            {"image": [{"bytes": PHOTO}] * 2, "objects": objects}, features
        )
        store, warned = said(dp.convert, rows.to_iterable_dataset() if form == "streamed" else rows)
        assert named_boxes(store) == BOXES
    first, _ = targets_of(store, target_keys="area")
    assert first["boxes"].tolist() == [[8, 6, 40, 30], [32, 24, 64, 48]]
    assert (first["labels"].tolist(), first["area"].tolist(), warned) == ([1, 0], [768, 768], "")


def test_the_splits_of_a_dataset_dict_number_their_objects_classes_alike():
    import datasets

    def split(*names):
        objects = [{"bbox": [[1, 2, 8, 9]], "category": [name]} for name in names]
        columns = {"image": [{"bytes": PHOTO}] * len(names), "objects": objects}
        return datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())

    both = datasets.DatasetDict(train=split("cat", "dog"), validation=split("dog"))
    train, val = (dp.convert(both, split=name, box_format="xywh") for name in ("train", "val"))
    assert train.classes == val.classes == ["__background__", "cat", "dog"]
    assert targets_of(val)[0]["labels"].tolist() == [2]


def test_a_table_without_classes_does_not_read_the_training_table(tmp_path):
    write(tmp_path, {"train.csv": 'file,price\n0.jpg,"1.5'})
    assert values(table(tmp_path, "price", ["1.5", "2.5"], "val.csv")[0]) == [1.5, 2.5]
