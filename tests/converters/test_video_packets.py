"""`codec="source"`: PyAV's reading of the source file is the oracle, to the bit."""

import io
import shutil
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import pytest
import torch

import dali_pipes as dp
from dali_pipes.store.videos import clip_places, coded_clip
from dali_pipes.video import nvdec
from dali_pipes.wrappers.runtime.nvdec import Nvdec
from tests.clips import FORMS, encode_video, moving, numbered, read_video, write_video
from tests.helpers import epoch, loader, samples_of

pytestmark = pytest.mark.filterwarnings("ignore::dali_pipes.DaliPipesWarning")


def row_and_frames(forms, name):
    row = forms.filenames(basename=True).index(name)
    return row, read_video(forms.filename(row, absolute=True)).permute(0, 2, 3, 1).numpy()


def picks(count):
    """Each frame by itself, and random sets of frames."""
    random = np.random.default_rng(0)
    yield from np.arange(count)[:, None]
    yield from (np.sort(random.integers(0, count, random.integers(2, 9))) for _ in range(20))


@pytest.mark.parametrize("name", FORMS)
def test_any_frames_are_pyavs(forms, name):
    row, expected = row_and_frames(forms, name)
    assert len(expected) == forms.source.read_lengths("video.place")[row]
    assert len(expected) == (35 if name == "edit-list.mp4" else 40)
    for frames in picks(len(expected)):
        assert np.array_equal(coded_clip(forms.source, row, frames).decode(), expected[frames])


def test_a_loader_gives_them_from_a_mix_of_codecs(forms):
    both = dp.concat([forms.select([3, 1]), forms])
    for clip, row in samples_of(both, segments=5, target="index", dtype=torch.uint8):
        video = read_video(both.filename(row, absolute=True))
        assert torch.equal(clip, video[len(video) // 10 :: len(video) // 5])


@pytest.mark.parametrize(
    "name", ["b-frames.mp4", "open-gop.mp4", "hevc.mp4", "vp9.webm", "av1.mp4"]
)
def test_a_clip_reads_only_the_packets_that_it_needs(forms, name):
    row, _ = row_and_frames(forms, name)
    whole, part, ends = (
        clip_places(forms.source, row, np.array(frames))[:, 2]
        for frames in (range(40), [25, 26], [1, 37])
    )
    assert (len(whole), len(part), len(ends)) == (1, 1, 2)
    assert part[0] < whole[0] / 2


def test_real_stores_have_their_sources_size_and_frames(data):
    for name, split in [("ucf101", "val"), ("hmdb51", "train"), ("kinetics", "val")]:
        store = dp.convert(name, data / name, split=split, codec="source")
        source = sum((data / path).stat().st_size for path in store.filenames(absolute=True))
        files = store.manifest.files.values()
        assert sum(file.size for file in files) <= 1.1 * source
        for row, path in enumerate(store.filenames(absolute=True)):  # some have packed B-frames
            video = read_video(path, store.sizes[row].tolist()).permute(0, 2, 3, 1).numpy()
            for frames in list(picks(len(video)))[::7]:
                assert np.array_equal(coded_clip(store.source, row, frames).decode(), video[frames])


@pytest.mark.parametrize(
    ("codec", "suffix", "rate"),
    [
        ("aac", "mp4", 44100),
        ("mp3", "avi", 44100),
        ("libopus", "mp4", 48000),
        ("flac", "mkv", 8000),
    ],
)
def test_compressed_sound_is_that_of_a_pcm_store(tmp_path, codec, suffix, rate):
    times = np.arange(3 * rate) / rate
    tones = np.stack([np.sin(2 * np.pi * times * (200 + 80 * times)), np.sin(700 * times)]) / 3
    with av.open(tmp_path / f"v.{suffix}", "w") as container:
        video = container.add_stream("mpeg4", 10, width=64, height=48)
        audio = container.add_stream(codec, rate, {"aac_pns": "0"} if codec == "aac" else {})
        frame = av.AudioFrame.from_ndarray(tones.astype(np.float32), "fltp")
        frame.rate, frame.pts, frame.time_base = rate, 0, Fraction(1, rate)
        container.mux([*audio.encode(frame), *audio.encode()])
        for pixels in [*map(av.VideoFrame.from_ndarray, numbered(30)), None]:
            container.mux(video.encode(pixels))
    kept, pcm = (dp.convert("video-folder", tmp_path, codec=own) for own in ("source", "jpeg"))
    ours, theirs = (
        torch.cat([sound for _, sound in samples_of(store, target="audio", frames_per_clip=3)], 1)
        for store in (kept, pcm)
    )
    assert ours.std() > 0.2
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0.01)
    assert torch.allclose(dp.Dataset(kept, target="audio")[0][1], ours, atol=0.01)
    assert (
        kept.source.read_column("audio.place")[0, 2] < pcm.source.read_column("audio.place")[0, 2]
    )


def test_options_that_would_need_encoding_are_refused(tmp_path):
    write_video(tmp_path / "v.mp4", numbered(2))
    for option, advice in [("short_side", "h264"), ("quality", "h264"), ("frame_rate", "Loader")]:
        with pytest.raises(dp.OptionError, match=advice):
            dp.convert("video-folder", tmp_path, codec="source", **{option: 20})


def test_a_damaged_store_names_the_video(forms, tmp_path):
    shard = shutil.copytree(forms.path, tmp_path / "copy") / "shard-000000.tar"
    ((_, offset, length),) = clip_places(forms.source, 1, np.arange(40))
    with shard.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(length))
    with loader(tmp_path / "copy", 1, segments=2) as batches:
        next(delivered := iter(batches))
        with pytest.raises(dp.StoreError, match=f"{forms.filename(1)} in .* cannot be decoded"):
            next(delivered)


