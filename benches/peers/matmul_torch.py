"""One-thread GFLOP/s of PyTorch's matmul and conv2d, as one JSON object.

usage: matmul_torch.py MxKxN[:LAYOUT]...   where LAYOUT is at or bt, for a transposed operand
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch


def gflops(operations: int, work: Callable[[], object]) -> float:
    times = []
    for _ in range(max(8, 2_000_000_000 // operations)):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return operations / statistics.median(times[1:]) / 1e9


torch.set_num_threads(1)
figures = {}
for case in sys.argv[1:]:
    sizes, _, layout = case.partition(":")
    m, k, n = map(int, sizes.split("x"))
    a = torch.randn(k, m).t() if layout == "at" else torch.randn(m, k)
    b = torch.randn(n, k).t() if layout == "bt" else torch.randn(k, n)
    figures[case] = gflops(2 * m * k * n, partial(torch.mm, a, b, out=torch.empty(m, n)))
for name, layout in (
    ("same layout", torch.contiguous_format),
    ("channels last", torch.channels_last),
):
    image = torch.randn(32, 64, 28, 28).to(memory_format=layout)
    kernel = torch.randn(64, 64, 3, 3).to(memory_format=layout)
    convolve = partial(torch.nn.functional.conv2d, image, kernel, padding=1)
    figures[f"conv2d, {name}"] = gflops(2 * 32 * 64 * 64 * 9 * 28 * 28, convolve)
print(json.dumps(figures))
