"""Fails unless PyTorch, in one process on the whole batch, gets the given loss and gradients.

It computes in f64, because in f32 its own gradients of SmolLM2 are off by more than the tolerance.
"""

import json
import math
import sys
from typing import Any

import torch
import torch.nn.functional as functional
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import LlamaRMSNorm

TOLERANCE = 1e-4


def next_token_loss(model: torch.nn.Module, samples: list[Any]) -> torch.Tensor:
    length = max(len(tokens) for tokens, _ in samples)
    inputs = torch.zeros(len(samples), length, dtype=torch.long)
    labels = torch.full_like(inputs, -100)
    for row, (tokens, has_loss) in enumerate(samples):
        ids = torch.tensor(tokens)
        inputs[row, : len(tokens)] = ids
        labels[row, : len(tokens)] = torch.where(torch.tensor(has_loss), ids, -100)
    logits = model(input_ids=inputs).logits[:, :-1]
    return functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())


def in_batch_loss(model: torch.nn.Module, folder: str, pairs: list[list[str]]) -> torch.Tensor:
    texts = [text for pair in pairs for text in pair]
    batch = AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    mask = batch["attention_mask"].unsqueeze(-1)
    means = (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)
    units = functional.normalize(means, dim=-1)
    return functional.cross_entropy(20 * units[0::2] @ units[1::2].T, torch.arange(len(pairs)))


def compare_gradients(model: torch.nn.Module, path: str) -> float:
    """The largest distance of any gradient from PyTorch's, as a share of the latter's norm."""
    ours = load_file(path)
    theirs = {name: it.grad for name, it in model.named_parameters() if it.grad is not None}
    assert ours.keys() == theirs.keys(), ours.keys() ^ theirs.keys()
    worst = 0.0
    for name, expected in theirs.items():
        # A key's bias has no true gradient, so all that it gets is rounding.
        share = float((ours[name] - expected).norm() / max(expected.norm(), 0.01))
        assert math.isfinite(share), name
        worst = max(worst, share)
    print(f"{len(ours)} gradients are within {worst:.1e} of their norms")
    return worst


def rms_norm(norm: LlamaRMSNorm, x: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon)


def main() -> None:
    # The module's own forward pass goes through f32.
    LlamaRMSNorm.forward = rms_norm
    question = json.loads(sys.argv[1])
    folder = question["model"]
    if "pairs" in question:
        model = AutoModel.from_pretrained(folder, dtype=torch.float64)
        loss = in_batch_loss(model, folder, question["pairs"])
    else:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
        loss = next_token_loss(model, question["samples"])
    assert abs(loss.item() - question["loss"]) <= TOLERANCE, (loss.item(), question["loss"])
    loss.backward()
    share = compare_gradients(model, question["gradients"])

    if "adapter" in question:
        from peft import PeftModel

        adapted = PeftModel.from_pretrained(model, question["adapter"])
        loss = next_token_loss(adapted, question["samples"]).item()
        assert abs(loss - question["adapted_loss"]) <= TOLERANCE, (loss, question["adapted_loss"])
    assert share <= TOLERANCE, f"a gradient is off by {share} of its norm"


main()
