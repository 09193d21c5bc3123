"""What a conversion leaves out or has doubts about, gathered for the warnings at its end.

A remark is a string. Readers make them for whatever they did not consume (`unread`), for values
that look wrong (`fields.doubts`), and for what all samples must agree on (`claim`).
"""

import os
from collections.abc import Collection, Iterable
from typing import NamedTuple

import msgspec

from dali_pipes.aliases import Record
from dali_pipes.errors import listing, warn

#: The key under which a sample's targets may hold a list of remarks.
REMARKS = ":remarks"
_EXAMPLES = 3
_NOT_XYXY = "check that the boxes are (x1, y1, x2, y2) in the image's pixels"


class _Doubt(NamedTuple):
    """`text` is said if the remark was made for at least `share` of those that got `among`."""

    text: str
    among: str = ""
    share: float = 0


#: Any other remark names something that is left out.
_DOUBTS = {
    "dropped box": _Doubt(f"Boxes without area were dropped; {_NOT_XYXY}", "box", 0.05),
    "outside box": _Doubt(f"Boxes lie outside their images; {_NOT_XYXY}", "box", 0.05),
    "normalized box": _Doubt(f"Boxes look normalized to [0, 1]; {_NOT_XYXY}", "box", 0.3),
    "rotated box": _Doubt("Rotated boxes are stored as the upright boxes around them"),
    "outside point": _Doubt(
        "Keypoints lie outside their images; check their units, and how missing ones are marked",
        "point",
        0.2,
    ),
    "corner point": _Doubt(
        "Keypoints lie at exactly (0, 0), and count as annotated. If they are missing, write -1 -1"
    ),
    "empty mask": _Doubt(
        "Objects have a box, but their segmentation or polygon covers no pixel, so their masks are "
        "empty"
    ),
    "misplaced mask": _Doubt(
        "Instance masks do not fit their boxes; check the format and the units of both",
        "instance mask",
        0.3,
    ),
    "striped mask": _Doubt(
        "Masks from run lengths fall apart into stripes; try the other rle_order",
        "run lengths",
        0.3,
    ),
    "blurred mask": _Doubt(
        "Masks have blurred edges, as resizing or JPEG leaves them, and each value there passes "
        "for a class; resize masks with the nearest filter",
        "mask with ids",
        0.3,
    ),
    "unnamed ids": _Doubt(
        "Masks hold ids beyond their list of classes; check that list, or say what the values mean "
        "with mask_map="
    ),
    "empty caption": _Doubt("Caption files are empty, so their images have the caption ''"),
    "merged masks": _Doubt(
        "Images have several mask files, which are merged by their largest id; mask_suffix= "
        "chooses one"
    ),
    "odd flow": _Doubt(
        "Flow is unsigned, or mostly larger than its image, so it looks encoded. It must be in "
        "pixels, or KITTI's 16-bit PNG with x, y and a valid flag",
        "flow",
        0.5,
    ),
    "unsteady item": _Doubt(
        "The dataset gave another item when it was read again, so it seems to draw random numbers. "
        "The store keeps one draw for all epochs; move augmentation to the Loader's transforms"
    ),
    "rescaled": _Doubt(
        "Images have another size than their annotations state, which were scaled to fit. If only "
        "the stated size is wrong, pass check_sizes=False"
    ),
    "sideways": _Doubt(
        "Photos have an EXIF orientation, but are kept as stored. Pass exif='apply' if their "
        "targets describe them as a viewer shows them, or else exif='ignore'"
    ),
    "few bits": _Doubt(
        "16-bit images use at most 14 bits, so in 8 bits they are dark and lose their detail; "
        "fields={'image': 'dense'} keeps the values",
        "deep image",
        0.9,
    ),
    "0/255 mask": _Doubt(
        "Masks hold only 0 and 255, and 255 is also the Loader's padding, which losses ignore; "
        "give 1 for foreground, or pass the Loader another ignore_index",
        "mask with ids",
        1,
    ),
    "hdr": _Doubt(
        "Videos are HDR, and are not tone-mapped, so their frames look pale; convert them to SDR "
        "first, as FFmpeg's tonemap filter does"
    ),
    "damaged sound": _Doubt("Videos have sound that cannot be decoded, which is silent there"),
    "ends early": _Doubt("Videos end before their listed end times, and are kept as they are"),
    "repeated key": _Doubt("Keys stand more than once in a shard, and are a sample each time"),
}
#: What to say where samples make different claims, by their topic.
_CONFLICTS = {
    "palette": "Masks have different palettes, but their indices are taken as the ids. If the "
    "colours are the classes, convert as 'mask-folder' with mask_map={(255, 0, 0): 1} or the like",
}
#: Stands between the parts of a claim. Remarks quote users' text, so no other has it.
_CLAIM = "\0"
#: Beyond this many different remarks, new claims are not kept.
_MOST_REMARKS = 10_000


def unread(record: Record, read: Collection[str], owner: str) -> list[str]:
    """A remark for each key of a record that holds something, but is not among those `read`."""
    keys = (key for key, value in record.items() if key not in read and value and value != "0")
    return [f"each {owner}'s {key!r}" for key in keys]


def claim(topic: str, subject: str, value: object) -> str:
    """A remark that says what something is in one sample. No other sample may say otherwise."""
    return _CLAIM.join([topic, subject, str(value)])


class Tally(msgspec.Struct):
    """How often each remark was made, and the first few names that it was about."""

    counts: dict[str, int] = {}
    examples: dict[str, list[str]] = {}

    def add(self, name: str, remarks: Iterable[str]) -> None:
        for remark in remarks:
            if len(self.counts) >= _MOST_REMARKS and _CLAIM in remark:
                continue
            self.counts[remark] = self.counts.get(remark, 0) + 1
            examples = self.examples.setdefault(remark, [])
            if len(examples) < _EXAMPLES and name not in examples:
                examples.append(name)

    @classmethod
    def of_files(cls, names: Iterable[str], why: str = "") -> "Tally":
        """Files that are left out, by their type."""
        tally = cls()
        for name in names:
            tally.add(name, [f"{os.path.splitext(name)[1].lower()} files {why}".strip()])
        return tally


def report(*tallies: Tally) -> None:
    """One warning for everything that is left out, and one for each doubt."""
    totals = {doubt.among for doubt in _DOUBTS.values()}
    left_out = []
    for tally in tallies:
        _warn_of_conflicts(tally)
        for remark, count in tally.counts.items():
            such_as = f"such as {listing(tally.examples[remark])}"
            if doubt := _DOUBTS.get(remark):
                total = tally.counts.get(doubt.among, 0)
                how_many = f"{count:,} of {total:,}" if total else f"{count:,}"
                if count >= doubt.share * total:
                    warn(f"{doubt.text} ({how_many}, {such_as}).")
            elif remark not in totals and _CLAIM not in remark:
                left_out.append(f"{remark} ({count:,}, {such_as})")
    if left_out:
        warn(f"Left out of the store: {listing(left_out, 30)}.")


def _warn_of_conflicts(tally: Tally) -> None:
    firsts: dict[tuple[str, str], str] = {}
    conflicts: dict[str, str] = {}
    claims = [remark for remark in tally.counts if _CLAIM in remark]
    for remark in claims:
        topic, subject, value = remark.split(_CLAIM)
        statement = f"{value} for {tally.examples[remark][0]}"
        first = firsts.setdefault((topic, subject), statement)
        if first != statement:
            conflicts.setdefault(topic, f"{subject} is {first}, but {statement}")
    for topic, example in conflicts.items():
        warn(f"{_CONFLICTS[topic]} ({example}).")
