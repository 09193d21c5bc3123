import io
import json
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

import dali_pipes as dp
from tests.helpers import encoded, noise, scenery, write

NASTY = "<img src=x onerror=alert(1)>[bold]&"


def copy_of(pixels, scale=0.4, quality=50):
    image = Image.fromarray(pixels)
    smaller = image.resize((int(image.width * scale), int(image.height * scale)), Image.BICUBIC)
    return encoded(np.asarray(smaller), quality=quality)


@pytest.fixture(scope="module")
def splits(tmp_path_factory):
    pictures = [scenery(seed) for seed in range(8)]
    files = {f"train/a/{i}.jpg": encoded(pictures[i], quality=90) for i in range(6)}
    files |= {
        "train/a/twin.jpg": copy_of(pictures[0]),
        f"train/{NASTY}/{NASTY}.png": encoded(pictures[1], "PNG"),
        "val/a/leak.jpg": copy_of(pictures[2]),
        "val/a/fine.jpg": encoded(pictures[7]),
    }
    for i in range(6):
        files[f"train/a/flat{i}.png"] = encoded(200 + noise(90, 90, seed=i) % (1 + i), "PNG")
    files["val/a/flat.png"] = files["train/a/flat0.png"]
    root = write(tmp_path_factory.mktemp("audit"), files)
    return [dp.convert("folder", root, root / f"{name}.s", split=name) for name in ("train", "val")]


@pytest.fixture(scope="module")
def report(splits):
    return dp.audit(*splits)


def test_duplicates_conflicts_and_leaks(report):
    found = json.loads(json.dumps(report.to_dict()))
    conflict = [f"{NASTY}/{NASTY}.png", "a/1.jpg"]
    assert found["duplicates"] == [conflict, ["a/0.jpg", "a/twin.jpg"]]
    assert (found["conflicts"], found["leaks"]) == ([conflict], [["a/2.jpg", "a/leak.jpg"]])
    assert found["rows"]["leaks"] == [[[0, 3], [1, 2]]]
    assert (len(found["flat"]), found["classes"]) == (7, {NASTY: 1, "a": 13})
    assert found["sizes"]["smallest"] == [90, 90]


def test_mean_and_std_are_those_of_all_pixels(splits, report, tiny):
    gray = dp.convert([noise(9, 9, 1, seed) for seed in range(3)])
    for store, found in [(splits[0], report), (tiny, dp.audit(tiny)), (gray, dp.audit(gray))]:
        images = [np.atleast_3d(image) for image, _ in dp.Dataset(store)]
        levels = np.concatenate([image.reshape(-1, image.shape[2]) for image in images]) / 255
        assert found.to_dict()["mean"] == pytest.approx(levels.mean(0), abs=1e-6)
        assert found.to_dict()["std"] == pytest.approx(levels.std(0), abs=1e-6)


def test_users_text_stays_text(report, tmp_path):
    class Page(HTMLParser):
        def handle_starttag(self, tag, attributes):
            if tag == "img":
                sources.append(dict(attributes)["src"])

        def handle_data(self, data):
            texts.append(data)

    sources, texts = [], []
    report.save_html(tmp_path / "new/audit.html")
    Page().feed((tmp_path / "new/audit.html").read_text())
    assert len(sources) == 2 + 2 + 4 + 7
    assert all(source.startswith("data:image/jpeg") for source in sources)
    assert f"{NASTY}/{NASTY}.png" in texts
    assert f"{NASTY}/{NASTY}.png" in str(report)


def test_real_photos_match_only_their_own_copies(imagenet):
    photos = [Image.open(io.BytesIO(file)) for file, _ in dp.Dataset(imagenet, load_bytes=True)]
    copies = dp.convert([copy_of(np.asarray(photo.convert("RGB"))) for photo in photos])
    found = dp.audit(imagenet, copies).to_dict()
    assert found["rows"]["leaks"] == [[[0, row], [1, row]] for row in range(len(photos))]
    assert found["duplicates"] == []


def test_copies_are_found_among_many():
    pictures = [noise(12, 12, seed=seed) for seed in range(3000)]
    near = [np.clip(pixels + noise(12, 12).astype(int) % 5 - 2, 0, 255) for pixels in pictures[:50]]
    found = dp.audit(dp.convert(pictures + near)).to_dict()["rows"]["duplicates"]
    assert found == [[[0, row], [0, 3000 + row]] for row in range(50)]


def test_other_stores(scenes, videos):
    assert dp.audit(scenes).to_dict()["classes"] == {}
    with pytest.raises(dp.OptionError, match="8-bit images"):
        dp.audit(videos)