FOR_NVDEC = {
    *("b-frames.mp4", "open-gop.mp4", "open-gop.ts", "h264.avi", "intra-refresh.mkv"),
    *("variable.mkv", "hevc.mp4", "mpeg4.avi", "vp8.webm", "vp9.webm", "av1.mp4"),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_files_that_nvdec_gets_hold_the_wanted_frames(forms, name):
    (row, expected), taken = row_and_frames(forms, name), []
    for frames in list(picks(len(expected)))[::2]:
        clip = coded_clip(forms.source, row, frames)
        for run in clip.runs:
            taken.append(excerpt := nvdec.excerpt(clip.track, run))
            if excerpt:
                with av.open(io.BytesIO(excerpt.file)) as container:
                    found = {f.pts: f.to_ndarray(format="rgb24") for f in container.decode(video=0)}
                assert list(found) == list(range(0, 40 * len(found), 40))
                assert np.array_equal(
                    [found[40 * at] for at in excerpt.frames], expected[run.frames]
                )
    assert all(taken) == (name in FOR_NVDEC)


def test_dali_decodes_those_files_and_pyav_takes_over_what_it_cannot(forms, tmp_path):
    """On the CPU, DALI has VP8 and VP9 but no H.264, as an older GPU has no AV1."""
    with av.open(tmp_path / "turned.mp4", "w") as container:
        stream = container.add_stream("libvpx-vp9", 10, width=160, height=144)
        stream.set_display_rotation(90, hflip=True)
        for pixels in [*map(av.VideoFrame.from_ndarray, moving(40, 144, 160)), None]:
            container.mux(stream.encode(pixels))
    encode_video(
        tmp_path / "wide.mp4", moving(40, 144, 160), "libvpx-vp9", sample_aspect_ratio=Fraction(2)
    )
    source = dp.concat([forms, dp.convert("video-folder", tmp_path, codec="source")]).source
    clips = [coded_clip(source, row, np.array([3, 3, 14, 30])) for row in range(len(source))]
    decoder, on_threads = Nvdec(torch.device("cpu"), 80, 1, source.images.largest), []
    with (
        ThreadPoolExecutor(1) as pool,
        pytest.warns(dp.DaliPipesWarning, match="PyAV decodes h264"),
    ):
        found = decoder.start(clips, lambda c: on_threads.append(c) or pool.submit(c.decode))()
    decoder.close()
    assert {codec for codec, works in decoder.works.items() if works} == {"vp8", "vp9"}
    assert len(on_threads) == len(clips) - 4
    for ours, theirs in zip(found, (f for clip in clips for f in clip.decode()), strict=True):
        assert ours.is_contiguous()
        assert np.abs(ours.numpy().astype(int) - theirs).mean() < 4


@pytest.mark.parametrize(("choice", "operators"), [("auto", 1), ("cpu", 0)])
def test_the_user_can_keep_decoding_off_the_gpu(forms, choice, operators):
    made = loader(forms, video_decoder=choice, transforms=[dp.transforms.Resize((32, 32))])
    graph = dp.explain(made, "cuda").operators
    assert [op["device"] for op in graph if "Video" in op["name"]] == ["mixed"] * operators
    assert [op["device"] for op in graph if op["name"] == "Resize"] == ["gpu"]
    assert len(epoch(forms, video_decoder=choice, segments=1)) == 3
