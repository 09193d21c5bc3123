"""Trying the loader's settings, one at a time."""

import itertools
import statistics

from dali_pipes.tools.profiling.figures import Trial, Tuning
from dali_pipes.tools.profiling.loops import Loop, TrainingStep
from dali_pipes.wrappers.loader import Loader
from dali_pipes.wrappers.runtime import devices

#: How often each value is timed, and by how much it must always beat the present one to win.
_ROUNDS, _MARGIN = 2, 1.05
_DALI_DECODER_LOAD = 0.65


def tuned(loader: Loader, step: TrainingStep | None, batches: int | None) -> Tuning:
    hardware, cores = loader.frozen_config.hardware, devices.own_cores()
    best: dict[str, float] = {"num_threads": hardware.threads, "prefetch": hardware.prefetch}
    choices: dict[str, list[float]] = {
        "num_threads": [max(cores // 4, 1), max(cores // 2, 1), cores, 2 * cores],
        "prefetch": [1, 2, 4, 8],
    }
    if hardware.on_gpu and loader.compiled_recipe.pipeline.decoder.form.is_encoded:
        share = hardware.hw_decoder_load
        best["hw_decoder_load"] = _DALI_DECODER_LOAD if share is None else share
        choices["hw_decoder_load"] = [0.0, 0.5, 0.75, 0.9, 1.0]
    trials: list[Trial] = []
    epochs = itertools.count(loader.epoch + 1)  # new orders, so no trial finds its files cached
    for setting, others in choices.items():
        rates: dict[float, list[float]] = {value: [] for value in sorted({best[setting], *others})}
        for _, value in itertools.product(range(_ROUNDS), rates):
            with Loop(loader, batches, **{**best, setting: value}) as loop:
                loop.loader.set_epoch(next(epochs))
                pace = loop.training(step) if step else loop.alone()
            rates[value].append(pace.samples_per_second)
        means = {value: statistics.mean(rounds) for value, rounds in rates.items()}
        trials += [Trial(setting, value, rate) for value, rate in means.items()]
        winner = max(means, key=means.__getitem__)
        pairs = zip(rates[winner], rates[best[setting]], strict=True)
        if all(rate > _MARGIN * present for rate, present in pairs):
            best[setting] = winner
    return Tuning(best, trials)
