"""A new kind of field takes one class and one entry in `KINDS`."""

import numpy as np
import pytest
from PIL import Image

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.fields import KINDS
from dali_pipes.fields.base import Kind
from dali_pipes.fields.coordinates import PointSet
from dali_pipes.store.manifest import newest_version
from dali_pipes.tools.preview.grid import save_preview
from tests.helpers import encoded, epoch, write

BLACK = np.zeros((8, 8, 3), np.uint8)


class Heading(Kind):
    """A direction in degrees, which geometry turns as it moves the two ends of an arrow."""

    is_spatial = True
    version = newest_version() + 1

    def write(self, value, sample):
        sample.fixed[self.name] = np.float32(np.radians(float(value)))

    def load_points(self, source, rows):
        angles = source.read_column(self.name, rows)
        tips = np.stack([np.cos(angles), np.sin(angles)], 1)
        return {self.name: PointSet.of(np.stack([0 * tips, tips], 1), np.ones(len(rows), int))}

    def read(self, batch):
        x, y = np.diff(batch.coordinates.points[self.name].xy, axis=1)[:, 0].T
        return batch.tensor(np.degrees(np.arctan2(y, x)))

    def draw(self, value, canvas):
        canvas.dots([[4, 4]])


def from_items(folder):
    items = [(BLACK, {"wind": angle}) for angle in (30, -100)]
    return dp.convert(items, fields={"wind": "heading"})


def from_table(folder):
    table = "image,wind\na.png,30\nb.png,-100\n"
    write(folder, {"a.png": encoded(BLACK), "b.png": encoded(BLACK), "vanes.csv": table})
    return dp.convert("csv", folder, fields={"wind": "heading"})


@pytest.mark.parametrize("convert", [from_items, from_table])
def test_a_new_kind_is_converted_moved_batched_and_drawn(convert, tmp_path, monkeypatch):
    with pytest.raises(dp.OptionError, match="heading"):
        convert(tmp_path / "source")

    monkeypatch.setitem(KINDS, "heading", Heading)
    store = convert(tmp_path / "source")
    assert dp.Store(store.path).manifest.version == Heading.version
    ((_, angles),) = epoch(store, target="wind", transforms=[T.RandomHorizontalFlip(1)])
    assert angles.tolist() == pytest.approx([150, -80])
    assert dp.Dataset(store, target="wind")[1][1] == pytest.approx(-100)
    save_preview(store, tmp_path / "preview.png", 2, ["wind"], device="cpu")
    assert (np.asarray(Image.open(tmp_path / "preview.png")) == (255, 255, 0)).all(2).any()

    monkeypatch.delitem(KINDS, "heading")
    with pytest.raises(dp.StoreError, match="upgrade dali-pipes"):
        dp.Store(store.path)
