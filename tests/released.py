"""What a release drew: each recipe's batch after resuming, with every tensor shrunk to a summary.

`tests/stores/draws-v1.json` holds the result of `batches` under the first release. Like the stores
beside it, it is never written again.
"""

import torch
from PIL import Image

import dali_pipes as dp
from dali_pipes import transforms as T
from tests import native
from tests.helpers import loader, noise
from tests.recipes import JOINT, MIXING, RECIPES

CROP = T.RandomResizedCrop(24)
MORE = {
    "augmix": [CROP, T.AugMix(8)],
    "noise": [CROP, T.RandomErasing(0.8, value="random", max_count=3)],
    "two jitters": [CROP, T.ColorJitter(0.9, None, 0.9, 0.3), T.ColorJitter(0.2, 0.9)],
}


def stores():
    images = [Image.fromarray(noise(3, 4, seed=i)).resize((90 + i, 70), 3) for i in range(12)]
    return dp.convert([(x, i % 3) for i, x in enumerate(images)]), dp.convert(native.scenes())


def summary(value):
    """Images by the means of their quarters, and other tensors by their shape and mean."""
    if isinstance(value, dict):
        return [number for key in sorted(value) for number in summary(value[key])]
    if isinstance(value, list | tuple):
        return [number for item in value for number in summary(item)]
    value = torch.as_tensor(value)
    if value.is_floating_point() and value.ndim > 2:
        return torch.nn.functional.adaptive_avg_pool2d(value, 2).flatten().tolist()
    return [*value.shape, value.double().mean().nan_to_num().item()]


def batches(states=None):
    """By recipe: a checkpoint after one batch, and the batch after it. `states` are resumed."""
    photos, scenes = stores()
    plain = [(name, photos, recipe) for name, recipe in (RECIPES | MIXING | MORE).items()]
    for name, store, recipe in [*plain, *((f"joint {n}", scenes, r) for n, r in JOINT.items())]:
        if states is None or name in states:
            with loader(store, 4, train=True, transforms=recipe, seed=7, repeats=2) as made:
                made.set_epoch(3)
                if states is None:
                    next(iter(made))
                made.load_state_dict(state := made.state_dict() if states is None else states[name])
                yield name, state, [round(number, 3) for number in summary(next(iter(made)))]
