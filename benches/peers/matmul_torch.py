"""One-thread GFLOP/s of PyTorch's matmul and conv2d: a line of answer for each line of input.

A line is a key of CONVOLUTIONS, or MxKxN[:LAYOUT] where LAYOUT is at or bt, a transposed operand.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch

CONVOLUTIONS = {
    "conv2d, same layout": torch.contiguous_format,
    "conv2d, channels last": torch.channels_last,
}


def gflops(operations: int, work: Callable[[], object]) -> float:
    times = []
    for _ in range(max(8, 2_000_000_000 // operations)):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return operations / statistics.median(times[1:]) / 1e9


def product(case: str) -> float:
    sizes, _, layout = case.partition(":")
    m, k, n = map(int, sizes.split("x"))
    a = torch.randn(k, m).t() if layout == "at" else torch.randn(m, k)
    b = torch.randn(n, k).t() if layout == "bt" else torch.randn(k, n)
    return gflops(2 * m * k * n, partial(torch.mm, a, b, out=torch.empty(m, n)))


def convolution(case: str) -> float:
    image = torch.randn(32, 64, 28, 28).to(memory_format=CONVOLUTIONS[case])
    kernel = torch.randn(64, 64, 3, 3).to(memory_format=CONVOLUTIONS[case])
    convolve = partial(torch.nn.functional.conv2d, image, kernel, padding=1)
    return gflops(2 * 32 * 64 * 64 * 9 * 28 * 28, convolve)


torch.set_num_threads(1)
for line in sys.stdin:
    case = line.strip()
    print(convolution(case) if case in CONVOLUTIONS else product(case), flush=True)
