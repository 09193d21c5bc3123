import logging
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from torch.utils.data import Subset
from torchvision import datasets

import dali_pipes as dp
from dali_pipes.converters.writing import video_reading
from tests.clips import encode_video, numbered, numbers, read_video, write_video
from tests.helpers import encoded, epoch, noise, samples_of, write

pytestmark = pytest.mark.filterwarnings("ignore::dali_pipes.DaliPipesWarning")
CODECS = ["jpeg", "vp9", "h264", "source"]


def whole(store, count):
    return numbers(epoch(store, frames_per_clip=count, dtype=torch.uint8)[0][0][0])


def frame_counts(store):
    return store.source.read_lengths("video.place").tolist()


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize(
    ("name", "split"), [("ucf101", "val"), ("hmdb51", "train"), ("kinetics", "val")]
)
def test_real_frames_are_those_that_pyav_gives(data, name, split, codec):
    store = dp.convert(name, data / name, split=split, codec=codec)
    videos = list(map(read_video, store.filenames(absolute=True), store.sizes.tolist()))
    assert frame_counts(store) == list(map(len, videos))
    options = {"frames_per_clip": 5, "frame_stride": 3, "step_between_clips": 37}
    clips = iter(samples_of(store, target="index", dtype=torch.uint8, **options))
    for row, video in enumerate(videos):
        for start in range(0, len(video) - 12, 37):
            clip, index = next(clips)
            assert index == row
            apart = (clip.float() - video[start : start + 13 : 3]).abs().mean((1, 2, 3)).max()
            assert apart <= (0 if codec == "source" else 4)
    assert next(clips, None) is None


@pytest.mark.parametrize("fold", [1, 2, 3])
@pytest.mark.parametrize("split", ["train", "test"])
def test_folds_match_the_lists_and_absent_videos_are_reported(data, tmp_path, fold, split):
    lines = (data / f"ucf101/ucfTrainTestlist/{split}list0{fold}.txt").read_text().splitlines()
    ucf = [line.split()[0] for line in lines]
    hmdb = [
        f"{path.name.partition('_test_')[0]}/{line.split()[0]}"
        for path in (data / "hmdb51/testTrainMulti_7030_splits").glob(f"*{fold}.txt")
        for line in path.read_text().splitlines()
        if line.split()[1] == {"train": "1", "test": "2"}[split]
    ]
    for name, folder, listed in [("ucf101", "UCF-101", ucf), ("hmdb51", "videos", hmdb)]:
        present = sorted(video for video in listed if (data / name / folder / video).exists())
        options = {"split": split, "fold": fold, "frame_rate": 1, "short_side": 16, "audio": False}
        if not present:
            with pytest.raises(dp.DaliPipesError, match=f"none of the {len(listed):,} listed"):
                dp.convert(name, data / name, **options)
            continue
        store = dp.convert(name, data / name, **options)
        assert store.filenames() == present
        assert [store.classes[label] for label in store.labels] == [
            v.split("/")[0] for v in present
        ]
        assert {entry.filename for entry in store.skipped} == set(listed) - set(present)
        with pytest.raises(dp.DaliPipesError, match="listed, but the file is not there"):
            dp.convert(name, data / name, out=tmp_path / name, on_error="raise", **options)


def test_torchvisions_objects(tmp_path):
    paths = [str(write_video(tmp_path / f"train/{kind}/v.avi", numbered(8))) for kind in "ab"]
    write(
        tmp_path, {"lists/trainlist01.txt": "b/v.avi 2\n", "lists/b_test_split1.txt": "v.avi 1\n"}
    )
    known = {"video_paths": paths, "video_pts": [torch.arange(8)] * 2, "video_fps": [10, 10]}
    options = {"frames_per_clip": 2, "frame_rate": 5, "_precomputed_metadata": known}
    for dataset, labels in [
        (datasets.UCF101(tmp_path / "train", tmp_path / "lists", **options), [1]),
        (datasets.HMDB51(tmp_path / "train", tmp_path / "lists", **options), [0, 1]),
        (datasets.Kinetics(tmp_path, **options), [0, 1]),
    ]:
        store = dp.convert(dataset, quality=95)
        assert (store.classes, store.labels.tolist(), whole(store, 4)) == (
            ["a", "b"],
            labels,
            [0, 2, 4, 6],
        )
    with pytest.raises(dp.DaliPipesError, match="whole videos"):
        dp.convert(Subset(dataset, [0]))


def test_flat_kinetics_with_its_tables(tmp_path):
    write_video(tmp_path / "val/x_000003_000013.mp4", numbered(2))
    header = "label,youtube_id,time_start,time_end,split\n"
    write(
        tmp_path,
        {"annotations/val.csv": f'{header}"riding (a) bike",x,3,13,val\nabseiling,y,0,10,val'},
    )
    store = dp.convert("kinetics", tmp_path, split="val", num_classes=600)
    assert (store.classes, store.labels.tolist()) == (["abseiling", "riding_a_bike"], [1])
    assert [entry.filename for entry in store.skipped] == ["y_000000_000010.mp4"]


