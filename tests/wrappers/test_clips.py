import math

import pytest
import torch
from torchvision.models.video import r3d_18

import dali_pipes as dp
from dali_pipes import transforms as T
from tests.clips import numbered, numbers, write_video
from tests.helpers import epoch, loader, noise, samples_of
from tests.recipes import MIXING, RECIPES

RAW = {"dtype": torch.uint8, "target": "index"}


def clips(store, **options):
    return [(int(row), numbers(clip)) for clip, row in samples_of(store, **RAW, **options)]


def test_evaluation_windows(videos):
    assert clips(videos, frames_per_clip=3, frame_stride=4, step_between_clips=15) == [
        *((0, [start, start + 4, start + 8]) for start in (0, 15, 30)),
        (1, [0, 2, 2]),
        (2, [0, 4, 8]),
    ]
    assert [frames[0] for _, frames in clips(videos, indices=[2, 0])] == [0, 0, 16]
    assert clips(videos, frames_per_clip=1, clips_per_video=3, indices=[0]) == [
        (0, [0]),
        (0, [20]),
        (0, [39]),
    ]
    assert clips(videos, frames_per_clip=2, clips_per_video=1) == [
        (0, [19, 20]),
        (1, [0, 1]),
        (2, [9, 10]),
    ]


def test_training_draws_a_start_for_each_video_and_epoch(videos):
    starts = set()
    with loader(videos, train=True, frames_per_clip=2, frame_stride=16, **RAW) as batches:
        for _ in range(40):
            ((frames, rows),) = batches
            found = dict(zip(rows.tolist(), numbers(frames), strict=True))
            assert (sorted(found), found[1]) == ([0, 1, 2], [0, 2])
            assert found[2][1] - found[2][0] == 16
            starts.add(found[2][0])
    assert starts == {0, 1, 2, 3}


@pytest.mark.parametrize("channels_last", [False, True])
def test_both_axis_orders(videos, channels_last):
    options = {"frames_per_clip": 4, "channels_last": channels_last}
    plain, turned = (
        epoch(videos, output_format=form, **options)[0][0] for form in ("TCHW", "CTHW")
    )
    assert (plain.shape, turned.shape) == ((8, 4, 3, 48, 64), (8, 3, 4, 48, 64))
    assert torch.equal(turned, plain.transpose(1, 2))
    assert turned.is_contiguous(
        memory_format=torch.channels_last_3d if channels_last else torch.contiguous_format
    )


@pytest.fixture(scope="module")
def stills(stores):
    """Videos of two sizes, each of one frame that is stored six times."""
    for number in range(4):
        write_video(
            stores / f"still-files/{number}/v.mp4",
            [noise(32 + 16 * (number % 2), 48, seed=number)],
            rate=1,
        )
    return dp.convert("video-folder", stores / "still-files", stores / "stills", frame_rate=6)


@pytest.mark.parametrize(
    "name", ["none", "train", "affine", "jitter", "choice", "randaugment", "timm", "mix"]
)
def test_all_frames_of_a_clip_get_the_same_parameters(stills, name):
    recipe = (RECIPES | MIXING)[name]
    found = samples_of(stills, train=True, frames_per_clip=3, transforms=recipe, repeats=4)
    assert all(torch.equal(clip, clip[:1].expand_as(clip)) for clip, _ in found)
    assert len({clip.numpy().tobytes() for clip, _ in found}) > 4 or name == "none"


def test_mixup_mixes_whole_clips(videos):
    options = {"frames_per_clip": 2, "clips_per_video": 1}
    ((plain, _),), ((mixed, soft),) = (
        epoch(videos, **options),
        epoch(videos, transforms=T.MixUp(), **options),
    )
    torch.testing.assert_close(mixed, soft[0, 0] * plain + (1 - soft[0, 0]) * plain.roll(1, 0))


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize(
    "frames", [{"frames_per_clip": 4}, {"segments": 3}, {"frames_per_clip": 4, "frame_rate": 3.5}]
)
def test_sharding_and_resume_are_exact(videos, train, frames):
    options = {
        "train": train,
        **frames,
        "clips_per_video": 4,
        "transforms": RECIPES["train"],
    }
    expected = torch.cat([frames for frames, _ in epoch(videos, **options)])
    with loader(videos, 2, rank=0, world_size=2, **options) as before:
        next(iter(before))
    for rank in range(3):
        with loader(videos, 5, rank=rank, world_size=3, **options) as after:
            after.load_state_dict(before.state_dict())
            assert torch.equal(torch.cat([frames for frames, _ in after]), expected[4 + rank :: 3])
    with pytest.raises(dp.DaliPipesError, match="clips is"):
        loader(videos, train=train).load_state_dict(before.state_dict())


