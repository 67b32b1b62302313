"""Fine-tunes a Hugging Face GPT-2 with DDP on Gloo, under torchrun, as fast as eager PyTorch goes.

Rank 0 prints its figures as one JSON object.
"""

import argparse
import json
import resource
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoTokenizer, GPT2LMHeadModel

# DDP lays its buckets out again in the second step.
WARM_UP = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for path in ("init", "data"):
        parser.add_argument(f"--{path}", type=Path, required=True)
    for size in ("steps", "batch", "context"):
        parser.add_argument(f"--{size}", type=int, required=True)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.init)(args.data.read_text()).input_ids)
    model = GPT2LMHeadModel.from_pretrained(
        args.init,
        attn_implementation="sdpa",
        # The function of `gelu_new`, in one kernel instead of eight.
        activation_function="gelu_pytorch_tanh",
        attn_pdrop=0.0,
        embd_pdrop=0.0,
        resid_pdrop=0.0,
        use_cache=False,
    ).train()
    replica = torch.nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, broadcast_buffers=False
    )
    optimizer = torch.optim.AdamW(
        replica.parameters(), lr=5e-5, betas=(0.9, 0.95), weight_decay=0.0, fused=True
    )
    generator, times = torch.Generator().manual_seed(1), []
    for _ in range(args.steps):
        starts = torch.randint(len(tokens) - args.context - 1, (args.batch,), generator=generator)
        rows = tokens[starts[rank::ranks, None] + torch.arange(args.context + 1)]
        start = time.perf_counter()
        optimizer.zero_grad()
        logits = replica(rows[:, :-1]).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(replica.parameters(), 1.0, foreach=True)
        optimizer.step()
        times.append(time.perf_counter() - start)
    peak = torch.tensor([resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024])
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if rank == 0:
        rate = args.batch * args.context / statistics.median(times[WARM_UP:])
        print(json.dumps({"tokens_per_s": rate, "peak_rss_mb": peak.item()}))
    dist.destroy_process_group()


main()
