"""The side of `transformers` in the GPT-2 tests. Each command prints one line of JSON.

`make FOLDER` puts models in FOLDER, and prints their paths.
`judge TEXT CONTEXT PROMPT TOKENS MODEL...` prints each model's held-out loss and greedy text.
`encode TEXT MODEL...` prints the ids that each model gives TEXT as a document.
`generate PROMPT TOKENS MODEL...` prints each model's greedy text, up to where it stops.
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


def encode(path: str, text: str) -> list[int]:
    """The ids of a document: those of its text, and the end-of-text token if there is one."""
    tokenizer = AutoTokenizer.from_pretrained(path)
    end = tokenizer.eos_token_id
    return [*tokenizer(text).input_ids, *([] if end is None else [end])]


def generate(path: str, prompt: str, count: int) -> str:
    """The new text without its stop token. `count` applies if the model sets no length."""
    tokenizer = AutoTokenizer.from_pretrained(path)
    model = AutoModelForCausalLM.from_pretrained(path).float()
    settings = model.generation_config
    limit = {} if settings.max_new_tokens or settings.max_length else {"max_new_tokens": count}
    start = torch.tensor([tokenizer(prompt).input_ids])
    whole = model.generate(start, do_sample=False, tokenizer=tokenizer, **limit)
    new = whole[0, start.shape[1] :].tolist()
    ends = settings.eos_token_id
    if new[-1] in (ends if isinstance(ends, list) else [ends]):
        new.pop()
    return str(tokenizer.decode(new))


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
    tokens = torch.tensor(encode(path, text))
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
    if sys.argv[1] == "encode":
        print(json.dumps([encode(path, sys.argv[2]) for path in sys.argv[3:]]))
        return
    if sys.argv[1] == "generate":
        prompt, count, *paths = sys.argv[2:]
        print(json.dumps([generate(path, prompt, int(count)) for path in paths]))
        return
    file, context, prompt, count, *paths = sys.argv[2:]
    text = Path(file).read_text(encoding="utf-8")
    with torch.no_grad():
        print(json.dumps([judge(path, text, int(context), prompt, int(count)) for path in paths]))


main()
