import json

import numpy as np

from tests import released
from tests.helpers import REPO


def test_a_released_checkpoint_resumes_with_the_same_samples_and_draws():
    saved = json.loads((REPO / "tests/stores/draws-v1.json").read_text())
    # A store's identity depends on its PNG files, whose bytes differ between versions of Pillow.
    photos, scenes = (store.source.identity for store in released.stores())
    states = {
        name: {**entry["state"], "store": scenes if name.startswith("joint") else photos}
        for name, entry in saved.items()
    }
    found = {name: batch for name, _, batch in released.batches(states)}
    assert found.keys() == saved.keys()
    for name, batch in found.items():
        np.testing.assert_allclose(batch, saved[name]["batch"], atol=0.03, err_msg=name)
