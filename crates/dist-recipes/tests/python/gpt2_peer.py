"""The side of `transformers` in the GPT-2 tests. Each command prints one line of JSON.

`make FOLDER` puts models in FOLDER, and prints their paths.
`judge TEXT CONTEXT PROMPT TOKENS MODEL...` prints each model's held-out loss and greedy text.
"""

import json
import math
import sys
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel


def make(folder: Path) -> list[str]:
    """distilgpt2, and then small models with the settings and storage that it lacks."""
    wanted = ["config.json", "tokenizer*.json", "generation_config.json", "model.safetensors"]
    paths = [snapshot_download("distilbert/distilgpt2", allow_patterns=wanted)]
    tokenizer = AutoTokenizer.from_pretrained(paths[0])
    torch.manual_seed(0)
    for activation, dtype, tied in (("gelu", torch.float16, True), ("relu", torch.bfloat16, False)):
        config = GPT2Config(
            n_layer=2,
            n_head=2,
            n_embd=16,
            n_inner=24,
            n_positions=48,
            layer_norm_epsilon=0.01,
            initializer_range=0.5,
            activation_function=activation,
            tie_word_embeddings=tied,
        )
        paths.append(str(folder / activation))
        GPT2LMHeadModel(config).to(dtype).save_pretrained(paths[-1], max_shard_size="1MB")
        tokenizer.save_pretrained(paths[-1])
    return paths


def judge(path: str, text: str, context: int, prompt: str, count: int) -> dict[str, object]:
    tokenizer = AutoTokenizer.from_pretrained(path)
    model, problems = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
    # distilgpt2 itself has old causal masks to spare.
    problems["unexpected_keys"] = [
        key for key in problems["unexpected_keys"] if ".attn." not in key
    ]
    assert not any(problems.values()), f"{path}: {problems}"
    dtype = str(model.dtype)
    model = model.float()
    tokens = torch.tensor(tokenizer(text).input_ids)
    rows = tokens[-math.ceil(len(tokens) / 10) :].unfold(0, context + 1, context)
    logits = model(rows[:, :-1]).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())
    start = torch.tensor([tokenizer(prompt).input_ids])
    written = model.generate(start, do_sample=False, max_new_tokens=count)[0]
    greedy = tokenizer.decode(written, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return {"loss": loss.item(), "greedy": greedy, "dtype": dtype}


def main() -> None:
    if sys.argv[1] == "make":
        print(json.dumps(make(Path(sys.argv[2]))))
        return
    file, context, prompt, count, *paths = sys.argv[2:]
    text = Path(file).read_text(encoding="utf-8")
    with torch.no_grad():
        print(json.dumps([judge(path, text, int(context), prompt, int(count)) for path in paths]))


main()
