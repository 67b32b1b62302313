"""Prints what transformers makes of some conversations with each template that TRL ships.

Usage: chat_peer.py FOLDER. One tokenizer with every template's special tokens is saved there.
"""

import json
import re
import sys
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, TokenizersBackend
from transformers.utils import chat_template_utils

SPECIAL = r"<[|｜][\w▁/]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|<SPECIAL_\d+>"
# An answer for the templates with no generation blocks that does not depend on distkit's method.
TURNS = {
    r"smollm2|qwen2|qwen2_5|qwen3": r"<\|im_start\|>assistant\n(.*?<\|im_end\|>)",
    r"llama3(_[12])?": r"assistant<\|end_header_id\|>\n\n(.*?<\|eot_id\|>)",
    r"mistral(_v[23])?": r"(?:\[/INST\]|\[/TOOL_RESULTS\](?!\[TOOL_RESULTS))(.*?</s>)",
}


def turns(*texts: str) -> list[dict[str, Any]]:
    return [{"role": ["user", "assistant"][n % 2], "content": it} for n, it in enumerate(texts)]


def conversations() -> list[dict[str, Any]]:
    system = [{"role": "system", "content": "Answer briefly."}]
    town = {"type": "string", "description": "A <town> & its name, such as Zürich"}
    days = {"type": "number", "description": "How far ahead", "minimum": 1e-05}
    schema = {"type": "object", "properties": {"town": town, "days": days}, "required": ["town"]}
    function = {"name": "weather", "description": "Tells the forecast", "parameters": schema}
    call = {"name": "weather", "arguments": {"town": "Köln", "days": 2.0}}
    calls = [{"id": "abcde1234", "type": "function", "function": call}]
    tool_use = [
        {"role": "user", "content": "Will it rain?"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "name": "weather", "tool_call_id": "abcde1234", "content": "drizzle"},
        {"role": "assistant", "content": "A little."},
    ]
    thinking = turns("One?", "<think>\nHm.\n</think>\n\nYes.", "Two?", "<think>Ah</think>No.")
    return [
        {"messages": turns("Hello", "Hello to you")},
        {"messages": system + turns(" 2 + 2?\n", "\n4 ", "Sure?", "4", "世界 🦀", "<b>Yes</b>")},
        {"messages": thinking},
        {
            "messages": system + tool_use + turns("Thanks", "You're welcome"),
            "tools": [{"type": "function", "function": function}],
        },
    ]


def save_tokenizer(folder: str, templates: dict[str, str]) -> None:
    special = sorted(set(re.findall(SPECIAL, "".join(templates.values()))) | {"<s>", "</s>"})
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([templates["qwen3"], str(conversations()), "\n\n"], trainer)
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    backend = TokenizersBackend(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    backend.save_pretrained(folder)


def answer(tokenizer: AutoTokenizer, name: str, template: str, chat: dict[str, Any]) -> object:
    options = {"tools": chat.get("tools"), "chat_template": template}
    apply = tokenizer.apply_chat_template
    try:
        text = apply(chat["messages"], tokenize=False, **options)
        prompt = apply(chat["messages"][:-1], add_generation_prompt=True, **options)["input_ids"]
    except Exception:
        return None
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    mask = None
    if re.search(r"\{%-?\s*generation", re.sub(r"(?s)\{#.*?#\}", "", template)):
        masked = apply(chat["messages"], return_assistant_tokens_mask=True, **options)
        mask = [bool(bit) for bit in masked["assistant_masks"]]
    for family, pattern in TURNS.items():
        if mask is None and re.fullmatch(family, name):
            spans = [turn.span(1) for turn in re.finditer(pattern, text, re.DOTALL)]
            mask = [any(a < d and c < b for c, d in spans) for a, b in encoded["offset_mapping"]]
    return {"text": text, "ids": encoded["input_ids"], "mask": mask, "prompt": prompt}


def main() -> None:
    chat_template_utils.datetime = SimpleNamespace(now=lambda: datetime(2024, 7, 26))
    trl = find_spec("trl")
    assert trl and trl.origin
    files = (Path(trl.origin).parent / "chat_templates").glob("*.jinja")
    templates = {file.stem: file.read_text() for file in files}
    save_tokenizer(sys.argv[1], templates)
    tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
    chats = conversations()
    cases = {
        name: {"source": text, "answers": [answer(tokenizer, name, text, it) for it in chats]}
        for name, text in templates.items()
    }
    prompts = [it | {"messages": it["messages"][:-1]} for it in chats]
    pairs = [[json.dumps(it) for it in pair] for pair in zip(chats, prompts, strict=True)]
    json.dump({"conversations": pairs, "templates": cases}, sys.stdout)


if __name__ == "__main__":
    main()
