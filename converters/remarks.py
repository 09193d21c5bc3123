"""What a conversion leaves out or has doubts about, gathered for the warnings at its end."""

import os
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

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


class Tally(msgspec.Struct):
    """How often each remark was made, and the first few names that it was about."""

    counts: dict[str, int] = {}
    examples: dict[str, list[str]] = {}

    def add(self, name: str, remarks: Iterable[str]) -> None:
        for remark in remarks:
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
    totals, left_out = {doubt.among for doubt in _DOUBTS.values()}, []
    for tally in tallies:
        for remark, count in tally.counts.items():
            doubt, such_as = _DOUBTS.get(remark), f"such as {listing(tally.examples[remark])}"
            if doubt is None and remark not in totals:
                left_out.append(f"{remark} ({count:,}, {such_as})")
            elif doubt and count >= doubt.share * (total := tally.counts.get(doubt.among, 0)):
                warn(f"{doubt.text} ({count:,}{f' of {total:,}' * bool(total)}, {such_as}).")
    if left_out:
        warn(f"Left out of the store: {listing(left_out, 30)}.")
