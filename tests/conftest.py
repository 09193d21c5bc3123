import functools
import io
import os
import threading
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from PIL import Image

import dali_pipes as dp
from dali_pipes import retries
from dali_pipes.tools import generated
from tests import clips, helpers, native
from tests.servers import FaultyServer, s3_server, serving

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or it asks the internet for its latest version
settings.register_profile(
    "quick",
    max_examples=40,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and helpers.DEVICE != "cpu" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("DALI_PIPES_CACHE", str(folder))
    return folder


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.001)


@pytest.fixture(scope="session")
def data():
    if not helpers.DATA.is_dir():
        pytest.skip("needs the real samples; set DALI_PIPES_TEST_DATA")
    return helpers.DATA


@pytest.fixture(scope="session")
def stores(tmp_path_factory):
    return tmp_path_factory.mktemp("stores")


@pytest.fixture(scope="session")
def imagenet(data, stores):
    return dp.convert("imagenet", data / "imagenet", stores / "imagenet")


@pytest.fixture(scope="session")
def photos(stores):
    """Twelve generated JPEGs of ImageNet's sizes."""
    generated.photos(stores / "photo-files", 12)
    return dp.convert("folder", stores / "photo-files", stores / "photos")


@pytest.fixture(scope="session", params=["generated", "imagenet"])
def pictures(stores, request):
    """A store of five photos, and one of two gray ones. The generated ones need no data."""
    if request.param == "imagenet":
        names = request.getfixturevalue("imagenet").filenames(absolute=True)
        files = [Path(name).read_bytes() for name in names[::25] + names[3:5]]
    else:
        files = [helpers.encoded(helpers.scenery(seed), quality=90) for seed in range(7)]
    gray = [Image.open(io.BytesIO(file)).convert("L") for file in files[5:]]
    return [
        dp.convert([(x, 0) for x in images], out=stores / f"{request.param}{number}", exif="ignore")
        for number, images in enumerate([files[:5], gray])
    ]


@pytest.fixture
def clock(monkeypatch):
    """Replaces time, so that no test depends on the machine's speed.

    Each thread has a clock of its own. It ticks a microsecond when it is read, and `clock(seconds)`
    puts it forward.
    """
    own = threading.local()

    def advance(seconds):
        own.now = getattr(own, "now", 0) + seconds
        return own.now

    monkeypatch.setattr(time, "perf_counter", lambda: advance(1e-6))
    return advance


@pytest.fixture(scope="session")
def jpegs(stores):
    """23 small JPEGs of different sizes, in 5 classes."""
    generated.shapes(stores / "shape-files", "train", 23, 0)
    return dp.convert("folder", stores / "shape-files", stores / "jpegs", split="train")


@pytest.fixture(scope="session")
def tiny(stores):
    """An array of 40 RGB images of 12×10; the label is the row modulo 4."""
    samples = [(helpers.noise(12, 10, seed=row), row % 4) for row in range(40)]
    return dp.convert(samples, out=stores / "tiny", classes=list("abcd"))


@pytest.fixture(scope="session")
def scenes(stores):
    """Six images of rectangles, with the targets (objects, mask)."""
    return dp.convert(native.scenes(), out=stores / "scenes")


@pytest.fixture(scope="session", params=["jpeg", "vp9", "source"])
def videos(stores, request):
    """Videos of 40, 3 and 20 numbered frames, in each stored form."""
    root = stores / f"{request.param}-files"
    for label, count in enumerate((40, 3, 20)):
        clips.write_video(root / f"{label}/v.mp4", clips.numbered(count))
    return dp.convert("video-folder", root, stores / request.param, codec=request.param)


@pytest.fixture(scope="session")
def forms(stores):
    """Videos of many codecs and containers, kept as their own packets."""
    root = clips.write_forms(stores / "form-files")
    return dp.convert("video-folder", root, stores / "forms", codec="source", on_error="raise")


@pytest.fixture
def server(tmp_path):
    """A loopback web server, with the `folder` that it serves, its `url` and its `requests`."""

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            web.requests.append(self.path)

        def log_message(self, *_):
            pass

    folder = tmp_path / "served"
    folder.mkdir()
    web = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder))
    web.folder, web.url, web.requests = folder, f"http://127.0.0.1:{web.server_port}", []
    with serving(web):
        yield web


@pytest.fixture
def web(tmp_path_factory):
    """A server with ranges and faults. `at(path)` is the URL of any test's temporary file."""
    with serving(FaultyServer(tmp_path_factory.getbasetemp())) as web:
        web.at = lambda path: f"{web.url}/{path.resolve().relative_to(web.folder)}"
        yield web
        web.stopped.set()


@pytest.fixture
def s3(monkeypatch):
    with s3_server(monkeypatch) as s3:
        yield s3