@pytest.mark.parametrize("codec", ["jpeg", "source"])
def test_broken_files_are_skipped_and_listed(tmp_path, codec):
    frames = [noise(48, 64, seed=seed) for seed in range(30)]
    files = {
        "empty.mp4": b"",
        "page.mp4": b"<html>",
        "photo.avi": encoded(),
        "list.mp4": b"#EXTM3U\n",
    }
    for name in ("a.avi", "a.mkv", "a.mp4", "front.mp4"):
        options = {"movflags": "faststart"} if name == "front.mp4" else {}
        content = write_video(tmp_path / "in/good" / name, frames, options=options).read_bytes()
        files[name] = content[: len(content) * 2 // 3]
    write(tmp_path / "in/bad", files)
    store = dp.convert("video-folder", tmp_path / "in", tmp_path / "out", codec=codec)
    assert frame_counts(store) == [30] * 4
    reasons = {entry.filename.removeprefix("bad/"): entry.reason for entry in store.skipped}
    assert reasons.keys() == files.keys()
    assert all("cut short" in reasons[name] for name in ("a.avi", "a.mkv", "front.mp4"))
    assert "HTML" in reasons["page.mp4"]


def test_a_variable_frame_rate_keeps_every_frame_or_is_made_constant(tmp_path):
    write_video(tmp_path / "a/v.mkv", numbered(4), ticks=[0, 1, 5, 6])
    assert whole(dp.convert("video-folder", tmp_path), 5) == [0, 1, 2, 3, 3]
    assert whole(dp.convert("video-folder", tmp_path, frame_rate=10), 7) == [0, 1, 1, 1, 1, 2, 3]


@pytest.mark.parametrize("codec", CODECS)
def test_rotation_and_size_are_settled(tmp_path, codec):
    frame = np.zeros((96, 128, 3), np.uint8)
    frame[:, :64] = 255
    write_video(tmp_path / "a/v.mp4", [frame] * 2, rotation=90)
    short_side, shape = (None, (3, 128, 96)) if codec == "source" else (48, (3, 64, 48))
    store = dp.convert("video-folder", tmp_path, short_side=short_side, codec=codec)
    assert store.input_shape == shape
    first = epoch(store, transforms=[dp.transforms.Resize(48)])[0][0][0, 0]
    assert first[:, :30].max() < 0.1 < 0.9 < first[:, 34:].min()  # the left side is now below


@pytest.mark.parametrize(("suffix", "delay"), [(".mp4", 0), (".avi", 0), (".mkv", 0.5)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"codec": "vp9", "frame_rate": 20, "sample_rate": 16000},
        {"codec": "source"},
        {"codec": "source", "sample_rate": 16000},
        {"codec": "h264", "frame_rate": 20},
    ],
    ids=str,
)
def test_a_flash_and_a_beep_stay_together(tmp_path, suffix, delay, options):
    frames, times = numbered(1) * 30, np.arange(delay * 8000, 24000) / 8000
    frames[17] = frames[0] + 230
    beep = 0.8 * np.sin(2 * np.pi * 440 * times) * ((times >= 1.7) & (times < 1.8))
    write_video(tmp_path / f"a/v{suffix}", frames, sound=beep, delay=delay)
    write_video(tmp_path / "silent/v.mp4", frames)
    store = dp.convert("video-folder", tmp_path, **options)
    fps, rate = options.get("frame_rate", 10), options.get("sample_rate", 8000)
    clips = samples_of(
        store, target=("audio", "label", "sample_rate"), frames_per_clip=fps, step_between_clips=3
    )
    flashes = 0
    for clip, (audio, label, own_rate) in clips:
        assert (audio.shape, own_rate) == (((1, 0), 0) if label else ((1, rate), rate))
        bright = (clip.mean((1, 2, 3)) > 0.5).nonzero()
        if len(bright) and not label:
            flashes += 1
            assert abs((audio[0].abs() > 0.3).nonzero()[0] / rate - bright[0] / fps) < 0.2 / fps
        elif not label:
            assert (audio.abs() > 0.3).float().mean() < 0.002
    assert flashes >= 3


@pytest.mark.parametrize("options", [{"short_side": 16}, {"codec": "source"}], ids=str)
def test_real_sound_is_pyavs(data, options):
    store = dp.convert("ucf101", data / "ucf101", split="test", **options)
    with av.open(store.filename(0, absolute=True)) as container:
        sound = np.hstack([frame.to_ndarray() for frame in container.decode(audio=0)])
    _, audio = samples_of(store, target="audio", frames_per_clip=25)[2]
    start = 2 * 44100 + 1764  # the first frame is stamped a 25th of a second in
    np.testing.assert_allclose(audio, sound[:, start : start + 44100].clip(-1, 1), atol=1e-4)


