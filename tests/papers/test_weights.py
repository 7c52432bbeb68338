"""Every method and network against the weights that it gave when it was released."""

import pytest
import torch
import update_source_hash
from conftest import METHODS

import common

CASES = update_source_hash.list_cases()
STORED = torch.load(update_source_hash.STORED)


@pytest.mark.parametrize("case", CASES)
def test_it_gives_its_stored_weights(case):
    assert update_source_hash.is_close(update_source_hash.compute_outcome(CASES[case]), STORED[case])


@pytest.mark.parametrize("name", METHODS)
def test_no_other_method_would_pass_for_it(name):
    def passes_for(other):
        return all(
            update_source_hash.is_close(STORED[name + end], STORED[other + end])
            for end in ("", ", with the other settings")
        )

    assert [other for other in METHODS if passes_for(other)] == [name]


def test_a_small_change_of_a_penalty_would_show():
    class Stronger(common.EWC):
        def fisher(self, task):
            return 1.1 * super().fisher(task)

    assert not update_source_hash.is_close(update_source_hash.compute_outcome(CASES["ewc"], Stronger), STORED["ewc"])
