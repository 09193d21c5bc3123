"""Peak memory of converting a ten-second and a ten-minute video, in each stored form.

python -m dali_pipes.tools.bench.video_memory
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from dali_pipes.tools import generated

CONVERT = """
import sys, dali_pipes as dp
dp.convert("video-folder", sys.argv[1], sys.argv[2], codec=sys.argv[3], overwrite=True)
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for seconds in (10, 600):
            root = Path(scratch) / str(seconds)
            generated.videos(root, 1, seconds)
            for codec in ("source", "h264", "jpeg", "vp9"):
                command = [sys.executable, "-c", CONVERT, str(root), f"{scratch}/store", codec]
                peak = int(subprocess.check_output(command)) / 1024
                print(f"{seconds:3} s, {codec}: {peak:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
