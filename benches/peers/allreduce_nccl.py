"""Times an in-place f32 sum of CUDA tensors under PyTorch's NCCL.

Each argument is BYTES:CALLS:SAMPLES; for each it prints the bytes and the median
microseconds per call. It imports no neighbour, since the GPU tests carry it as text.
"""

import os
import statistics
import sys
import time

import torch
import torch.distributed as dist

WARM_UP_SAMPLES = 2


def seconds_per_call(data: torch.Tensor, calls: int) -> float:
    dist.barrier()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(data)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


if __name__ == "__main__":
    gpu = torch.device("cuda", int(os.environ["RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(gpu)
    dist.init_process_group("nccl", device_id=gpu)
    for case in sys.argv[1:]:
        size, calls, samples = map(int, case.split(":"))
        data = torch.zeros(size // 4, device=gpu)
        times = [seconds_per_call(data, calls) for _ in range(WARM_UP_SAMPLES + samples)]
        print(size, statistics.median(times[WARM_UP_SAMPLES:]) * 1e6, flush=True)
    dist.destroy_process_group()