def test_the_expected_size_is_told_early(tmp_path, caplog):
    for number in range(4):
        write_video(tmp_path / f"a/{number}.mp4", numbered(5))
    with caplog.at_level(logging.INFO, "dali_pipes"):
        store = dp.convert("video-folder", tmp_path)
    told = float(caplog.text.partition("about ")[2].partition(" kB")[0]) * 1000
    assert told == pytest.approx((store.path / "shard-000000.tar").stat().st_size, 0.15)


def test_without_pyav_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(dp.DaliPipesError, match="extra 'video'"):
        dp.convert("video-folder", tmp_path)


def test_tags_that_are_not_utf8_do_no_harm(tmp_path):
    path = write_video(tmp_path / "a/v.avi", numbered(4))
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"L\xe4vf"))
    assert b"L\xe4vf" in path.read_bytes()
    assert len(dp.convert("video-folder", tmp_path, on_error="raise")) == 1


def test_a_call_that_does_not_fit_pyav_is_not_blamed_on_the_file(tmp_path, monkeypatch):
    write_video(tmp_path / "a/v.mp4", numbered(4))
    monkeypatch.setattr(video_reading, "ANY_METADATA", {"no_such_argument": 1})
    with pytest.raises(TypeError, match="no_such_argument"):
        dp.convert("video-folder", tmp_path)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("codec", ["jpeg", "source"])
def test_a_display_matrix_that_mirrors(tmp_path, degrees, codec):
    pixels = np.zeros((48, 64, 3), np.uint8)
    pixels[:16, :32] = 255
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", 10, width=64, height=48)
        stream.set_display_rotation(degrees, hflip=True)  # the flip comes after the turn
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(pixels)), *stream.encode()])
    ((clips, _),) = epoch(dp.convert("video-folder", tmp_path, codec=codec), frames_per_clip=1)
    assert np.array_equal(
        clips[0, 0, 0] > 0.5, np.rot90(pixels[..., 0], degrees // 90)[:, ::-1] > 0
    )


@pytest.mark.parametrize("codec", ["jpeg", "source"])
def test_a_bad_audio_packet_costs_no_video(tmp_path, codec):
    path = write_video(tmp_path / "a.mp4", numbered(10), sound=np.sin(np.arange(8000) / 5) / 2)
    with av.open(path) as container:
        packet = list(container.demux(audio=0))[3]
    data = bytearray(path.read_bytes())
    data[packet.pos : packet.pos + packet.size] = b"\x55" * packet.size
    path.write_bytes(data)
    with av.open(path) as container, pytest.raises(av.FFmpegError):
        list(container.decode(audio=0))
    with pytest.warns(dp.DaliPipesWarning, match=r"sound that cannot be decoded.*a\.mp4"):
        store = dp.convert("video-folder", tmp_path, on_error="raise", codec=codec)
    ((_, (sound,)),) = epoch(store, frames_per_clip=10, target="audio")
    assert sound.shape == (1, 8000) and sound[0, -2000:].std() > 0.3


def test_a_store_of_a_layout_that_is_now_refused_is_still_reused(tmp_path, monkeypatch):
    for name in ("train/cat/v.mp4", "val/train/v.mp4", "val/test/v.mp4"):
        write_video(tmp_path / name, numbered(2))
    with monkeypatch.context() as earlier:
        earlier.setattr("dali_pipes.converters.discovery.class_folders.objection", lambda *_: None)
        store = dp.convert("video-folder", tmp_path, split="val")
    with pytest.warns(dp.DaliPipesWarning, match="is reused, but its labels are in doubt"):
        assert dp.convert("video-folder", tmp_path, split="val").path == store.path


@pytest.mark.parametrize("codec", CODECS)
def test_pixels_that_are_not_square_are_stretched(tmp_path, codec):
    frame = np.zeros((48, 64, 3), np.uint8)
    frame[:, :16] = 255
    encode_video(tmp_path / "v.mp4", [frame], sample_aspect_ratio=Fraction(3, 2))
    ((clips, _),) = epoch(dp.convert("video-folder", tmp_path, codec=codec), frames_per_clip=1)
    assert (clips[0, 0, 0, 20] > 0.5).tolist() == [True] * 24 + [False] * 72


@pytest.mark.parametrize("codec", ["jpeg", "source"])
def test_hdr_gets_a_warning(tmp_path, codec):
    encode_video(tmp_path / "plain.mp4", numbered(2))
    encode_video(tmp_path / "pq.mp4", numbered(2), color_trc=16, color_primaries=9, colorspace=9)
    with pytest.warns(dp.DaliPipesWarning, match=r"are HDR.*\(1, such as pq\.mp4\)"):
        assert len(dp.convert("video-folder", tmp_path, codec=codec)) == 2
