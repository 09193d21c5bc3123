import pytest

import dali_pipes as dp
from tests.helpers import jpeg_files, said, targets_of, write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_captions_as_people_save_them(tmp_path, encoding):
    texts = {"a.txt": "a café\r\n", "b.v2.TXT": "two\r\nlines", "in/c.jpg.txt": "12", "d.txt": ""}
    write(tmp_path, jpeg_files("a.jpg", "b.v2.jpg", "d.jpg", "in/c.jpg"))
    write(tmp_path, {name: text.encode(encoding) for name, text in texts.items()})
    store, warned = said(dp.convert, "captioned-folder", tmp_path)
    assert targets_of(store) == ["a café", "two\nlines", "", "12"]
    assert warned.startswith("Caption files are empty") and "(1, such as d.jpg)" in warned
    assert list(store.fields) == ["image", "caption"]


def test_what_has_no_partner_or_is_no_text_is_named(tmp_path):
    write(tmp_path, jpeg_files("a.jpg", "b.jpg", "c.jpg"))
    with pytest.raises(dp.SourceError, match=r"no image with a \.txt"):
        dp.convert("captioned-folder", tmp_path)
    write(tmp_path, {"a.txt": "fine", "c.txt": "café".encode("cp1252"), "spare.txt": "?"})
    store, warned = said(dp.convert, "captioned-folder", tmp_path)
    assert [entry.filename for entry in store.skipped] == ["b.jpg", "c.jpg"]
    assert "c.txt, line 1, is not UTF-8" in store.skipped[1].reason
    assert "spare.txt" in warned