def test_options_that_do_not_apply(videos, tiny):
    for make, message in [
        (lambda: loader(tiny, frames_per_clip=2), "is for videos"),
        (lambda: loader(videos, clips_per_video=2, step_between_clips=2), "drop one"),
        (lambda: loader(videos, frame_stride=0), "frame_stride is 0"),
        (lambda: loader(videos, segments=2, frames_per_clip=2), "drop one"),
        (lambda: loader(videos, frame_rate=0), "frame_rate is 0"),
        (lambda: loader(videos, video_decoder="gpu"), "video_decoder is 'gpu'"),
        (lambda: dp.Dataset(videos, load_bytes=True), "holds videos"),
        (lambda: dp.Dataset(videos, clips={"segment": 2}), "segments"),
        (lambda: dp.Dataset(tiny, clips={"segments": 2}), "is for videos"),
    ]:
        with pytest.raises(dp.DaliPipesError, match=message):
            make()


def test_a_training_step_of_r3d_18(videos):
    model = r3d_18(num_classes=3)
    options = {
        "frames_per_clip": 4,
        "output_format": "CTHW",
        "transforms": [T.RandomResizedCrop(32)],
    }
    ((frames, labels),) = epoch(videos, train=True, **options)
    before = model.fc.weight.clone()
    torch.nn.functional.cross_entropy(model(frames), labels).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert model.fc.weight.isfinite().all()
    assert not torch.equal(model.fc.weight, before)


def test_segments_in_evaluation_take_the_middle_of_each_part(videos):
    assert clips(videos, segments=4) == [
        (0, [5, 15, 25, 35]),
        (1, [0, 1, 1, 2]),
        (2, [2, 7, 12, 17]),
    ]
    assert clips(videos, segments=2, clips_per_video=2, indices=[0]) == [
        (0, [5, 25]),
        (0, [15, 35]),
    ]


def test_segments_in_training_take_any_frame_of_each_part(videos):
    found = [own for _, own in clips(videos, train=True, segments=4, indices=[2], repeats=60)]
    assert [set(part) for part in zip(*found, strict=True)] == [
        set(range(start, start + 5)) for start in (0, 5, 10, 15)
    ]
    assert len({(own[0], own[1] - 5) for own in found}) > 15


@pytest.mark.parametrize("rate", [4, 12.5])
def test_a_frame_rate_takes_the_frame_on_show(tmp_path, rate):
    ticks = [0, 1, 5, 6, 7, 12, 13, 20]
    write_video(tmp_path / "v.mkv", numbered(8), ticks=ticks)
    store = dp.convert("video-folder", tmp_path, codec="source")
    found = [frame for _, (frame,) in clips(store, frame_rate=rate, frames_per_clip=1)]
    times = [step / rate for step in range(math.ceil(2.1 * rate))]
    assert found == [sum(tick / 10 <= time for tick in ticks) - 1 for time in times]


@pytest.mark.parametrize("size", [(20, 40), (40, 20)])
def test_three_crops_of_each_clip(videos, size):
    options = {"frames_per_clip": 2, "clips_per_video": 2}
    first = [T.Pad((3, 2, 0, 0)), T.Resize(size)]
    ((whole, _),) = epoch(videos, transforms=first, **options)
    ((views, _),) = epoch(videos, transforms=[*first, T.ThreeCrop(16)], **options)
    corners = [(2, at) if size[0] < size[1] else (at, 2) for at in (0, 12, 24)]
    for view, (top, left) in zip(views, corners, strict=True):
        torch.testing.assert_close(view, whole[..., top : top + 16, left : left + 16])


def test_a_dataset_gives_whole_videos_or_the_loaders_clips(videos):
    assert [(numbers(video), label) for video, label in dp.Dataset(videos)] == [
        (list(range(count)), label) for label, count in enumerate((40, 3, 20))
    ]
    assert dp.Dataset(videos, mode="L", backend="numpy")[1][0].shape == (3, 48, 64, 1)
    options = {"frames_per_clip": 3, "frame_rate": 4}
    dataset = dp.Dataset(videos, target="index", clips=options)
    assert [(row, numbers(clip)) for clip, row in dataset] == clips(videos, **options)
    assert dataset.filenames() == [videos.filename(row) for _, row in dataset]
    assert dataset.filename(-1) == "2/v.mp4"
