"""What each stored form of video costs to convert: size, time and memory.

python -m benchmarks.video_forms [VIDEOS ...]

Each folder of videos in class folders is converted with its sound, by one worker. Memory is the
peak for a generated video of ten seconds, and for one of ten minutes.
"""

import sys
import tempfile
import time
from pathlib import Path

from benchmarks import conversion
from dali_pipes.aliases import Keywords
from dali_pipes.converters.convert import convert
from dali_pipes.store.videos import durations
from dali_pipes.tools import generated

_FORMS: list[Keywords] = [
    {"codec": "source"},
    {"codec": "h264", "short_side": 128},
    {"codec": "jpeg"},
    {"codec": "jpeg", "short_side": 128},
    {"codec": "vp9"},
]


def _cost(root: str, out: str, form: Keywords) -> str:
    """The quickest of three conversions, since the first also pays for imports."""
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        store = convert("video-folder", root, out, workers=1, overwrite=True, **form)
        seconds.append(time.perf_counter() - start)
    source = sum(Path(name).stat().st_size for name in store.filenames(absolute=True))
    size = sum(path.stat().st_size for path in store.path.iterdir())
    pace = min(seconds) / durations(store.source).sum() * 60
    return f"{size / source:.2f} times the source, {pace:.1f} s for a minute of video"


def main(folders: list[str], scratch: str) -> None:
    for folder in folders:
        for form in _FORMS:
            print(f"{folder}, {form}: {_cost(folder, f'{scratch}/store', form)}", flush=True)
    for seconds in (10, 600):
        root = Path(scratch, str(seconds))
        generated.videos(root, 1, seconds)
        for form in _FORMS:
            _, peak = conversion.convert("video-folder", root, **form)
            print(f"{seconds} s, {form}: {peak:.0f} MB", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1:], temporary)
