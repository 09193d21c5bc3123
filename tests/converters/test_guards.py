"""Hostile or absurd input is refused quickly, and parsers raise nothing but our own errors."""

import contextlib
import gzip
import io
import json
import os
import struct
import tarfile
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dali_pipes as dp
from dali_pipes.converters import limits
from dali_pipes.converters.discovery.classes import read_class_map
from dali_pipes.converters.formats import archives, delimited, idx
from dali_pipes.store import manifest
from tests import native
from tests.helpers import encoded, idx_of, noise, tar_of, write

JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=8)
    | st.sampled_from(["../x", "label", "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3)
    ),
    max_leaves=5,
)


@st.composite
def damaged(draw, whole):
    at = draw(st.integers(0, len(whole)))
    return whole[:at] + draw(st.binary(max_size=6)) + whole[at + draw(st.integers(0, 40)) :]


@st.composite
def with_one_value_replaced(draw, document):
    if not isinstance(document, dict | list) or not document or draw(st.integers(0, 4)) == 0:
        return draw(JSON)
    copy = document.copy()
    key = draw(st.sampled_from(list(copy) if isinstance(copy, dict) else range(len(copy))))
    copy[key] = draw(with_one_value_replaced(copy[key]))
    return copy


@settings(max_examples=300)
@given(
    damaged(idx_of(noise(2, 3)))
    | damaged(idx_of(noise(2, 3), True))
    | damaged(idx_of([1])).map(gzip.compress)
)
def test_idx_gives_a_result_or_our_error(data):
    with contextlib.suppress(dp.DaliPipesError):
        assert idx.parse(data, "x", 3).ndim == 3


@settings(max_examples=300)
@given(
    st.binary()
    | damaged(b'path,label\n"a.jpg",1\n')
    | JSON.map(lambda value: json.dumps(value).encode()),
    st.sampled_from(["txt", "json", "pkl", "csv"]),
)
def test_lists_give_a_result_or_our_error(tmp_path, data, suffix):
    path = write(tmp_path, {f"x.{suffix}": data}) / f"x.{suffix}"
    with contextlib.suppress(dp.DaliPipesError):
        if suffix == "csv":
            assert "path" in delimited.read(path, ["path"]).titles
        else:
            assert all(isinstance(label, int) for label in read_class_map(path).values())


@settings(max_examples=300)
@given(st.data())
def test_a_manifest_gives_a_store_or_our_error(scenes, tmp_path, data):
    whole = (scenes.path / manifest.FILENAME).read_bytes()
    for name in scenes.manifest.files.keys() - set(os.listdir(tmp_path)):
        os.link(scenes.path / name, tmp_path / name)
    changed = with_one_value_replaced(json.loads(whole)).map(
        lambda value: json.dumps(value).encode()
    )
    write(tmp_path, {manifest.FILENAME: data.draw(damaged(whole) | changed)})
    with contextlib.suppress(dp.DaliPipesError):
        store = dp.Store(tmp_path)
        assert len(store.filenames()) == len(store.labels) == 6
        assert isinstance(store.classes, list)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=100)
@given(st.data())
def test_coco_json_gives_a_store_or_our_error(tmp_path, data):
    root = native.coco(
        tmp_path, [{"segmentation": native.rectangle(1, 1, 5, 5), "keypoints": [1, 1, 2]}]
    )
    path = root / "annotations/instances_val2017.json"
    path.write_text(json.dumps(data.draw(with_one_value_replaced(json.loads(path.read_text())))))
    with contextlib.suppress(dp.DaliPipesError):
        assert len(dp.convert("coco", root, split="val", overwrite=True)) == 1


def test_archive_members_stay_inside(tmp_path):
    buffer = io.BytesIO(
        tar_of({"../up.jpg": native.PHOTO, f"{tmp_path}/absolute.jpg": native.PHOTO})
    )
    with tarfile.open(fileobj=buffer, mode="a") as tar:
        link = tarfile.TarInfo("link.jpg")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "secret.jpg")
        tar.addfile(link)
    write(tmp_path, {"x.tar": buffer.getvalue(), "secret.jpg": native.PHOTO})
    with pytest.warns(dp.DaliPipesWarning, match="link"):
        assert len(dp.convert("tar", tmp_path / "x.tar")) == 2
    with pytest.raises(dp.DaliPipesError, match="link"):
        archives.extract(tmp_path / "x.tar", tmp_path / "into")
    assert sorted(os.listdir(tmp_path)) == ["into", "secret.jpg", "x.tar"]
    assert (tmp_path / "into/up.jpg").exists()


@pytest.mark.filterwarnings("ignore")
def test_limits(tmp_path):
    png = bytearray(encoded(form="PNG"))
    png[16:24] = struct.pack(">II", 13_300, 13_300)
    png[29:33] = zlib.crc32(png[12:29]).to_bytes(4, "big")
    nested = tar_of({"a/1.jpg": native.PHOTO})
    for _ in range(limits.NESTING):
        nested = tar_of({"inner.tar": nested})
    bomb = gzip.compress(struct.pack(">4I", 0x803, 1 << 30, 28, 28))
    write(tmp_path, {"big/a/1.png": png, "deep.tar": nested, "bomb.gz": bomb, "huge.json": ""})
    os.truncate(tmp_path / "huge.json", limits.BYTES + 1)
    for name, root, options, message in [
        ("folder", "big", {}, "13,300 × 13,300 pixels"),
        ("tar", "deep.tar", {}, "more than 4 archives deep"),
        ("mnist", "", {"image_path": "bomb.gz"}, "bomb.gz.*limit"),
        ("coco", "", {"annotations": "huge.json"}, "huge.json.*limit"),
    ]:
        with pytest.raises(dp.DaliPipesError, match=message):
            dp.convert(name, tmp_path / root, **options)


def test_names_stay_plain_text_in_errors_and_warnings(tmp_path):
    root = write(tmp_path, {"a/\x1b[2J.jpg": b"", os.fsdecode(b"a/\xff.jpg"): native.PHOTO})
    with pytest.raises(dp.DaliPipesError, match=r"\\x1b\[2J"):
        dp.convert("folder", root, on_error="raise")
    with pytest.warns(dp.DaliPipesWarning, match=r"\\x1b\[2J"):
        store = dp.convert("folder", root)
    assert os.path.exists(store.filename(0, absolute=True))
