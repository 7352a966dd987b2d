"""The GPU benchmark's forward passes, which otherwise run only on a GPU."""

import torch

from emulated_gpu import emulated_kernels
from tq_eval.bench.passes import forward_pass, last_step
from tq_eval.bench.sweep import configurations
from tq_kernels.synthetic import Shape


def test_every_timed_pass_plans_and_encodes_once():
    shape, lengths = Shape.uniform(32, num_kv_heads=1), [500, 70, 70]
    steps = [last_step(shape, lengths, torch.device("cpu")) for _ in range(2)]
    batch = steps[0].batch
    read = [row[: -(-n // 64)] for row, n in zip(batch.page_table, lengths, strict=True)]
    assert len(torch.cat(read).unique()) == 8 + 2 + 2
    with emulated_kernels(check_races=False) as driver:
        swept = [build() for build in configurations(steps, 3, full=False).values()]
        for calls in forward_pass(steps, 3), *swept:
            before = driver.launches
            for call in calls * 2:
                call()
            assert driver.launches - before == 2 * (3 * 3 + 2)
