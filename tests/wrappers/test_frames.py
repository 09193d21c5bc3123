"""Frame numbers, and arrays with a row for each frame."""

import json

import pytest
import torch

import dali_pipes as dp
from tests import clips
from tests.helpers import epoch, loader, said, write


@pytest.mark.parametrize("options", [{"train": True, "frame_stride": 3}, {"frame_rate": 4}])
def test_frame_indices_are_the_numbers_in_the_frames(videos, options):
    options = {**options, "frames_per_clip": 4, "dtype": torch.uint8}
    for frames, indices in epoch(videos, target="frame_indices", **options):
        assert (indices.dtype, indices.tolist()) == (torch.int64, clips.numbers(frames))


def test_evaluation_can_cover_the_last_frames(videos):
    def starts(**options):
        batches = epoch(videos, target="frame_indices", frames_per_clip=16, **options)
        return [clip[0] for _, indices in batches for clip in indices.tolist()]

    assert starts() == [0, 16, 0, 0]
    assert starts(clips_per_video="all") == [0, 16, 24, 0, 0, 4]
    assert starts(clips_per_video="all", step_between_clips=12) == [0, 12, 24, 0, 0, 4]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_an_array_is_cut_to_the_clip(tmp_path, suffix):
    rows = []
    for name, frames, length in [("a", 9, 9), ("b", 3, 3), ("c", 5, 4)]:
        clips.write_video(tmp_path / f"{name}.mp4", clips.numbered(frames))
        rows.append({"file": f"{name}.mp4", "action": [[i, i / 2] for i in range(length)]})
    as_csv = ["file,action", *(f'{row["file"]},"{row["action"]}"' for row in rows)]
    write(
        tmp_path, {f"t.{suffix}": "\n".join(as_csv if suffix == "csv" else map(json.dumps, rows))}
    )
    store, _ = said(
        dp.convert, "video-table", tmp_path / f"t.{suffix}", fields={"action": "frames"}
    )
    assert "4 rows, but 5 frames" in store.skipped[0].reason
    options = {"frames_per_clip": 4, "train": True, "dtype": torch.uint8, "target": "action"}
    for view in (store, dp.concat([store, store]).save(tmp_path / "saved")):
        ((frames, actions),) = epoch(view, **options)
        assert actions.tolist() == [[[i, i / 2] for i in clip] for clip in clips.numbers(frames)]


def test_images_have_no_frames(tiny):
    with pytest.raises(dp.OptionError, match="no target 'frame_indices'"):
        loader(tiny, target="frame_indices")
