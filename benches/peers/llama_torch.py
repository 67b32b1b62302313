"""Fine-tunes a Hugging Face model with DDP on Gloo, under torchrun, whole or with PEFT's LoRA.

The data is a text, or conversations in ChatML, which are padded to the longest of a rank's batch.
Rank 0 prints its figures as one JSON object.
"""

import argparse
import json
import resource
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

# DDP lays its buckets out again in the second step.
WARM_UP = 2
IGNORE = -100

# A sample's tokens, and the same with IGNORE for those that have no loss.
Sample = tuple[torch.Tensor, torch.Tensor]


def windows(tokenizer: PreTrainedTokenizerBase, path: Path, context: int) -> Iterator[Sample]:
    tokens = torch.tensor(tokenizer(path.read_text()).input_ids)
    while True:
        start = int(torch.randint(len(tokens) - context, ()))
        window = tokens[start : start + context + 1]
        yield window, window


def conversations(tokenizer: PreTrainedTokenizerBase, path: Path) -> Iterator[Sample]:
    """Each is a question and an answer."""
    lines = path.read_text().splitlines()
    while True:
        for index in torch.randperm(len(lines)).tolist():
            messages = json.loads(lines[index])["messages"]
            asked = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)
            # The line end after the last turn has no loss.
            tokens = torch.tensor(tokenizer.apply_chat_template(messages)["input_ids"][:-1])
            labels = tokens.clone()
            labels[: len(asked["input_ids"])] = IGNORE
            yield tokens, labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--init", required=True)
    parser.add_argument("--data", type=Path, required=True)
    for size in ("steps", "batch", "context", "lora"):
        parser.add_argument(f"--{size}", type=int)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(1)
    tokenizer = AutoTokenizer.from_pretrained(args.init)
    if args.data.suffix == ".jsonl":
        samples = conversations(tokenizer, args.data)
    else:
        samples = windows(tokenizer, args.data, args.context)
    model = AutoModelForCausalLM.from_pretrained(
        args.init, dtype=torch.float32, attn_implementation="sdpa", use_cache=False
    ).train()
    if args.lora:
        lora = LoraConfig(r=args.lora, lora_alpha=2 * args.lora, target_modules="all-linear")
        model = get_peft_model(model, lora)
    replica = torch.nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, forward_sync_buffers=False
    )
    trained = [weight for weight in replica.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=5e-5, weight_decay=0.0, fused=True)
    rates = []
    for _ in range(args.steps):
        batch = [next(samples) for _ in range(args.batch)]
        # Padding on the right is seen by no real token, so it needs no mask, which would be slower.
        inputs = pad_sequence([tokens[:-1] for tokens, _ in batch[rank::ranks]], True, 0)
        targets = pad_sequence([labels[1:] for _, labels in batch[rank::ranks]], True, IGNORE)
        start = time.perf_counter()
        optimizer.zero_grad()
        logits = replica(inputs).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()).backward()
        del logits
        torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
        optimizer.step()
        seconds = time.perf_counter() - start
        rates.append(sum(len(tokens) - 1 for tokens, _ in batch) / seconds)
    peak = torch.tensor([resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024])
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if rank == 0:
        rate = statistics.median(rates[WARM_UP:])
        print(json.dumps({"tokens_per_s": rate, "peak_rss_mb": peak.item()}))
    dist.destroy_process_group()


main()
