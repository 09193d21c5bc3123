"""A new kind of field takes one class and one entry in a table."""

import numpy as np
import pytest
from PIL import Image

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.converters import catalog
from dali_pipes.converters.source import Contents, Sample, Source
from dali_pipes.fields import KINDS
from dali_pipes.fields.base import Field, Kind
from dali_pipes.fields.coordinates import PointSet
from dali_pipes.tools.preview.grid import save_preview
from tests.helpers import epoch


class Heading(Kind):
    """A direction in degrees, which geometry turns as it moves the two ends of an arrow."""

    is_spatial = True

    def write(self, value, sample):
        sample.fixed[self.name] = np.float32(np.radians(value))

    def load_points(self, source, rows):
        angles = source.read_column(self.name, rows)
        tips = np.stack([np.cos(angles), np.sin(angles)], 1)
        return {self.name: PointSet.of(np.stack([0 * tips, tips], 1), np.ones(len(rows), int))}

    def read(self, batch):
        x, y = np.diff(batch.coordinates.points[self.name].xy, axis=1)[:, 0].T
        return batch.tensor(np.degrees(np.arctan2(y, x)))

    def draw(self, value, canvas):
        canvas.dots([[4, 4]])


def test_a_new_kind_is_stored_moved_batched_and_drawn(tmp_path, monkeypatch):
    samples = [Sample(str(a), np.zeros((8, 8, 3), np.uint8), {"wind": a}) for a in (30, -100)]
    contents = Contents({"wind": Field("heading")}, samples)
    monkeypatch.setitem(
        catalog.CATALOG, "vanes", lambda _: Source(None, None, None, lambda _: contents)
    )
    monkeypatch.setitem(KINDS, "heading", Heading)
    store = dp.convert("vanes")
    ((_, angles),) = epoch(store, transforms=[T.RandomHorizontalFlip(1)])
    assert angles.tolist() == pytest.approx([150, -80])
    assert dp.Dataset(store)[1][1] == pytest.approx(-100)
    save_preview(store, tmp_path / "preview.png", 2, None, device="cpu")
    assert (np.asarray(Image.open(tmp_path / "preview.png")) == (255, 255, 0)).all(2).any()

    monkeypatch.delitem(KINDS, "heading")
    with pytest.raises(dp.StoreError, match="unknown kind 'heading'"):
        dp.Store(store.path)
