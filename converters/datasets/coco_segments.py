"""One image's segments in COCO's panoptic format, as objects with masks."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from dali_pipes.aliases import Record
from dali_pipes.converters.annotations import floats, integers, objects_field, stated_size
from dali_pipes.converters.datasets.coco_objects import Entries
from dali_pipes.converters.discovery.relabelling import Relabelling
from dali_pipes.converters.formats import text
from dali_pipes.converters.remarks import REMARKS, unread
from dali_pipes.converters.source import SampleTargets, Stated
from dali_pipes.converters.writing.pixels import decode
from dali_pipes.errors import SourceError
from dali_pipes.fields import Field, Size
from dali_pipes.fields.regions import Regions

_KEYS = {
    "id": integers(),
    "area": floats(),
    "iscrowd": integers(),
    "isthing": integers(),
    "masks": Field("planes"),
}
_OF_A_SEGMENT = {"id", "category_id", "area", "iscrowd", "bbox", "isthing"}
#: A segment's id is its colour's red, green and blue times these.
_BYTES = np.array([1, 1 << 8, 1 << 16])


@dataclass(frozen=True)
class SegmentReader:
    """`folder` holds the PNGs. `things` are the ids of the categories that can be counted."""

    path: Path
    folder: Path
    labels: Relabelling
    things: frozenset[int]

    @classmethod
    def of(
        cls, path: Path, entries: Entries, categories: Entries, labels: Relabelling
    ) -> "SegmentReader":
        if not entries or not all(isinstance(one.get("segments_info"), list) for one in entries):
            raise SourceError(f"{path} is not panoptic: its annotations need a segments_info.")
        folders = [path.with_suffix(""), path.parent.parent / path.stem, path.parent]
        first = str(entries[0].get("file_name"))
        folder = next((one for one in folders if (one / first).is_file()), None)
        if folder is None:
            raise SourceError(
                f"{path} needs its PNGs, such as {first}, in {folders[0]}; unpack them."
            )
        things = (one["id"] for one in categories if one.get("isthing"))
        return cls(path, folder, labels, frozenset(map(int, things)))

    @property
    def field(self) -> Field:
        return objects_field(self.labels.classes(self.path), **_KEYS)

    def png_of(self, entry: Record) -> Path:
        return self.folder / str(entry.get("file_name"))

    def stated(self, image: Record, entries: Entries) -> Stated | SourceError:
        where = f"{self.path}, image {image['id']},"
        if len(entries) != 1:
            return SourceError(f"{where} has {len(entries)} annotations, not one")
        size = stated_size(image.get("height"), image.get("width"))
        return Stated(size, where, partial(self._objects, image["id"], entries[0]))

    def _objects(self, image_id: object, entry: Record, size: Size) -> SampleTargets:
        """Boxes and areas come from the pixels, which are what a model is trained on."""
        from scipy.ndimage import find_objects

        png = self.png_of(entry)
        colours = np.asarray(decode(text.read(png)).convert("RGB"))
        if colours.shape[:2] != size:
            raise SourceError(f"{png} has {colours.shape[:2]} pixels, but the image {size}")
        ids, regions = np.unique(np.append(0, colours @ _BYTES), return_inverse=True)
        regions = regions[1:].reshape(size)
        extents, areas = find_objects(regions), np.bincount(regions.ravel())
        unlisted = {segment_id: region for region, segment_id in enumerate(ids.tolist()) if region}

        rows, remarks = [], []
        for segment in entry["segments_info"]:
            numbers = [segment.get("id"), segment.get("category_id"), segment.get("iscrowd") or 0]
            segment_id, category, is_crowd = text.integers(numbers, 3, f"{self.path}, {png.name},")
            region, label = unlisted.pop(segment_id, None), self.labels.label(category)
            remarks += unread(segment, _OF_A_SEGMENT, "segment")
            if region is None:
                remarks.append("segments that have no pixel in their PNG")
            elif label is None:
                remarks.append(self.labels.left_out(category))
            else:
                ys, xs = extents[region - 1]
                box = [xs.start, ys.start, xs.stop, ys.stop]
                is_thing = category in self.things
                rows.append((box, label, segment_id, areas[region], is_crowd, is_thing, region))
        if unlisted:
            remarks.append("colours in the PNGs that are no listed segment")

        keys = ("boxes", "labels", "id", "area", "iscrowd", "isthing", "masks")
        objects: SampleTargets = {key: [row[i] for row in rows] for i, key in enumerate(keys)}
        objects["masks"] = Regions(regions, np.eye(len(ids), dtype=np.uint8)[objects["masks"]])
        objects["image_id"] = image_id if isinstance(image_id, int) else -1
        return {"objects": objects, "image_id": image_id, REMARKS: remarks}
