"""Folders that are not class folders are read as what they are, or refused with working advice."""

import io
import json
import re
import tarfile

import pytest

import dali_pipes as dp
from dali_pipes.converters.formats import archives
from tests import clips
from tests.helpers import classes_by_file, encoded, noise, said, tar_of, write
from tests.native import PHOTO, voc_object

MASK = encoded(noise(48, 64, 1) % 3, "PNG")
XML = f"<annotation>{voc_object()}</annotation>"
COCO = {"images": [{"id": n, "file_name": f"{n}.jpg"} for n in "ab"], "annotations": []}


def photos(*names):
    return dict.fromkeys(names, PHOTO)


TWO = photos("images/a.jpg", "images/b.jpg")


@pytest.mark.parametrize(
    ("files", "advised"),
    [
        (TWO | {"labels/a.txt": "0 .5 .5 .1 .1", "labels/b.txt": ""}, "yolo"),
        (TWO | {"annotations/a.xml": XML, "annotations/b.xml": XML}, "voc-detection"),
        (TWO | {"masks/a.png": MASK, "masks/b.png": MASK}, "mask-folder"),
        (TWO | {"result.json": json.dumps(COCO)}, "coco"),
        (TWO | {"labels.csv": "id,breed\na,pug\nb,collie"}, "csv"),
        (photos("a.jpg", "b.jpg") | {"list.txt": "a.jpg\t1\nb.jpg\t0"}, "csv"),
        (photos("a.jpg", "b.jpg") | {"list.txt": "a.jpg 1\nb.jpg 0"}, "csv"),
        (photos("a.jpg", "b.jpg") | {f"{n}.json": '{"shapes": []}' for n in "ab"}, "labelme"),
    ],
    ids=range(8),
)
def test_the_advised_converter_reads_it(tmp_path, files, advised):
    with pytest.raises(dp.SourceError, match=f"convert it as '{advised}'") as error:
        dp.convert("folder", write(tmp_path, files))
    options = dict(re.findall(r"(annotations)='(.*?)'", str(error.value)))
    assert len(dp.convert(advised, tmp_path, on_error="raise", **options)) == 2
    assert set(dp.convert("folder", tmp_path, unlabelled=True).labels) == {-1}
    write(
        tmp_path,
        {"x.tar": tar_of({k: getattr(v, "encode", lambda v=v: v)() for k, v in files.items()})},
    )
    with pytest.raises(dp.SourceError, match=f"convert it as '{advised}'"):
        dp.convert("tar", tmp_path / "x.tar")


@pytest.mark.parametrize(
    ("names", "option"),
    [
        (["train/cat/a.jpg", "train/dog/b.jpg", "val/cat/c.jpg", "extra/d.jpg"], "split"),
        (["seg_train/cat/a.jpg", "seg_train/dog/b.jpg", "seg_test/cat/c.jpg"], "split"),
        (["Train/cat/a.jpg", "Train/dog/b.jpg"], "split"),
        (["archive/pets/cat/a.jpg", "archive/pets/dog/b.jpg"], "root"),
    ],
)
def test_splits_and_wrappers_are_no_classes(tmp_path, names, option):
    with pytest.raises(dp.SourceError, match=f"{option}=") as error:
        dp.convert("folder", write(tmp_path, photos(*names)))
    advice = {"root": tmp_path, option: re.search(f"{option}='(.*?)'", str(error.value))[1]}
    assert classes_by_file(dp.convert("folder", **advice)) == {"a.jpg": "cat", "b.jpg": "dog"}


def test_classes_that_only_sound_like_other_layouts(tmp_path):
    names = ["bullet_train", "mask", "test_tube", "train"]
    write(tmp_path, photos(*(f"{name}/{n}.jpg" for name in names for n in "ab")))
    store, warned = said(dp.convert, "folder", tmp_path)
    assert (store.classes, warned) == (names, "")
    other = write(
        tmp_path / "other", photos(*(f"{c}/{n}.jpg" for c in ("car", "train") for n in "ab"))
    )
    assert dp.loaders("folder", other, val_fraction=0.5)["val"].store.classes == ["car", "train"]


def test_one_class_and_a_label_file_beside_a_split(tmp_path):
    store, warned = said(dp.convert, "folder", write(tmp_path / "one", TWO))
    assert store.labels.tolist() == [0, 0] and "only the class 'images'" in warned
    assert dp.convert("folder", tmp_path / "one", class_map=["images"]).classes == ["images"]
    root = write(tmp_path / "flat", photos("train/1.jpg", "train/2.jpg", "test/1.jpg"))
    assert "no class folder" in said(dp.convert, "folder", root, split="train")[1]
    write(root, {"trainLabels.csv": "id,label\n1,cat\n2,dog", "sampleSubmission.csv": "id\n1"})
    assert "labels are in doubt" in said(dp.convert, "folder", root, split="train")[1]
    with pytest.raises(dp.SourceError, match=r"trainLabels\.csv lists its files"):
        dp.convert("folder", root, split="train", overwrite=True)
    assert dp.convert("csv", root).filenames() == ["train/1.jpg", "train/2.jpg"]
    assert said(dp.convert, "folder", root, split="test")[1] == ""


