"""Selections, splits, replaced columns and concatenations."""

import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.store import splitting
from tests import native
from tests.helpers import (
    encoded,
    epoch,
    idx_of,
    images_of,
    loader,
    noise,
    rows_of,
    samples_of,
    targets_of,
    write,
)


def same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def names_of(store):
    return [store.classes[label] for label in store.labels]


@pytest.mark.parametrize("name", ["tiny", "jpegs", "scenes"])
def test_a_view_gives_its_rows_under_its_own_numbers(request, name):
    store = request.getfixturevalue(name)
    view = dp.concat([store.select([5, 1]), store.select(np.arange(len(store)) == 3), store])
    view, rows = pickle.loads(pickle.dumps(view.select([2, 0, 7, 1]))), [3, 5, 4, 1]
    target = (*store.source.default_target, "original_size")
    options = {"target": target, "target_keys": "all" if name == "scenes" else None}
    whole = samples_of(store, **options)
    same(samples_of(view, **options), [whole[row] for row in rows])
    assert rows_of(epoch(view, target="index")) == [0, 1, 2, 3]
    assert view.filenames(absolute=True) == [store.filename(i, absolute=True) for i in rows]
    assert (
        view.column("filename").tolist() == targets_of(view, target="filename") == view.filenames()
    )
    assert view.sizes.tolist() == [list(whole[row][0].shape[1:]) for row in rows]
    assert np.array_equal(dp.Dataset(view)[0][0], dp.Dataset(store)[3][0])
    assert view.verify() is None


def test_views_of_videos(videos):
    view = dp.concat([videos.select([2]), videos.select([1, 0])])
    options = {"frames_per_clip": 3, "clips_per_video": 2, "target": ("label", "audio", "geometry")}
    same(samples_of(view, **options), samples_of(videos, indices=[2, 1, 0], **options))
    mix = dp.concat([videos.select([0]), videos.select([1, 2])], weights=[1, 0])
    assert targets_of(mix, train=True, clips_per_video=2) == [0] * 6


@given(
    st.lists(st.integers(-1, 4), min_size=6, max_size=80), st.floats(0.01, 0.99), st.integers(0, 9)
)
def test_each_class_gets_its_share_to_within_one(labels, fraction, seed):
    labels = np.array(labels)
    units = splitting.units(len(labels), labels, None, seed=seed)
    part, folds = splitting.part(units, fraction), splitting.folds(units, 3)
    assert part.sum() == np.clip(round(fraction * len(labels)), 1, len(labels) - 1)
    assert np.ptp(np.bincount(folds)) <= 1
    for own in (labels == label for label in set(labels)):
        assert abs(part[own].sum() - own.sum() * part.mean()) <= 1
        assert np.ptp(np.bincount(folds[own], minlength=3)) <= 1


def test_groups_stay_together_and_a_rare_class_is_shared_out():
    random = np.random.default_rng(0)
    groups = np.repeat(np.arange(300), random.integers(1, 30, 300))
    labels = np.isin(np.arange(len(groups)), np.searchsorted(groups, np.arange(0, 300, 30)))
    folds = splitting.folds(splitting.units(len(groups), labels, groups, seed=1), 5)
    assert len(set(zip(groups, folds, strict=True))) == 300
    assert np.bincount(folds[labels]).tolist() == [2] * 5
    assert np.bincount(folds) == pytest.approx(len(groups) / 5, rel=0.1)


def test_splits_and_folds_of_a_store(tiny):
    store = tiny.with_columns(patient=[f"p{row // 2}" for row in range(40)])
    rest, part = store.split(0.2, stratify="label")
    assert (rest.class_counts().tolist(), part.class_counts().tolist()) == ([8] * 4, [2] * 4)
    assert sorted(rest.filenames() + part.filenames()) == sorted(store.filenames())
    assert part.filenames() == store.split(0.2, "label")[1].filenames()
    assert part.filenames() != store.split(0.2, "label", seed=1)[1].filenames()
    pairs = store.folds(4, groups="patient")
    assert sorted(n for _, part in pairs for n in part.filenames()) == sorted(store.filenames())
    assert not any(set(a.column("patient")) & set(b.column("patient")) for a, b in pairs)


