"""WebDataset shards, zip files, tables and Hugging Face objects, as people have them."""

import io
import json
import unicodedata
import zipfile

import pytest
import webdataset

import dali_pipes as dp
from tests import native
from tests.converters.test_folders import CLUTTER, FILES, contents
from tests.helpers import jpeg_files, tar_of, targets_of, write
from tests.native import PHOTO


def zip_of(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "archive",
    [
        zip_of(FILES | CLUTTER),
        zip_of({f"set\\{name}".replace("/", "\\"): data for name, data in FILES.items()}),
        zip_of({"inner.tar.xz": tar_of(FILES, "xz")}),
        tar_of({"inner.zip": zip_of(FILES)}, "bz2"),
    ],
    ids=["mac", "windows", "nested", "misnamed"],
)
def test_zips_give_the_store_of_the_folder(tmp_path, archive):
    write(tmp_path, {"x.zip": archive})
    clean = dp.convert("folder", write(tmp_path / "clean", FILES))
    assert contents(dp.convert("zip", tmp_path / "x.zip")) == contents(clean)


def test_zip_names_that_macos_left_unmarked(tmp_path):
    decomposed = unicodedata.normalize("NFD", "é").encode()
    write(tmp_path, {"x.zip": zip_of({"XYZ/1.jpg": PHOTO}).replace(b"XYZ/", decomposed + b"/")})
    assert dp.convert("zip", tmp_path / "x.zip").classes == ["é"]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_webdataset_shards_by_folder_glob_or_braces(tmp_path):
    files = list(FILES.values())
    for shard, name in enumerate(["train-0.tar", "train-1.tar.gz"]):
        with webdataset.TarWriter(str(tmp_path / name)) as writer:
            for row in (2 * shard, 2 * shard + 1):
                writer.write(
                    {"__key__": f"a/{row}", "jpg": files[row], "cls": row, "txt": f"é {row}"}
                )
    for root, split in [
        (tmp_path, "train"),
        (tmp_path / "train-*", None),
        (tmp_path / "train-{0..1}.tar*", None),
    ]:
        store = dp.convert("webdataset", root, split=split)
        assert contents(store)[1] == list(zip(files, range(4), strict=True))
        assert targets_of(store, target="captions")[3] == ["é 3"]
    with pytest.raises(dp.DaliPipesError, match=r"no shard at .*train-1\.tar\."):
        dp.convert("webdataset", tmp_path / "train-{0..1}.tar")


def test_webdataset_labels_in_json_and_broken_samples(tmp_path):
    files = {
        "0.jpg": PHOTO,
        "1.cls": b"1",
        "2.jpg": PHOTO,
        "2.cls": b"x",
        "0.json": b'{"label": "dog"}',
    }
    with pytest.warns(dp.DaliPipesWarning):
        store = dp.convert(
            "webdataset", write(tmp_path, {"s.tar": tar_of(files)}), class_map=["cat", "dog"]
        )
    assert store.labels.tolist() == [1]
    assert [entry.reason for entry in store.skipped] == [
        "it has no image",
        "s.tar/2.cls holds ['x'], not a number",
    ]


IMAGES = jpeg_files("img/a.jpg", "img/b é.jpg", "img/c.jpg")


@pytest.mark.parametrize(
    "table",
    [
        "path,label\nimg/a.jpg,dog\nimg/b é.jpg,cat\nimg/c.jpg,\n",
        "\ufeffsep=;\r\nMy photos;\r\n\r\n Class ;File Name\r\n"
        'dog;img\\a.jpg\r\n"cat";IMG\\B É.JPG\r\nN/A;img\\c.jpg\r\n;\r\n',
        "img/a.jpg\tdog\rimg/b e\u0301.jpg\tcat\rimg/c.jpg".encode("utf-16"),
        ",image,label,width\n0,img/a,dog,1\n1,img/b é,cat,2\n2,./img/c,nan,3",
    ],
    ids=["clean", "spreadsheet", "no-header", "data-frame"],
)
def test_tables_as_people_save_them(tmp_path, table):
    store = dp.convert("csv", write(tmp_path, IMAGES | {"labels.csv": table}), on_error="raise")
    assert contents(store) == (["cat", "dog"], list(zip(IMAGES.values(), [1, 0, -1], strict=True)))
    assert store.filenames() == list(IMAGES)


