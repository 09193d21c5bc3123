"""Class names in previews."""

import pytest

from dali_pipes.tools.preview.fonts import legible


@pytest.mark.parametrize("name", ["cat", "café", "кошка", "猫"])
def test_a_name_is_drawn_or_escaped_but_never_a_box(name):
    text, font = legible(name)
    assert text in (name, ascii(name)[1:-1])
    assert bytes(font.getmask("\U0010ffff")) not in [bytes(font.getmask(c)) for c in text]