def test_columns_are_replaced_added_and_left_out(tiny, tmp_path):
    labels, soft = tiny.labels.copy(), np.random.default_rng(0).random((40, 4))
    labels[3] = 0
    np.save(tmp_path / "logits.npy", soft.reshape(40, 2, 2).astype(np.float16))
    logits, notes = np.load(tmp_path / "logits.npy", "r"), [f"é {row}" for row in range(40)]
    view = tiny.with_columns(label=labels, logits=logits, **{"my note": notes}, gone=labels)
    view, labels[4] = view.with_columns(gone=None), 3
    ((_, (got, floats, texts)),) = epoch(view, 40, target=("label", "logits", "my note"))
    assert (got[2:5].tolist(), tiny.labels[3], texts) == ([2, 0, 0], 3, notes)
    same(floats, torch.tensor(logits.astype(np.float32)))
    assert list(view.fields) == ["image", "label", "logits", "my note"]
    assert tiny.with_columns(label=soft).classes == tiny.classes
    renamed = tiny.with_columns(label=["new", *names_of(tiny)[1:]])
    assert (renamed.classes, renamed.labels[:3].tolist()) == ([*"abcd", "new"], [4, 1, 2])


def test_classes_are_matched_by_name_and_storage_need_not_agree(tiny, jpegs, tmp_path):
    write(tmp_path, {"i": idx_of(noise(3, 5 * 7, 1).reshape(3, 5, 7)), "l": idx_of([0, 1, 2])})
    paths = {"image_path": tmp_path / "i", "label_path": tmp_path / "l"}
    sideways = dp.convert("emnist", variant="digits", **paths)
    raw = dp.convert([(noise(70, 80), "c"), (noise(9, 9), "z")], classes=["z", "c"], encoding="raw")
    parts = [tiny, raw, jpegs, sideways]
    joined = dp.concat(parts)
    assert joined.classes[:5] == [*"abcd", "z"]
    assert names_of(joined) == [name for part in parts for name in names_of(part)]
    assert targets_of(joined) == joined.labels.tolist()
    for recipe in ([], [T.CenterCrop(5)]):
        apart = [x for part in parts for x in images_of(part, transforms=recipe, mode="RGB")]
        same(images_of(joined, transforms=recipe), apart)


def test_flags_and_objects_are_renumbered_too(tmp_path):
    write(
        tmp_path,
        {"a.jpg": encoded(), "1.csv": "path,x,y\na.jpg,1,0", "2.csv": "path,z,x\na.jpg,0,1"},
    )
    joined = dp.concat([dp.convert("csv", tmp_path / name) for name in ("1.csv", "2.csv")])
    assert (joined.classes, joined.labels.tolist()) == (["x", "y", "z"], [[1, 0, 0], [1, 0, 0]])
    sample = noise(20, 20), {"boxes": [[1, 2, 8, 9]], "labels": [1]}
    parts = [dp.convert([sample], classes=names) for names in (["-", "cat"], ["-", "dog"])]
    assert [own["labels"].item() for own in targets_of(dp.concat(parts))] == [1, 2]


def test_what_not_all_stores_have_is_named(tiny):
    with pytest.warns(dp.DaliPipesWarning, match="leaves out weight"):
        joined = dp.concat(
            [
                tiny.with_columns(weight=np.ones(40), n=range(40)),
                tiny.with_columns(n=np.ones(40) / 2),
            ]
        )
    assert joined.column("n")[39:41].tolist() == [39, 0.5]
    with pytest.raises(dp.OptionError, match=r"'weight' is left out, since a view of .* but"):
        loader(joined, target="weight")