def test_tables_with_numbers_splits_and_several_labels(tmp_path):
    tables = {
        "numbers.csv": "file,target,split\nimg/a.jpg,10.0,train\nimg/c.jpg,2,Valid",
        "tags.csv": "image,tags\nimg/a.jpg,sea; sky\nimg/c.jpg,",
        "flags.csv": "image,sea,sky\nimg/a.jpg,1,TRUE\nimg/c.jpg,0,",
        "train.csv": "path,label\nimg/a.jpg,cat\nimg/a.jpg,dog",
        "val.csv": "path,label\nimg/c.jpg,dog",
    }
    write(tmp_path, IMAGES | tables)
    assert dp.convert("csv", tmp_path / "numbers.csv").labels.tolist() == [10, 2]
    assert dp.convert("csv", tmp_path / "numbers.csv", split="val").labels.tolist() == [2]
    assert dp.convert("csv", tmp_path, split="validation").labels.tolist() == [1]
    for name, options in [("tags.csv", {"label_separator": ";"}), ("flags.csv", {})]:
        store = dp.convert("csv", tmp_path, annotations=name, **options)
        assert (store.classes, [row.tolist() for row in targets_of(store)]) == (
            ["sea", "sky"],
            [[1, 1], [0, 0]],
        )


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("path,label\nimg/a.jpg,cat;dog", "line 2.*label_separator"),
        ("path,label\nimg/a.jpg,cat\nimg/c.jpg,big,cat", "line 3, has 3 cells"),
        ("path,kind,colour\nimg/a.jpg,cat,red", "label_column"),
        ("path,label\nimg/a.jpg,cat\n,dog", "line 3, names no image"),
        ("path,label\nimg/a.jpg,é".encode("cp1252"), "line 2, is not UTF-8"),
        ("path,label\n", "empty"),
        ("hello", "no header"),
    ],
)
def test_an_ambiguous_table_is_explained(tmp_path, table, message):
    with pytest.raises(dp.DaliPipesError, match=rf"x\.csv.*{message}"):
        dp.convert("csv", write(tmp_path, IMAGES | {"x.csv": table}))


def test_labels_that_look_like_typing_errors_are_pointed_out(tmp_path):
    write(tmp_path, IMAGES | {"x.csv": "path,label\nimg/a.jpg,dog\nimg/c.jpg,Dog."})
    with pytest.warns(dp.DaliPipesWarning, match=r"both 'Dog\.' and 'dog'"):
        dp.convert("csv", tmp_path, class_order="sorted")


def test_coco_ids_and_names_as_labelling_tools_write_them(tmp_path):
    root = native.coco(tmp_path, [{}])
    clean = dp.convert("coco", root, split="val")
    path = root / "annotations/instances_val2017.json"
    document = json.loads(path.read_text())
    document["images"][0] |= {"id": "101", "file_name": ".\\0.JPG", "height": 48.0}
    document["annotations"][0] |= {
        "image_id": 101.0,
        "category_id": "3",
        "bbox": ["4", 6.0, 20, "10"],
        "iscrowd": None,
    }
    write(root, {"other.json": json.dumps(document).encode("utf-16")})
    messy = dp.convert("coco", root / "val2017", annotations=root / "other.json", on_error="raise")
    assert messy.manifest.files == clean.manifest.files


def test_voc_lists_with_extensions_and_other_case(tmp_path):
    root = native.voc(tmp_path, one=native.voc_object())
    clean = dp.convert("voc-detection", root).manifest.files
    write(root, {"ImageSets/Main/val.txt": "\ufeffJPEGImages\\ONE.jpg\r\n\r\n"})
    assert dp.convert("voc-detection", root, split="val", on_error="raise").manifest.files == clean


def test_a_hugging_face_dataset(tmp_path):
    import datasets

    write(tmp_path, {"b.jpg": PHOTO})
    images = [
        {"bytes": FILES["dog/d.jpg"], "path": None},
        {"bytes": None, "path": str(tmp_path / "b.jpg")},
    ]
    features = datasets.Features(
        {"img": datasets.Image(), "kind": datasets.ClassLabel(names=["x", "y"])}
    )
    dataset = datasets.Dataset.from_dict({"img": images, "kind": [1, 0]}, features)
    expected = (["x", "y"], [(FILES["dog/d.jpg"], 1), (PHOTO, 0)])
    for source, split in [
        (dataset, None),
        (dataset.to_iterable_dataset(), None),
        (datasets.DatasetDict(test=dataset), "val"),
    ]:
        assert contents(dp.convert(source, split=split)) == expected
    assert dataset[1]["img"].size == (64, 48)
    with pytest.raises(dp.DaliPipesError, match="column of type Image"):
        dp.convert(dataset.remove_columns("img"))


def test_hugging_face_paths_into_an_archive_and_a_namesake_package(tmp_path):
    import datasets

    write(tmp_path, {"x.zip": zip_of({"a.jpg": PHOTO})})
    rows = {"image": [{"path": f"zip://{name}.jpg::{tmp_path}/x.zip"} for name in "ab"]}
    dataset = datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image(decode=False))
    with pytest.warns(dp.DaliPipesWarning, match=r"zip://b\.jpg"):
        assert contents(dp.convert(dataset))[1] == [(PHOTO, -1)]
    own = type("Mine", (list,), {"__module__": "datasets.mine"})([(PHOTO, 3)])
    assert dp.convert(own).labels.tolist() == [3]
