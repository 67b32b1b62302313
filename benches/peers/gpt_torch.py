"""`gpt-tiny` in PyTorch on Gloo, under torchrun. Rank 0 prints its figures as one JSON object."""

import argparse
import json
import math
import resource
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

VOCABULARY, BATCH, MICRO_BATCHES = 256, 32, 8


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        samples, length, _ = x.shape
        fused = self.qkv(self.ln_1(x)).view(samples, length, 3, self.heads, -1)
        q, k, v = fused.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).reshape(samples, length, -1))
        return x + self.down(F.gelu(self.up(self.ln_2(x)), approximate="tanh"))


class Embed(nn.Module):
    def __init__(self, width: int, context: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(context, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.tokens(x) + self.positions.weight[: x.shape[1]]


def build(args: argparse.Namespace) -> nn.Sequential:
    blocks = [Block(args.width, args.heads) for _ in range(args.layers)]
    head = nn.Linear(args.width, VOCABULARY, bias=False)
    model = nn.Sequential(Embed(args.width, args.context), *blocks, nn.LayerNorm(args.width), head)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 2:
            writes_residual = ".out." in name or ".down." in name
            depth = 2 * args.layers if writes_residual else 1
            nn.init.normal_(parameter, std=0.02 / math.sqrt(depth))
        elif name.endswith("bias"):
            nn.init.zeros_(parameter)
    return model


def loss_of(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def data_parallel(model: nn.Sequential) -> tuple[nn.Module, Callable[[Tensor, Tensor], None]]:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    model[-1].weight = model[0].tokens.weight
    local = model
    if ranks > 1:
        local = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    def passes(x: Tensor, y: Tensor) -> None:
        loss_of(local(x[rank::ranks]), y[rank::ranks]).backward()
        nn.utils.clip_grad_norm_(local.parameters(), 1.0)

    return local, passes


def two_stages(model: nn.Sequential) -> tuple[nn.Module, Callable[[Tensor, Tensor], None]]:
    """The head is untied and nothing is clipped: PyTorch's pipelining leaves both to the user."""
    rank, cut = dist.get_rank(), 1 + (len(model) - 3) // 2
    local = model[:cut] if rank == 0 else model[cut:]
    stage = PipelineStage(local, rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, MICRO_BATCHES, loss_fn=loss_of)

    def passes(x: Tensor, y: Tensor) -> None:
        if rank == 0:
            schedule.step(x)
        else:
            schedule.step(target=y)

    return local, passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("mode", choices=["ddp", "1f1b"])
    parser.add_argument("steps", type=int)
    for size, default in (("layers", 4), ("heads", 4), ("width", 128), ("context", 64)):
        parser.add_argument(f"--{size}", type=int, default=default)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    text = torch.frombuffer(bytearray(args.text.read_bytes()), dtype=torch.uint8).long()
    model = build(args)
    if args.compile:
        for layer in model:
            if isinstance(layer, Block):
                layer.compile()
    local, passes = (data_parallel if args.mode == "ddp" else two_stages)(model)
    optimizer = torch.optim.AdamW(
        local.parameters(), lr=1e-3, betas=(0.9, 0.95), weight_decay=0.0, fused=True
    )
    generator, times = torch.Generator().manual_seed(1), []
    for _ in range(args.steps):
        starts = torch.randint(len(text) - args.context - 1, (BATCH,), generator=generator)
        rows = text[starts[:, None] + torch.arange(args.context + 1)]
        x, y = rows[:, :-1].contiguous(), rows[:, 1:].contiguous()
        start = time.perf_counter()
        optimizer.zero_grad()
        passes(x, y)
        optimizer.step()
        times.append(time.perf_counter() - start)
    peak = torch.tensor([resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024])
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        rate = BATCH * args.context / statistics.median(times[min(3, args.steps - 1) :])
        print(json.dumps({"tokens_per_s": rate, "peak_rss_mb": peak.item()}))
    dist.destroy_process_group()


main()
