"""The clock is simulated, and delays are planted in it."""

import itertools
import json
import random
from html.parser import HTMLParser

import pytest
import torch
from nvidia.dali import Pipeline, fn

import dali_pipes as dp
from dali_pipes import transforms as T
from dali_pipes.graph.pipeline import PipelineSize
from dali_pipes.graph.reading import StoreReading
from dali_pipes.graph.stage_runner import StageRunner
from dali_pipes.store.reader import StoreReader
from dali_pipes.store.stream import StreamReader
from dali_pipes.tools.profiling import loops, tuning
from dali_pipes.wrappers.runtime.collator import Collator
from dali_pipes.wrappers.runtime.prefetcher import Prefetcher
from tests.helpers import epoch, for_gpu, loader, rows_of
from tests.recipes import JOINT, MIXING, RECIPES

DELAY = 0.03


@pytest.fixture(autouse=True)
def pause(monkeypatch, clock):
    """Each stage takes a millisecond, or more if it is `Heavy`. `pause` takes `DELAY`."""

    def run(runner, values, original=StageRunner.run):
        clock(DELAY if runner.pipeline in Heavy.pipelines else 0.001)
        return original(runner, values)

    monkeypatch.setattr(loops, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(StageRunner, "run", run)
    monkeypatch.setattr(Heavy, "pipelines", [], raising=False)
    monkeypatch.setattr(SlowDraw, "pause", lambda *_: clock(DELAY), raising=False)
    return lambda value: (clock(DELAY), value)[1]


def profiled(store, step=None, batches=4, tune=False, **options):
    with loader(store, 4, train=True, **options) as made:
        return dp.profile(made, step, batches=batches, tune=tune)


class Heavy(T.Custom):
    def apply(self, images, inputs):
        self.pipelines.append(Pipeline.current())
        return fn.flip(images)


class SlowDraw(T.Custom):
    def draw(self, random, sizes):
        self.pause()
        return {}

    def apply(self, images, inputs):
        return fn.flip(images)


def test_slow_reading_is_named(jpegs, monkeypatch, pause):
    read, take = StoreReader.read_bytes, Prefetcher.take
    monkeypatch.setattr(StoreReader, "read_bytes", lambda *arguments: pause(read(*arguments)))
    monkeypatch.setattr(Prefetcher, "take", lambda *arguments: pause(take(*arguments)))
    report = profiled(jpegs, lambda batch: None, transforms=RECIPES["train"]).to_dict()
    assert (report["verdict"]["bottleneck"], report["verdict"]["kind"]) == ("reading", "reading")
    assert "SSD" in report["verdict"]["advice"][0]
    assert report["stages"][0]["ms_per_batch"] >= DELAY * 1000
    assert report["wait_fraction"] > 0.8
    assert report["speedup"] > 5


@pytest.mark.parametrize("slow", [Heavy, SlowDraw])
def test_a_slow_transform_is_named_among_others(jpegs, slow):
    recipe = [T.RandomResizedCrop(24), T.RandomSolarize(99), slow(), T.Normalize([0.5], [0.2])]
    verdict = profiled(jpegs, lambda batch: None, transforms=recipe).verdict
    assert (verdict.bottleneck, verdict.kind) == (slow.__name__, "transform")
    assert slow.__name__ in verdict.summary
    assert slow.__name__ in verdict.advice[0]


def test_a_slow_model_is_named(tiny, pause):
    report = profiled(tiny, pause, batches=16)
    assert report.verdict.bottleneck == "model"
    assert report.to_dict()["wait_fraction"] < 0.05
    assert 1 <= report.speedup < 1.5
    assert report.step_ms >= DELAY * 1000


@pytest.mark.parametrize(("seconds", "competes"), [(0.002, True), (1, False)])
def test_the_loader_is_blamed_for_a_slowed_step_only_if_it_has_that_much_work(
    jpegs, clock, seconds, competes
):
    calls = itertools.count()
    report = profiled(jpegs, lambda batch: clock(seconds * (2 if next(calls) < 10 else 1)))
    assert (report.verdict.bottleneck, report.speedup) == ("model", pytest.approx(2, rel=0.05))
    assert ("compete" in report.verdict.advice[0]) == competes


def test_a_slow_target_transform_is_named(tiny, pause):
    verdict = profiled(tiny, target_transform=pause).verdict
    assert verdict.bottleneck == "hand-over"
    assert "target_transform" in verdict.advice[0]


def test_large_photos_get_the_advice_to_shrink_them_and_to_use_all_cores(photos, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda process: set(range(6)))
    monkeypatch.setattr("os.cpu_count", lambda: 6)
    recipe = [T.RandomResizedCrop(112), T.RandomHorizontalFlip(), T.Normalize([0.5], [0.2])]
    report = profiled(photos, transforms=recipe, num_threads=1)
    assert "short_side=128" in report.verdict.advice[0]
    assert "num_threads is 1, and 6 cores" in report.verdict.advice[1]
    assert [(stage.name, stage.fused) for stage in report.stages] == [
        ("reading", []),
        ("host preparation", []),
        ("decoding", ["RandomResizedCrop"]),
        (" + ".join(names := [type(transform).__name__ for transform in recipe]), names),
        ("hand-over", []),
    ]
    assert report.wait_fraction is None
    assert report.loader.p50_ms <= report.loader.p99_ms


class Stateful:
    def __init__(self):
        self.random = random.Random(0)

    def __len__(self):
        return 23

    def __iter__(self):
        return iter(self.random.sample(range(23), 23))


@pytest.mark.parametrize("sampled", [False, True])
def test_the_loader_goes_on_as_if_it_had_not_been_profiled(jpegs, sampled):
    def run(profile):
        options = {"train": True, "target": "index", "sampler": Stateful() if sampled else None}
        with loader(jpegs, 4, **options) as batches:
            running = iter(batches)
            seen = [next(running), next(running)]
            if profile:
                dp.profile(batches, len, batches=2)
            facts = batches.state_dict(), batches.epoch, batches.stats.batches
            return facts, rows_of([*seen, *running, *batches])

    assert run(True) == run(False)


def test_the_step_is_called_equally_often_however_long_it_takes(tiny, clock):
    calls = {0: [], 0.004: []}
    for delay, made in calls.items():
        profiled(tiny, lambda batch, delay=delay, made=made: made.append(clock(delay)))
    assert len(calls[0]) == len(calls[0.004]) == 14


@pytest.mark.parametrize(
    ("store", "recipe"),
    [
        *(("jpegs", RECIPES[name]) for name in ("none", "eval", "pad", "blur", "views")),
        ("jpegs", [T.CenterCrop(9), T.RandomHorizontalFlip()]),
        ("jpegs", MIXING["mix"]),
        ("tiny", RECIPES["shift"]),
        *(("scenes", recipe) for recipe in JOINT.values()),
    ],
)
def test_the_stages_alone_make_the_loaders_own_batch(request, monkeypatch, store, recipe):
    store = request.getfixturevalue(store)
    options = {"transforms": recipe, "indices": range(4), "shuffle": False}
    made = {}
    batches = Collator.batches

    def noting(handover, steps, plan, outputs):
        result = batches(handover, steps, plan, outputs)
        made.update({step.epoch: batch for step, batch in zip(steps, result, strict=True)})
        return result

    monkeypatch.setattr(Collator, "batches", noting)
    profiled(store, batches=1, **options)
    monkeypatch.setattr(Collator, "batches", batches)
    with loader(store, 4, train=True, **options) as whole:
        whole.set_epoch(max(made))  # only the stages alone come this far
        torch.testing.assert_close(made[max(made)], next(iter(whole)), rtol=0, atol=0)


def test_video_decoding_is_named_with_a_cure_that_conversion_takes(videos, monkeypatch, pause):
    def run(runner, values, original=StageRunner.run):
        return original(runner, values) if values else pause(original(runner, values))

    monkeypatch.setattr(StageRunner, "run", run)
    report = profiled(videos, batches=1, transforms=[T.Resize((8, 8))], frames_per_clip=2)
    packets = videos.manifest.images.storage == "packets"
    names = ["video decoding" if packets else "decoding", "Resize + to float32", "hand-over"]
    assert [stage.name for stage in report.stages][2:] == names
    assert report.verdict.bottleneck == names[0]
    assert ("codec='h264' and short_side=10" in report.verdict.advice[0]) == packets


def test_a_slow_batch_transform_is_told_from_the_hand_over(tiny, pause):
    report = profiled(tiny, batch_transform=pause)
    assert report.verdict.bottleneck == "batch_transform"
    assert "with_columns" in report.verdict.advice[0]
    times = {stage.name: stage.ms_per_batch for stage in report.stages}
    assert times["batch_transform"] == pytest.approx(DELAY * 1000, rel=0.01)
    assert 0 < times["hand-over"] < 1


@pytest.mark.parametrize(("slow", "cure"), [("network", "shuffle='blocks'"), ("cache", "SSD")])
def test_a_slow_network_is_told_from_a_slow_cache(jpegs, web, monkeypatch, clock, slow, cure):
    def read(reader, places, original=StreamReader.read_bytes):
        before, files = len(web.served), original(reader, places)
        fetched = len(web.served) > before
        clock(len(places) == len(jpegs) and fetched == (slow == "network"))
        return files

    monkeypatch.setattr(StreamReader, "read_bytes", read)
    report = profiled(dp.Store(web.at(jpegs.path), stream=True), shuffle=True)
    assert [stage.name for stage in report.stages][:3] == ["network", "cache", "reading"]
    assert report.verdict.bottleneck == slow
    assert cure in report.verdict.advice[0]
    (stage,) = (stage for stage in report.stages if stage.name == slow)
    assert stage.samples_per_second == pytest.approx(len(jpegs), rel=0.01)


def test_partners_that_a_stream_does_not_read_ahead_are_named(scenes, web, monkeypatch, pause):
    find = StoreReading.partners_of
    monkeypatch.setattr(StoreReading, "partners_of", lambda *given: pause(find(*given)))
    stream = dp.Store(web.at(scenes.path), stream=True)
    verdict = profiled(stream, batches=1, transforms=[T.Mosaic(80)]).verdict
    assert verdict.advice[0].startswith("Mosaic's partners are not read ahead")


def test_a_stream_joined_with_a_local_array_is_profiled(jpegs, tiny, web):
    both = dp.concat([dp.Store(web.at(jpegs.path), stream=True), tiny])
    assert profiled(both, batches=1).stages[0].name == "network"


def test_the_stages_alone_can_be_defined_for_the_gpu(scenes):
    compiled = for_gpu(loader(scenes, transforms=JOINT["crop"]))
    size = PipelineSize(1, 1, None)
    runners = [StageRunner.for_stage(compiled, size, stage) for stage in compiled.trunk]
    for runner in [StageRunner.for_decoders(compiled, size), *runners]:
        pipeline = runner.pipeline
        assert pipeline.serialize()
        assert {node.device for node in pipeline._graph_outputs} == {"gpu"}


def test_the_host_ceiling_counts_planning_and_no_pixel_work(jpegs):
    heavy, slow = (
        profiled(jpegs, transforms=[T.Resize((24, 24)), own()]) for own in (Heavy, SlowDraw)
    )
    assert slow.host_ceiling < 4 / DELAY < heavy.host_ceiling
    assert f"{heavy.host_ceiling:,.0f} samples/s can be fed to a GPU" in str(heavy)


def test_tuning_finds_a_planted_best_setting(tiny, monkeypatch, clock):
    monkeypatch.setattr("os.sched_getaffinity", lambda process: {0})
    monkeypatch.setattr(tuning, "_ROUNDS", 1)
    configs, start = [], Prefetcher.__init__
    monkeypatch.setattr(
        Prefetcher, "__init__", lambda *given: configs.append(given[1].hardware) or start(*given)
    )

    def step(batch):
        clock(DELAY / 4 ** ((configs[-1].threads == 2) + (configs[-1].prefetch == 4)))

    report = profiled(tiny, step, tune=True)
    assert report.tuning.best == {"num_threads": 2, "prefetch": 4}
    assert str(report).endswith("Best settings: num_threads=2, prefetch=4")
    assert len(epoch(tiny, **report.to_dict()["tuning"]["best"])) == 5


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_table_json_page_and_trace_tell_the_same(jpegs, tmp_path):
    (tmp_path / "<script>").symlink_to(jpegs.path)
    report = profiled(tmp_path / "<script>", len, transforms=RECIPES["train"])
    report.save_html(tmp_path / "new/report.html")
    report.save_trace(tmp_path / "trace.json")
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False)) == report.to_dict()

    page = Page((tmp_path / "new/report.html").read_text())
    assert (page.tags.count("svg"), page.links, "script" in page.tags) == (2, [], False)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    threads = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    spans = {(threads[event["tid"]], event["name"]) for event in events if event["ph"] == "X"}
    assert {("MainThread", "step"), ("dali-pipes", "waiting for DALI")} <= spans
    for stage in report.stages:
        assert ("stages alone_0", stage.name) in spans
        for text in (str(report), page.text):
            assert stage.name in text
            assert f"{stage.ms_per_batch:,.2f}" in text


def test_what_cannot_be_profiled_is_refused(tiny):
    closed = loader(tiny)
    closed.close()
    for arguments, message in [
        ([tiny], "needs a dali_pipes.Loader, not a Store"),
        ([loader(tiny), 3], "step is 3"),
        ([closed], "closed"),
        ([loader(tiny, 41, drop_last=True)], "no batch"),
    ]:
        with pytest.raises(dp.DaliPipesError, match=message):
            dp.profile(*arguments)
    with pytest.raises(ZeroDivisionError):
        profiled(tiny, lambda batch: 1 / 0)


def test_a_custom_transform_that_needs_the_cpu_can_be_profiled_there(jpegs):
    class OnCpu(T.Custom):
        def apply(self, images, inputs):
            return fn.flip(images, device="cpu")

    assert profiled(jpegs, transforms=[T.CenterCrop(9), OnCpu()]).host_ceiling > 0
