"""`python -m tq_kernels.gpu.budget`: compile with no GPU, and check the machine code."""

import sys
from collections.abc import Iterator

import torch

from tq_kernels.gpu.coded import attend_pages
from tq_kernels.gpu.device import Gpu
from tq_kernels.gpu.launch import Launch, attend_launches, store_launches
from tq_kernels.gpu.offline import compile_launch
from tq_kernels.synthetic import Problem, Shape

SHARED_BYTES = 99 * 1024
"""The most that one program may use on the smallest supported GPUs (sm_86, sm_89, sm_120)."""

LOOP_BUDGETS = {4: (28, 17), 3: (26, 12), 2: (26, 12)}
"""By bits: the decode loop's warp instructions per token and KV head, and those of them on the
integer pipe, for sm_90, head size 128 and four query heads per KV head."""


def _launches(shape: Shape, new_tokens: int, arch: int) -> list[Launch]:
    problem = Problem(shape, [256, 256])
    query, key, value, batch = problem.step([256 - new_tokens] * 2, [256] * 2)
    step, gpu = (key, value, problem.cache, batch), Gpu(arch, 132, use_ptx=True)
    return store_launches(*step) + attend_launches(query, *step, problem.scale, query, gpu)


def _cases() -> Iterator[tuple[int, int, torch.dtype, str]]:
    for arch in 80, 90:
        for dtype in torch.bfloat16, torch.float16:
            for phase in "decode", "prefill":
                yield arch, 4, dtype, phase
    for bits in 3, 2:
        yield 90, bits, torch.bfloat16, "decode"


def main() -> int:
    failures = []
    for arch, bits, dtype, phase in _cases():
        for launch in _launches(
            Shape.uniform(128, bits, dtype=dtype), 1 if phase == "decode" else 128, arch
        ):
            code = compile_launch(launch, arch)
            name = f"sm_{arch} {bits}-bit {dtype} {phase} {launch.kernel.__name__}"
            line = f"{name:62} {code.registers:3} registers {code.shared_bytes:6} B shared"
            if code.spilled_bytes:
                failures.append(f"{name} spills {code.spilled_bytes} bytes")
            if code.shared_bytes > SHARED_BYTES:
                failures.append(f"{name} takes {code.shared_bytes} bytes of shared memory")
            if (launch.kernel, arch, phase) == (attend_pages, 90, "decode"):
                per_token = launch.options["num_warps"] / launch.options["TILE"]
                total, integer = (
                    len(code.main_loop) * per_token,
                    code.integer_instructions * per_token,
                )
                line += f"  loop {total:.1f} ({integer:.1f} integer), budget {LOOP_BUDGETS[bits]}"
                if not 0 < total <= LOOP_BUDGETS[bits][0] or integer > LOOP_BUDGETS[bits][1]:
                    failures.append(f"{name} is over its instruction budget")
            print(line, flush=True)
    for failure in failures:
        print("FAILED:", failure)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
