"""Compiles the kernels without a GPU, and checks the machine code of a whole step."""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import torch
import triton

from kernel_budget import limits, targets


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="every shape on every architecture")
    choices = limits.ARCHITECTURES
    parser.add_argument("--arch", type=int, nargs="+", choices=choices)
    parser.add_argument("--no-estimates", action="store_true", help="only the code's own limits")
    arguments = parser.parse_args()
    if arguments.arch is None:
        # sm_89 runs the instructions of sm_80 in the shared memory of sm_120.
        arguments.arch = [arch for arch in choices if arguments.all or arch != 89]
    results: list[bool] = []

    def report(verdicts: list[limits.Verdict]) -> None:
        for line, passed in verdicts:
            print(line if passed else f"FAILED {line}", flush=True)
            results.append(passed)

    print("Triton", triton.__version__)
    cases = [case for arch in arguments.arch for case in limits.cases(arch, arguments.all)]
    workers, context = len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, torch.set_num_threads, (1,)) as pool:
        for verdicts in pool.map(limits.check, cases):
            report(verdicts)
    report(limits.check_reuse(arguments.arch[0]))
    if 90 in arguments.arch and not arguments.no_estimates:
        print("\nESTIMATES for an H100, from the machine code. None of these is a measurement.")
        report(targets.check())
    print(f"{sum(results)} passed, {results.count(False)} failed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
