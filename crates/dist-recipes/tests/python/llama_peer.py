"""What `transformers` and PEFT make of models of Llama's kind, for tests/recipes/llama.

    llama_peer.py make|step|judge ARGUMENTS_AS_JSON

It works in the current folder, on `chats.jsonl`, and prints its answer as JSON.
"""

import json
import sys
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SIZES: dict[str, Any] = {
    "vocab_size": 264,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": 258,
}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"original_max_position_embeddings": 64}
# Each has a model type and its settings. Those named `old` get a config.json as version 4 wrote it.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama2-old": ("llama", {"num_key_value_heads": 4, "pad_token_id": 258}),
    "llama-biased": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope": {"rope_type": "linear", "factor": 2.0}},
    ),
    "llama3": ("llama", {"head_dim": 16, "rope": {"rope_type": "llama3", **LLAMA3, **SHORT}}),
    "llama3-old": (
        "llama",
        {"tie_word_embeddings": True, "rope": {"rope_type": "llama3", **LLAMA3, **SHORT}},
    ),
    "mistral": ("mistral", {"sliding_window": 11, "head_dim": 12}),
    "mistral-old": (
        "mistral",
        {"sliding_window": None, "rope": {"rope_type": "dynamic", "factor": 2.0}},
    ),
    "qwen2-old": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1},
    ),
    "qwen2": ("qwen2", {"rope": {"rope_type": "yarn", "factor": 8.0, **SHORT}}),
    "qwen3": (
        "qwen3",
        {
            "head_dim": 16,
            "tie_word_embeddings": True,
            "use_sliding_window": True,
            "sliding_window": 7,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        },
    ),
    "gpt2": ("gpt2", {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
}
CHATS = [
    [("system", "Be brief."), ("user", "Zoë’s geese?"), ("assistant", "In 京都, all " * 9)],
    [("user", "One"), ("assistant", "Two"), ("user", "Three " * 12), ("assistant", "Four")],
    *(
        [("user", f"What is {n} + {n}?"), ("assistant", f"It is {2 * n}. " * n)]
        for n in (1, 2, 5, 9)
    ),
]


def randomized(model: torch.nn.Module, only: str = "") -> torch.nn.Module:
    """Gives every weight a size at which it matters, the biases and the gains too."""
    for name, weight in model.named_parameters():
        if only in name:
            is_gain = weight.dim() == 1 and name.endswith("weight")
            torch.nn.init.normal_(weight, mean=float(is_gain), std=0.15)
    return model


def in_old_style(path: Path) -> None:
    config = json.loads(path.read_text())
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    rope["type"] = rope.pop("rope_type")
    config["rope_scaling"] = None if rope["type"] == "default" else rope
    config["torch_dtype"] = config.pop("dtype")
    config.pop("layer_types", None)
    path.write_text(json.dumps(config))


def make() -> list[str]:
    chats = ({"messages": [{"role": r, "content": c} for r, c in chat]} for chat in CHATS)
    Path("chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained("model")
    for name, (kind, settings) in MODELS.items():
        settings = SIZES | settings
        if kind != "gpt2":
            settings["rope_parameters"] = {"rope_theta": 500.0, **settings.pop("rope", {})}
        model = randomized(AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings)))
        dtype = {"llama2-old": torch.float16, "llama-biased": torch.float32}.get(name)
        model.to(dtype or torch.bfloat16).save_pretrained(name, max_shard_size="40KB")
        tokenizer.save_pretrained(name)
        if name.endswith("-old"):
            in_old_style(Path(name, "config.json"))
    adapters: dict[str, dict[str, Any]] = {
        "qwen3": {"target_modules": "all-linear", "use_rslora": True},
        "llama3": {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [0, 2]},
        "gpt2": {"fan_in_fan_out": True},
    }
    for name, settings in adapters.items():
        config = peft.LoraConfig(r=3, lora_alpha=5, task_type="CAUSAL_LM", **settings)
        model = peft.get_peft_model(load(str(Path(name).absolute())), config)
        randomized(model, only="lora_").save_pretrained(f"{name}-peft")
    return [*MODELS, *(f"{name}-peft" for name in adapters)]


def load(name: str) -> torch.nn.Module:
    if not Path(name, "adapter_config.json").exists():
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    base = load(peft.PeftConfig.from_pretrained(name).base_model_name_or_path)
    return peft.PeftModel.from_pretrained(base, name, is_trainable=True)


def tokenizer_of(name: str) -> transformers.PreTrainedTokenizerBase:
    return AutoTokenizer.from_pretrained("model" if name.endswith("-peft") else name)


def loss_of(model: torch.nn.Module, name: str) -> tuple[torch.Tensor, int]:
    """The mean over the assistant's tokens: those after its header, up to the turn's end token."""
    tokenizer = tokenizer_of(name)
    header = tokenizer.encode("<|im_start|>assistant\n", add_special_tokens=False)
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    losses = []
    for line in Path("chats.jsonl").read_text().splitlines():
        ids = tokenizer.apply_chat_template(json.loads(line)["messages"])["input_ids"]
        logits = model(torch.tensor([ids])).logits[0, :-1]
        each = torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="none")
        for start in range(len(header), len(ids)):
            if ids[start - len(header) : start] == header:
                losses.append(each[start - 1 : ids.index(end, start)])
    together = torch.cat(losses)
    return together.mean(), len(together)


def step(steps: list[dict[str, str]]) -> list[float]:
    """For each, the largest difference between our weights and those after a step here."""
    gaps = []
    for case in steps:
        model = load(case["before"])
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        loss_of(model, case["before"])[0].backward()
        if case["rule"] == "sgd":
            torch.optim.SGD(trained, lr=1.0).step()
        else:
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            torch.optim.AdamW(trained, lr=5e-5, betas=(0.9, 0.95), weight_decay=0.0).step()
        theirs, ours = model.state_dict(), load(case["after"]).state_dict()
        assert theirs.keys() == ours.keys(), case
        gaps.append(max((theirs[name] - ours[name]).abs().max().item() for name in theirs))
    return gaps


def judge(models: list[str], prompt: str) -> list[dict[str, object]]:
    torch.set_grad_enabled(False)
    verdicts = []
    for name in models:
        model, tokenizer = load(name).eval(), tokenizer_of(name)
        loss, tokens = loss_of(model, name)
        asked = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        ends = [tokenizer.convert_tokens_to_ids("<|im_end|>"), tokenizer.eos_token_id]
        written = model.generate(**asked, do_sample=False, max_new_tokens=8, eos_token_id=ends)
        reply = [it for it in written[0, asked["input_ids"].shape[1] :].tolist() if it not in ends]
        verdicts.append({"loss": loss.item(), "tokens": tokens, "reply": tokenizer.decode(reply)})
    return verdicts


if __name__ == "__main__":
    task: Any = {"make": make, "step": step, "judge": judge}[sys.argv[1]]
    print(json.dumps(task(**json.loads(sys.argv[2]))))
