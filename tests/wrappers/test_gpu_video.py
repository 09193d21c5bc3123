"""What guards NVDEC, tried with DALI's software decoder and with PyAV."""

import numpy as np
import pytest
import torch

import dali_pipes as dp
from dali_pipes.graph import video
from dali_pipes.store.videos import coded_clip
from dali_pipes.wrappers.runtime.nvdec import check_frames
from dali_pipes.wrappers.runtime.video import _ivf_file, _Vp9Decoder
from tests import clips
from tests.helpers import loader, noise, said


def shifted_clips(source, row):
    """A clip, and its frames as a decoder gives them that is one early, right, and one late."""
    frames = np.array([5, 7, 9])
    decoded = []
    for shift in (-1, 0, 1):
        pixels = torch.tensor(np.stack(coded_clip(source, row, frames + shift).decode()))
        generator = torch.Generator().manual_seed(0)
        grain = 1.5 * torch.randn(pixels.shape, generator=generator)
        decoded.append(list((pixels + grain).round().clamp(0, 255).byte()))
    return coded_clip(source, row, frames), decoded


def assert_only_the_right_frames_pass(store):
    for row in range(len(store)):
        clip, (early, right, late) = shifted_clips(store.source, row)
        check_frames(clip, right)
        for wrong in (early, late):
            with pytest.raises(RuntimeError, match=r"came in place of frame|differs from PyAV's"):
                check_frames(clip, wrong)


def test_a_slow_scene_that_is_off_by_one_frame_is_noticed(tmp_path):
    scene = noise(48, 64) // 2
    clips.write_video(tmp_path / "a/v.mp4", np.stack([scene + 2 * step for step in range(16)]))
    assert_only_the_right_frames_pass(dp.convert("video-folder", tmp_path, codec="source"))


@pytest.mark.parametrize("name", ["ucf101", "hmdb51", "kinetics"])
def test_real_clips_that_are_off_by_one_frame_are_noticed(data, tmp_path, name):
    files = [path for path in (data / name).rglob("*") if path.suffix in (".avi", ".mp4")]
    (tmp_path / "a").mkdir()
    for path in files:
        (tmp_path / "a" / path.name).symlink_to(path)
    store = dp.convert("video-folder", tmp_path, codec="source", audio=False)
    assert_only_the_right_frames_pass(store)


def test_a_scene_that_does_not_move_passes(tmp_path):
    clips.write_video(tmp_path / "a/v.mp4", np.stack([noise(48, 64)] * 16))
    clip, (_, right, _) = shifted_clips(
        dp.convert("video-folder", tmp_path, codec="source").source, 0
    )
    assert check_frames(clip, right) is None


@pytest.fixture
def vp9(tmp_path):
    for number in range(3):
        clips.write_video(tmp_path / f"a/{number}.mp4", clips.numbered(8, 128, 160))
    store = dp.convert("video-folder", tmp_path, codec="vp9")
    return store, [coded_clip(store.source, row, np.array([row, 6])) for row in range(3)]


def test_nvdec_gets_only_as_many_excerpts_at_once_as_a_gigabyte_buffers(vp9):
    sizes = {"gpu": 48, "cpu": 512}
    for device, size in sizes.items():
        assert (
            video.VideoPipeline(device, 512, 1, None, (720, 1280)).pipeline.max_batch_size == size
        )
    _, coded = vp9
    decoded = video.VideoPipeline("cpu", 2, 1, None, (128, 160)).decode(list(map(_ivf_file, coded)))
    found = torch.stack([torch.from_dlpack(clip) for clip in decoded]).movedim(4, 2)
    assert clips.numbers(found) == [[0, 6], [1, 6], [2, 6]]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without NVDEC")
def test_without_nvdec_vp9_is_decoded_on_the_cpu_and_no_file_is_blamed(vp9):
    store, coded = vp9
    made = loader(store)
    decoder = _Vp9Decoder(made.frozen_config, "gpu")
    frames, warning = said(decoder.start(coded))
    assert "from NVDEC to decoding VP9 on the CPU" in warning
    assert clips.numbers(torch.stack(frames).movedim(3, 1)[None]) == [[0, 6, 1, 6, 2, 6]]
    assert said(decoder.start(coded))[1] == ""
    decoder.close()
