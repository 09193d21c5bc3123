"""Tables of videos, and folders of frames."""

import numpy as np
import pytest
import torch

import dali_pipes as dp
from tests.clips import FORMS, numbered, numbers, read_video, write_video
from tests.helpers import classes_by_file, encoded, epoch, said, write


def videos_of(store, **options):
    return [(numbers(video), target) for video, target in dp.Dataset(store, **options)]


def frames(folder, count, name="{}.jpg", form="JPEG"):
    files = enumerate(numbered(count), 1)
    return {f"{folder}/{name.format(n)}": encoded(pixels, form) for n, pixels in files}


@pytest.mark.parametrize("codec", ["jpeg", "source", "h264", "vp9"])
def test_a_table_cuts_stretches_with_their_sound_and_columns(tmp_path, codec):
    write_video(tmp_path / "clips/a.mkv", numbered(45), sound=np.arange(36_000) / 40_000)
    table = """video,start_time,end_time,label,caption
clips/a.mkv,0.5,0.8,walk,"slowly, at first"
clips/a.mkv,0:03.9,00:00:04.2,run,then fast
clips/a.mkv,4.3,,run,to the end
clips/a.mkv,4.4,9,run,past the end
clips/a.mkv,7,8,run,too late
clips/b.mkv,0,1,walk,absent
"""
    write(tmp_path, {"train.csv": table})
    store, warnings = said(dp.convert, "video-table", tmp_path, codec=codec)
    assert store.classes == ["run", "walk"]
    assert videos_of(store, target=("label", "caption")) == [
        ([5, 6, 7], (1, "slowly, at first")),
        ([39, 40, 41], (0, "then fast")),
        ([43, 44], (0, "to the end")),
        ([44], (0, "past the end")),
    ]
    assert [entry.reason[:14] for entry in store.skipped] == ["it is listed, ", "it ends before"]
    assert "end before their listed end" in warnings
    assert "another label" not in warnings
    _, sound = dp.Dataset(store, target="audio")[1]
    torch.testing.assert_close(sound[0], torch.arange(31_200, 33_600) / 40_000, rtol=0, atol=1e-3)
    uncut = dp.convert("video-table", tmp_path, codec=codec, time_columns=(), audio=False)
    assert uncut.source.read_lengths("video.place").tolist() == [45] * 5


@pytest.mark.filterwarnings("ignore::dali_pipes.DaliPipesWarning")
def test_stretches_of_every_form_are_pyavs(forms, tmp_path):
    names = [name for name in forms.filenames(absolute=True) if "variable" not in name]
    rows = [f"{name},{start / 10},{start / 10 + 0.7}" for name in names for start in (9, 23, 27)]
    write(tmp_path, {"a.csv": "\n".join(["path,start,end", *rows])})
    dataset = dp.Dataset(dp.convert("video-table", tmp_path, codec="source", on_error="raise"))
    assert len(dataset) == 3 * (len(FORMS) - 1)
    for row, (video, _) in enumerate(dataset):
        start = (9, 23, 27)[row % 3]
        assert torch.equal(video, read_video(names[row // 3])[start : start + 7]), rows[row]


@pytest.mark.parametrize(
    ("name", "table", "expected"),
    [
        ("a.csv", "videos/a.mp4 3\n", 3),
        ("a.csv", "video_id;caption\na;a cat\n", "a cat"),
        (
            "a.jsonl",
            '{"video": "/elsewhere/a.mp4", "text": "a dog", "start": 0, "end": 0.2}',
            "a dog",
        ),
        ("a.csv", "path;start;stop;score\nvideos/a.mp4;0,0;0,2;0,5\n", 0.5),
    ],
)
def test_tables_as_people_write_them(tmp_path, name, table, expected):
    write_video(tmp_path / "videos/a.mp4", numbered(2))
    store = dp.convert("video-table", write(tmp_path, {name: table}))
    assert videos_of(store) == [([0, 1], expected)]
    assert len(epoch(store)) == 1


@pytest.mark.parametrize(
    ("name", "table", "message"),
    [
        ("video-table", "path,start,end\na.mp4,soon,2", "line 2, has 'soon' as its 'start'"),
        ("video-table", "path,start,end\na.mp4,2,1", "line 2, does not end after"),
        ("csv", "path,label\na.mp4,cat", "as 'video-table'"),
    ],
)
def test_a_bad_table_is_refused_with_the_place(tmp_path, name, table, message):
    write_video(tmp_path / "a.mp4", numbered(2))
    with pytest.raises(dp.SourceError, match=message):
        dp.convert(name, write(tmp_path, {"a.csv": table}))


@pytest.mark.parametrize("codec", ["jpeg", "h264"])
def test_folders_of_frames(tmp_path, codec):
    files = frames("cat/one", 12) | frames("dog/two", 3, "img_{:05}.png", "PNG")
    files |= frames("dog/cut", 3) | {"dog/cut/2.jpg": b"", "dog/cover.jpg": encoded()}
    files |= frames("dog/odd", 2) | {"dog/odd/3.jpg": encoded()}
    store, warnings = said(dp.convert, "frame-folder", write(tmp_path, files), codec=codec, fps=6)
    assert (store.classes, store.filenames()) == (["cat", "dog"], ["cat/one", "dog/two"])
    assert videos_of(store) == [(list(range(12)), 0), ([0, 1, 2], 1)]
    assert videos_of(store, clips={"frame_rate": 2, "frames_per_clip": 4})[0][0] == [0, 3, 6, 9]
    cut, odd = (entry.reason for entry in store.skipped)
    assert "dog/cut/2.jpg" in cut and "3.jpg has the height and width" in odd
    assert "dog/cover.jpg" in warnings
    assert (files["cat/one/7.jpg"] in (store.path / "shard-000000.tar").read_bytes()) == (
        codec == "jpeg"
    )


def test_frames_beside_flow_need_a_pattern_and_a_table_may_list_folders(tmp_path):
    write(tmp_path, frames("v", 9, "img_{}.jpg") | frames("v", 2, "flow_x_{}.jpg"))
    with pytest.raises(dp.SourceError, match=r"several series.*flow_x_\*, img_\*"):
        dp.convert("frame-folder", tmp_path)
    store = dp.convert("frame-folder", tmp_path, pattern="img_*", short_side=24)
    assert (videos_of(store), store.input_shape) == ([(list(range(9)), -1)], (3, 24, 32))
    write(tmp_path, {"a.csv": "frame_dir,start,end,label\nv,1,2,cat"})
    store = dp.convert("video-table", tmp_path, pattern="img_*", fps=3)
    assert videos_of(store) == [([3, 4, 5], 0)]


def test_a_flat_folder_beside_its_table_is_sent_to_the_converter_that_reads_it(tmp_path):
    for name in "ab":
        write_video(tmp_path / f"{name}.mp4", numbered(2))
    write(tmp_path, {"labels.csv": "video,label\na.mp4,run\nb.mp4,jump\n"})
    with pytest.raises(dp.SourceError, match=r"as 'video-table' with annotations='labels\.csv'"):
        dp.convert("video-folder", tmp_path)
    store = dp.convert("video-table", tmp_path, annotations="labels.csv")
    assert classes_by_file(store) == {"a.mp4": "run", "b.mp4": "jump"}


def test_times_may_have_a_spreadsheets_exponents(tmp_path):
    write_video(tmp_path / "a.mp4", numbered(20))
    write(tmp_path, {"t.csv": "video,start,end,label\na.mp4,5E-01,0.08E+01,0\n"})
    assert videos_of(dp.convert("video-table", tmp_path)) == [([5, 6, 7], 0)]
