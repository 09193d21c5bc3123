"""The real accelerate and Trainer on two ranks. An epoch has 7 batches, and a step takes two."""

import json

import pytest

from tests.helpers import REPO, torchrun


def test_two_ranks_accumulate_to_the_last_batch_and_resume_in_mid_epoch(tiny, tmp_path):
    torchrun(2, REPO / "tests/wrappers/scripts/hugging_face.py", tiny.path, tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for name, skipped in (("with_accelerate", 12), ("with_trainer", 20 + 12)):
        first, second = (rank[name][0]["seen"] for rank in ranks)
        assert sorted(first[:20] + second[:20]) == sorted(first[20:] + second[20:]) == [*range(40)]
        assert first[:20] != first[20:]
        for whole, resumed in (rank[name] for rank in ranks):
            assert resumed["seen"] == whole["seen"][skipped:]
            assert resumed["weights"] == [pytest.approx(row) for row in whole["weights"]]
            assert whole["gathered"] == list(range(40))
    assert ranks[0]["with_accelerate"][0]["steps"] == [*[False, True] * 3, True] * 2
    assert ranks[0]["with_trainer"][0]["steps"] == 8
