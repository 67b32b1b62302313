"""Prints PyTorch's seconds for the element-wise kernels of a step, on one thread, as JSON."""

import json
import statistics
import sys
import time
from collections.abc import Callable

import torch


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    """The median time of `repeats` calls, after one that warms up."""
    work()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def quantize(blocks: torch.Tensor) -> torch.Tensor:
    """Eight bits a value, scaled by the largest magnitude of each row."""
    return (blocks * (127 / blocks.abs().amax(1, keepdim=True))).round().to(torch.int8)


def main() -> None:
    """The arguments are the number of values and the number of repeats."""
    count, repeats = int(sys.argv[1]), int(sys.argv[2])
    torch.set_num_threads(1)
    values = torch.randn(count)
    gradient, halves, brains = values.clone(), values.half(), values.bfloat16()
    found, inverse = torch.zeros(1), torch.ones(1)
    unscale = torch._amp_foreach_non_finite_check_and_unscale_
    kernels: dict[str, Callable[[], object]] = {
        "top-k of 1%": lambda: values.abs().topk(count // 100, sorted=False),
        "8-bit quantization": lambda: quantize(values.view(-1, 256)),
        "f32 to f16": lambda: halves.copy_(values),
        "f32 to bf16": lambda: brains.copy_(values),
        "f16 to f32": lambda: gradient.copy_(halves),
        "bf16 to f32": lambda: gradient.copy_(brains),
        "unscale and check": lambda: unscale([gradient], found, inverse),
    }
    print(json.dumps({name: median_seconds(work, repeats) for name, work in kernels.items()}))


if __name__ == "__main__":
    main()