@pytest.mark.parametrize("name", ["folder", "imagenet", "tar"])
def test_tiny_imagenet(tmp_path, name):
    files = photos("train/n01/images/a.JPEG", "train/n02/images/b.JPEG", "test/images/t.JPEG")
    files |= photos("val/images/val_0.JPEG", "val/images/val_1.JPEG")
    files["val/val_annotations.txt"] = b"val_0.JPEG\tn02\t0\t0\t9\t9\nval_1.JPEG\tn01\t0\t0\t9\t9"
    write(tmp_path, {"x.tar": tar_of(files)} if name == "tar" else files)
    val, test = (dp.convert(name, tmp_path, split=split) for split in ("val", "test"))
    assert classes_by_file(val) == {"val_0.JPEG": "n02", "val_1.JPEG": "n01"}
    assert (test.classes, test.labels.tolist()) == (["n01", "n02"], [-1])


def test_imagenet_as_kaggle_has_it(tmp_path):
    root = write(tmp_path / "ILSVRC/Data/CLS-LOC", photos("train/n01/a.JPEG", "train/n02/b.JPEG"))
    write(root, photos("val/ILSVRC2012_val_00000001.JPEG"))
    with pytest.raises(dp.SourceError, match="'imagenet'"):
        dp.convert("folder", root, split="val")
    table = "ImageId,PredictionString\nILSVRC2012_val_00000001,n02 1 2 3 4 n02 5 6 7 8\n"
    write(tmp_path, {"LOC_val_solution.csv": table})
    for name, place in [("imagenet", tmp_path), ("folder", root)]:
        assert dp.convert(name, place, split="val").labels.tolist() == [1]


def test_files_that_are_left_out_are_named_in_one_warning(tmp_path):
    files = photos("a/1.jpg", "b/1.jpg") | {"b/2.tga": encoded(form="TGA"), "b/Thumbs.db": b""}
    files |= dict.fromkeys(["a/1.dcm", "a/2.dcm", "notes.txt"], b"x")
    write(tmp_path, {"x.tar": tar_of(files)})
    for name, root in [("folder", write(tmp_path / "in", files)), ("tar", tmp_path / "x.tar")]:
        store, warned = said(dp.convert, name, root)
        assert len(store) == 3 and "\n" not in warned and "Thumbs" not in warned
        assert re.search(r"\.txt files \(1.*\.dcm files \(2, such as \S*a/1\.dcm", warned)


def test_tars_in_a_compressed_tar_are_read_once(tmp_path, monkeypatch):
    inner = {f"{n}.tar": tar_of({f"{n}.jpg": noise(99, 99, seed=n).tobytes()}) for n in range(40)}
    data, amounts = tar_of(inner, "gz"), []

    class Counting(io.BytesIO):
        def read(self, size=-1):
            amounts.append(len(found := super().read(size)))
            return found

    path = write(tmp_path, {"x.tar.gz": data}) / "x.tar.gz"
    opened = type(path).open
    monkeypatch.setattr(
        type(path), "open", lambda p, *a: Counting(data) if p == path else opened(p, *a)
    )
    members = list(archives.index(path, tmp_path, lambda name: True))
    assert [m.content.read() for m in members] == [
        noise(99, 99, seed=n).tobytes() for n in range(40)
    ]
    assert sum(amounts) < 2.5 * len(data)


def shard(tmp_path, members):
    with tarfile.open(tmp_path / "0.tar", "w") as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return tmp_path


def test_repeated_keys_lose_nothing(tmp_path):
    members = [
        ("0.jpg", PHOTO),
        ("1.cls", b"1"),
        ("1.jpg", PHOTO),
        ("0.cls", b"2"),
        ("0.jpg", PHOTO),
    ]
    store, warned = said(dp.convert, "webdataset", shard(tmp_path, members + members[-2:]))
    assert store.labels.tolist() == [-1, 1, 2, 2] and "more than once" in warned


def test_a_second_image_is_kept_or_refused(tmp_path):
    store = dp.convert("webdataset", shard(tmp_path, [("0.png", MASK), ("0.jpg", PHOTO)]))
    assert (dp.Dataset(store, target="png")[0][1].numpy() == noise(48, 64, 1) % 3).all()
    shard(tmp_path, [("0.thumb.jpg", encoded()), ("0.jpg", PHOTO)])
    with pytest.raises(dp.SourceError, match=r"leave_out=\['thumb.jpg'\]"):
        dp.convert("webdataset", tmp_path)
    assert dp.convert("webdataset", tmp_path, leave_out=["thumb.jpg"]).sizes.tolist() == [[48, 64]]


def test_flat_kinetics_with_a_stray_folder_and_unlisted_videos(tmp_path):
    for name in ("a_000000_000010", "more/b_000000_000010", "c_000000_000010"):
        clips.write_video(tmp_path / f"val/{name}.mp4", clips.numbered(2))
    write(tmp_path, {"val.csv": "label,youtube_id,time_start,time_end\nrun,a,0,10\nhop,b,0,10"})
    store, warned = said(dp.convert, "kinetics", tmp_path, split="val")
    assert list(classes_by_file(store).values()) == ["run", "hop"] and "c_000000" in warned


def test_gtsrb_without_its_test_labels_says_so(tmp_path):
    write(tmp_path, {"gtsrb/GTSRB/Final_Test/Images/0.ppm": encoded(form="PPM")})
    assert "every label is -1" in said(dp.convert, "gtsrb", tmp_path, split="test")[1]
