"""A store from before a correction is still reused, with a warning that says how to get it."""

import msgspec
import pytest

import dali_pipes as dp
from dali_pipes.converters.writing import images
from dali_pipes.store import manifest
from tests import native
from tests.converters.test_right_readings import COLOUR_SPACES
from tests.helpers import said, write


def as_released(store):
    origin = msgspec.structs.replace(store.manifest.source, revision=0)
    manifest.write(store.path, msgspec.structs.replace(store.manifest, source=origin))
    return store


@pytest.mark.parametrize("out", [None, "store"])
def test_a_source_of_which_more_files_are_read_now(tmp_path, out):
    files = {"a.jpg": native.PHOTO, "a.txt": "0 .5 .5 .2 .2"}
    root, out = tmp_path / "data", out and tmp_path / out
    write(root / "one", files | {"classes.txt": "cat"})
    write(root / "two", files)
    old = as_released(dp.convert("yolo", root, out))
    write(root / "two", {"classes.txt": "dog"})  # which the releases never looked at
    reused, warned = said(dp.convert, "yolo", root, out)
    assert (reused.path, reused.classes) == (old.path, ["cat"]) and "overwrite=True" in warned
    assert dp.convert("yolo", root, out, overwrite=True).classes == ["cat", "dog"]
    assert said(dp.convert, "yolo", root, out)[1] == ""


@pytest.mark.parametrize("out", [None, "store", "memory://corrections/store"])
def test_the_same_pixels_in_an_earlier_form(tmp_path, monkeypatch, out):
    samples, out = [(COLOUR_SPACES["srgb"], 0)], tmp_path / out if out == "store" else out
    with monkeypatch.context() as released:
        released.setattr(images, "without_gamma", lambda data: data)
        released.setattr("dali_pipes.converters.convert.REVISION", 0)
        old = dp.convert(samples, out=out)
    reused, warned = said(dp.convert, samples, out=out)
    assert reused.manifest.identity == old.manifest.identity and "overwrite=True" in warned
    other = [(COLOUR_SPACES["rgb"], 0)]
    if out:
        with pytest.raises(dp.StoreError, match="of other samples"):
            dp.convert(other, out=out)
    else:
        assert dp.convert(other).path != old.path