def test_a_mix_keeps_its_shares_and_takes_every_sample_in_turn(tiny):
    mix = dp.concat([tiny, tiny.select(range(8))], weights=[1, 3])
    with loader(mix, train=True, target="index") as made:
        epochs = [rows_of(made) for _ in range(10)]
    for rows in epochs:
        counts = Counter(rows)
        assert sorted(n for row, n in counts.items() if row < 40) == [1] * 12
        assert sorted(n for row, n in counts.items() if row >= 40) == [4] * 4 + [5] * 4
    assert {n for row, n in Counter(sum(epochs, [])).items() if row < 40} == {3}  # noqa: RUF017
    assert rows_of(epoch(mix, target="index")) == list(range(48))
    nested = dp.concat([mix.select(range(8, 48)), tiny], weights=[1, 1])
    rows = np.array(rows_of(epoch(nested, train=True, target="index")))
    assert np.histogram(rows, [0, 32, 40, 80])[0].tolist() == [10, 30, 40]


def test_a_state_belongs_to_its_rows_and_weights(tiny):
    views = [tiny, tiny.select(range(9)), tiny.select(range(1, 10))]
    views += [dp.concat([tiny, tiny], weights) for weights in (None, [1, 2])]
    for number, view in enumerate(views):
        state = loader(view, train=True).state_dict()
        loader(view.with_columns(w=np.ones(len(view))), train=True).load_state_dict(state)
        for other in views[:number]:
            with pytest.raises(dp.OptionError, match="another loader"):
                loader(other, train=True).load_state_dict(state)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.select([True] * 3), r"shape \(3,\), but .*tiny has 40"),
        (lambda s: s.select([40]), "row 40, but the store has 40"),
        (lambda s: s.select(s.labels % 2), r"astype\(bool\)"),
        (lambda s: s.select(s.labels > 9), "no sample"),
        (lambda s: s.column("prize"), "tiny has no target 'prize'; it has label"),
        (lambda s: s.column("geometry"), "not a column"),
        (lambda s: s.split(10), "between 0 and 1"),
        (lambda s: s.split(0.5, stratify=np.arange(40) / 7), "bins"),
        (lambda s: s.split(0.5, groups=[1, 2]), r"\(2,\), but the store has 40"),
        (lambda s: s.folds(5, groups="label"), "4 groups cannot be split into 5"),
        (lambda s: s.with_columns(w=[1, 2]), "'w' has 2 values, but .*tiny has 40"),
        (lambda s: s.with_columns(w=["a", None] * 20), "NoneType"),
        (lambda s: s.with_columns(label=[4] * 40), "label 4, but .* 4 classes"),
        (lambda s: s.with_columns(image=s.labels), "cannot change 'image'"),
        (lambda s: dp.concat([s, s], weights=[1]), "there are 2 stores"),
        (lambda s: dp.concat(s), "list of stores"),
        (lambda s: loader(dp.concat([s], [1]), train=True, sampler=[0]), "both decide"),
        (lambda s: dp.concat([s, dp.convert([(noise(9, 9), 0)])]), "tiny and .*list.*classes="),
        (
            lambda s: dp.concat([s, s.with_columns(label=np.ones((40, 2)))]),
            r"tiny and a view .* label in the first, and array of shape \(2,\)",
        ),
    ],
)
def test_errors_name_both_sides(tiny, call, message):
    with pytest.raises(dp.OptionError, match=message):
        call(tiny)


def test_stores_that_cannot_be_joined(tiny, videos):
    with pytest.raises(dp.OptionError, match=r"tiny and .* 8-bit images, and the second video"):
        dp.concat([tiny, videos])
    sample = native.PHOTO, Image.new("P", (64, 48))
    with pytest.raises(dp.OptionError, match=r"\(a, b\) and \(b, a\).*in pixels"):
        dp.concat([dp.convert([sample], classes=list(names)) for names in ("ab", "ba")])
