"""Times an in-place f32 sum under PyTorch's Gloo.

Each argument is BYTES:CALLS:SAMPLES; for each it prints the bytes and the median
microseconds per call.
"""

import statistics
import sys
import time

import torch
import torch.distributed as dist

WARM_UP_SAMPLES = 2


def median_seconds(size: int, calls: int, samples: int) -> float:
    data = torch.zeros(size // 4)
    times = []
    for _ in range(WARM_UP_SAMPLES + samples):
        dist.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            dist.all_reduce(data)
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[WARM_UP_SAMPLES:])


def main() -> None:
    dist.init_process_group("gloo")
    for case in sys.argv[1:]:
        size, calls, samples = map(int, case.split(":"))
        seconds = median_seconds(size, calls, samples)
        if dist.get_rank() == 0:
            print(size, f"{seconds * 1e6:.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
