"""What docs/benchmark.py times beside our code is the same work."""

import benchmark
import pytest
from conftest import build_method
from torch.utils.flop_counter import FlopCounterMode

import common


@pytest.mark.parametrize("name", benchmark.PLAIN)
def test_the_plain_loop_that_is_timed_learns(name):
    ours = build_method(name, tasks=2, lr=0.2, batch_size=8)
    benchmark.train_in_plain_loop(name, ours.net, ours.tasks, ours.config)
    common.evaluate(ours, result := common.Result(), 2)
    assert result.curve[0][-1] > 0.5


def test_the_floor_counts_the_products_that_pytorch_counts():
    method = benchmark.build_method("finetune", 1)
    (first,) = method.tasks
    x, y = first.sample(200, method.rng)

    def counted(function, *args):
        with FlopCounterMode(display=False) as counter:
            function(*args)
        return counter.get_total_flops() // 200

    trained, scored = counted(method.step, x, y, first), counted(method.predict, x, first)
    steps = len(common.get_batch_sizes(60_000, 128))
    assert benchmark.count_flops("finetune") == 10 * 60_000 * trained + 11 * 10 * 10_000 * scored
    assert benchmark.count_flops("sar") - benchmark.count_flops("finetune") == 9 * steps * 200 * trained
